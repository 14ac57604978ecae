#!/usr/bin/env python3
"""Measure how soon a scale-out reaches `create` in the executor, on three NATS nodes from `init`."""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

from harness import Report, output, program, run, started, wait_until

SCALE_OUTS = 20
GOAL_S = 1.0
PROGRAMS = """
create = [
  "sh", "-c", 'echo "$1 $(date +%s.%N)" >>created; echo "$1 $2 booting" >>machines',
  "-", "{id}", "{group}",
]
delete = ["false", "{id}"]
list = ["cat", "machines"]
"""
POOL = "plan_interval=200ms boot_timeout=1h groups.small.cpu_millis=1000 groups.small.memory_mib=1024"


def with_variables(file: str, words: str) -> list[str]:
    return ["sh", "-c", f". {file} && exec sandfleet {words}"]


def admin(words: str) -> str:
    return output(*with_variables("cluster/admin.env", words))


def is_healthy() -> bool:
    words = with_variables("cluster/admin.env", "operator autopilot health")
    return subprocess.run(words, capture_output=True).returncode == 0


def delays(pool: str, file: str, options: str, folder: Path) -> list[float]:
    """From the time of each `PoolScaledOut` until the provider's program has started."""
    created = folder / "created"
    for name, text in ("programs.toml", PROGRAMS), ("machines", ""), ("created", ""):
        (folder / name).write_text(text)
    variables = {
        name: admin(f"token create --role {role} --pool {pool}").strip()
        for name, role in [("TOKEN", "executor"), ("SANDFLEET_JOIN_TOKEN", "join")]
    }
    words = f"executor --pool {pool} --provider command --config programs.toml --token $TOKEN {options}"
    admin(f"pool set {pool} min_machines=0 max_machines={SCALE_OUTS} {POOL}")
    with started(*with_variables(file, words), env=os.environ | variables):
        wait_until("its first report", lambda: json.loads(admin(f"pool plan {pool} --json"))["inventory_at"])
        for count in range(1, SCALE_OUTS + 1):
            # So that decisions fall anywhere between two of the executor's looks.
            time.sleep(random.random() / 2)
            admin(f"pool set {pool} min_machines={count}")
            wait_until("a machine", lambda: created.read_text().count("\n") == count)  # noqa: B023
    log = admin("events --from 0 --no-follow --type PoolScaledOut --json").splitlines()
    decided = [event["at"] for event in map(json.loads, log) if event["pool"] == pool]
    times = [float(line.split()[1]) for line in created.read_text().splitlines()]
    return [at - datetime.fromisoformat(then).timestamp() for then, at in zip(decided, times, strict=True)]


def measure(sandfleet: Path, folder: Path) -> bool:
    os.chdir(folder)
    (folder / "sandfleet").symlink_to(sandfleet)
    os.environ["PATH"] = f"{folder}:{Path(__file__).resolve().parents[2]}/.tools:{os.environ['PATH']}"
    network, report = f"127.{random.randrange(2, 255)}.{random.randrange(2, 255)}", Report()
    nodes = ",".join(f"{network}.{number}" for number in (1, 2, 3))
    hosts = json.loads(output("sandfleet", "init", "cluster", "--json", "--node", nodes))["folders"]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            stack.enter_context(
                started(f"{host}/start", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
        wait_until("a healthy cluster", is_healthy, 0.5)
        for way, file, options in ("NATS", "worker.env", ""), ("HTTP", "admin.env", "--http"):
            name = f"{SCALE_OUTS} scale-outs over {way}, from the decision to `create`"
            with report.part(name):
                taken = report.figures[way] = delays(way.lower(), f"cluster/{file}", options, folder)
                result = f"median {statistics.median(taken):.2f} s, longest {max(taken):.2f} s"
                report.add(name, result, f"each within {GOAL_S:.0f} s", max(taken) < GOAL_S)
    return report.show()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program, help="the binary")
    sandfleet = parser.parse_args().sandfleet
    return run(sandfleet, lambda folder: measure(sandfleet, folder))


if __name__ == "__main__":
    sys.exit(main())
