"""Contexts. Each runs its cells in turn, on a kernel that it replaces when it must."""

import asyncio
import contextlib
import json
import os
import uuid
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from aiohttp import web

from .cell import Cell
from .kernel import Kernel

MAX_CONTEXTS = 64
LANGUAGES = {
    "python": "python",
    "python3": "python",
    "javascript": "javascript",
    "js": "javascript",
    "typescript": "typescript",
    "ts": "typescript",
}
# A process reads the variables that begin so only as it starts.
READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ")

_background: set[asyncio.Task[None]] = set()


def in_background(work: Coroutine[Any, Any, None]) -> None:
    """It goes on if the client hangs up."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)


def language_of(name: str | None) -> str:
    language = LANGUAGES.get((name or "python").strip().lower())
    if language is None:
        raise web.HTTPBadRequest(
            text=f"language: {name!r:.64} has no kernel: use python, javascript or typescript. "
            "For a shell, begin a Python cell with %%bash"
        )
    return language


async def stop_once_started(starting: asyncio.Task[Kernel]) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        await (await starting).stop()


class Context:
    def __init__(self, language: str, cwd: Path, env_file: Path) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._env_file = env_file
        self._turn = asyncio.Lock()
        self._is_removed = False
        self._kernel = self._start_kernel()

    def show(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": str(self.cwd)}

    def submit(self, cell: Cell) -> None:
        in_background(self._run(cell))

    async def until_started(self) -> Kernel:
        try:
            return await asyncio.shield(self._kernel)
        except (OSError, RuntimeError) as error:
            raise web.HTTPInternalServerError(
                text=f"the kernel did not start in {self.cwd}: {error}"
            ) from error

    async def restart(self) -> Kernel:
        in_background(stop_once_started(self._kernel))
        self._kernel = self._start_kernel()
        return await self.until_started()

    def stop(self) -> None:
        self._is_removed = True
        in_background(stop_once_started(self._kernel))

    def _env(self) -> dict[str, str]:
        """This process may come from a checkpoint. The guest has then written its new claim's variables."""
        try:
            return dict(os.environ) | dict(json.loads(self._env_file.read_bytes()))
        except (OSError, ValueError):
            return dict(os.environ)

    def _start_kernel(self) -> asyncio.Task[Kernel]:
        return asyncio.create_task(Kernel.start(self.language, self.cwd, self._env()))

    async def _run(self, cell: Cell) -> None:
        with contextlib.closing(cell):
            async with self._turn:
                if self._is_removed:
                    cell.fail("ContextRemoved", "the context was removed before this cell's turn")
                    return
                try:
                    env = self._env()
                    kernel = await self._kernel_for(cell, env)
                    if not cell.is_closed:
                        await kernel.execute(cell, env)
                except web.HTTPError as error:
                    cell.fail("KernelDied", error.text or error.reason)
                except Exception as error:
                    # An answer that just ended would look like success.
                    cell.fail("InternalError", repr(error))
                    raise

    async def _kernel_for(self, cell: Cell, env: dict[str, str]) -> Kernel:
        try:
            kernel = await self.until_started()
        except web.HTTPError:
            return await self.restart()
        if not await kernel.is_alive():
            cell.say("stderr", "The kernel had died, so this cell runs on a new one, with no variables.\n")
            return await self.restart()
        if not kernel.is_used and any(name.startswith(READ_AT_START) for name in kernel.changes_to(env)):
            return await self.restart()
        return kernel


class Contexts:
    def __init__(self, home: Path, env_file: Path) -> None:
        self.by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        self._home = home
        self._env_file = env_file

    def find(self, context_id: str) -> Context:
        if context_id not in self.by_id:
            raise web.HTTPNotFound(text=f"context {context_id!r:.64} was not found: list the contexts")
        return self.by_id[context_id]

    def default_for(self, name: str | None) -> Context:
        language = language_of(name)
        if language not in self._defaults:
            self._defaults[language] = self._add(language, self._home)
        return self._defaults[language]

    async def create(self, language: str | None, cwd: str | None) -> Context:
        folder = self._home / (cwd or "")
        if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
            raise web.HTTPBadRequest(
                text=f"cwd: {cwd!r:.256} is no folder that can be entered: make it first"
            )
        context = self._add(language_of(language), folder)
        try:
            await context.until_started()
        except BaseException:
            # Also if the client has hung up, since it will never learn the id.
            self.remove(context)
            raise
        return context

    def remove(self, context: Context) -> None:
        if self._defaults.get(context.language) is context:
            del self._defaults[context.language]
        if self.by_id.pop(context.id, None):
            context.stop()

    async def close(self) -> None:
        for context in list(self.by_id.values()):
            self.remove(context)
        await asyncio.gather(*_background, return_exceptions=True)

    def _add(self, language: str, cwd: Path) -> Context:
        if len(self.by_id) >= MAX_CONTEXTS:
            raise web.HTTPConflict(text=f"there are {MAX_CONTEXTS} contexts already: remove one")
        context = Context(language, cwd, self._env_file)
        self.by_id[context.id] = context
        return context
