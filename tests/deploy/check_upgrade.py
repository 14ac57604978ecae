"""A cluster of the last release is upgraded under load: each server, then the agents, and then NATS."""

import contextlib
import http.client
import itertools
import json
import os
import secrets
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

from lab import NATS_SERVER, TIMEOUT_SECONDS, TOOLS, Lab, Words, once_healthy, run, until
from regions import Admin, host_of, on

NODES = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
SERVERS = ["10.0.0.11", "10.0.0.12", "10.0.0.13"]
AGENTS = {"10.0.0.21": "w1", "10.0.0.22": "w2"}
# One Go thread closes a race by which a node of 2.10 can start with its Raft unable to send.
OLD_NATS = {"SANDFLEET_NATS_SERVER": str(TOOLS / "nats-server-2.10"), "GOMAXPROCS": "1"}
NEW_NATS = {"SANDFLEET_NATS_SERVER": str(NATS_SERVER)}
# Longer than a leader waits for an older server to be heard from again.
GATE_SECONDS = 40
# The first deadline of the sandbox that is kept alive only by renewals. It passes during the upgrade.
RENEWED_TTL = 60
MOST_SECONDS_LATE = 5
SMALL = {"cpu_millis": 100, "memory_mib": 64}


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def is_running(sandbox: str) -> bool:
    """By its process, whatever the servers say."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes().endswith(f"\0sandbox-{sandbox}\0".encode()):
                return True
    return False


class Cluster(Admin):
    def __init__(self, lab: Lab) -> None:
        self.lab, self.processes = lab, dict[str, subprocess.Popen[bytes]]()
        for host in [*NODES, *SERVERS, *AGENTS]:
            lab.add_host(host)
        Path("old").mkdir()
        Path("old/sandfleet").symlink_to(lab.previous)
        self.old = {"PATH": f"{lab.folder}/old:{os.environ['PATH']}"}
        hosts = ["--node", ",".join(NODES), "--server", ",".join(SERVERS)]
        folders = json.loads(run(lab.previous, "init", "cluster", "--json", *hosts))["folders"]
        super().__init__("cluster", NODES)
        Path("settings.toml").write_text('snapshots.interval = "10s"\n')
        self.words: dict[str, Words] = {host_of(Path(folder)): [f"{folder}/start"] for folder in folders}
        for node in NODES:
            self.start(node, self.old | OLD_NATS)
        for server in SERVERS:
            self.words[server] = [*self.words[server], f"--config={lab.folder}/settings.toml"]
            self.start(server, self.old)
        self.until_whole()
        token = self.must("tokens", {"role": "join"})["token"]
        for host, name in AGENTS.items():
            options = f"--id {name} --data {name} --driver bubblewrap --cpu-millis 8000 --memory-mib 8192"
            agent = f"SANDFLEET_JOIN_TOKEN={token} exec sandfleet agent --no-outbound {options}"
            self.words[host] = ["sh", "-c", f". cluster/worker.env && {agent} --label name={name}"]
            self.start(host, self.old)

    def start(self, host: str, variables: dict[str, str]) -> None:
        words = [*on(host), *self.words[host]]
        self.processes[host] = self.lab.start(host, words, env=os.environ | variables)

    def restart(self, host: str, variables: dict[str, str]) -> None:
        """With no variables, it is the new release."""
        self.assert_nothing_has_exited()
        self.processes[host].terminate()
        self.processes[host].wait(TIMEOUT_SECONDS)
        self.start(host, variables)
        self.until_whole()

    def assert_nothing_has_exited(self) -> None:
        exited = [host for host, process in self.processes.items() if process.poll() is not None]
        assert not exited, f"the programs on {exited} have exited unasked"

    def until_whole(self) -> Any:
        def is_whole() -> Any:
            self.assert_nothing_has_exited()
            health = self.call(SERVERS[0], "operator/autopilot/health")[1]
            all_follow = all(self.call(server, "status")[1].get("leader") for server in SERVERS)
            is_sound = health.get("healthy") and health["failure_tolerance"] == 1
            return is_sound and all_follow and len(health["servers"]) == len(NODES + SERVERS) and health

        return until("every node and server is healthy", is_whole)

    def call(self, server: str, path: str, body: object = None, method: str = "") -> tuple[int, Any]:
        """Status 0 stands for no answer."""
        with contextlib.closing(self.connect(server, 20)) as connection:
            try:
                reply = self.open(connection, path, body, method)
                return reply.status, json.load(reply)
            except (OSError, http.client.HTTPException):
                return 0, {}

    def must(self, path: str, body: object = None, method: str = "", server: str = "") -> Any:
        """As a client would, it tries again while there is no leader. Any other refusal is a fault."""
        servers = itertools.cycle([server] if server else SERVERS)

        def attempt() -> Any:
            status, answer = self.call(next(servers), path, body, method)
            assert status in (0, 200, 201, 202, 503), f"{path} got {status}: {answer}"
            return status in (200, 201) and answer

        return until(f"{path} succeeds", attempt)

    def claim(self, sandbox: str, value: str, wait: str = "running", **more: object) -> Any:
        command = ["sh", "-c", "while sleep 1000; do :; done", f"sandbox-{sandbox}"]
        body = {"id": sandbox, "ttl_seconds": 3600, "env": {"KEY": value}, "command": command} | SMALL | more
        return self.must(f"sandboxes?wait={wait}", body)

    def shell(self, sandbox: str, script: str, server: str = "") -> str:
        result = self.must(f"sandboxes/{sandbox}/exec", {"command": ["sh", "-c", script]}, server=server)
        return str(result["stdout"])

    def events(self, *kinds: str) -> list[Any]:
        query = f"events?from=0&follow=false&type={','.join(kinds)}"
        reply = self.open(self.connect(SERVERS[0]), query)
        assert reply.status == 200, reply.read()
        return [json.loads(line.removeprefix(b"data: ")) for line in reply if line.startswith(b"data: ")]


class Load:
    """Clients that claim, run a command, renew and release, and keep what they were told."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.stop, self.numbers = cluster, threading.Event(), itertools.count()
        self.renewals: list[Any] = []
        self.released: list[str] = []

    def renew(self, sandbox: str, ttl: int) -> None:
        self.renewals.append(self.cluster.must(f"sandboxes/{sandbox}/renew", {"ttl_seconds": ttl}))

    def keep_claiming(self) -> None:
        while not self.stop.wait(0.2):
            sandbox, value = f"load-{next(self.numbers)}", secrets.token_hex()
            self.cluster.claim(sandbox, value)
            assert self.cluster.shell(sandbox, 'printf %s "$KEY"') == value
            self.renew(sandbox, 1800)
            self.cluster.must(f"sandboxes/{sandbox}", method="DELETE")
            self.released.append(sandbox)

    def keep_renewing(self) -> None:
        while not self.stop.wait(2):
            self.renew("renewed", RENEWED_TTL)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with ThreadPoolExecutor() as pool:
            self.clients = [pool.submit(work) for work in [self.keep_renewing, *[self.keep_claiming] * 3]]
            try:
                yield
            finally:
                self.stop.set()
        for client in self.clients:
            client.result()

    def until_it_progresses(self) -> None:
        goal = len(self.released) + 6

        def has_progressed() -> bool:
            for client in self.clients:
                if client.done():
                    client.result()
            return len(self.released) >= goal

        until("more sandboxes have come and gone", has_progressed)

    def assert_nothing_is_lost(self) -> None:
        logged = self.cluster.events("SandboxBound", "SandboxRenewed", "SandboxEnded")
        leases = {(event["sandbox"], event.get("deadline")) for event in logged}
        lost = [one for one in self.renewals if (one["id"], one["status"]["deadline"]) not in leases]
        assert not lost, f"these renewals were acknowledged, and are not in the log: {lost}"
        for kind in "SandboxBound", "SandboxEnded":
            named = [event["sandbox"] for event in logged if event["type"] == kind]
            wrong = [sandbox for sandbox in self.released if named.count(sandbox) != 1]
            assert not wrong, f"the log does not have exactly one {kind} for each of {wrong}"


def assert_expires_on_time(cluster: Cluster, sandbox: str) -> None:
    renewed = cluster.must(f"sandboxes/{sandbox}/renew", {"ttl_seconds": 4})
    deadline = seconds(renewed["status"]["deadline"])
    until(f"{sandbox} has stopped", lambda: not is_running(sandbox))
    late = time.time() - deadline
    assert -1 < late < MOST_SECONDS_LATE, f"{sandbox} stopped {late:.1f} s after its deadline"
    until(
        f"{sandbox} has expired",
        lambda: cluster.must(f"sandboxes/{sandbox}")["status"]["reason"] == "expired",
    )


def upgrade_servers(cluster: Cluster, load: Load, after_each: "OldSandboxes") -> None:
    *others, last = SERVERS
    for server in others:
        cluster.restart(server, {})
        after_each.assert_they_work(f"server {server} is upgraded")
    # The gate is tried only if a new server leads while an old one follows.
    while cluster.must("status", server=last)["is_leader"]:
        cluster.restart(last, cluster.old)
    time.sleep(GATE_SECONDS)
    load.until_it_progresses()
    assert cluster.must("status", server=others[0])["revision"] == 1
    read_by_the_last = cluster.must("status", server=last)["index"]
    cluster.restart(last, {})
    raised = until("the revision is raised", lambda: cluster.events("RevisionRaised"))
    assert len(raised) == 1 and raised[0]["index"] > read_by_the_last, raised
    after_each.assert_they_work("every server is upgraded, and the revision raised")


def run_init_again() -> None:
    """Nobody has edited the folder, so no line of the last release's may be kept as if it were an edit."""
    run("sandfleet", "init", "cluster")
    generated = json.loads(Path("cluster/authority.json").read_text())["generated"]
    stale = [name for name, text in generated.items() if Path("cluster", name).read_text() != text]
    assert generated and not stale, f"init has not brought {stale} up to date"


class OldSandboxes:
    """The last release's servers, agents and guests have started them."""

    def __init__(self, cluster: Cluster, load: Load) -> None:
        self.cluster, self.load, self.value = cluster, load, secrets.token_hex()
        self.kept = [f"on-{worker}" for worker in AGENTS.values()]
        self.expiring = ["ends-under-old-agent", "ends-under-new-agent"]
        for worker in AGENTS.values():
            cluster.claim(f"on-{worker}", self.value, selector={"name": worker})
        for sandbox in ["paused", *self.expiring]:
            cluster.claim(sandbox, self.value)
        cluster.claim("renewed", self.value, ttl_seconds=RENEWED_TTL)
        self.kept.append("renewed")
        for sandbox in [*self.kept, "paused"]:
            cluster.shell(sandbox, "printf kept >note")
        cluster.must("sandboxes/paused/pause", {})
        cluster.claim("waiting", self.value, wait="none", selector={"upgraded": "yes"})

    def assert_they_work(self, stage: str) -> None:
        self.load.until_it_progresses()
        for sandbox, server in itertools.product(self.kept, SERVERS):
            said = self.cluster.shell(sandbox, 'cat note; printf %s "$KEY"', server)
            assert said == f"kept{self.value}", f"{sandbox} said {said!r} through {server}"
        print(f"upgrade: {stage}", flush=True)

    def wake_the_rest(self) -> None:
        self.cluster.must("sandboxes/paused/resume", {})
        run(*self.cluster.cli("worker update w1 --label upgraded=yes"))
        until("the waiting claim runs", lambda: is_running("waiting"))
        self.cluster.shell("waiting", "printf kept >note")
        self.kept += ["paused", "waiting"]


def check(lab: Lab) -> None:
    assert lab.previous.is_file(), "name the last release's binary in --previous"
    cluster = Cluster(lab)
    load = Load(cluster)
    old = OldSandboxes(cluster, load)
    with load.running():
        old.assert_they_work("the last release runs")
        upgrade_servers(cluster, load, old)
        assert_expires_on_time(cluster, old.expiring[0])
        for host, worker in AGENTS.items():
            cluster.restart(host, {})
            old.assert_they_work(f"agent {worker} is upgraded")
        run_init_again()
        for node in NODES:
            cluster.restart(node, NEW_NATS)
            old.assert_they_work(f"NATS node {node} is upgraded")
        assert_expires_on_time(cluster, old.expiring[1])
        old.wake_the_rest()
        # They now start from what both releases have stored.
        for server in SERVERS:
            cluster.restart(server, {})
        old.assert_they_work("the paused and the waiting sandbox run too")

    load.assert_nothing_is_lost()
    ends = cluster.events("SandboxEnded", "SandboxCrashed")
    unasked = [event for event in ends if event["sandbox"] not in [*load.released, *old.expiring]]
    assert not unasked, f"the upgrade has ended sandboxes: {unasked}"
    assert all(event["reason"] == "released" for event in ends if event["sandbox"] in load.released), ends
    peers = once_healthy(lambda *words: cluster.cli(" ".join(words)))["servers"]
    versions = {peer["version"] for peer in peers if peer["kind"] == "nats"}
    assert versions == {run(NATS_SERVER, "--version").split()[-1].removeprefix("v")}, versions
    run(*cluster.cli("audit verify"))
    print(f"upgrade: {len(load.released)} sandboxes came and went, and nothing is lost", flush=True)
