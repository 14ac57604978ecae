"""Regions and a hub from `sandfleet init`, with TLS, and each host in a network namespace."""

import contextlib
import http.client
import itertools
import json
import ssl
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lab import NATS_SERVER, Lab, Words, run, succeeds, until

HUB = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
TABLES = itertools.count()


def init_hosts(name: str, hosts: list[str], *options: str) -> list[Path]:
    """The folders of the NATS nodes, and then those of the servers."""
    init = run("sandfleet", "init", name, "--json", "--node", ",".join(hosts), *options)
    return [Path(folder) for folder in json.loads(init)["folders"]]


def host_of(folder: Path) -> str:
    return ".".join(folder.name.split("-")[1:5])


def start_words(folder: Path) -> Words:
    return [*on(host_of(folder)), "env", f"SANDFLEET_NATS_SERVER={NATS_SERVER}", folder / "start"]


def start_hosts(lab: Lab, name: str, hosts: list[str], *options: str) -> None:
    for host in hosts:
        lab.add_host(host)
    for folder in init_hosts(name, hosts, *options):
        lab.start(folder.name, start_words(folder))


def on(host: str) -> list[str]:
    return ["nsenter", f"--net=/run/netns/{host}"]


@contextlib.contextmanager
def dropping(senders: Collection[str], receivers: Collection[str]) -> Iterator[None]:
    """The receivers get no packet from the senders. The rules are in the receivers' own namespaces."""
    table = f"cut{next(TABLES)}"
    rule = f"type filter hook input priority 0; ip saddr {{ {', '.join(senders)} }} drop;"
    for host in receivers:
        run(*on(host), "nft", "--file", "-", input=f"table ip {table} {{\nchain in {{ {rule} }}\n}}\n")
    yield
    for host in receivers:
        run(*on(host), "nft", "delete", "table", "ip", table)


@contextlib.contextmanager
def partition(these: Collection[str], those: Collection[str]) -> Iterator[None]:
    with dropping(these, those), dropping(those, these):
        yield


class Admin:
    """Calls a cluster that `init` has written to the folder `name`."""

    def __init__(self, name: str, hosts: list[str]) -> None:
        self.name, self.hosts = name, hosts
        self.secrets = json.loads(Path(name, "authority.json").read_text())
        self.tls = ssl.create_default_context(cafile=f"{name}/ca.pem")

    def cli(self, words: str) -> list[str]:
        nats = ",".join(f"tls://sandfleet:{self.secrets['nats_password']}@{host}:4222" for host in self.hosts)
        variables = f"SANDFLEET_NATS={nats} XDG_STATE_HOME=$PWD/{self.name}"
        return ["sh", "-c", f". {self.name}/admin.env && {variables} exec sandfleet {words}"]

    def connect(self, host: str | None = None, timeout: float = 60) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(host or self.hosts[0], 7420, timeout=timeout, context=self.tls)

    def open(
        self, connection: http.client.HTTPSConnection, path: str, body: object = None, method: str = ""
    ) -> http.client.HTTPResponse:
        usual, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(
            method or usual, f"/v1/{path}", text, {"Authorization": f"Bearer {self.secrets['admin_token']}"}
        )
        return connection.getresponse()


class Region(Admin):
    """It has simulated workers."""

    def __init__(self, lab: Lab, name: str, hosts: list[str], workers: int, is_joined: bool = True) -> None:
        start_hosts(lab, name, hosts, "--region", name, *(["--hub", "hub"] if is_joined else []))
        super().__init__(name, hosts)
        until(f"{name} is healthy", lambda: succeeds(*self.cli("operator autopilot health")))
        lab.start(f"agent-{name}", [*on(hosts[0]), *self.cli(f"agent --driver simulated --count {workers}")])
        until(
            f"{name} has its workers",
            lambda: run(*self.cli("worker list --json")).count('"ready":true') == workers,
        )

    def get(self, path: str) -> Any:
        return json.load(self.open(self.connect(), path))

    def sees_all_up_to_date(self, count: int) -> bool:
        regions = self.get("regions")["items"]
        return len(regions) == count and not any(
            region["stale"] or region["lag_seconds"] > 1 for region in regions
        )
