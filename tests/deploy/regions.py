"""Regions and a hub from `sandfleet init`, with TLS, and each host in a network namespace."""

import http.client
import json
import ssl
from pathlib import Path
from typing import Any

from lab import NATS_SERVER, Lab, run, succeeds, until

HUB = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]


def start_hosts(lab: Lab, name: str, hosts: list[str], *options: str) -> None:
    init = run("sandfleet", "init", name, "--json", "--node", ",".join(hosts), *options)
    for host in hosts:
        lab.add_host(host)
    for folder in map(Path, json.loads(init)["folders"]):
        host = ".".join(folder.name.split("-")[1:5])
        lab.start(folder.name, [*on(host), "env", f"SANDFLEET_NATS_SERVER={NATS_SERVER}", folder / "start"])


def on(host: str) -> list[str]:
    return ["nsenter", f"--net=/run/netns/{host}"]


class Region:
    """It has simulated workers."""

    def __init__(self, lab: Lab, name: str, hosts: list[str], workers: int, is_joined: bool = True) -> None:
        self.name, self.hosts = name, hosts
        start_hosts(lab, name, hosts, "--region", name, *(["--hub", "hub"] if is_joined else []))
        self.secrets = json.loads(Path(name, "authority.json").read_text())
        self.tls = ssl.create_default_context(cafile=f"{name}/ca.pem")
        until(f"{name} is healthy", lambda: succeeds(*self.cli("operator autopilot health")))
        lab.start(f"agent-{name}", [*on(hosts[0]), *self.cli(f"agent --driver simulated --count {workers}")])
        until(
            f"{name} has its workers",
            lambda: run(*self.cli("worker list --json")).count('"ready":true') == workers,
        )

    def cli(self, words: str) -> list[str]:
        nats = f"tls://sandfleet:{self.secrets['nats_password']}@{self.hosts[0]}:4222"
        variables = f"SANDFLEET_NATS={nats} XDG_STATE_HOME=$PWD/{self.name}"
        return ["sh", "-c", f". {self.name}/admin.env && {variables} exec sandfleet {words}"]

    def connect(self) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(self.hosts[0], 7420, timeout=60, context=self.tls)

    def open(
        self, connection: http.client.HTTPSConnection, path: str, body: object = None
    ) -> http.client.HTTPResponse:
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(
            method, f"/v1/{path}", text, {"Authorization": f"Bearer {self.secrets['admin_token']}"}
        )
        return connection.getresponse()

    def get(self, path: str) -> Any:
        return json.load(self.open(self.connect(), path))

    def sees_all_up_to_date(self, count: int) -> bool:
        regions = self.get("regions")["items"]
        return len(regions) == count and not any(
            region["stale"] or region["lag_seconds"] > 1 for region in regions
        )
