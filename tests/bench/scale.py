#!/usr/bin/env python3
"""Measure 10,000 simulated workers with a million sandboxes, with default settings and fsync on.

Prints a Markdown table and a line of JSON. Exits 1 if a goal is missed.
"""

import argparse
import collections
import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fleet import Fleet, fleet, warnings
from harness import Report, memory_mib, program, run, say, wait_until
from overload import overload

PARTS = ("size", "restart", "failover", "expiry", "hibernated", "overload")
WORKERS = 10_000
SANDBOXES_PER_WORKER = 100
# A simulated worker has room for 128 of these.
CLAIM = {"cpu_millis": 250, "ttl_seconds": 86400}
MOST_MIB = 3072
MOST_MIB_HIBERNATED = 1024
# Runs differ by about this much.
NOISE = 0.1
# Longer than heartbeats.not_ready_after, so that a new leader's first verdicts are in the log.
WATCH_S = 18
HARM = ("SandboxEnded", "SandboxCrashed", "SandboxRequeued", "WorkerNotReady", "WorkerLost")
CLAIMS_MEANWHILE_PER_S = 5000


def words(memory: dict[str, int]) -> str:
    return ", ".join(f"{name} {mib:,} MiB" for name, mib in memory.items())


class Scale:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.report = args, scratch, Report()
        self.workers = round(WORKERS * args.size)

    @contextlib.contextmanager
    def fleet(self, name: str, workers: int) -> Iterator[Fleet]:
        say(f"{name}: starting {workers:,} simulated workers")
        with fleet(self.args.sandfleet, self.scratch / name, "simulated", workers) as ours:
            try:
                yield ours
            finally:
                self.report.figures[f"{name}_warnings"] = warnings(ours)

    @contextlib.contextmanager
    def full_fleet(self, name: str, workers: int) -> Iterator[Fleet]:
        with self.fleet(name, workers) as ours:
            count = workers * SANDBOXES_PER_WORKER
            load = ["--over", "nats", "--keep", "--rounds", 10, "--sandboxes", count // 10]
            self.report.figures[f"{name}_fill"] = fill = ours.bench(*load, **CLAIM)
            if (held := sum(ours.held().values())) != count:
                raise RuntimeError(f"{count} sandboxes were placed, but the ready workers hold {held}")
            rates = (
                f"{fill['placed_per_s']:,} a second, and {fill['slowest_round_per_s']:,} in the slowest tenth"
            )
            self.report.add(f"Placing {count:,} sandboxes on {workers:,} workers, over NATS", rates)
            yield ours

    def claim_rate(self, ours: Fleet) -> Any:
        """The same load at both sizes. Each round takes most of the room that the smaller has left."""
        return ours.bench("--rounds", 8, "--sandboxes", self.workers * 5 // 2, **CLAIM)

    def size(self, ours: Fleet) -> None:
        self.report.figures["full_rate"] = full = self.claim_rate(ours)
        now, peak = ours.memory(), ours.memory("VmHWM")
        self.report.figures |= {"memory_mib": now, "peak_mib": peak}
        self.report.add("Memory at that size", words(now), "server under 3 GiB", now["server"] < MOST_MIB)
        self.report.add("Its peak", words(peak), "server under 3 GiB", peak["server"] < MOST_MIB)
        rate, tenth = full["placed_per_s"], self.report.figures["tenth_rate"]["placed_per_s"]
        result = f"{rate / tenth:.0%}: {rate:,} a second, against {tenth:,}"
        self.report.add(
            "Claim rate over HTTP, to that at a tenth", result, "at least 70%", rate >= 0.7 * tenth
        )

    def outage(self, ours: Fleet, name: str, victim: int, leader: Callable[[], int]) -> float:
        """Seconds from the kill until a claim is placed. Then it checks that nothing was harmed."""
        index, expected = ours.index(), ours.held()

        def is_placed() -> bool:
            # Its id makes it safe to repeat, so a request that went to the dead leader is not waited for.
            with contextlib.suppress(OSError, RuntimeError), contextlib.closing(ours.connect(0.5)) as link:
                probe = ours.call_on(link, "POST", "sandboxes?wait=placed", {"id": name, **CLAIM})
                return bool(probe["status"]["worker"])
            return False

        began = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        wait_until("a claim to be placed", is_placed, pause=0.02)
        seconds = time.monotonic() - began
        time.sleep(WATCH_S)
        expected[ours.call("GET", f"sandboxes/{name}")["status"]["worker"]] += 1
        held, harm = ours.held(), collections.Counter(event["type"] for event in ours.events(index, *HARM))
        peak = round(memory_mib(leader(), "VmHWM"))
        self.report.figures[name] = {"seconds": seconds, "peak_mib": peak, "harm": harm}
        result = f"{sum(held.values()):,} sandboxes on {len(held):,} ready workers"
        result += "".join(f", {count:,} {kind}" for kind, count in harm.items())
        is_whole = held == expected and len(held) == self.workers and not harm
        self.report.add(f"{WATCH_S} s after the {name}", result, "none lost, ended or not ready", is_whole)
        self.report.add("The new leader's peak", f"{peak:,} MiB", "under 3 GiB", peak < MOST_MIB)
        return seconds

    def restart(self, ours: Fleet) -> None:
        """`dev` starts the server again, 0.1 s after it dies."""
        index, said, pid = ours.index(), len(ours.log()), ours.dev["server_pid"]
        seconds = self.outage(ours, "restart", pid, lambda: ours.dev["server_pid"])
        snapshot = re.search(r"going on from snapshot.* index=(\d+)", ours.log()[said:])
        replayed = index - int(snapshot[1]) if snapshot else index
        self.report.figures["restart"] |= {"from_snapshot": bool(snapshot), "events_replayed": replayed}
        result = f"{seconds:.1f} s, from {'a snapshot and' if snapshot else 'a log of'} {replayed:,} events"
        self.report.add("Restart: `kill -9`, until a claim is placed", result, "within 10 s", seconds <= 10)

    def failover(self, ours: Fleet) -> None:
        index, pid = ours.index(), ours.dev["server_pid"]
        with ours.daemon("server", "--name", "standby", "--listen", "127.0.0.1:0") as (standby, up):
            ours.url = f"http://{up['listen']}"

            def has_caught_up() -> bool:
                with contextlib.suppress(RuntimeError):
                    return bool(ours.call("GET", "status?stale")["index"] >= index)
                return False

            wait_until("the standby to catch up", has_caught_up, pause=0.2)
            if ours.call("GET", "status?stale")["is_leader"]:
                raise RuntimeError("the standby took over before the leader was killed")
            # Or else `dev` would start the dead server again, on the cores that the standby needs.
            ours.process.send_signal(signal.SIGSTOP)
            try:
                seconds = self.outage(ours, "failover", pid, lambda: standby.pid)
            finally:
                ours.process.send_signal(signal.SIGCONT)
        result = f"{seconds:.1f} s"
        self.report.add("Failover: `kill -9`, until a claim is placed", result, "within 5 s", seconds <= 5)

    def expiry(self, ours: Fleet) -> None:
        count, index = self.workers * 10, ours.index()
        deadline = round(time.time() + self.args.expiry_after)
        ending = {"cpu_millis": 250, "shutdown_time": datetime.fromtimestamp(deadline, UTC).isoformat()}
        ours.bench("--over", "nats", "--keep", "--rounds", 1, "--sandboxes", count, **ending)
        if time.time() > deadline - 2:
            raise RuntimeError("the leases were granted too late: raise --expiry-after")
        time.sleep(deadline - 2 - time.time())
        # From 2 s before the deadline until 6 s after.
        rate = round(CLAIMS_MEANWHILE_PER_S * self.args.size)
        meanwhile = ours.bench("--keep", "--rounds", 1, "--rate", rate, "--sandboxes", 8 * rate, **CLAIM)
        ended = ours.events(index, "SandboxEnded")
        delays = [
            datetime.fromisoformat(event["at"]).timestamp() - deadline
            for event in ended
            if event["reason"] == "expired"
        ]
        first, last = min(delays, default=0), max(delays, default=0)
        self.report.figures["expiry"] = {"reaped": len(delays), "last_s": last, "meanwhile": meanwhile}
        result = f"{len(delays):,} reaped, from {first:.2f} to {last:.2f} s after it"
        is_met = len(delays) == len(ended) == count and 0 <= first and last <= 5
        self.report.add(f"{count:,} leases with one deadline", result, "all within 5 s", is_met)
        placed, p99, slowest = (meanwhile[key] for key in ("placed", "loaded_p99_ms", "loaded_max_ms"))
        result = f"{placed:,} of {8 * rate:,} placed, p99 {p99:g} ms, slowest {slowest:g} ms"
        # The last few may still be unsent when the time is up.
        is_met = placed == meanwhile["offered"]["sent"] >= 0.99 * 8 * rate and slowest < 1000
        self.report.add(f"{rate:,} claims a second meanwhile", result, "each placed within 1 s", is_met)

    def hibernated(self, ours: Fleet) -> None:
        """Each sandbox pauses at its deadline, and hibernates by itself."""
        count = self.workers * SANDBOXES_PER_WORKER

        def rate() -> float:
            return float(ours.bench("--rounds", 8, "--sandboxes", count // 40, **CLAIM)["placed_per_s"])

        ours.call("PUT", "tenants/default", {})
        before = rate()
        # A lease must outlast its round.
        brief = CLAIM | {"ttl_seconds": 30, "on_deadline": "pause"}
        for _ in range(20):
            wait_until("room for a round", lambda: sum(ours.held().values()) <= count // 2, pause=1)
            ours.bench("--over", "nats", "--keep", "--rounds", 1, "--sandboxes", count // 20, **brief)
        wait_until("every sandbox to hibernate", lambda: not any(ours.held().values()), pause=2)
        usage = ours.call("GET", "tenants/default")["usage"]
        if (usage["sandboxes"], usage["memory_mib"]) != (count, 0):
            raise RuntimeError(f"{count} sandboxes were to hibernate, but their tenant uses {usage}")
        mib, peak, after = ours.memory()["server"], ours.memory("VmHWM")["server"], rate()
        self.report.figures["hibernated"] = {"mib": mib, "peak_mib": peak, "rates": [before, after]}
        result, is_met = f"{mib:,} MiB, after a peak of {peak:,}", mib < MOST_MIB_HIBERNATED
        self.report.add(f"The server with {count:,} hibernated sandboxes", result, "under 1 GiB", is_met)
        result = f"{after / before:.0%}: {after:,.0f} a second, against {before:,.0f}"
        is_met = after >= (1 - NOISE) * before
        self.report.add("Claim rate over HTTP, to that with none", result, "no slower, within 10%", is_met)

    def measure(self) -> bool:
        parts, report = self.args.only or PARTS, self.report
        on_the_full_fleet = [
            part for part in (self.size, self.restart, self.failover) if part.__name__ in parts
        ]
        with report.part("The full fleet"):
            if "size" in parts:
                with self.full_fleet("tenth", self.workers // 10) as ours:
                    report.figures["tenth_rate"] = self.claim_rate(ours)
            if on_the_full_fleet:
                with self.full_fleet("full", self.workers) as ours:
                    for part in on_the_full_fleet:
                        with report.part(part.__name__.title()):
                            part(ours)
        if "expiry" in parts:
            with report.part("Expiry"), self.fleet("expiry", self.workers) as ours:
                self.expiry(ours)
        if "hibernated" in parts:
            with report.part("Hibernation"), self.fleet("hibernated", self.workers // 2) as ours:
                self.hibernated(ours)
        # Fewer workers would fill up, and a full fleet refuses claims for another reason.
        size = max(self.args.size, 0.1)
        for over in ("http", "nats") if "overload" in parts else ():
            with report.part(f"Overload over {over}"), self.fleet(over, round(WORKERS * size)) as ours:
                overload(ours, over, size, report, CLAIM)
        return report.show()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("--only", choices=PARTS, action="append", help="this part, and may be repeated")
    parser.add_argument("--size", type=float, default=1, help="a share of the full size, from 0.01 to 1")
    parser.add_argument(
        "--expiry-after", type=int, default=15, metavar="SECONDS", help="the time to grant the leases (15)"
    )
    args = parser.parse_args()
    if not 0.01 <= args.size <= 1:
        parser.error("--size must be from 0.01 to 1")
    if args.expiry_after < 3:
        parser.error("--expiry-after must be at least 3")
    return run(args.sandfleet, lambda scratch: Scale(args, scratch).measure())


if __name__ == "__main__":
    sys.exit(main())
