#!/usr/bin/env python3
"""Measure failover on a cluster from `sandfleet init`, and then snapshots and audits on a long log.

Prints two Markdown tables. Exits 1 if a goal is missed, or if anything that was acknowledged is lost.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import random
import signal
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import output, program, run, started, wait_until

CLIENTS = 32
ROUNDS = 3


class Cluster:
    """Three NATS nodes and two servers, on a loopback address of their own."""

    def __init__(self, sandfleet: Path, folder: Path, stack: contextlib.ExitStack) -> None:
        self.sandfleet, self.folder, self.stack = sandfleet, folder, stack
        self.host = "127." + ".".join(str(random.randint(2, 254)) for _ in range(3))
        nodes = ",".join(f"{self.host}:{port}" for port in (4222, 4223, 4224))
        self.folders = json.loads(output(sandfleet, "init", folder, "--node", nodes, "--json"))["folders"]
        self.token = json.loads((folder / "authority.json").read_text())["admin_token"]
        self.tls = ssl.create_default_context(cafile=folder / "ca.pem")
        self.processes = [self.start(number) for number in range(5)]

    def spawn(self, name: str, *command: object) -> subprocess.Popen[str]:
        log = self.stack.enter_context((self.folder / f"{name}.log").open("a"))
        env = os.environ | {"PATH": f"{self.sandfleet.parent}:{os.environ['PATH']}"}
        return self.stack.enter_context(started(*command, stdout=log, stderr=log, env=env))

    def start(self, number: int) -> subprocess.Popen[str]:
        return self.spawn(str(number), Path(self.folders[number]) / "start")

    def as_server(self, words: str) -> list[str]:
        return [
            "sh",
            "-c",
            f'cd "$1"; . ./server.env; exec "$2" {words}',
            "sh",
            self.folders[3],
            str(self.sandfleet),
        ]

    def connect(self, server: int) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(self.host, 7420 + server, timeout=1, context=self.tls)

    def call(self, connection: http.client.HTTPSConnection, path: str, body: object = None) -> Any:
        """None unless it succeeds."""
        try:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, f"/v1/{path}", text, {"Authorization": f"Bearer {self.token}"})
            reply = connection.getresponse()
            answer = json.load(reply)
            return answer if reply.status in (200, 201) else None
        except (OSError, http.client.HTTPException):
            connection.close()
            return None

    def get(self, path: str, server: int = 0) -> Any:
        with contextlib.closing(self.connect(server)) as connection:
            connection.timeout = 20
            return self.call(connection, path)

    def all(self, path: str) -> Iterator[Any]:
        token: str | None = ""
        while token is not None:
            page = self.get(f"{path}&page_token={token}")
            yield from page["items"]
            token = page["next_page_token"]

    def settle(self) -> int:
        """Waits until all five are healthy, and gives the number of the leading server's process."""
        wait_until(
            "all to be healthy",
            lambda: len((self.get("operator/autopilot/health") or {}).get("servers", [])) == 5,
        )
        return 3 if self.get("status")["is_leader"] else 4


class Load:
    """Each client keeps to one server, and sends a claim again until it is answered."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.is_over = cluster, False
        self.told: dict[str, str] = {}
        self.times: list[float] = []
        self.threads = [threading.Thread(target=self.claim, args=[n], daemon=True) for n in range(CLIENTS)]
        for thread in self.threads:
            thread.start()

    def claim(self, client: int) -> None:
        connection = self.cluster.connect(client % 2)
        for number in itertools.takewhile(lambda _: not self.is_over, itertools.count()):
            body = {"id": f"c{client}-{number}", "cpu_millis": 1, "memory_mib": 1, "ttl_seconds": 7200}
            while not (sandbox := self.cluster.call(connection, "sandboxes?wait=placed", body)):
                time.sleep(0.02)
            self.told[sandbox["id"]] = sandbox["status"]["worker"]
            self.times.append(time.monotonic())
            time.sleep(0.02)

    def longest_stop(self, fault: Callable[[], object]) -> float:
        """The longest time with no answer, from just before the fault until claims flow again."""
        time.sleep(1)
        first = len(self.times) - 1
        fault()
        time.sleep(1)
        goal = len(self.times) + 10 * CLIENTS
        wait_until("claims to be answered again", lambda: len(self.times) >= goal)
        return max(later - earlier for earlier, later in itertools.pairwise(sorted(self.times[first:])))


def failover(sandfleet: Path, scratch: Path) -> bool:
    with contextlib.ExitStack() as stack:
        cluster = Cluster(sandfleet, scratch / "cluster", stack)
        cluster.settle()
        cluster.spawn(
            "agent", *cluster.as_server("agent --id sim --driver simulated --count 1000 --data sim")
        )
        wait_until("the workers", lambda: cluster.get("workers/sim-1000") is not None)
        load = Load(cluster)

        def stop_after(which: signal.Signals, number: int | None = None) -> float:
            leader = cluster.settle()
            number = leader if number is None else number
            process = cluster.processes[number]
            seconds = load.longest_stop(lambda: process.send_signal(which))
            if which == signal.SIGSTOP:
                process.send_signal(signal.SIGCONT)
            else:
                process.wait()
                cluster.processes[number] = cluster.start(number)
            return seconds

        rows = [
            ("`kill -9` of the leading server", [stop_after(signal.SIGKILL) for _ in range(ROUNDS)], 3.0),
            ("A clean stop of it", [stop_after(signal.SIGTERM) for _ in range(ROUNDS)], 0.5),
            ("`SIGSTOP` of it, and its return", [stop_after(signal.SIGSTOP) for _ in range(ROUNDS)], None),
            (
                "`kill -9` of each NATS node in turn",
                [stop_after(signal.SIGKILL, node) for node in range(3)],
                None,
            ),
        ]
        cluster.settle()
        load.is_over = True
        for thread in load.threads:
            thread.join()
        kept = {sandbox["id"]: sandbox["status"]["worker"] for sandbox in cluster.all("sandboxes?")}
        ended = list(cluster.all("sandboxes?state=ended,crashed"))
        verdict = json.loads(output(*cluster.as_server("audit verify --json")))
    print("| Fault | Writes stop for | Goal |\n|---|---|---|")
    for name, stops, goal in rows:
        seconds = ", ".join(f"{stop:.2f}" for stop in stops)
        print(f"| {name} | {seconds} s | {f'under {goal} s' if goal else ''} |")
    print(f"\n{len(load.told):,} acknowledged, {len(kept):,} kept, {len(ended)} ended,", end=" ")
    print(f"{verdict['events']:,} events verified\n")
    return (
        kept == load.told and not ended and all(goal is None or max(stops) < goal for _, stops, goal in rows)
    )


def timed(*command: object) -> tuple[float, float]:
    """Seconds, and the peak of memory in MiB."""
    began = time.monotonic()
    child = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command[1]} {command[2]} failed")
    return time.monotonic() - began, usage.ru_maxrss / 1024


def history(sandfleet: Path, scratch: Path) -> bool:
    config, log = scratch / "config.toml", scratch / "dev.log"
    ports = ["--listen", "127.0.0.1:0", "--nats-listen", "127.0.0.1:0"]

    @contextlib.contextmanager
    def dev(workers: int, snapshot_interval: str) -> Iterator[float]:
        snapshots = f"interval = '{snapshot_interval}'\nafter_events = {10**12}"
        config.write_text(f"leases.keep_ended = '1s'\n[snapshots]\n{snapshots}")
        began, options = time.monotonic(), ["--driver", "simulated", "--workers", workers, "--config", config]
        with log.open("w") as sink, started(sandfleet, "dev", *options, *ports, stdout=sink, stderr=sink):
            wait_until("a leader", lambda: "INFO leading" in log.read_text())
            seconds = time.monotonic() - began
            wait_until("sandfleet dev", lambda: "is ready" in log.read_text())
            yield seconds

    with dev(1000, "1h"):
        output(sandfleet, "bench", "--attach", "--rounds", 10)
        events = json.loads(output(sandfleet, "audit", "verify", "--json"))["events"]
        counting, verifying = (
            min(timed(sandfleet, "audit", verb) for _ in range(ROUNDS)) for verb in ("count", "verify")
        )
    with dev(1000, "1s") as from_log:
        time.sleep(3)
    with dev(1000, "1h") as from_snapshot:
        pass
    print(f"| On a log of {events:,} events | Takes | Events a second | Peak memory |\n|---|---|---|---|")
    for name, (seconds, mib) in [
        ("`audit count`, which only reads and decodes", counting),
        ("`audit verify`", verifying),
    ]:
        print(f"| {name} | {seconds:.1f} s | {events / seconds:,.0f} | {mib:.0f} MiB |")
    print(f"| Starting from the log | {from_log:.1f} s | | |")
    print(f"| Starting from a snapshot | {from_snapshot:.1f} s | | |")
    return counting[0] / verifying[0] >= 1 / 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    sandfleet = parser.parse_args().sandfleet
    return run(sandfleet, lambda scratch: all([failover(sandfleet, scratch), history(sandfleet, scratch)]))


if __name__ == "__main__":
    sys.exit(main())
