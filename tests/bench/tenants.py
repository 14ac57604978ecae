#!/usr/bin/env python3
"""Misuse a fleet in seven ways, each alone and then all at once, beside a quiet tenant and an operator.

Prints a Markdown table. Exits 1 if a call of theirs fails, there is an election,
or the server passes 512 MiB.
"""

import argparse
import contextlib
import http.client
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from fleet import Fleet, fleet, three_nodes
from harness import WAIT_TIMEOUT_S, Report, memory_mib, program, run, say, wait_until
from misuses import MISUSES, POOL, SMALL, Dose, fill_log
from wire import Nats, Tenant, address_of

MAX_MIB = 512
SLOWEST_CALL_S = 5
# The well-behaved tenant's real sandbox expires if its renewals stop for this long.
LEASE_S = 15
DESCRIPTORS = 17_000
FAILURES = (OSError, RuntimeError, ValueError, http.client.HTTPException)


class Neighbours:
    """A tenant that claims, renews, runs commands and releases, over HTTP and NATS, and an operator."""

    def __init__(self, quiet: Tenant, operator: Tenant) -> None:
        self.quiet, self.operator, self.nats = quiet, operator, Nats(quiet)
        self.claim = SMALL | {"pool": "quiet"}
        real = quiet.expect(201, "POST", "sandboxes", {"cpu_millis": 250, "ttl_seconds": LEASE_S})
        self.real = f"sandboxes/{real['id']}"
        self.ended = self.claim | {"id": os.urandom(8).hex()}
        quiet.expect(201, "POST", "sandboxes", self.ended)
        quiet.expect(200, "DELETE", f"sandboxes/{self.ended['id']}")
        self.calls, self.slowest, self.failures = 0, 0.0, list[str]()

    def timed(self, call: Callable[..., Any], *arguments: object) -> Any:
        began = time.monotonic()
        try:
            return call(*arguments)
        finally:
            self.calls, self.slowest = self.calls + 1, max(self.slowest, time.monotonic() - began)

    def one_round(self) -> None:
        quiet, renewal = self.quiet.expect, {"ttl_seconds": LEASE_S}
        try:
            self.timed(quiet, 200, "POST", f"{self.real}/renew", renewal)
            self.timed(quiet, 200, "POST", f"{self.real}/exec", {"command": ["true"]})
            sandbox = self.timed(quiet, 201, "POST", "sandboxes", self.claim)
            self.timed(quiet, 200, "GET", f"sandboxes/{sandbox['id']}")
            self.timed(quiet, 200, "DELETE", f"sandboxes/{sandbox['id']}")
            # 201 would mean that its record was dropped, and that it has run again.
            self.timed(quiet, 200, "POST", "sandboxes", self.ended)
            named = {"id": self.timed(self.nats.expect, "claim", self.claim)["id"]}
            self.timed(self.nats.expect, "renew", named | renewal)
            self.timed(self.nats.expect, "release", named)
            self.timed(self.operator.expect, 200, "PUT", "tenants/spare", {"max_waiting": self.calls})
            self.timed(self.operator.expect, 200, "GET", "workers?pool=quiet")
        except FAILURES as error:
            self.failures.append(str(error))

    def close(self) -> None:
        self.nats.close()
        self.quiet.call("DELETE", self.real)


class Bench:
    def __init__(self, ours: Fleet, dose: Dose) -> None:
        self.ours, self.dose, self.report = ours, dose, Report()
        ca_file = os.environ.get("SANDFLEET_CA_FILE")
        self.ways = address_of(ours.url), address_of(ours.dev["nats_url"]), Path(ca_file) if ca_file else None
        self.operator = Tenant("default", ours.dev["token"], *self.ways)
        self.tenants = {name: self.tenant(name) for name in [*MISUSES, "quiet"]}

    def tenant(self, name: str) -> Tenant:
        issued = self.ours.call("POST", "tokens", {"role": "tenant", "tenant": name})
        return Tenant(name, issued["token"], *self.ways)

    def measure(self, title: str, names: list[str]) -> None:
        index, pid = self.ours.index(), self.ours.dev["server_pid"]
        # This starts the count of the peak again.
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        give_up_at = time.monotonic() + WAIT_TIMEOUT_S
        with (
            ProcessPoolExecutor(len(names)) as pool,
            contextlib.closing(Neighbours(self.tenants["quiet"], self.operator)) as neighbours,
        ):
            misuses = {name: pool.submit(MISUSES[name], self.tenants[name], self.dose) for name in names}
            while not all(misuse.done() for misuse in misuses.values()) and time.monotonic() < give_up_at:
                neighbours.one_round()
                time.sleep(0.05)
            neighbours.one_round()
        peak = memory_mib(pid, "VmHWM")
        for name, misuse in misuses.items():
            error = misuse.exception()
            result = repr(error) if error else misuse.result()
            self.report.add(
                f"{title}: {name}" if len(names) > 1 else title, result, "as described", not error
            )
        for failure in neighbours.failures[:3]:
            say(failure)
        trouble = [event["type"] for event in self.ours.events(index, "LeaderElected", "WorkerNotReady")]
        elections, failed = trouble.count("LeaderElected"), len(neighbours.failures)
        self.report.add(
            f"{title}: the others",
            f"{failed} of {neighbours.calls:,} calls failed, the slowest took {neighbours.slowest:.2f} s,"
            f" {elections} elections, {len(trouble) - elections} workers not ready, server {peak:.0f} MiB",
            f"none, under {SLOWEST_CALL_S} s, none, none, under {MAX_MIB} MiB",
            not failed and neighbours.slowest < SLOWEST_CALL_S and not trouble and peak < MAX_MIB,
        )


def measure(args: argparse.Namespace, scratch: Path) -> bool:
    dose, data, names = Dose(args.size, args.seconds), scratch / "fleet", args.only or [*MISUSES, "all"]
    with contextlib.ExitStack() as stack:
        starting = (
            three_nodes(args.sandfleet, data)
            if args.three_nodes
            else fleet(args.sandfleet, data, "bubblewrap", 1)
        )
        ours = stack.enter_context(starting)
        # The crowd has room for the log's claims, and for 20,000 of a flood's.
        counts = {POOL: dose.of(100), "quiet": 1}
        for pool, count in counts.items():
            options = [
                "--id",
                pool,
                "--pool",
                pool,
                "--count",
                count,
                "--slots",
                500,
                "--data",
                scratch / pool,
            ]
            stack.enter_context(ours.daemon("agent", "--driver", "simulated", *options))
        wait_until("the workers to join", lambda: len(ours.held()) == sum(counts.values()) + 1)
        bench = Bench(ours, dose)
        fill_log(bench.tenants["feeds"], dose)
        for name in names:
            title = "All at once" if name == "all" else name.title()
            with bench.report.part(title):
                bench.measure(title, list(MISUSES) if name == "all" else [name])
        return bench.report.show()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("--three-nodes", action="store_true", help="on a NATS cluster from `sandfleet init`")
    parser.add_argument(
        "--only", choices=[*MISUSES, "all"], action="append", help="this part, and may be repeated"
    )
    parser.add_argument("--size", type=float, default=1, help="a share of the full size, from 0.01 to 1")
    parser.add_argument(
        "--seconds", type=float, default=25, help="how long each misuse lasts, from 1 to 120 (25)"
    )
    args = parser.parse_args()
    if not 0.01 <= args.size <= 1:
        parser.error("--size must be from 0.01 to 1")
    if not 1 <= args.seconds <= 120:
        parser.error("--seconds must be from 1 to 120")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < DESCRIPTORS * args.size:
        parser.error(
            f"it needs {DESCRIPTORS:,} open files, and may have {most:,}: raise `ulimit -Hn`, or lower --size"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return run(args.sandfleet, lambda scratch: measure(args, scratch))


if __name__ == "__main__":
    sys.exit(main())
