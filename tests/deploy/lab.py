"""A private network of hosts, each in a network namespace, and the processes that run on them."""

import json
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

REPOSITORY = Path(__file__).resolve().parents[2]
DEPLOY = REPOSITORY / "deploy"
TOOLS = REPOSITORY / ".tools"
NATS_SERVER = Path(
    shutil.which(os.environ.get("SANDFLEET_NATS_SERVER") or TOOLS / "nats-server") or "nats-server"
)
# As it was before a lab cleared it.
OUTER_ENVIRONMENT = dict(os.environ)
# Only a failing check waits this long.
TIMEOUT_SECONDS = int(os.environ.get("SANDFLEET_TIMEOUT_SECONDS", 180))
LOG_LINES_SHOWN = 20
OWN_ADDRESS = "10.0.0.254"

Words = Sequence[str | Path]
T = TypeVar("T")


def run(*words: str | Path, timeout: float = TIMEOUT_SECONDS, **options: Any) -> str:
    """Its output, which is shown if it fails."""
    options.setdefault("input", "")
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return str(done.stdout)


def succeeds(*words: str | Path) -> bool:
    done = subprocess.run(words, input=b"", capture_output=True, timeout=TIMEOUT_SECONDS)
    return done.returncode == 0


def until(what: str, probe: Callable[[], T | None], seconds: float = TIMEOUT_SECONDS) -> T:
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)
    return found


def once_healthy(sandfleet: Callable[..., Words]) -> Any:
    """The very report that was healthy, since on a busy machine the next one may not be."""

    def probe() -> Any:
        words = sandfleet("operator", "autopilot", "health", "--json")
        done = subprocess.run(words, input=b"", capture_output=True, timeout=TIMEOUT_SECONDS)
        return done.returncode == 0 and json.loads(done.stdout)

    return until("the cluster is healthy", probe)


def child_of(pid: int) -> int | None:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(children[-1]) if children else None


def run_isolated(words: Words, parent: Path | None = None, **options: Any) -> bool:
    """Under a cgroup that is the root of all it sees, so that whatever it makes there can be removed."""
    mount = Path(run("findmnt", "--types=cgroup2", "--noheadings", "--output=TARGET").split()[0])
    own = Path("/proc/self/cgroup").read_text().split("0::/")[1].strip()
    cgroup = (parent or mount / own) / f"sandfleet-check-{threading.get_native_id()}"
    cgroup.mkdir()
    join = ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', str(cgroup)]
    unshare = "unshare --net --mount --cgroup --pid --fork --kill-child --mount-proc".split()
    try:
        return subprocess.run([*join, *unshare, *words], **options).returncode == 0
    finally:
        until("its processes are gone", lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)


class Lab:
    """For use under `run_isolated`. After a failure it shows the end of each log."""

    def __init__(self, folder: Path, sandfleet: Path, dist: Path, previous: Path = Path()) -> None:
        self.folder, self.sandfleet, self.dist, self.previous = folder, sandfleet, dist, previous

    def __enter__(self) -> Self:
        os.chdir(self.folder)
        run("mount", "--types=tmpfs", "run", "/run")
        run("mount", "--types=cgroup2", "cgroups", "/sys/fs/cgroup")
        setup = f"link set lo up\nlink add lab up type bridge\naddress add {OWN_ADDRESS}/24 dev lab\n"
        run("ip", "-batch", "-", input=setup)
        Path("bin").mkdir()
        Path("bin/sandfleet").symlink_to(self.sandfleet)
        path = f"{self.folder}/bin:{TOOLS}/kubernetes/bin:{os.environ['PATH']}"
        # No proxy, and nothing of the developer's own fleet or cluster.
        os.environ.clear()
        os.environ.update(PATH=path, HOME=str(self.folder), LANG="C.UTF-8")
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for log in sorted(self.folder.glob("*.log")) if failure else []:
            print(
                f"--- {log.name}", *log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:], sep="\n"
            )

    def package(self, pattern: str) -> Path:
        found = list(self.dist.glob(pattern))
        assert len(found) == 1, f"{self.dist} should have one {pattern}: empty it, and run `make dist`"
        return found[0]

    def add_host(self, address: str) -> Path:
        """Its network namespace."""
        cable = "host" + address.split(".")[-1]
        run("ip", "netns", "add", address)
        run("ip", *f"link add {cable} up master lab type veth peer name eth0 netns {address}".split())
        setup = f"link set lo up\nlink set eth0 up\naddress add {address}/24 dev eth0\n"
        run("ip", "-netns", address, "-batch", "-", input=setup)
        return Path("/run/netns") / address

    def start(self, name: str, words: Words, **options: Any) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("ab") as log:
            return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
