#!/usr/bin/env python3
"""Simulate a day of several loads beside two modelled rules, and weeks of large jobs beside fixed spares.

Prints two Markdown tables. Exits 1 if a coding day, a reference week or the sum of all weeks misses its goal.
"""

import argparse
import csv
import json
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from scaling_rules import Claim, PendingDriven, Threshold, run
from scaling_weeks import DAY, SHAPES, TTLS, WEEK, week

SIZES = ((500, 512), (1000, 2048), (2000, 4096))
COLUMNS = ("arrival", "lifetime_seconds", "ttl_seconds", "cpu_millis", "memory_mib")

CODING_DAY = Path(__file__).parent.parent / "traces" / "coding-day.csv"
CODING_DAYS = ("coding-day", "coding-day, every lease 24 h", "coding-day, 5 min leases, renewed")
MOST_HOURS_OF_CODING = 345
MOST_WAITED_OF_CODING = 0.001
MOST_MOVES_A_CLAIM = 0.5
MOST_OF_FIXED_SPARES = 0.98
MOST_WAITED_OF_LARGE = 0.005
MOST_SPARES = 20
# The first week of each of these must meet the goal by itself.
REFERENCE_SHAPES = ("One at a time", "Some in batches of 2 to 6", "In sessions, minutes apart")


class Outcome(NamedTuple):
    machine_hours: float
    lower_bound_hours: float
    waited_share: float
    claims: int
    moves: int

    def __str__(self) -> str:
        return f"{self.machine_hours:.0f} h, {self.waited_share:.2%}"


def read(trace: Path) -> list[Claim]:
    with trace.open() as file:
        _, *rows = csv.reader(file)
    start = datetime.fromisoformat(rows[0][0])
    return [
        Claim(int((datetime.fromisoformat(at) - start).total_seconds()), *map(int, rest))
        for at, *rest in rows
    ]


def variants(trace: Path) -> dict[str, list[Claim]]:
    claims = read(trace)
    return {
        trace.stem: claims,
        f"{trace.stem}, every lease 24 h": [claim._replace(ttl=DAY) for claim in claims],
        f"{trace.stem}, 5 min leases, renewed": [claim._replace(ttl=300) for claim in claims],
        f"{trace.stem}, at double speed": [claim._replace(at=claim.at // 2) for claim in claims],
    }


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


def days(traces: list[Path]) -> dict[str, list[Claim]]:
    return {
        **{name: claims for trace in (CODING_DAY, *traces) for name, claims in variants(trace).items()},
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


def best_fixed_spares(program: str, claims: list[Claim], guess: int) -> tuple[int, Outcome]:
    """The fewest, and so the cheapest, that keep waiting within the goal with no headroom and no moves."""

    @cache
    def with_spares(spares: int) -> Outcome:
        settings = f'[pools.default]\nspare_machines = {spares}\nheadroom_window = "0s"\nconsolidate = false'
        return simulate(program, claims, settings)

    spares = guess
    while with_spares(spares).waited_share >= MOST_WAITED_OF_LARGE:
        spares += 1
        if spares > MOST_SPARES:
            sys.exit(f"even {MOST_SPARES} spares leave too many claims waiting")
    while spares > 0 and with_spares(spares - 1).waited_share < MOST_WAITED_OF_LARGE:
        spares -= 1
    return spares, with_spares(spares)


def total(outcomes: list[Outcome]) -> Outcome:
    claims = sum(outcome.claims for outcome in outcomes)
    return Outcome(
        sum(outcome.machine_hours for outcome in outcomes),
        sum(outcome.lower_bound_hours for outcome in outcomes),
        sum(outcome.waited_share * outcome.claims for outcome in outcomes) / claims,
        claims,
        sum(outcome.moves for outcome in outcomes),
    )


def compare_days(program: str, traces: list[Path]) -> list[str]:
    """Prints the table, and gives the loads that miss their goal."""
    print(
        "| Load | Lower bound | sandfleet | Moves a claim | With no moves | AgentENV | cluster-autoscaler |"
    )
    print("|---|---|---|---|---|---|---|")
    misses = []
    for name, claims in days(traces).items():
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


def print_week(name: str, own: Outcome, spares: str, fixed: Outcome) -> bool:
    """Says whether the goal is met."""
    ratio = own.machine_hours / fixed.machine_hours
    is_met = ratio <= MOST_OF_FIXED_SPARES and own.waited_share < MOST_WAITED_OF_LARGE
    cells = f"{own} | {own.moves / own.claims:.2f} | {spares} | {fixed} | {1 - ratio:.1%}"
    print(f"| {name} | {own.lower_bound_hours:.0f} h | {cells} | {'yes' if is_met else 'no'} |", flush=True)
    return is_met


def compare_weeks(program: str, seeds: int) -> list[str]:
    """Prints the table, and gives the rows that must meet the goal and do not."""
    print("| Large jobs | Lower bound | sandfleet | Moves a claim | Best spares | With those | Saved | Met |")
    print("|---|---|---|---|---|---|---|---|")
    misses, all_own, all_fixed = [], [], []
    for shape, seed in product(SHAPES, range(1, seeds + 1)):
        claims, name = week(shape, seed), f"{shape}, week {seed}"
        own = simulate(program, claims)
        idle_machines = (own.machine_hours - own.lower_bound_hours) * 3600 / WEEK
        spares, fixed = best_fixed_spares(program, claims, max(1, int(idle_machines - 0.5)))
        if not print_week(name, own, str(spares), fixed) and seed == 1 and shape in REFERENCE_SHAPES:
            misses.append(name)
        all_own.append(own)
        all_fixed.append(fixed)
    if not print_week("All weeks", total(all_own), "", total(all_fixed)):
        misses.append("All weeks")
    goal = (
        f"the goal is to save {1 - MOST_OF_FIXED_SPARES:.0%}, with under {MOST_WAITED_OF_LARGE:.1%} waiting"
    )
    return [f"{name}: {goal}" for name in misses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="such as target/release/sandfleet")
    parser.add_argument(
        "traces", nargs="*", type=Path, help="further days, with the columns of the coding day"
    )
    parser.add_argument(
        "--weeks", type=int, default=2, choices=range(1, 101), metavar="N", help="of each shape"
    )
    options = parser.parse_args()
    misses = compare_days(options.program, options.traces)
    print()
    misses += compare_weeks(options.program, options.weeks)
    if misses:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()
