#!/usr/bin/env python3
"""Time starts of virtual machines against cold boots on the same worker, and also resumes and warm claims.

A boot is as the agent logs it, up to an image that is ready for a sandbox. A start is a claim, up to its 201.
Prints a Markdown table, and exits 1 if a goal is missed. Needs root, and KVM unless SANDFLEET_QEMU_ACCEL=tcg.
"""

import argparse
import os
import re
import statistics
import sys
import time
from pathlib import Path

from fleet import Fleet, one_worker
from harness import Report, program, run, wait_until

MAX_START_SHARE = 0.2
# Each size is booted once. The worker's self-test boots the default one.
SIZES_MIB = (256, 384)
STARTS = 9
RESUMES = 3
SETTINGS = ("SANDFLEET_QEMU_ACCEL", "SANDFLEET_QEMU_KERNEL")


def timed(ours: Fleet, path: str, body: object) -> float:
    began = time.monotonic()
    ours.call("POST", path, body)
    return time.monotonic() - began


def start_and_run(ours: Fleet, name: str, **claim: object) -> tuple[float, float]:
    """The seconds until it runs, and those of its first command."""
    start = timed(ours, "sandboxes?timeout=5m", {"id": name, **claim})
    command = timed(ours, f"sandboxes/{name}/exec", {"command": ["true"]})
    ours.call("DELETE", f"sandboxes/{name}")
    return start, command


def median_ms(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1000:,.0f} ms"


def measure(sandfleet: Path, scratch: Path, settings: dict[str, str], on_three_nodes: bool) -> bool:
    os.environ.update(settings)
    report = Report()
    report.add("Accelerator", settings.get("SANDFLEET_QEMU_ACCEL", "kvm"))
    with one_worker(sandfleet, scratch / "fleet", "qemu", on_three_nodes) as ours:
        for size in SIZES_MIB:
            start_and_run(ours, f"first-{size}", memory_mib=size)
        found = re.findall(r"a machine has been booted.*millis=(\d+)", ours.log())
        if not (boots := [int(millis) / 1000 for millis in found]):
            raise RuntimeError(f"the agent has logged no boot:\n{ours.log()}")
        report.add(f"A cold boot, median of {len(boots)}", median_ms(boots))

        starts, commands = zip(*(start_and_run(ours, f"start-{n}") for n in range(STARTS)), strict=True)
        share = statistics.median(starts) / statistics.median(boots)
        result = f"{median_ms(list(starts))}, {share:.1%} of a boot"
        report.add(f"A start, median of {STARTS}", result, "at most 20%", share <= MAX_START_SHARE)
        report.add("Its first command", median_ms(list(commands)))
        report.figures = {"boots": boots, "starts": starts, "first_commands": commands}

        with report.part("A resume"):
            ours.call("POST", "sandboxes", {"id": "saved"})
            resumes = []
            for _ in range(RESUMES):
                ours.call("POST", "sandboxes/saved/pause?wait=hibernated&timeout=5m", {})
                resumes.append(timed(ours, "sandboxes/saved/resume?timeout=5m", {}))
            report.add("A resume of a hibernated sandbox", median_ms(resumes))
            ours.cli("sandbox", "snapshot", "saved", "--name", "warm")
            ours.call("DELETE", "sandboxes/saved")
        with report.part("A warm claim"):
            ours.cli("template", "set", "warm", "--warm", 1)
            claims = []
            for number in range(RESUMES):
                wait_until("a warm one", lambda: ready_in(ours) == 1)
                claims.append(start_and_run(ours, f"warm-{number}", template="warm")[0])
            report.add("A warm claim", median_ms(claims))
    return report.show()


def ready_in(ours: Fleet) -> int:
    return sum(pool["ready"] for pool in ours.call("GET", "pools/default/plan")["warm"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("--three-nodes", action="store_true", help="use a cluster of three NATS nodes")
    arguments = parser.parse_args()
    settings = {name: os.environ[name] for name in SETTINGS if name in os.environ}
    return run(
        arguments.sandfleet,
        lambda scratch: measure(arguments.sandfleet, scratch, settings, arguments.three_nodes),
    )


if __name__ == "__main__":
    sys.exit(main())
