#!/usr/bin/env python3
"""Claim 1,000 sandboxes a second on simulated workers, end them in mixed ways, and watch the memory.

Of ten sandboxes, four expire, three are released, two are renewed and then expire, and one is on a worker
that is killed twice a minute. Settings are the defaults. Prints two Markdown tables and a line of JSON.
Exits 1 if memory is not flat from when ended sandboxes start to be dropped.
"""

import argparse
import collections
import contextlib
import itertools
import json
import re
import socket
import statistics
import sys
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from fleet import Fleet, fleet, warnings
from harness import WAIT_TIMEOUT_S, Report, program, run, say, table, wait_until

WORKERS, RESTARTING_WORKERS = 1000, 100
CLAIMS_PER_TICK, TICKS_PER_S = 100, 10
TTL_S, RELEASE_OR_RENEW_AFTER_S, RESTART_EVERY_S, SAMPLE_EVERY_S = 30, 10, 30, 5
MOST_GROWTH = 0.05
# A method, a path, a body, and the statuses that are right.
Request = tuple[str, str, object, tuple[int, ...]]


class Connections:
    """Sends a request on each, and then reads the answers. http.client would take far more CPU."""

    def __init__(self, ours: Fleet, stack: contextlib.ExitStack) -> None:
        url = urllib.parse.urlsplit(ours.url)
        self.headers = f"Host: {url.netloc}\r\nAuthorization: {ours.headers['Authorization']}"
        connect = [socket.create_connection((url.hostname, url.port), WAIT_TIMEOUT_S) for _ in range(150)]
        self.links = [
            (stack.enter_context(link), stack.enter_context(link.makefile("rb"))) for link in connect
        ]
        self.wrong = collections.Counter[str]()

    def exchange(self, requests: list[Request]) -> None:
        pairs = list(zip(requests, self.links[: len(requests)], strict=True))
        for (method, path, body, _), (link, _) in pairs:
            text = "" if body is None else json.dumps(body)
            head = f"{method} /v1/{path} HTTP/1.1\r\n{self.headers}\r\nContent-Length: {len(text)}"
            link.sendall(f"{head}\r\n\r\n{text}".encode())
        for (method, _, _, right), (_, answer) in pairs:
            if not (line := answer.readline()):
                raise RuntimeError("the server hung up")
            if (status := int(line.split()[1])) not in right:
                self.wrong[f"{status} to {method}"] += 1
            length = 0
            while line := answer.readline().strip():
                if line.lower().startswith(b"content-length:"):
                    length = int(line.partition(b":")[2])
            answer.read(length)


def requests_of(tick: int) -> Iterator[Request]:
    for number in range(tick * CLAIMS_PER_TICK, (tick + 1) * CLAIMS_PER_TICK):
        # Values that never repeat would show a table of them that is never cleared.
        claim = {"id": f"c{number}", "ttl_seconds": TTL_S, "labels": {"job": f"j{number}"}}
        selector = {"restarts": "yes"} if number % 10 == 9 else {"sandfleet/dev": "true"}
        yield "POST", "sandboxes?wait=placed", claim | {"selector": selector}, (201,)
        earlier = number - RELEASE_OR_RENEW_AFTER_S * TICKS_PER_S * CLAIMS_PER_TICK
        if earlier >= 0 and earlier % 10 in (4, 5, 6):
            yield "DELETE", f"sandboxes/c{earlier}", None, (200,)
        elif earlier >= 0 and earlier % 10 in (7, 8):
            yield "POST", f"sandboxes/c{earlier}/renew", {"ttl_seconds": TTL_S}, (200, 202)


def status_and_body(ours: Fleet, path: str) -> tuple[int, str]:
    with contextlib.closing(ours.connect()) as connection:
        connection.request("GET", path, headers=ours.headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def churn(ours: Fleet, seconds: float, report: Report) -> list[dict[str, int]]:
    """Gives samples of the memory."""
    samples: list[dict[str, int]] = []
    agent = ["agent", "--id", "restarts", "--driver", "simulated", "--count", RESTARTING_WORKERS]
    agent += ["--label", "restarts=yes", "--data", ours.data / "restarts"]
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as agents:
        victim, _ = agents.enter_context(ours.daemon(*agent))
        wait_until("the workers", lambda: len(ours.held()) == WORKERS + RESTARTING_WORKERS)
        connections, began = Connections(ours, stack), time.monotonic()
        for tick in itertools.takewhile(lambda _: time.monotonic() < began + seconds, itertools.count()):
            time.sleep(max(0, began + tick / TICKS_PER_S - time.monotonic()))
            connections.exchange(list(requests_of(tick)))
            if (tick + 1) % (RESTART_EVERY_S * TICKS_PER_S) == 0:
                victim.kill()
                agents.close()
                victim, _ = agents.enter_context(ours.daemon(*agent))
            if tick % (SAMPLE_EVERY_S * TICKS_PER_S) == 0:
                is_dropping = status_and_body(ours, "/v1/sandboxes/c0")[0] == 404
                samples.append(
                    {"s": round(time.monotonic() - began), "dropping": is_dropping, **ours.memory()}
                )
            if tick % (60 * TICKS_PER_S) == 0:
                say(str(samples[-1]))
    claims, wrong = (tick + 1) * CLAIMS_PER_TICK, connections.wrong
    rate, goal = claims / seconds, CLAIMS_PER_TICK * TICKS_PER_S
    result = f"{claims:,} claims in {seconds / 60:g} minutes, {rate:,.0f} a second"
    report.add("Load", result, f"{goal:,} a second", rate >= 0.95 * goal)
    report.add("Wrong answers", str(dict(wrong) or "none"), "none", not wrong)
    return samples


def count_ends(ours: Fleet) -> dict[str, int]:
    metrics = status_and_body(ours, "/metrics")[1]
    found = re.findall(r'^sandfleet_sandboxes_\w+_total\{.*reason="(\w+)".*\} (\d+)$', metrics, re.MULTILINE)
    return {reason: int(count) for reason, count in found if int(count)}


def judge(samples: list[dict[str, int]], report: Report) -> None:
    steady = [sample for sample in samples if sample["dropping"]]
    third = len(steady) // 3
    if third < 3:
        raise RuntimeError("too few samples since ended sandboxes began to be dropped: raise --minutes")
    report.add("Ended sandboxes are dropped", f"from {steady[0]['s']} s on")
    for name in "server", "agent", "nats":
        # Medians, since a snapshot raises it for a moment.
        first, last = (
            statistics.median(of[name] for of in part) for part in (steady[:third], steady[-third:])
        )
        result = f"{first:,.0f} MiB, then {last:,.0f} MiB ({last / first - 1:+.1%})"
        goal = "" if name == "nats" else f"grows under {MOST_GROWTH:.0%}"
        measure = f"Memory of the {name}, in the first and the last third since"
        report.add(measure, result, goal, not goal or last < first * (1 + MOST_GROWTH))


def measure(args: argparse.Namespace, scratch: Path) -> bool:
    report = Report()
    with fleet(args.sandfleet, scratch / "churn", "simulated", WORKERS) as ours:
        before = ours.dev
        samples = churn(ours, args.minutes * 60, report)
        ends, kinds = count_ends(ours), {"expired", "released", "worker_restarted"}
        result = ", ".join(f"{count:,} {reason}" for reason, count in ends.items())
        report.add("Ends", result, "these three kinds", set(ends) == kinds)
        is_same = ours.dev == before
        report.add("The measured processes", "ran on" if is_same else "restarted", "run on", is_same)
        report.figures |= {"samples": samples, "peak_mib": ours.memory("VmHWM"), "warnings": warnings(ours)}
    with report.part("Flatness"):
        judge(samples, report)
    minutes = samples[:: 60 // SAMPLE_EVERY_S]
    cells = [
        [f"{of['s'] / 60:.0f}", *(str(of[name]) for name in ("server", "agent", "nats"))] for of in minutes
    ]
    print(table(["Minute", "Server, MiB", "Agent, MiB", "NATS, MiB"], cells), end="\n\n")
    return report.show()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument(
        "--minutes", type=float, default=30, help="how long it runs: over 5 to be judged (30)"
    )
    args = parser.parse_args()
    if not 1 <= args.minutes <= 1440:
        parser.error("--minutes must be from 1 to 1440")
    return run(args.sandfleet, lambda scratch: measure(args, scratch))


if __name__ == "__main__":
    sys.exit(main())
