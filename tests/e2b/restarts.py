"""Keeps a command and a watcher open through E2B's SDK, and makes calls for each line of its input.

The test that runs it kills a part of the fleet before each line, and starts it again after "calling".
"""

import asyncio
import sys

from e2b import AsyncSandbox, FilesystemEvent, FilesystemEventType


async def main() -> None:
    sandbox = await AsyncSandbox.create(timeout=600)
    await sandbox.files.make_dir("seen")
    events = asyncio.Queue[FilesystemEvent]()
    await sandbox.files.watch_dir("seen", events.put_nowait, timeout=0)
    script = "while read name && [ $name != end ]; do echo $name; mkdir seen/$name; done"
    command = await sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    print("ready", flush=True)

    names = []
    while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
        names.append(name)
        calls = asyncio.gather(
            sandbox.commands.send_stdin(command.pid, f"{name}\n"),
            sandbox.commands.run(f"echo {name} >> runs"),
            sandbox.files.write(name, name),
        )
        print("calling", flush=True)
        await calls
        event = await events.get()
        assert (event.name, event.type) == (name, FilesystemEventType.CREATE), event
        assert await sandbox.files.read(name) == name
        print("called", flush=True)

    await sandbox.commands.send_stdin(command.pid, "end\n")
    assert (await command.wait()).stdout.split() == names
    assert (await sandbox.files.read("runs")).split() == names
    print("passed")


if __name__ == "__main__":
    asyncio.run(main())
