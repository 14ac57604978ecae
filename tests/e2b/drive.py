"""Uses E2B's Python SDK, sync and async, against the fleet in the three E2B_ variables."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FilesystemEvent,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

# Other runs share the fleet. The characters are those that a filter's encoding could lose.
OURS = {"run & id": f"a+b=100% {uuid.uuid4()}"}


@contextmanager
def raises(kind: type[Exception], words: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def until(holds: Callable[[], object]) -> None:
    while not holds():
        time.sleep(0.02)


def commands(sandbox: Sandbox) -> None:
    assert sandbox.commands.run("echo $GREETING $TO", envs={"TO": "you"}).stdout == "hello you\n"
    with raises(CommandExitException, "code 3"):
        sandbox.commands.run("exit 3")
    with raises(TimeoutException):
        sandbox.commands.run("sleep 999", timeout=0.2)

    reader = sandbox.commands.run("head -n 1", background=True, stdin=True)
    assert reader.pid in [process.pid for process in sandbox.commands.list()]
    reader.disconnect()
    again = sandbox.commands.connect(reader.pid)
    sandbox.commands.send_stdin(reader.pid, "typed\n")
    assert again.wait().stdout == "typed\n"
    assert not sandbox.commands.kill(reader.pid)

    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), bytearray()
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=97))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.extend)
    assert b"31 97" in shown, shown


def files(sandbox: Sandbox) -> None:
    assert sandbox.files.make_dir("work") and not sandbox.files.make_dir("work")
    watcher, content = sandbox.files.watch_dir("work"), bytes(range(256)) * 4096
    sandbox.files.write("work/a b+c", content)
    until(lambda: "a b+c" in [event.name for event in watcher.get_new_events()])
    watcher.stop()
    sandbox.files.rename("work/a b+c", "work/é&d")
    assert [(entry.name, entry.size) for entry in sandbox.files.list("work")] == [("é&d", len(content))]
    assert sandbox.files.read("work/é&d", format="bytes") == content

    assert httpx.get(sandbox.download_url("work/é&d", use_signature_expiration=60)).content == content
    httpx.post(sandbox.upload_url("signed"), files={"file": b"sent"}).raise_for_status()
    assert sandbox.files.read("signed") == "sent"
    expired = httpx.get(sandbox.download_url("signed", use_signature_expiration=-60))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}
    assert httpx.get(sandbox.upload_url("signed")).status_code == 401
    assert httpx.get(sandbox.download_url("signed").replace("signed", "other")).status_code == 401

    sandbox.files.remove("work")
    with raises(NotFoundException):
        sandbox.files.read("work/é&d")


def copies(sandbox: Sandbox) -> None:
    sandbox.files.write("state", "before")
    snapshot = sandbox.create_snapshot().snapshot_id
    listed = Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id).next_items()
    assert [each.snapshot_id for each in listed] == [snapshot]
    made = [Sandbox.create(snapshot), *sandbox.fork(count=2)]
    sandbox.files.write("state", "after")
    for copy in made:
        assert isinstance(copy, Sandbox) and copy.files.read("state") == "before", copy
        copy.kill()
    assert Sandbox.delete_snapshot(snapshot) and not Sandbox.delete_snapshot(snapshot)


def lifecycle(sandbox: Sandbox) -> None:
    waking = Sandbox.create(metadata=OURS, lifecycle={"on_timeout": "pause", "auto_resume": True})
    pages = Sandbox.list(SandboxQuery(metadata=OURS), limit=1)
    for expected in [waking, sandbox]:
        assert [info.sandbox_id for info in pages.next_items()] == [expected.sandbox_id]
    assert not pages.has_next

    waking.set_timeout(0)
    paused = Sandbox.list(SandboxQuery(metadata=OURS, state=[SandboxState.PAUSED])).next_items()
    assert [info.sandbox_id for info in paused] == [waking.sandbox_id] and not waking.is_running()
    assert waking.commands.run("echo awake").stdout == "awake\n"
    waking.kill()

    sleeper = sandbox.commands.run("sleep 999", background=True)
    assert sandbox.pause() and not sandbox.pause()
    with raises(TimeoutException, "paused"):
        sandbox.files.exists("/")
    Sandbox.connect(sandbox.sandbox_id, timeout=600)
    end = sandbox.get_info().end_at
    Sandbox.connect(sandbox.sandbox_id, timeout=10)
    assert sandbox.get_info().end_at == end
    assert sandbox.get_metrics()[0].mem_total > 0

    sleeper = sandbox.commands.connect(sleeper.pid)
    assert sandbox.kill() and not sandbox.kill() and not sandbox.is_running()
    with raises(TimeoutException, "sandbox was killed or reached its end of life"):
        sleeper.wait()


def without_memory() -> None:
    sandbox = Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}})
    sandbox.files.write("note", "kept")
    for is_at_timeout in False, True:
        sandbox.commands.run("sleep 999", background=True)
        if is_at_timeout:
            sandbox.set_timeout(0)
        else:
            sandbox.pause(keep_memory=False)
        assert not sandbox.is_running()
        Sandbox.connect(sandbox.sandbox_id)
        assert sandbox.files.read("note") == "kept" and not sandbox.commands.list()
    sandbox.kill()


async def asynchronously() -> None:
    async with await AsyncSandbox.create(timeout=60) as sandbox:
        events = asyncio.Queue[FilesystemEvent]()
        watcher = await sandbox.files.watch_dir("/tmp", events.put_nowait)
        await sandbox.files.write("/tmp/note", "42")
        assert (await events.get()).name == "note"
        await watcher.stop()
        results = await asyncio.gather(*(sandbox.commands.run(f"cat /tmp/note; echo {n}") for n in range(4)))
        assert [result.stdout for result in results] == [f"42{n}\n" for n in range(4)]
        assert await sandbox.pause() and not await sandbox.is_running()
        resumed = await AsyncSandbox.connect(sandbox.sandbox_id)
        assert await resumed.files.read("/tmp/note") == "42"
    assert not await sandbox.is_running()


def main() -> None:
    sandbox = Sandbox.create(metadata=OURS, envs={"GREETING": "hello"})
    for part in [commands, files, copies, lifecycle]:
        part(sandbox)
    without_memory()
    asyncio.run(asynchronously())
    print("passed")


if __name__ == "__main__":
    main()
