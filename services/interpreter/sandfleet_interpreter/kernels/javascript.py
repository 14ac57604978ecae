"""A Jupyter kernel for JavaScript and TypeScript, whose cells run in Node.js.

Node.js starts with the first cell. Its random generators cannot be seeded again, so one from a checkpoint
would give every sandbox of the template the same numbers, UUIDs and keys.
"""

import codecs
import contextlib
import json
import os
import queue
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel
from traitlets import Bool

from .variables import set_variables

EVALUATOR = Path(__file__).with_name("evaluator.cjs")
# All that a pipe holds.
READ_BYTES = 64 << 10
# Output gathers for this long, so that a loop's lines share a message.
GATHER_S = 0.01
POLL_INTERVAL_S = 0.1
INTERRUPT_TIMEOUT_S = 2

Message = dict[str, Any]


def failure(name: str, value: str) -> Message:
    return {"error": {"ename": name, "evalue": value, "traceback": []}}


class Node:
    """evaluator.cjs. It gives a line of JSON for each that it gets, on pipes that its cells do not use."""

    def __init__(self, on_output: Callable[[str, str], None]) -> None:
        their_requests, requests = os.pipe()
        replies, their_replies = os.pipe()
        theirs = (their_requests, their_replies)
        self.process = subprocess.Popen(
            ["node", EVALUATOR, *map(str, theirs)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=theirs,
        )
        for descriptor in theirs:
            os.close(descriptor)
        self.requests = open(requests, "wb")
        self.replies = queue.SimpleQueue[Message]()
        self._on_output = on_output
        threading.Thread(target=self._read, args=[replies], daemon=True).start()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self.requests.close()

    def _read(self, replies: int) -> None:
        """Also between cells, so that a server that a cell has started can go on printing."""
        names = {self.process.stdout: "stdout", self.process.stderr: "stderr"}
        decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in names if pipe}
        with open(replies, "rb") as lines:
            while True:
                has_reply = lines in select.select([lines, *decoders], [], [])[0]
                # What a cell has printed is in these pipes before its reply is in that one.
                for pipe in select.select(list(decoders), [], [], 0)[0]:
                    if not (data := os.read(pipe.fileno(), READ_BYTES)):
                        del decoders[pipe]
                    elif text := decoders[pipe].decode(data):
                        self._on_output(names[pipe], text)
                if not has_reply:
                    time.sleep(GATHER_S)
                elif (line := lines.readline()).endswith(b"\n"):
                    self.replies.put(json.loads(line))
                else:
                    return


class JavaScriptKernel(Kernel):
    implementation = "sandfleet"
    implementation_version = "1"
    banner = "JavaScript on Node.js"
    language_info = {"name": "javascript", "mimetype": "text/javascript", "file_extension": ".js"}
    has_types = Bool(False, help="Whether cells are TypeScript").tag(config=True)

    node: Node | None = None
    give_up_at = float("inf")

    async def do_execute(self, code: str, silent: bool, *arguments: Any, **options: Any) -> Message:
        metadata = self.get_parent()["metadata"]
        set_variables(metadata.get("lasting_variables", {}))
        reply = self.evaluate({"code": code, "has_types": self.has_types, **metadata})
        count = {"execution_count": self.execution_count}
        if "error" in reply:
            self.publish("error", reply["error"])
            return {"status": "error", **count, **reply["error"]}
        if "data" in reply and not silent:
            self.publish("execute_result", {"data": reply["data"], "metadata": {}, **count})
        return {"status": "ok", "payload": [], "user_expressions": {}, **count}

    def publish(self, kind: str, content: Message) -> None:
        self.send_response(self.iopub_socket, kind, content)

    def print(self, stream: str, text: str) -> None:
        self.publish("stream", {"name": stream, "text": text})

    def note_interrupt(self, *_: object) -> None:
        """Node.js is in this process group, so it has had the signal too."""
        self.give_up_at = min(self.give_up_at, time.monotonic() + INTERRUPT_TIMEOUT_S)

    def evaluate(self, request: Message) -> Message:
        self.give_up_at = float("inf")
        signal.signal(signal.SIGINT, self.note_interrupt)
        if self.node and self.node.process.poll() is not None:
            self.print("stderr", "Node.js had exited, so this cell runs in a new one, with no variables.\n")
            self.node.stop()
            self.node = None
        try:
            node = self.node = self.node or Node(self.print)
        except OSError as error:
            return failure("KernelDied", f"Node.js did not start: {error}")
        with contextlib.suppress(BrokenPipeError):
            node.requests.write(json.dumps(request).encode() + b"\n")
            node.requests.flush()
        while node.process.poll() is None and time.monotonic() < self.give_up_at:
            with contextlib.suppress(queue.Empty):
                return node.replies.get(timeout=POLL_INTERVAL_S)
        status = node.process.returncode
        node.stop()
        self.node = None
        how = "ignored an interrupt and was killed" if status is None else f"exited with status {status}"
        return failure("KernelDied", f"Node.js {how}, and its variables are gone")


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=JavaScriptKernel)
