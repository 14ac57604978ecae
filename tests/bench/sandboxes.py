#!/usr/bin/env python3
"""Measure real sandboxes: how soon they answer, how much memory 500 take, and what a large file costs.

Prints a Markdown table, and exits 1 if a goal is missed. Needs root, runc, and a Python with E2B's SDK.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from e2b import Sandbox
from fleet import Fleet, fleet
from harness import Report, Row, memory_mib, program, wait_until

COMMAND = ["/bin/echo", "ready"]
MIB = 1 << 20


class RealFleet(Fleet):
    """It has one worker, and keeps one connection, so that no start is charged for making one."""

    def __init__(self, started: Fleet) -> None:
        super().__init__(started.sandfleet, started.data, started.process)
        self.connection = self.connect()

    def call(self, method: str, path: str, body: object = None) -> Any:
        return self.call_on(self.connection, method, path, body)

    def folders(self, kinds: str = "sandboxes") -> list[Path]:
        return [path for kind in kinds.split() for path in self.data.glob(f"agents/w1/{kind}/*")]

    def settle(self) -> None:
        """Waits for the last removal and refill, so that neither is charged to the next start."""

        def is_full() -> bool:
            return all(
                row["ready"] == row["wanted"] for row in self.call("GET", "pools/default/plan")["warm"]
            )

        wait_until("the last sandbox to go", lambda: not self.folders())
        wait_until("the warm pool to fill", is_full)
        time.sleep(0.3)

    def agent(self) -> int:
        name = str(self.data / "agents/w1").encode()
        return min(pid for pid in pids() if name in read(pid, "cmdline").split(b"\0"))


@contextlib.contextmanager
def running(sandfleet: Path, data: Path, driver: str) -> Iterator[RealFleet]:
    with fleet(sandfleet, data, driver, 1) as started:
        ours = RealFleet(started)
        try:
            yield ours
        finally:
            # Sandboxes outlive their agent, so it must remove them before it stops.
            ours.connection = ours.connect()
            for template in ours.call("GET", "templates")["items"]:
                ours.call("DELETE", f"templates/{template['name']}")
            ours.call("DELETE", "sandboxes?tenant=default")
            wait_until("the sandboxes to go", lambda: not ours.folders(kinds="sandboxes blanks"))


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def mib(pid: int, name: str, field: str) -> float:
    with contextlib.suppress(OSError, RuntimeError):  # it may have exited
        return memory_mib(pid, field, name)
    return 0


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def bare_bundle(image: Path, folder: Path) -> Path:
    """runc's own default, with no terminal. It has no user namespace, limits or writable layer to set up."""
    folder.mkdir()
    subprocess.run(["runc", "spec", "--bundle", folder], check=True)
    config = json.loads((folder / "config.json").read_text())
    config["root"]["path"] = str(image)
    config["process"] |= {"terminal": False, "args": COMMAND}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def starts(args: argparse.Namespace, scratch: Path) -> list[Row]:
    bundle = bare_bundle(args.image, scratch / "bundle")
    bare = [
        "runc",
        "--root",
        str(scratch / "runc-state"),
        "run",
        "--bundle",
        str(bundle),
        f"bare-{os.getpid()}",
    ]
    with running(args.sandfleet, scratch / "starts", "runc") as ours:
        os.environ.update(ours.dev["e2b"])
        ours.cli("template", "add", "cold", "--image", args.image)
        # Of another size, so that no claim of the one takes the other's.
        ours.cli("template", "add", "warm", "--image", args.image, "--warm", 2, "--disk-mib", 4096)

        def by_runc() -> None:
            assert subprocess.check_output(bare, stdin=subprocess.DEVNULL) == b"ready\n"

        def by_http(template: str) -> None:
            sandbox = ours.call("POST", "sandboxes", {"template": template})
            result = ours.call("POST", f"sandboxes/{sandbox['id']}/exec", {"command": COMMAND})
            assert result["stdout"] == "ready\n", result

        def by_sdk(template: str) -> None:
            assert Sandbox.create(template).commands.run(" ".join(COMMAND)).stdout == "ready\n"

        ways: list[tuple[str, Callable[[], None], float | None]] = [
            ("A bare `runc run`", by_runc, None),
            ("Warm, over HTTP", lambda: by_http("warm"), 0.5),
            ("Cold, over HTTP", lambda: by_http("cold"), 3),
            ("Warm, through the Python SDK", lambda: by_sdk("warm"), None),
            ("Cold, through the Python SDK", lambda: by_sdk("cold"), None),
        ]
        times: list[list[float]] = [[] for _ in ways]
        # They take turns, to share any noise. The first round fetches the image, and does not count.
        for _ in range(args.starts + 1):
            for (_, way, _), samples in zip(ways, times, strict=True):
                ours.settle()
                samples.append(timed(way))
                ours.call("DELETE", "sandboxes?tenant=default")
    medians = [statistics.median(samples[1:]) for samples in times]
    return [
        (
            name,
            f"{median:.1f} ms, {median / medians[0]:.2f} times",
            f"at most {goal} times" if goal else "",
            goal is None or median <= goal * medians[0],
        )
        for (name, _, goal), median in zip(ways, medians, strict=True)
    ]


def traces(ours: RealFleet, agent: int) -> dict[str, set[object]]:
    return {
        "processes": {pid for pid in pids() if re.search(rb"/sandfleet-[0-9a-f]{16}", read(pid, "cgroup"))},
        "cgroups": {path for path, _, _ in os.walk("/sys/fs/cgroup") if "/sandfleet-" in path},
        "folders": set(ours.folders(kinds="sandboxes blanks")),
        "mounts": set(read(agent, "mountinfo").splitlines()),
        "loop devices": set(Path("/sys/block").glob("loop*/loop")),
        "descriptors": set(range(len(os.listdir(f"/proc/{agent}/fd")))),
    }


def density(args: argparse.Namespace, scratch: Path, driver: str) -> list[Row]:
    with running(args.sandfleet, scratch / driver, driver) as ours:
        claim: dict[str, object] = {"cpu_millis": 4, "memory_mib": 32, "ttl_seconds": 3600}
        if driver != "bubblewrap":
            ours.cli("template", "add", "base", "--image", args.image, "--disk-mib", 64)
            claim["template"] = "base"
        agent = ours.agent()

        def use(_: int) -> None:
            own = RealFleet(ours)
            with contextlib.closing(own.connection):
                sandbox = own.call("POST", "sandboxes?timeout=5m", claim)
                result = own.call("POST", f"sandboxes/{sandbox['id']}/exec", {"command": COMMAND})
            assert result["stdout"] == "ready\n", result

        use(0)
        ours.call("DELETE", "sandboxes?tenant=default")
        ours.settle()
        before, agent_before = traces(ours, agent), mib(agent, "smaps_rollup", "Pss")
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(use, range(args.sandboxes)))
        assert len(ours.call("GET", "sandboxes?state=running")["items"]) == args.sandboxes
        theirs: set[Any] = traces(ours, agent)["processes"] - before["processes"]
        assert len(theirs) >= args.sandboxes, "without cgroups, their processes are not known"
        total = sum(mib(pid, "smaps_rollup", "Pss") for pid in [*theirs, agent]) - agent_before
        ours.call("DELETE", "sandboxes?tenant=default")

        def left() -> list[str]:
            return [
                f"{len(n)} {kind}" for kind, now in traces(ours, agent).items() if (n := now - before[kind])
            ]

        with contextlib.suppress(RuntimeError):
            wait_until("everything to go", lambda: not left())
        each, goal, rest = total / args.sandboxes, driver == "bubblewrap", left()
    name = f"PSS of each of {args.sandboxes} on {driver}"
    return [
        (name, f"{each:.2f} MiB", "under 4 MiB" if goal else "", each < 4 or not goal),
        ("Left after their release", ", ".join(rest) or "nothing", "nothing", not rest),
    ]


def large_file(args: argparse.Namespace, scratch: Path) -> list[Row]:
    with running(args.sandfleet, scratch / "file", "bubblewrap,runc") as ours:
        ours.cli("template", "add", "base", "--image", args.image)
        ours.call("POST", "sandboxes?timeout=5m", {"id": "big", "template": "base", "ttl_seconds": 3600})
        piece, path = os.urandom(MIB), "/v1/sandboxes/big/files?path=big"

        def move(size: int) -> None:
            with contextlib.closing(ours.connect()) as connection:
                connection.request("PUT", path, (piece for _ in range(size)), ours.headers)
                assert connection.getresponse().read() == b"{}"
                connection.request("GET", path, headers=ours.headers)
                reply, expected = connection.getresponse(), hashlib.sha256(piece).digest()
                pieces = iter(lambda: reply.read(MIB), b"")
                assert sum(hashlib.sha256(got).digest() == expected for got in pieces) == size

        def claim() -> float:
            time.sleep(0.05)
            took = timed(lambda: ours.call("POST", "sandboxes?wait=placed", {"labels": {"probe": "1"}}))
            ours.call("DELETE", "sandboxes?label=probe=1")
            return took

        def peak() -> float:
            return sum(mib(pid, "status", "VmHWM") for pid in (ours.dev["server_pid"], ours.agent()))

        move(16)
        idle, before, busy = [claim() for _ in range(50)], peak(), []
        with ThreadPoolExecutor(1) as pool:
            moving = pool.submit(timed, lambda: move(1024))
            while not moving.done():
                busy.append(claim())
        growth, seconds = peak() - before, moving.result() / 1000
        is_silent = "WorkerNotReady" in ours.cli("events", "--from", 0, "--no-follow")
    claims = [f"{statistics.median(times):.1f} ms, at worst {max(times):.0f} ms" for times in (busy, idle)]
    return [
        ("1 GiB into a sandbox of 512 MiB, and out again", f"{seconds:.1f} s", "", True),
        (
            "Growth of the server's and the agent's peak memory",
            f"{growth:.0f} MiB",
            "under 64 MiB",
            growth < 64,
        ),
        ("A claim meanwhile (when idle)", f"{claims[0]} ({claims[1]})", "under 1 s", max(busy) < 1000),
        ("The worker meanwhile", "turned not ready" if is_silent else "stayed ready", "ready", not is_silent),
    ]


def main() -> int:
    parts: dict[str, Callable[[argparse.Namespace, Path], list[Row]]] = {
        "starts": starts,
        "density": lambda args, scratch: density(args, scratch, "bubblewrap"),
        "runc-density": lambda args, scratch: density(args, scratch, "runc"),
        "file": large_file,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("image", type=lambda text: Path(text).resolve(), help="a root folder")
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--starts", type=int, default=41)
    parser.add_argument("--sandboxes", type=int, default=500)
    args = parser.parse_args()
    if os.geteuid() != 0 or not shutil.which("runc"):
        parser.error("it needs root, and runc on PATH")
    report = Report()
    with tempfile.TemporaryDirectory() as scratch:
        report.rows = [row for name in args.only or parts for row in parts[name](args, Path(scratch))]
    return 0 if report.show() else 1


if __name__ == "__main__":
    sys.exit(main())
