#!/usr/bin/env python3
"""Time the wake-ups of ten times as many sessions as a worker has room for, each working 5% of the time.

A session holds random bytes in memory, and pauses itself when it is idle. A wake-up is the delay that its
next command sees. Prints a Markdown table, and exits 1 if a goal is missed. Needs root, and runc with CRIU,
or runsc.
"""

import argparse
import contextlib
import math
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleet import Fleet, fleet, warnings
from harness import Report, program, run, say, wait_until

OVERSUBSCRIPTION = 10
WORKING_SHARE = 0.05
MAX_WAKE_UP_S = 5.0
IDLE_PAUSE_S = 1
# At each signal it changes a twentieth of its pages, and tells a secret and how often it was asked.
SESSION = """
import os, random, signal, sys
memory = bytearray(int(sys.argv[1]) << 20)
for start in range(0, len(memory), 1 << 20):
    memory[start:start + (1 << 20)] = os.urandom(1 << 20)
secret, asked = os.urandom(8).hex(), 0
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with open("pid", "w") as file:
    print(os.getpid(), file=file)
while True:
    signal.sigwait([signal.SIGUSR1])
    asked += 1
    for page in random.sample(range(len(memory) >> 12), (len(memory) >> 12) // 20):
        memory[page << 12:(page + 1) << 12] = os.urandom(4096)
    with open("told", "w") as file:
        print(secret, asked, file=file)
"""
WORK = """until [ -s pid ]; do sleep 0.05; done; kill -USR1 $(cat pid); sleep {seconds}
until [ -s told ]; do sleep 0.05; done; cat told; rm told"""


class Session:
    def __init__(self, ours: Fleet, name: str, mib: int) -> None:
        self.ours, self.name = ours, name
        claim = {
            "id": name,
            "cpu_millis": 250,
            "memory_mib": mib + 192,
            "ttl_seconds": 3600,
            "idle_pause_seconds": IDLE_PAUSE_S,
            "command": ["python3", "-IS", "-c", SESSION, str(mib)],
        }
        ours.call("POST", "sandboxes?timeout=120s", claim)
        self.secret = self.shell(WORK.format(seconds=0)).split()[0]
        self.asked = 1

    def shell(self, script: str) -> str:
        answer = self.ours.call("POST", f"sandboxes/{self.name}/exec", {"command": ["sh", "-c", script]})
        return str(answer["stdout"])

    def work(self, seconds: float) -> float:
        """Gives how long the first command took."""
        began = time.monotonic()
        self.shell("true")
        wake_up = time.monotonic() - began
        self.asked += 1
        if self.shell(WORK.format(seconds=seconds)).split() != [self.secret, str(self.asked)]:
            raise RuntimeError(f"{self.name} has lost its memory")
        return wake_up


def drive(session: Session, place: float, args: argparse.Namespace, origin: float) -> list[float]:
    """Sessions are spread over the period, and each turn is late at random, by up to its length."""
    period = args.work_seconds / WORKING_SHARE
    chance = random.Random(session.name)
    wake_ups = []
    for turn in range(args.turns):
        due = origin + (turn + place) * period + chance.uniform(0, args.work_seconds)
        time.sleep(max(0.0, due - time.monotonic()))
        wake_ups.append(session.work(args.work_seconds))
    return wake_ups


def measure_driver(args: argparse.Namespace, driver: str, scratch: Path, report: Report) -> None:
    count = args.room * OVERSUBSCRIPTION
    agent = [
        "agent",
        "--id",
        "w1",
        "--driver",
        driver,
        "--slots",
        args.room,
        "--data",
        scratch / f"{driver}-w1",
    ]
    with fleet(args.sandfleet, scratch / driver, driver, 0) as ours, ours.daemon(*agent):
        try:
            wait_until("the worker to join", lambda: "w1" in ours.held())
            with ThreadPoolExecutor(2) as pool:
                sessions = list(pool.map(lambda number: Session(ours, f"s{number}", args.mib), range(count)))
            wait_until(
                "every session to be saved",
                lambda: all(of["status"]["saved"] for of in ours.call("GET", "sandboxes")["items"]),
                0.5,
            )
            first_event, origin = ours.index(), time.monotonic()
            with ThreadPoolExecutor(count) as pool:
                runs = pool.map(lambda at: drive(sessions[at], at / count, args, origin), range(count))
                wake_ups = sorted(wake_up for wake_ups in runs for wake_up in wake_ups)
            restores = len(ours.events(first_event, "SandboxWoken"))
        finally:
            for line in warnings(ours):
                say(line)
            # Sandboxes outlive their agent, so it must remove them before it stops.
            with contextlib.suppress(OSError, RuntimeError):
                ours.call("DELETE", "sandboxes?tenant=default")
                wait_until("the sandboxes to go", lambda: not any(scratch.glob(f"{driver}-w1/sandboxes/*")))
    p99 = wake_ups[math.ceil(0.99 * len(wake_ups)) - 1]
    median = statistics.median(wake_ups)
    report.figures[driver] = {"wake_ups": wake_ups, "restores": restores}
    report.add(
        f"{driver}: {count} sessions of {args.mib} MiB in room for {args.room}, wake-up at p99",
        f"{p99:.2f} s (median {median:.2f} s; {restores} of {len(wake_ups)} were restores)",
        f"under {MAX_WAKE_UP_S:.0f} s",
        p99 < MAX_WAKE_UP_S,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("--driver", choices=["runc", "runsc"], action="append")
    parser.add_argument("--room", type=int, default=4, help="how many sandboxes the worker holds")
    parser.add_argument("--mib", type=int, default=64, help="how many random bytes each session holds")
    parser.add_argument("--work-seconds", type=float, default=5.0, help="the length of one turn of work")
    parser.add_argument("--turns", type=int, default=3, help="for each session")
    args = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it needs root")

    def measure(scratch: Path) -> bool:
        report = Report()
        for driver in args.driver or ["runc", "runsc"]:
            with report.part(driver):
                measure_driver(args, driver, scratch, report)
        return report.show()

    return run(args.sandfleet, measure)


if __name__ == "__main__":
    sys.exit(main())
