#!/usr/bin/env python3
"""Measure sandfleet, Nomad and Kubernetes one after another, and compare the ratios with the goals.

Prints two Markdown tables. Exits 1 if a goal is missed, and 2 if a measurement fails.
Needs h2load, bwrap, and what peers.py needs: root, and a Python with aiohttp and msgpack.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PEERS = ("nomad", "kubernetes")
SANDBOXES_PER_WORKER = 64
PEER_LONE_CLAIMS = 51  # peers.py leaves these placed, so they take room from its load
BARE_START = (
    "bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64"
    " --symlink usr/bin /bin --proc /proc --dev /dev true"
).split()


def say(message: str) -> None:
    print(f"headline: {message}", file=sys.stderr)


def wait_until(what: str, done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not done():
        if time.monotonic() > deadline:
            raise RuntimeError(f"waited a minute for {what}")
        time.sleep(0.05)


@contextlib.contextmanager
def started(*command: object, **streams: Any) -> Iterator[subprocess.Popen[str]]:
    # In a group of its own, a child gets our one SIGINT and not the terminal's too, so it can clean up.
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, text=True, process_group=0, **streams) as child:
        try:
            yield child
        finally:
            child.send_signal(signal.SIGINT)
            try:
                child.wait(30)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)


def output(*command: object) -> str:
    with started(*command, stdout=subprocess.PIPE) as child:
        text, _ = child.communicate()
    if child.returncode:
        raise RuntimeError(f"{command[0]} {command[1]} exited with {child.returncode}")
    return text


@contextlib.contextmanager
def fleet(sandfleet: Path, data: Path, driver: str, workers: int) -> Iterator[dict[str, Any]]:
    """Run a throwaway `sandfleet dev`, and give its dev.json."""
    options = ["--driver", driver, "--workers", workers, "--data", data]
    ports = ["--listen", "127.0.0.1:0", "--nats-listen", "127.0.0.1:0"]
    ready, log = data / "dev.json", data.with_suffix(".log")
    with log.open("w") as sink, started(sandfleet, "dev", *options, *ports, stdout=sink, stderr=sink) as dev:
        wait_until("sandfleet dev to start", lambda: ready.exists() or dev.poll() is not None)
        if dev.poll() is not None:
            raise RuntimeError(f"sandfleet dev exited:\n{log.read_text()}")
        yield json.loads(ready.read_text())


def sandboxes_on_workers(dev: dict[str, Any]) -> int:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no proxy should see the token
    total, query = 0, ""
    while True:
        headers = {"Authorization": f"Bearer {dev['token']}"}
        request = urllib.request.Request(f"{dev['url']}/v1/workers?{query}", headers=headers)
        with direct.open(request, timeout=60) as reply:
            page = json.load(reply)
        total += sum(int(worker["status"]["sandboxes"]) for worker in page["items"])
        if not page["next_page_token"]:
            return total
        query = urllib.parse.urlencode({"page_token": page["next_page_token"]})


def h2load_rate(args: argparse.Namespace, scratch: Path) -> float:
    """Placements a second, by a client and a clock that share no code with sandfleet."""
    body = scratch / "claim.json"
    body.write_text("{}")
    with fleet(args.sandfleet, scratch / "simulated", "simulated", args.workers) as dev:
        # h2load refuses more connections than requests.
        load = ["-n", args.sandboxes, "-c", min(args.clients, args.sandboxes), "-d", body]
        headers = ["-H", f"Authorization: Bearer {dev['token']}", "-H", "Content-Type: application/json"]
        report = output("h2load", "--h1", *load, *headers, f"{dev['url']}/v1/sandboxes?wait=placed")
        placed = sandboxes_on_workers(dev)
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
    data, run = scratch / "bubblewrap", [str(args.sandfleet), "run", "--", "true"]
    with fleet(args.sandfleet, data, "bubblewrap", 1):
        try:
            pairs = [(time_ms(run), time_ms(BARE_START)) for _ in range(args.starts)]
        finally:
            # Sandboxes outlive their agent, so it must remove them before it stops.
            wait_until("the sandboxes to go", lambda: not any(data.glob("agents/w1/sandboxes/*")))
    return statistics.median(ours for ours, _ in pairs), statistics.median(bare for _, bare in pairs)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def compare(args: argparse.Namespace, scratch: Path) -> bool:
    """Measure, print the tables, and say whether every goal is met."""
    size = ["--workers", args.workers, "--clients", args.clients, "--sandboxes"]
    peers = {}
    for step, name in enumerate(PEERS, 1):
        say(f"step {step} of 5: {name}")
        script = [sys.executable, Path(__file__).with_name("peers.py"), name, "--bin", args.peers]
        peers[name.title()] = json.loads(output(*script, *size, args.peer_sandboxes))
    say("step 3 of 5: sandfleet bench")
    ours = json.loads(output(args.sandfleet, "bench", "--json", *size, args.sandboxes))
    say("step 4 of 5: h2load")
    h2load = h2load_rate(args, scratch)
    say("step 5 of 5: sandfleet run and bare bwrap")
    run_ms, bare_ms = start_medians(args, scratch)

    figures = [
        [name, f"{of['placed_per_s']:,}", f"{of['serial_p50_ms']:g}", f"{of['loaded_p99_ms']:,g}"]
        for name, of in {**peers, "`sandfleet bench`": ours}.items()
    ]
    figures += [
        ["sandfleet, by h2load", f"{h2load:,.0f}", "", ""],
        ["`sandfleet run -- true`", "", f"{run_ms:.2f}", ""],
        ["Bare `bwrap`", "", f"{bare_ms:.2f}", ""],
    ]
    # The better peer is chosen for each figure, so that each goal is as hard as it can be.
    best_rate = max(peer["placed_per_s"] for peer in peers.values())
    by_bench, by_h2load = ours["placed_per_s"] / best_rate, h2load / best_rate
    lone = ours["serial_p50_ms"] / min(peer["serial_p50_ms"] for peer in peers.values())
    start = run_ms / bare_ms
    goals = [
        ("Placed a second, `sandfleet bench` / better peer", by_bench, "at least 50", by_bench >= 50),
        ("Placed a second, h2load / better peer", by_h2load, "at least 50", by_h2load >= 50),
        ("Lone claim, sandfleet / better peer", lone, "at most 1/3", lone <= 1 / 3),
        ("`sandfleet run -- true` / bare `bwrap`", start, "at most 8", start <= 8),
    ]
    ratios = [[name, f"{ratio:.2f}", goal, "yes" if met else "no"] for name, ratio, goal, met in goals]
    print(table(["Measured", "Placed a second", "Alone, p50 ms", "Under load, p99 ms"], figures))
    print()
    print(table(["Ratio", "Value", "Goal", "Met"], ratios))
    return all(met for *_, met in goals)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sandfleet", type=Path, required=True, metavar="PATH", help="a release binary")
    parser.add_argument("--peers", type=Path, required=True, metavar="DIR", help="the peers' programs")
    for option, default, meaning in [
        ("--workers", 1000, "simulated workers"),
        ("--clients", 256, "connections, each with one claim under way"),
        ("--sandboxes", 50_000, "claims for h2load, and for each round of sandfleet bench"),
        ("--peer-sandboxes", 5000, "claims for each peer"),
        ("--starts", 100, "times to run each of the two commands"),
    ]:
        parser.add_argument(option, type=int, default=default, metavar="N", help=f"{meaning} ({default})")
    args = parser.parse_args()
    args.sandfleet = args.sandfleet.absolute()
    # Checked now, because the peers take minutes, and wait for room that never comes.
    if not args.sandfleet.is_file():
        parser.error(f"{args.sandfleet} is not a file")
    if min(args.workers, args.clients, args.sandboxes, args.starts) < 1 or args.peer_sandboxes < 2:
        parser.error("sizes must be at least 1, and --peer-sandboxes at least 2")
    if max(args.sandboxes, args.peer_sandboxes + PEER_LONE_CLAIMS) > args.workers * SANDBOXES_PER_WORKER:
        parser.error(f"a worker holds {SANDBOXES_PER_WORKER}: lower --sandboxes and --peer-sandboxes")
    return args


def main() -> int:
    args = arguments()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)  # unwinds, which stops the children
    # A variable such as SANDFLEET_URL would turn the load on a real fleet.
    for name in list(os.environ):
        if name.startswith("SANDFLEET_") and name != "SANDFLEET_NATS_SERVER":
            del os.environ[name]
    try:
        # Not in /tmp, which may be in memory, where fsync costs nothing.
        with tempfile.TemporaryDirectory(prefix="headline-", dir=args.sandfleet.parent) as scratch:
            # Every system then writes to the same disk, and `sandfleet run` finds only our fleet.
            os.environ.update(TMPDIR=scratch, XDG_STATE_HOME=scratch)
            return 0 if compare(args, Path(scratch)) else 1
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
