"""One piece of code, and its outputs on their way to the client, in the form that E2B's clients read."""

import asyncio
import json
import re
import time
from typing import Any

MAX_UNREAD_BYTES = 64 << 20
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Cell:
    def __init__(self, code: str, variables: dict[str, str]) -> None:
        self.code = code
        self.variables = variables
        # Nobody reads any more of its output, so it is to be interrupted, or never begun.
        self.is_closed = False
        self._unread = bytearray()
        self._has_news = asyncio.Event()

    def take(self, kind: str, content: dict[str, Any]) -> None:
        """Takes a message of Jupyter's protocol."""
        match kind:
            case "execute_input":
                self._write(type="number_of_executions", execution_count=content["execution_count"])
            case "stream":
                self.say(content["name"], content["text"])
            case "execute_result" | "display_data" | "update_display_data":
                data = content["data"]
                known = {FORMATS[name]: value for name, value in data.items() if name in FORMATS}
                extra = {name: value for name, value in data.items() if name not in FORMATS}
                self._write(type="result", is_main_result=kind == "execute_result", extra=extra, **known)
            case "error":
                traceback = COLOUR.sub("", "\n".join(content["traceback"]))
                self._write(type="error", name=content["ename"], value=content["evalue"], traceback=traceback)

    def say(self, stream: str, text: str) -> None:
        self._write(type=stream, text=text, timestamp=time.time_ns())

    def fail(self, name: str, value: str) -> None:
        """Ends the output with an error that is not the code's own."""
        self._append(type="error", name=name, value=value, traceback="")
        self.close()

    def close(self) -> None:
        self.is_closed = True
        self._has_news.set()

    async def read(self) -> bytes:
        """Whole lines, or nothing once there are no more."""
        while not self._unread and not self.is_closed:
            self._has_news.clear()
            await self._has_news.wait()
        lines = bytes(self._unread)
        self._unread.clear()
        return lines

    def _write(self, **output: object) -> None:
        if len(self._unread) > MAX_UNREAD_BYTES:
            self.fail("OutputOverflow", f"over {MAX_UNREAD_BYTES >> 20} MiB of output is unread: print less")
        self._append(**output)

    def _append(self, **output: object) -> None:
        if not self.is_closed:
            # In ASCII, since the Python client also splits lines at characters such as U+2028.
            self._unread += json.dumps(output).encode() + b"\n"
            self._has_news.set()
