#!/usr/bin/env python3
"""Simulate a day of several loads beside two modelled rules, and weeks of large jobs beside fixed spares.

    scaling.py target/release/sandfleet

Prints two Markdown tables, and exits 1 if a coding day or a week misses its goal.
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
from typing import NamedTuple

from scaling_rules import Claim, PendingDriven, Threshold, run

DAY = 86400
TTLS = (900, 3600, 14400, DAY)
SIZES = ((500, 512), (1000, 2048), (2000, 4096))
COLUMNS = ("arrival", "lifetime_seconds", "ttl_seconds", "cpu_millis", "memory_mib")
LARGE_SIZES = ((4000, 16384), (8000, 16384), (8000, 32768), (12000, 49152), (16000, 32768), (32000, 65536))
LARGE_JOBS = 2000

CODING_DAYS = ("Coding day", "The same, every lease 24 h", "The same, 5 min leases, renewed")
MOST_HOURS_OF_CODING = 345
MOST_WAITED_OF_CODING = 0.001
MOST_MOVES_A_CLAIM = 0.5
MOST_OF_FIXED_SPARES = 0.98
MOST_WAITED_OF_LARGE = 0.005
MOST_SPARES = 20


class Outcome(NamedTuple):
    machine_hours: float
    lower_bound_hours: float
    waited_share: float
    claims: int
    moves: int

    def __str__(self) -> str:
        return f"{self.machine_hours:.0f} h, {self.waited_share:.2%}"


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


def large_jobs(batch_size: Callable[[random.Random], int], gap: int) -> list[Claim]:
    """A week with a daily wave. The jobs of a batch have one size, and are about `gap` seconds apart."""
    chance = random.Random(1)
    claims: list[Claim] = []
    while len(claims) < LARGE_JOBS:
        at = chance.uniform(0, 7 * DAY)
        if chance.uniform(0, 1.8) > 1 + 0.8 * math.sin(2 * math.pi * at / DAY):
            continue
        size = chance.choice(LARGE_SIZES)
        for _ in range(batch_size(chance)):
            lifetime = max(20, min(DAY, int(chance.lognormvariate(math.log(900), 1.5))))
            claims.append(Claim(int(at), lifetime, next(t for t in TTLS if t >= lifetime), *size))
            at += chance.expovariate(1 / gap)
    return sorted(claims)


def weeks() -> dict[str, list[Claim]]:
    return {
        "One at a time": large_jobs(lambda _: 1, 1),
        "Some in batches of 2 to 6": large_jobs(
            lambda chance: chance.randint(2, 6) if chance.random() < 0.15 else 1, 15
        ),
        "In sessions, minutes apart": large_jobs(lambda chance: 1 + int(chance.expovariate(0.35)), 200),
    }


def days() -> dict[str, list[Claim]]:
    coding = coding_day()
    return {
        CODING_DAYS[0]: coding,
        CODING_DAYS[1]: [claim._replace(ttl=DAY) for claim in coding],
        CODING_DAYS[2]: [claim._replace(ttl=300) for claim in coding],
        "Steady": arrivals(lambda _: 0.15, 1200),
        "Daily wave": arrivals(lambda second: 0.02 + 0.3 * math.sin(math.pi * second / DAY) ** 4, 1200),
        "A 5 min burst every 40 min": arrivals(lambda second: 0.8 if second % 2400 < 300 else 0.03, 600),
        "A 2 min spike every 2 h": arrivals(lambda second: 2.5 if second % 7200 < 120 else 0.005, 600),
        "Nearly idle": arrivals(lambda _: 0.001, 300),
    }


def simulate(program: str, claims: list[Claim], settings: str = "") -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        trace, config = Path(folder, "trace.csv"), Path(folder, "config.toml")
        with trace.open("w") as file:
            rows = ((datetime(2030, 1, 1) + timedelta(seconds=at), *rest) for at, *rest in claims)
            csv.writer(file).writerows([COLUMNS, *rows])
        config.write_text(settings)
        figures = json.loads(
            subprocess.check_output([program, "simulate", trace, "--json", "--config", config])
        )
        return Outcome(*(figures[name] for name in Outcome._fields))


def best_fixed_spares(program: str, claims: list[Claim]) -> tuple[int, Outcome]:
    """The fewest, and so the cheapest, that keep waiting within the goal with no headroom and no moves."""
    for spares in range(1, MOST_SPARES + 1):
        settings = f'[pools.default]\nspare_machines = {spares}\nheadroom_window = "0s"\nconsolidate = false'
        outcome = simulate(program, claims, settings)
        if outcome.waited_share < MOST_WAITED_OF_LARGE:
            return spares, outcome
    sys.exit(f"even {MOST_SPARES} spares leave too many claims waiting")


def compare_days(program: str) -> list[str]:
    """Prints the table, and gives the loads that miss their goal."""
    print(
        "| Load | Lower bound | sandfleet | Moves a claim | With no moves | AgentENV | cluster-autoscaler |"
    )
    print("|---|---|---|---|---|---|---|")
    misses = []
    for name, claims in days().items():
        own = simulate(program, claims)
        unmoved = simulate(program, claims, "pools.default.consolidate = false")
        rules = (run(Threshold(), claims), run(PendingDriven(), claims))
        cells = " | ".join(f"{hours:.0f} h, {waited:.2%}" for hours, waited in rules)
        moves = own.moves / own.claims
        print(
            f"| {name} | {own.lower_bound_hours:.0f} h | {own} | {moves:.2f} | {unmoved} | {cells} |",
            flush=True,
        )
        is_met = (
            own.machine_hours <= MOST_HOURS_OF_CODING
            and own.waited_share < MOST_WAITED_OF_CODING
            and moves < MOST_MOVES_A_CLAIM
        )
        if name in CODING_DAYS and not is_met:
            misses.append(
                f"{name}: the goal is {MOST_HOURS_OF_CODING} h, under {MOST_WAITED_OF_CODING:.1%} waiting "
                f"and under {MOST_MOVES_A_CLAIM} moves a claim"
            )
    return misses


def compare_weeks(program: str) -> list[str]:
    """Likewise."""
    print("| Large jobs | Lower bound | sandfleet | Moves a claim | Best fixed spares | With those | Saved |")
    print("|---|---|---|---|---|---|---|")
    misses = []
    for name, claims in weeks().items():
        own = simulate(program, claims)
        spares, fixed = best_fixed_spares(program, claims)
        ratio = own.machine_hours / fixed.machine_hours
        cells = f"{own} | {own.moves / own.claims:.2f} | {spares} | {fixed} | {1 - ratio:.1%}"
        print(f"| {name} | {own.lower_bound_hours:.0f} h | {cells} |", flush=True)
        if ratio > MOST_OF_FIXED_SPARES or own.waited_share >= MOST_WAITED_OF_LARGE:
            misses.append(
                f"{name}: the goal is to save {1 - MOST_OF_FIXED_SPARES:.0%}, "
                f"with under {MOST_WAITED_OF_LARGE:.1%} waiting"
            )
    return misses


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    misses = compare_days(sys.argv[1])
    print()
    misses += compare_weeks(sys.argv[1])
    if misses:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()
