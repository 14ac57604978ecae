"""Three NATS nodes, two servers, agents and an executor, each on a host of its own."""

import contextlib
import http.client
import json
import os
import threading
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lab import OWN_ADDRESS, TOOLS, Lab, Words, run, until
from regions import Admin, host_of, init_hosts, on, start_words

from .history import ELASTIC, REAL, SESSIONS, SIMULATED
from .machines import Machine

NODES = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
SERVERS = ["10.0.0.11", "10.0.0.12"]
REAL_AGENTS = ["10.0.0.21", "10.0.0.22"]
SIMULATED_AGENT, EXECUTOR = "10.0.0.23", "10.0.0.31"
# By worker.
SESSION_AGENTS = {"saver-0": "10.0.0.24", "saver-1": "10.0.0.25"}
HOSTS = [*NODES, *SERVERS, *REAL_AGENTS, *SESSION_AGENTS.values(), SIMULATED_AGENT, EXECUTOR]
SIMULATED_WORKERS = 8
LOG_STREAM = "SANDFLEET_local_LOG"
MONITORING_PORT = 8222
# Short, so that a run sees silence, snapshots and scaling. No worker is silent long enough to be lost.
SETTINGS = f"""
leases = {{ max_wait = "8s", hibernate_after = "2s" }}
heartbeats = {{ interval = "1s", not_ready_after = "4s", lost_after = "1h" }}
snapshots.interval = "5s"

[pools.{ELASTIC}]
min_machines = 0
max_machines = 3
plan_interval = "1s"
empty_grace = "1s"
drain_grace = "1s"
budget_percent = 100
headroom_window = "0s"
groups.small = {{ cpu_millis = 200, memory_mib = 256, slots = 2 }}
"""


class Program:
    """The one program of a host."""

    def __init__(self, lab: Lab, name: str, words: Words, variables: dict[str, str] | None = None) -> None:
        self.lab, self.name, self.words, self.variables = lab, name, words, variables or {}
        self.in_hand = threading.Lock()
        self.start()

    def start(self) -> None:
        self.process = self.lab.start(self.name, self.words, env=os.environ | self.variables)

    @contextlib.contextmanager
    def killed(self) -> Iterator[None]:
        with self.in_hand:
            self.process.kill()
            self.process.wait()
            yield
            self.start()

    def revive(self) -> int | None:
        """As systemd would. Gives its exit status, if it had stopped unasked."""
        if not self.in_hand.acquire(blocking=False):
            return None
        if (status := self.process.poll()) is not None:
            self.start()
        self.in_hand.release()
        return status


class Cluster(Admin):
    def __init__(
        self, lab: Lab, is_executor_on_http: bool, machines: dict[str, Machine], session_driver: str
    ) -> None:
        self.lab, self.programs, self.disks = lab, dict[str, Program](), dict[str, Path]()
        self.machines = machines
        self.struck_workers: list[str] = []
        for host in HOSTS:
            lab.add_host(host)
        folders = init_hosts("cluster", NODES, "--server", ",".join(SERVERS))
        super().__init__("cluster", NODES)
        settings = lab.folder / "settings.toml"
        settings.write_text(SETTINGS)
        for folder in folders:
            host, words = host_of(folder), start_words(folder)
            if host in NODES:
                self.disks[host] = folder / "data"
                self.disks[host].mkdir()
                run("mount", "--types=tmpfs", "--options=size=512m", "disk", self.disks[host])
                words = [*words, f"--http_port={MONITORING_PORT}"]
                self.programs[host] = Program(lab, folder.name, words)
            else:
                self.programs[host] = Program(lab, folder.name, [*words, f"--config={settings}"])
        until("a server leads", lambda: self.get("workers"))
        self.start_workers(is_executor_on_http)
        for worker in SESSION_AGENTS:
            self.start_session_agent(worker, session_driver)

    def token(self, role: str, pool: str) -> str:
        made = until("a token is made", lambda: self.get("tokens", {"role": role, "pool": pool}))
        return str(made["token"])

    def start_session_agent(self, worker: str, driver: str) -> None:
        host = SESSION_AGENTS[worker]
        script = (
            f". cluster/worker.env && exec sandfleet agent --id {worker} --data {worker} --pool {SESSIONS}"
            f" --driver {driver} --cpu-millis 8000 --memory-mib 8192 --allow-outbound {OWN_ADDRESS}"
        )
        variables = {
            "SANDFLEET_JOIN_TOKEN": self.token("join", SESSIONS),
            "PATH": f"{TOOLS}:{os.environ['PATH']}",
        }
        words = [*on(host), *self.machines[worker].words_to_join(), "sh", "-c", script]
        self.programs[host] = Program(self.lab, worker, words, variables)

    def start_workers(self, is_executor_on_http: bool) -> None:
        def start(host: str, name: str, words: str, **variables: str) -> None:
            script = f". cluster/worker.env && exec sandfleet {words} --data {name}"
            variables = {f"SANDFLEET_{key}": value for key, value in variables.items()}
            variables["SANDFLEET_NO_OUTBOUND"] = "true"
            self.programs[host] = Program(self.lab, name, [*on(host), "sh", "-c", script], variables)

        for number, host in enumerate(REAL_AGENTS):
            name = f"agent-{number}"
            words = f"agent --id {name} --pool {REAL} --driver bubblewrap --cpu-millis 8000 --memory-mib 8192"
            start(host, name, words, JOIN_TOKEN=self.token("join", REAL))
        words = f"agent --id sim --pool {SIMULATED} --driver simulated --count {SIMULATED_WORKERS}"
        self.programs[SIMULATED_AGENT] = Program(self.lab, "sim", [*on(SIMULATED_AGENT), *self.cli(words)])
        start(
            EXECUTOR,
            "executor",
            f"executor --pool {ELASTIC} --provider local --driver bubblewrap --interval 1s"
            + (" --http" if is_executor_on_http else ""),
            URL=",".join(f"https://{server}:7420" for server in SERVERS),
            TOKEN=self.token("executor", ELASTIC),
            JOIN_TOKEN=self.token("join", ELASTIC),
        )

    def call(
        self, connection: http.client.HTTPSConnection, path: str, body: object = None, method: str = ""
    ) -> tuple[int, Any]:
        """Status 0 stands for no answer."""
        try:
            reply = self.open(connection, path, body, method)
            return reply.status, json.load(reply)
        except (OSError, http.client.HTTPException):
            connection.close()
            return 0, {}

    def get(
        self, path: str, body: object = None, server: str = SERVERS[0], timeout: float = 10, method: str = ""
    ) -> Any:
        """None unless it succeeds."""
        with contextlib.closing(self.connect(server, timeout)) as connection:
            status, answer = self.call(connection, path, body, method)
        return answer if status in (200, 201) else None

    def health(self) -> Any:
        with contextlib.closing(self.connect(SERVERS[0], 10)) as connection:
            return self.call(connection, "operator/autopilot/health")[1]

    def ask_node(self, node: str, path: str) -> Any:
        try:
            with urllib.request.urlopen(f"http://{node}:{MONITORING_PORT}/{path}", timeout=2) as reply:
                return json.load(reply)
        except (OSError, http.client.HTTPException):
            return {}

    def replica(self, node: str) -> Any:
        """What this node says of its own copy of the log."""
        accounts = self.ask_node(node, "jsz?streams=true").get("account_details", [])
        streams = (stream for account in accounts for stream in account.get("stream_detail", []))
        return next((stream for stream in streams if stream["name"] == LOG_STREAM), {})

    def leading_node(self) -> str:
        def leads(node: str) -> bool:
            leader = self.replica(node).get("cluster", {}).get("leader", "")
            return bool(leader.startswith(self.programs[node].name))

        return until("a NATS node leads the log", lambda: next(filter(leads, NODES), None))

    def clients_of(self, node: str) -> set[str]:
        """The hosts that depend on it. A server's second connection, for autopilot, does not count."""
        connections = self.ask_node(node, "connz?auth=true").get("connections", [])
        return {one["ip"] for one in connections if one.get("authorized_user") != "system"} & set(HOSTS)

    def leading_server(self) -> str:
        """Or the first, while none leads."""
        return SERVERS[bool((self.get("status", server=SERVERS[1], timeout=1) or {}).get("is_leader"))]
