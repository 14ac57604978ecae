#!/usr/bin/env python3
"""Simulate a day of several loads, beside two modelled rules, and print a Markdown table.

    scaling.py target/release/sandfleet

Exits 1 if the coding day misses its goal.
"""

import csv
import json
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

from scaling_rules import Claim, PendingDriven, Threshold, run

DAY = 86400
TTLS = (900, 3600, 14400, DAY)
SIZES = ((500, 512), (1000, 2048), (2000, 4096))
COLUMNS = ("arrival", "lifetime_seconds", "ttl_seconds", "cpu_millis", "memory_mib")
MOST_HOURS, MOST_WAITED = 460, 0.005


def coding_day() -> list[Claim]:
    with (Path(__file__).parent.parent / "traces" / "coding-day.csv").open() as file:
        _, *rows = csv.reader(file)
    start = datetime.fromisoformat(rows[0][0])
    return [Claim((datetime.fromisoformat(at) - start).seconds, *map(int, rest)) for at, *rest in rows]


def arrivals(rate: Callable[[int], float], median_lifetime: int) -> list[Claim]:
    """Poisson arrivals at `rate` a second, with log-normal lifetimes and the next ttl above each."""
    chance, claims = random.Random(1), []
    for second in range(DAY):
        left = rate(second)
        while (left := left - chance.expovariate(1)) > 0:
            lifetime = max(10, min(DAY, int(chance.lognormvariate(math.log(median_lifetime), 1))))
            claims.append(
                Claim(second, lifetime, next(t for t in TTLS if t >= lifetime), *chance.choice(SIZES))
            )
    return [claim._replace(at=claim.at - claims[0].at) for claim in claims]


def loads() -> dict[str, list[Claim]]:
    coding = coding_day()
    return {
        "Coding day": coding,
        "The same, every lease 24 h": [claim._replace(ttl=DAY) for claim in coding],
        "The same, 5 min leases, renewed": [claim._replace(ttl=300) for claim in coding],
        "Steady": arrivals(lambda _: 0.15, 1200),
        "Daily wave": arrivals(lambda second: 0.02 + 0.3 * math.sin(math.pi * second / DAY) ** 4, 1200),
        "A 5 min burst every 40 min": arrivals(lambda second: 0.8 if second % 2400 < 300 else 0.03, 600),
        "A 2 min spike every 2 h": arrivals(lambda second: 2.5 if second % 7200 < 120 else 0.005, 600),
        "Nearly idle": arrivals(lambda _: 0.001, 300),
    }


def simulate(program: str, claims: list[Claim]) -> list[dict[str, float]]:
    """With the defaults, and then with binpack."""
    with tempfile.TemporaryDirectory() as folder:
        trace, binpack = Path(folder, "trace.csv"), Path(folder, "binpack.toml")
        with trace.open("w") as file:
            rows = ((datetime(2030, 1, 1) + timedelta(seconds=at), *rest) for at, *rest in claims)
            csv.writer(file).writerows([COLUMNS, *rows])
        binpack.write_text('scheduler.algorithm = "binpack"')
        command = [
            program,
            "simulate",
            str(trace),
            "--json",
            "--config",
            "defaults",
            "--config",
            str(binpack),
        ]
        return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print("| Load | Lower bound | sandfleet | With `binpack` | AgentENV's rule | cluster-autoscaler's rule |")
    print("|---|---|---|---|---|---|")
    by_load = {}
    for name, claims in loads().items():
        outcomes = simulate(sys.argv[1], claims)
        results = [(outcome["machine_hours"], outcome["waited_share"]) for outcome in outcomes]
        by_load[name] = results + [run(Threshold(), claims), run(PendingDriven(), claims)]
        cells = " | ".join(f"{hours:.0f} h, {waited:.2%}" for hours, waited in by_load[name])
        print(f"| {name} | {outcomes[0]['lower_bound_hours']:.0f} h | {cells} |", flush=True)
    hours, waited = by_load["Coding day"][0]
    if hours > MOST_HOURS or waited > MOST_WAITED:
        sys.exit(f"the coding day misses its goal of {MOST_HOURS} hours with {MOST_WAITED:.1%} waiting")


if __name__ == "__main__":
    main()
