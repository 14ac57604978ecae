"""Run clusters through seeded schedules of real faults. It needs root. `make chaos` runs it.

Each run has namespaces of its own, so it reaches no network, and leaves no process or mount behind.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import Lab, run_isolated

from . import faults, trial
from .machines import delegate_own_cgroup


def run_seed(seed: int, sandfleet: Path, kinds: list[str], cgroup: Path | None) -> tuple[bool, Counter[str]]:
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix=f"sandfleet-chaos-{seed}-"))
    again = [sys.executable, "-m", "chaos", f"--sandfleet={sandfleet}", f"--seed={seed}"]
    again += [f"--inside={folder}", *(f"--fault={kind}" for kind in kinds)]
    with (folder / "run.txt").open("w") as output:
        has_passed = run_isolated(again, cgroup, stdout=output, stderr=output)
    report = folder / trial.REPORT
    found = json.loads(report.read_text()) if report.exists() else {"counts": {}, "problems": []}
    schedule = ", ".join(step.kind for track in faults.schedule(seed, kinds) for step in track)
    lines = [
        f"seed {seed}: {'ok' if has_passed else 'FAILED'} in {time.monotonic() - began:.0f} s: {schedule}"
    ]
    if has_passed:
        shutil.rmtree(folder)
    else:
        lines += found["problems"] or (folder / "run.txt").read_text().splitlines()[-1:]
        only = f" FAULTS='{' '.join(kinds)}'" if kinds else ""
        lines.append(f"Its logs are in {folder}. To repeat it: make chaos RUNS=1 SEED={seed}{only}")
    print("\n    ".join(lines), flush=True)
    return has_passed, Counter(found["counts"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--sandfleet", type=Path, required=True, help="the binary")
    parser.add_argument("--runs", type=int, default=20, help="how many, each with the next seed (20)")
    parser.add_argument("--jobs", type=int, default=1, help="how many run side by side")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="that of the first run")
    parser.add_argument("--fault", action="append", default=[], choices=faults.KINDS, help="only these")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it makes network namespaces and mounts: run it as root")
    if not os.access(options.sandfleet, os.X_OK):
        parser.error(f"{options.sandfleet} is not a program: build it first")
    if min(options.runs, options.jobs) < 1:
        parser.error("--runs and --jobs must be at least 1")
    sandfleet = options.sandfleet.resolve()
    try:
        cgroup = delegate_own_cgroup()
    except OSError as error:
        parser.error(f"{error}: give it a cgroup of its own, as `systemd-run --scope -p Delegate=yes` does")
    if options.inside:
        with Lab(options.inside, sandfleet, options.inside) as lab:
            return 0 if trial.passes(lab, options.seed, faults.schedule(options.seed, options.fault)) else 1

    seeds = range(options.seed, options.seed + options.runs)
    pool = ThreadPoolExecutor(options.jobs)
    try:
        outcomes = list(pool.map(lambda seed: run_seed(seed, sandfleet, options.fault, cgroup), seeds))
    finally:
        pool.shutdown(cancel_futures=True)
    counts = sum((counts for _, counts in outcomes), Counter[str]())
    print("\nFaults:", ", ".join(f"{counts[kind]} {kind}" for kind in faults.KINDS))
    print(
        "Seen:", ", ".join(f"{n:,} {what}" for what, n in sorted(counts.items()) if what not in faults.KINDS)
    )
    failed = [seed for seed, (has_passed, _) in zip(seeds, outcomes, strict=True) if not has_passed]
    print(
        f"{len(seeds) - len(failed)} of {len(seeds)} runs passed" + (f". Failed: {failed}" if failed else "")
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
