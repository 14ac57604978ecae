"""Uses volumes through E2B's Python SDK."""

import io
from collections.abc import Callable

from e2b import NotFoundException, Sandbox, Volume
from e2b.exceptions import VolumeException


def fails(kind: type[Exception], call: Callable[[], object]) -> bool:
    try:
        call()
    except kind:
        return True
    return False


volume = Volume.create("data")
assert [(listed.volume_id, listed.name) for listed in Volume.list()] == [(volume.volume_id, "data")]

written = volume.write_file("/hello.txt", "hello", mode=0o600)
assert (written.name, written.path, written.size, written.mode, written.uid) == (
    "hello.txt",
    "/hello.txt",
    5,
    0o600,
    1000,
)
assert fails(VolumeException, lambda: volume.write_file("/hello.txt", "again"))
volume.write_file("/hello.txt", io.BytesIO(b"again"), force=True)
assert Volume.connect(volume.volume_id).read_file("/hello.txt") == "again"
assert b"".join(volume.read_file("/hello.txt", format="stream")) == b"again"
assert fails(NotFoundException, lambda: volume.read_file("/missing"))

assert fails(NotFoundException, lambda: volume.make_dir("/a/b"))
assert volume.make_dir("/a/b", force=True).type == "directory"
assert [entry.path for entry in volume.list("/", depth=2)] == ["/a", "/a/b", "/hello.txt"]
assert volume.update_metadata("/a", uid=0, mode=0o711).uid == 0
volume.remove("/a")
assert not volume.exists("/a")

sandbox = Sandbox.create(volume_mounts={"/mnt/data": volume}, allow_internet_access=False)
assert sandbox.commands.run("cat /mnt/data/hello.txt; echo back > /mnt/data/reply").stdout == "again"
assert sandbox.get_info().volume_mounts == [{"name": "data", "path": "/mnt/data"}]
assert fails(VolumeException, lambda: Volume.destroy(volume.volume_id))
sandbox.kill()
assert volume.read_file("/reply") == "back\n"
assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)
print("passed")
