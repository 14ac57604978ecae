"""A throwaway `sandfleet dev`, from the outside."""

import contextlib
import http.client
import json
import os
import random
import subprocess
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import WAIT_TIMEOUT_S, memory_mib, output, started, wait_until


class Fleet:
    def __init__(self, sandfleet: Path, data: Path, process: subprocess.Popen[str]) -> None:
        self.sandfleet, self.data, self.process = sandfleet, data, process
        # Calls go here. It changes once a standby leads.
        self.url: str = self.dev["url"]
        self.headers = {"Authorization": f"Bearer {self.dev['token']}"}

    @property
    def dev(self) -> Any:
        """Read anew each time, since a child that is started again has another pid."""
        return json.loads((self.data / "dev.json").read_text())

    def log(self) -> str:
        """What `dev` and all its children have said."""
        return self.data.with_suffix(".log").read_text()

    def connect(self, timeout: float = WAIT_TIMEOUT_S) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(urllib.parse.urlsplit(self.url).netloc, timeout=timeout)

    def call_on(self, connection: http.client.HTTPConnection, method: str, path: str, body: object) -> Any:
        try:
            text = None if body is None else json.dumps(body).encode()
            connection.request(method, f"/v1/{path}", text, self.headers)
            reply = connection.getresponse()
            answer = json.load(reply)
        except http.client.HTTPException as error:
            raise RuntimeError(f"{method} {path}: {error!r}") from error
        if reply.status not in (200, 201):
            raise RuntimeError(f"{method} {path}: {reply.status} {answer}")
        return answer

    def call(self, method: str, path: str, body: object = None) -> Any:
        with contextlib.closing(self.connect()) as connection:
            return self.call_on(connection, method, path, body)

    def cli(self, *words: object) -> str:
        dev = self.dev
        where = {
            "SANDFLEET_URL": self.url,
            "SANDFLEET_TOKEN": dev["token"],
            "SANDFLEET_NATS": dev["nats_url"],
        }
        return output(self.sandfleet, *words, env=os.environ | where)

    def bench(self, *words: object, **claim: object) -> Any:
        return json.loads(self.cli("bench", "--json", "--claim", json.dumps(claim), *words))

    @contextlib.contextmanager
    def daemon(self, *words: object) -> Iterator[tuple[subprocess.Popen[str], Any]]:
        """Another server or agent, and the line that it prints when it is up."""
        env = os.environ | {"SANDFLEET_NATS": self.dev["nats_url"]}
        with (
            self.data.with_suffix(".log").open("a") as log,
            started(self.sandfleet, *words, "--json", stdout=subprocess.PIPE, stderr=log, env=env) as child,
        ):
            if not (line := child.stdout and child.stdout.readline()):
                raise RuntimeError(f"sandfleet {words[0]} exited:\n{self.log()}")
            yield child, json.loads(line)

    def index(self) -> int:
        return int(self.call("GET", "status")["index"])

    def events(self, after: int, *types: str) -> list[Any]:
        wanted = [word for name in types for word in ("--type", name)]
        lines = self.cli("events", "--json", "--no-follow", "--from", after, *wanted).splitlines()
        return [json.loads(line) for line in lines]

    def held(self) -> dict[str, int]:
        """How many sandboxes each ready worker holds."""
        held, query = dict[str, int](), ""
        while True:
            page = self.call("GET", f"workers?{query}")
            held |= {of["id"]: of["status"]["sandboxes"] for of in page["items"] if of["status"]["ready"]}
            if not page["next_page_token"]:
                return held
            query = urllib.parse.urlencode({"page_token": page["next_page_token"]})

    def memory(self, field: str = "VmRSS") -> dict[str, int]:
        """In MiB."""
        dev = self.dev
        pids = {"server": dev["server_pid"], "agent": dev["agent_pids"][0], "nats": dev["nats_pid"]}
        return {name: round(memory_mib(pid, field)) for name, pid in pids.items()}


@contextlib.contextmanager
def fleet(sandfleet: Path, data: Path, driver: str, workers: int) -> Iterator[Fleet]:
    """With default settings."""
    options = ["--driver", driver, "--workers", workers, "--data", data]
    ports = ["--listen", "127.0.0.1:0", "--nats-listen", "127.0.0.1:0"]
    ready, log = data / "dev.json", data.with_suffix(".log")
    with log.open("a") as sink, started(sandfleet, "dev", *options, *ports, stdout=sink, stderr=sink) as dev:
        wait_until("sandfleet dev to start", lambda: ready.exists() or dev.poll() is not None)
        if dev.poll() is not None:
            raise RuntimeError(f"sandfleet dev exited:\n{log.read_text()}")
        yield Fleet(sandfleet, data, dev)


@contextlib.contextmanager
def three_nodes(sandfleet: Path, data: Path, driver: str = "bubblewrap") -> Iterator[Fleet]:
    """The NATS nodes of `sandfleet init`, with TLS, and one server that speaks plain HTTP."""
    host = "127." + ".".join(str(random.randint(2, 254)) for _ in range(3))
    nodes = [f"{host}:{port}" for port in (4222, 4223, 4224)]
    folders = json.loads(output(sandfleet, "init", data, "--node", ",".join(nodes), "--json"))["folders"]
    secrets = json.loads((data / "authority.json").read_text())
    os.environ.update(SANDFLEET_CA_FILE=str(data / "ca.pem"), PATH=f"{sandfleet.parent}:{os.environ['PATH']}")
    with data.with_suffix(".log").open("a") as log, contextlib.ExitStack() as stack:
        for folder in folders[:3]:
            stack.enter_context(started(Path(folder) / "start", stdout=log, stderr=log))
        script = f'cd "$1"; . ./server.env; exec "$2" server --listen {host}:7420'
        server = stack.enter_context(
            started("sh", "-c", script, "sh", folders[3], sandfleet, stdout=log, stderr=log)
        )
        nats_url = ",".join(f"tls://sandfleet:{secrets['nats_password']}@{node}" for node in nodes)
        dev = {"url": f"http://{host}:7420", "token": secrets["admin_token"], "nats_url": nats_url}
        (data / "dev.json").write_text(json.dumps(dev | {"server_pid": server.pid}))
        ours = Fleet(sandfleet, data, server)

        def is_healthy() -> bool:
            with contextlib.suppress(OSError, RuntimeError):
                return bool(ours.call("GET", "operator/autopilot/health")["healthy"])
            return False

        wait_until("the cluster to be healthy", is_healthy, 0.5)
        stack.enter_context(ours.daemon("agent", "--id", "real", "--driver", driver, "--data", data / "real"))
        yield ours


def one_worker(
    sandfleet: Path, data: Path, driver: str, on_three_nodes: bool
) -> contextlib.AbstractContextManager[Fleet]:
    return three_nodes(sandfleet, data, driver) if on_three_nodes else fleet(sandfleet, data, driver, 1)


def warnings(ours: Fleet) -> list[str]:
    """The last few, which may explain a figure."""
    return [line for line in ours.log().splitlines() if " WARN " in line or " ERROR " in line][-10:]
