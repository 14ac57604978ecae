#!/usr/bin/env python3
"""Measure sandfleet, Nomad, Kubernetes and the bare bus one after another, and compare ratios with the goals.

Prints two Markdown tables and a line of JSON. Exits 1 if a goal is missed, and 2 if a measurement fails.
Needs h2load, bwrap, and what peers.py needs: root, and a Python with aiohttp and msgpack.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chart
from fleet import fleet
from harness import Report, output, program, run, say, table, wait_until

PEERS = ("nomad", "kubernetes")
HTTP, NATS, BARE = "sandfleet over HTTP", "sandfleet over NATS", "The bare bus"
# Without it, NATS's clients share one connection, as those of one program do.
APART = ", a connection each"
SANDBOXES_PER_WORKER = 64
PEER_LONE_CLAIMS = 51  # peers.py leaves these placed, so they take room from its load
BARE_START = (
    "bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64"
    " --symlink usr/bin /bin --proc /proc --dev /dev true"
).split()


def h2load_rate(args: argparse.Namespace, scratch: Path) -> float:
    """Placements a second, by a client and a clock that share no code with sandfleet."""
    body = scratch / "claim.json"
    body.write_text("{}")
    with fleet(args.sandfleet, scratch / "simulated", "simulated", args.workers) as ours:
        # h2load refuses more connections than requests.
        load = ["-n", args.sandboxes, "-c", min(args.clients, args.sandboxes), "-d", body]
        headers = [
            "-H",
            f"Authorization: {ours.headers['Authorization']}",
            "-H",
            "Content-Type: application/json",
        ]
        report = output("h2load", "--h1", *load, *headers, f"{ours.url}/v1/sandboxes?wait=placed")
        placed = sum(ours.held().values())
    rate = re.search(r"finished in \S+, ([\d.]+) req/s", report)
    if not rate or f"status codes: {args.sandboxes} 2xx," not in report:
        raise RuntimeError(f"not every answer was 2xx:\n{report}")
    # A claim that is still queued gets 202, so the answers alone do not prove placement.
    if placed != args.sandboxes:
        raise RuntimeError(f"{args.sandboxes} claims were answered, but the workers hold {placed}")
    return float(rate[1])


def time_ms(command: list[str]) -> float:
    time.sleep(0.02)  # so that the last command's clean-up is not charged to this one
    began = time.perf_counter()
    # No timeout: with one, Python polls for the exit, which adds to the time.
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - began) * 1000


def start_medians(args: argparse.Namespace, scratch: Path) -> tuple[float, float]:
    """Milliseconds for `sandfleet run -- true` and for a bare start, interleaved to share any noise."""
    data, ours = scratch / "bubblewrap", [str(args.sandfleet), "run", "--", "true"]
    with fleet(args.sandfleet, data, "bubblewrap", 1):
        try:
            pairs = [(time_ms(ours), time_ms(BARE_START)) for _ in range(args.starts)]
        finally:
            # Sandboxes outlive their agent, so it must remove them before it stops.
            wait_until("the sandboxes to go", lambda: not any(data.glob("agents/w1/sandboxes/*")))
    return statistics.median(ours for ours, _ in pairs), statistics.median(bare for _, bare in pairs)


def measure_systems(args: argparse.Namespace) -> dict[str, Any]:
    size = ["--workers", args.workers, "--clients", args.clients, "--sandboxes"]
    peer = [
        sys.executable,
        Path(__file__).with_name("peers.py"),
        "--bin",
        args.peers,
        *size,
        args.peer_sandboxes,
    ]
    bench = [args.sandfleet, "bench", "--json", *size, args.sandboxes, "--over"]
    commands = {name.title(): [*peer, name] for name in PEERS} | {HTTP: [*bench, "http"]}
    for suffix, connections in ("", 1), (APART, args.clients):
        commands[NATS + suffix] = [*bench, "nats", "--connections", connections]
        commands[BARE + suffix] = [*bench, "bare-bus", "--connections", connections]
    systems = {}
    for name, command in commands.items():
        say(name)
        systems[name] = json.loads(output(*command))
    return systems


def judge(systems: dict[str, Any], h2load: float, start: float) -> Report:
    def ratio(name: str, key: str, others: list[str], better: Callable[[list[float]], float]) -> float:
        return float(systems[name][key] / better([systems[other][key] for other in others]))

    # The better peer is chosen for each figure, so that each goal is as hard as it can be.
    report, peers = Report(), [name.title() for name in PEERS]
    rate = ratio(HTTP, "placed_per_s", peers, max)
    by_h2load = rate * h2load / systems[HTTP]["placed_per_s"]
    for name, times in ("over HTTP", rate), ("by h2load", by_h2load):
        report.add(f"Placements {name}, to the better peer's", f"{times:.0f}", "at least 100", times >= 100)
    for suffix in "", APART:
        share = ratio(NATS + suffix, "placed_per_s", [BARE + suffix], max)
        report.add(
            f"Placements over NATS{suffix}, to the bare bus's", f"{share:.2f}", "at least 0.5", share >= 0.5
        )
    p99, lone = (ratio(HTTP, key, peers, min) for key in ("loaded_p99_ms", "serial_p50_ms"))
    report.add("Loaded p99, to the better peer's", f"1/{1 / p99:.0f}", "at most 1/50", p99 <= 1 / 50)
    report.add("A lone claim, to the better peer's", f"{lone:.2f}", "at most 1/3", lone <= 1 / 3)
    report.add("`sandfleet run -- true`, to a bare `bwrap`", f"{start:.1f}", "at most 8", start <= 8)
    return report


def compare(args: argparse.Namespace, scratch: Path) -> bool:
    """Measure, print the tables, draw the chart, and say whether every goal is met."""
    systems = measure_systems(args)
    say("h2load")
    h2load = h2load_rate(args, scratch)
    say("sandfleet run and bare bwrap")
    run_ms, bare_ms = start_medians(args, scratch)

    figures = [
        [name, f"{of['placed_per_s']:,}", f"{of['serial_p50_ms']:g}", f"{of['loaded_p99_ms']:,g}"]
        for name, of in systems.items()
    ]
    figures += [
        ["sandfleet, by h2load", f"{h2load:,.0f}", "", ""],
        ["`sandfleet run -- true`", "", f"{run_ms:.2f}", ""],
        ["Bare `bwrap`", "", f"{bare_ms:.2f}", ""],
    ]
    report = judge(systems, h2load, run_ms / bare_ms)
    report.figures = systems | {"h2load_per_s": h2load, "run_ms": run_ms, "bare_bwrap_ms": bare_ms}
    if args.chart:
        notes = [
            f"One run of make bench, on {len(os.sched_getaffinity(0))} cores with fsync on:"
            f" {args.workers:,} simulated workers and {args.clients} clients.",
            "Nomad and Kubernetes are general schedulers, and do more for each placement.",
        ]
        shown = [NATS, HTTP, *(name.title() for name in PEERS)]
        args.chart.write_text(chart.draw({name: systems[name] for name in shown}, notes))
    print(table(["Measured", "Placed a second", "Alone, p50 ms", "Under load, p99 ms"], figures), end="\n\n")
    return report.show()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sandfleet", type=program, required=True, metavar="PATH", help="a release binary")
    parser.add_argument("--peers", type=Path, required=True, metavar="DIR", help="the peers' programs")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="where to draw the figures, as SVG")
    for option, default, meaning in [
        ("--workers", 1000, "simulated workers"),
        ("--clients", 256, "connections, each with one claim under way"),
        ("--sandboxes", 50_000, "claims for h2load, and for each round of sandfleet bench"),
        ("--peer-sandboxes", 5000, "claims for each peer"),
        ("--starts", 100, "times to run each of the two commands"),
    ]:
        parser.add_argument(option, type=int, default=default, metavar="N", help=f"{meaning} ({default})")
    args = parser.parse_args()
    # Checked now, because the peers take minutes, and wait for room that never comes.
    if min(args.workers, args.clients, args.sandboxes, args.starts) < 1 or args.peer_sandboxes < 2:
        parser.error("sizes must be at least 1, and --peer-sandboxes at least 2")
    if max(args.sandboxes, args.peer_sandboxes + PEER_LONE_CLAIMS) > args.workers * SANDBOXES_PER_WORKER:
        parser.error(f"a worker holds {SANDBOXES_PER_WORKER}: lower --sandboxes and --peer-sandboxes")
    return args


def main() -> int:
    args = arguments()
    return run(args.sandfleet, lambda scratch: compare(args, scratch))


if __name__ == "__main__":
    sys.exit(main())
