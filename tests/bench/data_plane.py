#!/usr/bin/env python3
"""Measure claims while four large files move into real sandboxes, and out again.

Prints a Markdown table. Exits 1 if a file arrives changed, or if the p99 of claims while the files move is
over twice that when idle.
"""

import argparse
import contextlib
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fleet import Fleet, fleet, three_nodes
from harness import Report, program, run, wait_until
from wire import Tenant, address_of

FILES = 4
MAX_RATIO = 2
MIB = 1 << 20
PIECE_BYTES = 64 << 10
CLAIM_INTERVAL_S = 0.02
PROBE_POOL = "probes"
MOVE_TIMEOUT_S = 3600


@dataclass(frozen=True)
class File:
    """One sandbox's file. Each piece starts with its own number, so no swap or repeat goes unseen."""

    owner: Tenant
    sandbox: str
    mib: int

    @property
    def path(self) -> str:
        return f"/v1/sandboxes/{self.sandbox}/files?path=large"

    def pieces(self) -> Iterator[bytes]:
        filling = random.Random(self.sandbox).randbytes(PIECE_BYTES - 8)
        return (number.to_bytes(8) + filling for number in range(self.mib * MIB // PIECE_BYTES))

    def upload(self) -> None:
        with contextlib.closing(self.owner.connect(MOVE_TIMEOUT_S)) as connection:
            headers = self.owner.headers | {"Content-Length": str(self.mib * MIB)}
            connection.request("PUT", self.path, self.pieces(), headers)
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"the upload to {self.sandbox}: {reply.status} {reply.read()!r}")

    def download(self) -> None:
        with contextlib.closing(self.owner.connect(MOVE_TIMEOUT_S)) as connection:
            connection.request("GET", self.path, headers=self.owner.headers)
            reply = connection.getresponse()
            is_same = all(reply.read(PIECE_BYTES) == piece for piece in self.pieces())
            if reply.status != 200 or not is_same or reply.read(1):
                raise RuntimeError(f"the file of {self.sandbox} came back changed, with {reply.status}")


def claim_while(ours: Fleet, goes_on: Callable[[], bool]) -> list[float]:
    """The milliseconds until each sandbox ran. Its worker is simulated, so they are all the fleet's own."""
    times, claim = [], {"pool": PROBE_POOL, "cpu_millis": 10, "memory_mib": 32}
    with contextlib.closing(ours.connect()) as connection:
        while goes_on():
            # At random, so that claims cannot fall into step with the files.
            time.sleep(random.uniform(0.5, 1.5) * CLAIM_INTERVAL_S)
            began = time.perf_counter()
            sandbox = ours.call_on(connection, "POST", "sandboxes", claim)
            times.append((time.perf_counter() - began) * 1000)
            ours.call_on(connection, "DELETE", f"sandboxes/{sandbox['id']}", None)
    return times


def claim_for(ours: Fleet, seconds: float) -> list[float]:
    end = time.monotonic() + seconds
    return claim_while(ours, lambda: time.monotonic() < end)


def claim_during(ours: Fleet, moves: list[Future[None]]) -> list[float]:
    """Only while all of them move."""
    return claim_while(ours, lambda: not any(move.done() for move in moves))


def p99(times: list[float]) -> float:
    if not times:
        raise RuntimeError("the files moved before a claim was made: raise --mib")
    return sorted(times)[math.ceil(len(times) * 0.99) - 1]


def describe(times: list[float]) -> str:
    return f"p99 {p99(times):.2f} ms, median {statistics.median(times):.2f} ms, of {len(times):,}"


def compare(ours: Fleet, files: list[File], idle_seconds: float, report: Report) -> None:
    ways = {"uploads": File.upload, "downloads": File.download}
    total_mib = sum(file.mib for file in files)
    claim_for(ours, 1)
    # Idle claims are timed before, between and after, so that both sides meet the same noise.
    idle, busy = claim_for(ours, idle_seconds), dict[str, list[float]]()
    with ProcessPoolExecutor(len(files)) as pool:
        for name, move in ways.items():
            began, moves = time.monotonic(), [pool.submit(move, file) for file in files]
            busy[name] = claim_during(ours, moves)
            for moving in moves:
                moving.result()
            report.add(f"The {name}, beside claims", f"{total_mib / (time.monotonic() - began):.0f} MiB/s")
            idle += claim_for(ours, idle_seconds)
        began = time.monotonic()
        list(pool.map(File.download, files))
        report.add("The downloads, with no claims", f"{total_mib / (time.monotonic() - began):.0f} MiB/s")
    report.add("Claims when idle", describe(idle))
    for name, times in busy.items():
        ratio = p99(times) / p99(idle)
        result, goal = f"{describe(times)}: {ratio:.2f} times", f"at most {MAX_RATIO} times"
        report.add(
            f"Claims during {len(files)} {name} of {files[0].mib} MiB", result, goal, ratio <= MAX_RATIO
        )
        report.figures[f"p99_ratio_during_{name}"] = ratio


def measure(args: argparse.Namespace, scratch: Path) -> bool:
    data, report = scratch / "fleet", Report()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(
            three_nodes(args.sandfleet, data)
            if args.three_nodes
            else fleet(args.sandfleet, data, "simulated", 1)
        )
        # Without an image, a sandbox keeps its files in three quarters of its memory.
        memory_mib = 64 if args.image else args.mib * 3 // 2 + 64
        claim = {"pool": "files", "cpu_millis": 250, "memory_mib": max(memory_mib, 512), "ttl_seconds": 7200}
        room = ["--cpu-millis", 250 * FILES, "--memory-mib", max(memory_mib, 512) * FILES]
        agents: dict[str, list[object]] = {
            PROBE_POOL: ["--driver", "simulated"],
            "files": ["--driver", "runc" if args.image else "bubblewrap", *room],
        }
        for pool, options in agents.items():
            stack.enter_context(
                ours.daemon("agent", "--id", pool, "--pool", pool, "--data", scratch / pool, *options)
            )
        wait_until("the workers to join", lambda: len(ours.held()) == 3)
        if args.image:
            ours.cli("template", "add", "base", "--image", args.image, "--disk-mib", args.mib * 2)
            claim["template"] = "base"

        def release() -> None:
            # Sandboxes outlive their agent, so it must remove them before it stops.
            ours.call("DELETE", "sandboxes?pool=files")
            wait_until("the sandboxes to go", lambda: not list(scratch.glob("files/sandboxes/*")))

        stack.callback(release)
        owner = Tenant(
            "default", ours.dev["token"], address_of(ours.url), address_of(ours.dev["nats_url"]), None
        )
        sandboxes = [ours.call("POST", "sandboxes?timeout=5m", claim)["id"] for _ in range(FILES)]
        with report.part("Claims while files move"):
            compare(
                ours, [File(owner, sandbox, args.mib) for sandbox in sandboxes], args.idle_seconds, report
            )
        return report.show()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("--three-nodes", action="store_true", help="on a NATS cluster from `sandfleet init`")
    parser.add_argument("--image", type=Path, help="a root folder: use runc, and keep the files on disk")
    parser.add_argument("--mib", type=int, default=1024, help="the size of each file (1024)")
    parser.add_argument("--idle-seconds", type=float, default=15, help="for each of three idle spells (15)")
    args = parser.parse_args()
    if args.mib < 1 or args.idle_seconds < 1:
        parser.error("--mib and --idle-seconds must be at least 1")
    return run(args.sandfleet, lambda scratch: measure(args, scratch))


if __name__ == "__main__":
    sys.exit(main())
