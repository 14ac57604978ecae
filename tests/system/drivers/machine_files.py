"""In a machine, `calls` tries its file system, and `hold FOLDER...` keeps files busy until `stop` exists."""

import errno
import mmap
import os
import socket
import stat
import sys


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write(path: str, content: bytes, mode: str = "wb") -> None:
    with open(path, mode) as file:
        file.write(content)


def calls() -> None:
    write("first", b"one")
    assert read("first") == b"one"
    os.link("first", "second")
    write("second", b" two", "ab")
    assert read("first") == b"one two"
    os.remove("first")
    os.remove("second")

    large = os.urandom(300_000)
    write("a", large)
    os.link("a", "b")
    assert read("b") == large
    write("a", b"new", "r+b")
    assert read("b") == b"new" + large[3:]
    assert os.path.samefile("a", "b") and os.stat("a").st_nlink == 2
    os.setxattr("a", "user.kind", b"plain")
    assert (os.listxattr("b"), os.getxattr("b", "user.kind")) == (["user.kind"], b"plain")
    os.utime("a", ns=(1, 1_234_567_890_123))
    assert os.stat("b").st_mtime_ns == 1_234_567_890_123

    with open("a", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:3] = b"map"
    assert read("b")[:3] == b"map"

    os.makedirs("d/e")
    with open("d/e/open", "w+b", buffering=0) as held:
        os.rename("d", "moved")
        os.rename("a", "moved/e/open")
        held.write(b"replaced")
        assert (os.pread(held.fileno(), 9, 0), os.fstat(held.fileno()).st_nlink) == (b"replaced", 0)
    assert read("moved/e/open")[:3] == b"map"

    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDWR)
    os.unlink("pipe")
    assert stat.S_ISFIFO(os.fstat(pipe).st_mode)

    # The names take several replies, and go while they are listed.
    os.mkdir("many")
    for number in range(60):
        os.symlink("nowhere", f"many/{number:0200}")
    for entry in os.scandir("many"):
        os.unlink(entry.path)
    os.rmdir("many")

    # No one path reaches so deep.
    for _ in range(25):
        os.mkdir("x" * 200)
        os.chdir("x" * 200)
    write("deep", b"deep")
    assert os.listdir() == ["deep"]
    for _ in range(25):
        for name in os.listdir():
            (os.unlink if name == "deep" else os.rmdir)(name)
        os.chdir("..")

    try:
        os.chmod("/etc/os-release", 0o777)
    except OSError as error:
        assert error.errno in (errno.EROFS, errno.EPERM), error
    else:
        raise AssertionError("it has changed a file of the worker's")
    print("done")


def hold(folders: list[str]) -> None:
    """A step that is lost, or done twice, fails the next."""
    server = socket.socket(socket.AF_UNIX)
    server.bind("socket")
    server.listen()
    deleted, logs = [], []
    for folder in folders:
        deleted.append(os.open(f"{folder}/deleted", os.O_RDWR | os.O_CREAT))
        os.unlink(f"{folder}/deleted")
        logs.append(os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    count = 0
    while "stop" not in os.listdir():
        for folder, *files in zip(folders, deleted, logs, strict=True):
            os.mkdir(f"{folder}/step")
            for file in files:
                os.write(file, b"%d\n" % count)
            os.rmdir(f"{folder}/step")
        count += 1
    expected = b"".join(b"%d\n" % number for number in range(count))
    for folder, file in zip(folders, deleted, strict=True):
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file, len(expected) + 1, 0) == expected == read(f"{folder}/log"), folder
    socket.socket(socket.AF_UNIX).connect("socket")
    os.unlink("socket")
    print("done")


if sys.argv[1] == "calls":
    calls()
else:
    hold(sys.argv[2:])
