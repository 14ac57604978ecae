"""A running Jupyter kernel, from the outside."""

import asyncio
import subprocess
import time
import uuid
from pathlib import Path

import zmq
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from .cell import Cell

SPECS = KernelSpecManager(kernel_dirs=[str(Path(__file__).with_name("kernelspecs"))])
START_TIMEOUT_S = 120
POLL_INTERVAL_S = 0.1
# Code may catch an interrupt and go on.
INTERRUPT_INTERVAL_S = 5


class Kernel:
    def __init__(self, manager: AsyncKernelManager, client: AsyncKernelClient, env: dict[str, str]) -> None:
        self._manager = manager
        self._client = client
        # What it was last told. A cell may have changed some since.
        self.env = env
        self.is_used = False
        self._cell: Cell | None = None
        self._request_id = ""
        self._has_begun = False
        self._is_idle = asyncio.Event()
        self._reading = asyncio.create_task(self._read_outputs())

    @classmethod
    async def start(cls, language: str, cwd: Path, env: dict[str, str]) -> "Kernel":
        # An abstract socket is no port that a request could reach, and no file that a cell could delete.
        address = f"@sandfleet-kernel-{uuid.uuid4()}"
        manager = AsyncKernelManager(
            kernel_name=language, kernel_spec_manager=SPECS, transport="ipc", ip=address
        )
        await manager.start_kernel(cwd=str(cwd), env=env, stdout=subprocess.DEVNULL)
        client = manager.client()
        # Past a high-water mark, ZeroMQ would drop output without a word.
        client.context.setsockopt(zmq.RCVHWM, 0)
        client.start_channels(stdin=False, hb=False, control=False)
        try:
            await client.wait_for_ready(START_TIMEOUT_S)
        except RuntimeError:
            client.stop_channels()
            await manager.shutdown_kernel(now=True)
            raise
        return cls(manager, client, env)

    async def is_alive(self) -> bool:
        return bool(await self._manager.is_alive())

    async def stop(self) -> None:
        self._reading.cancel()
        self._client.stop_channels()
        await self._manager.shutdown_kernel(now=True)

    def changes_to(self, env: dict[str, str]) -> dict[str, str | None]:
        return {name: env.get(name) for name in env | self.env if env.get(name) != self.env.get(name)}

    async def execute(self, cell: Cell, env: dict[str, str]) -> None:
        """Returns once the kernel is free for another cell, or dead."""
        content = {"code": cell.code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        metadata = {"lasting_variables": self.changes_to(env), "cell_variables": cell.variables}
        request = self._client.session.msg("execute_request", content, metadata=metadata)
        self.env = env
        self.is_used = True
        self._cell = cell
        self._request_id = request["msg_id"]
        self._has_begun = False
        self._is_idle.clear()
        self._client.shell_channel.send(request)
        try:
            await self._until_idle(cell)
        finally:
            self._cell = None

    async def _until_idle(self, cell: Cell) -> None:
        interrupt_at = 0.0
        while True:
            try:
                await asyncio.wait_for(self._is_idle.wait(), POLL_INTERVAL_S)
                return
            except TimeoutError:
                pass
            if not await self.is_alive():
                cell.fail(
                    "KernelDied",
                    "the kernel ran out of memory, crashed or was restarted, and its variables are gone",
                )
                return
            if cell.is_closed and self._has_begun and time.monotonic() >= interrupt_at:
                interrupt_at = time.monotonic() + INTERRUPT_INTERVAL_S
                await self._manager.interrupt_kernel()

    async def _read_outputs(self) -> None:
        """Also between cells, so that what a thread prints then does not pile up."""
        while True:
            message = await self._client.get_iopub_msg()
            if self._cell and message["parent_header"].get("msg_id") == self._request_id:
                self._has_begun |= message["msg_type"] == "execute_input"
                try:
                    self._cell.take(message["msg_type"], message["content"])
                except (AttributeError, KeyError, TypeError) as error:
                    self._cell.say("stderr", f"an output of the kernel cannot be read: {error!r}\n")
                if message["content"].get("execution_state") == "idle":
                    self._is_idle.set()
                    # The replies say nothing that the outputs have not.
                    while await self._client.shell_channel.msg_ready():
                        await self._client.get_shell_msg()
            # A message that is there already is given without a turn for other tasks.
            await asyncio.sleep(0)
