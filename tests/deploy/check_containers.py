"""Under podman, docs/containers.md gives a cluster whose sandboxes outlive their agent's container."""

import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from context import let_in
from engine import APT_PORT, Engine
from guide import commands
from lab import OWN_ADDRESS, REPOSITORY, Lab, once_healthy, run, until

# Sandboxes may reach it, since it is not private. Every name leads to it.
INTERNET = "203.0.113.10"
REGISTRY = """version: 0.1
storage: {filesystem: {rootdirectory: /var/lib/docker-registry}}
http: {addr: "%(address)s:443", tls: {certificate: %(folder)s/hub.crt, key: %(folder)s/hub.key}}
"""
BUSYBOX = """FROM scratch
COPY bin/busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
"""
COMPOSE = "podman compose --file deploy/compose.yaml"
AGENT = "sandfleet-agent-1"
# Its count is only in memory.
COUNTER = "n=0; while true; do n=$((n + 1)); echo $n; sleep 0.2; done"


def start_docker_hub(engine: Engine) -> str:
    """A real registry with `busybox`, and a name server. Gives the registry's certificate."""
    folder = engine.lab.folder
    run("ip", "address", "add", INTERNET, "dev", "lo")
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout hub.key -out hub.crt"
    )
    names = "subjectAltName=DNS:registry-1.docker.io"
    run(*request.split(), "-subj", "/CN=hub", "-addext", names, "-addext", "basicConstraints=CA:FALSE")
    Path("registry.yaml").write_text(REGISTRY % {"address": INTERNET, "folder": folder})
    engine.start("registry", f"docker-registry serve {folder}/registry.yaml")
    options = f"--no-daemon --no-resolv --bind-interfaces --listen-address={OWN_ADDRESS} --local=/#/"
    engine.start("names", f"dnsmasq {options} --address=/#/{INTERNET}")
    engine.make_image("small", BUSYBOX, Path("/usr"))
    push = "podman push --tls-verify=false small docker.io/library/busybox"
    until("the registry has busybox", lambda: engine.succeeds(push))
    return Path("hub.crt").read_text()


def assert_context_is_as_predicted(engine: Engine) -> None:
    """The quick check `context` reads .dockerignore by itself."""
    seen = engine.lab.folder / "context"
    Path("copy").write_text("FROM scratch\nCOPY . /\n")
    engine.run(f"podman build --file {engine.lab.folder}/copy --output {seen} .")
    names = run("git", "-c", "safe.directory=*", "ls-files", cwd=REPOSITORY).splitlines()
    tracked = {PurePosixPath(name) for name in names if (REPOSITORY / name).is_file()}
    differences = {path for path in tracked if (seen / path).exists()} ^ let_in(tracked)
    assert not differences, differences


class Cluster:
    """As the host reaches it."""

    def __init__(self, engine: Engine, token: str) -> None:
        self.engine = engine
        self.variables = [f"SANDFLEET_TOKEN={token}", "SANDFLEET_URL=https://localhost:7430"]
        self.variables.append(f"SANDFLEET_CA_FILE={engine.lab.folder}/sandfleet-ca.pem")

    def words(self, *words: str) -> list[str]:
        return ["env", *self.variables, "sandfleet", *words]

    def run(self, line: str) -> str:
        return run(*self.words(*shlex.split(line)))

    def get(self, line: str) -> Any:
        return json.loads(self.run(f"{line} --json"))

    def until_state(self, sandbox: str, state: str) -> Any:
        def probe() -> Any:
            status = self.get(f"sandbox get {sandbox}")["status"]
            assert status["state"] in (state, "running", "paused", "pending", "starting"), status
            return status["state"] == state and status

        return until(f"{sandbox} is {state}", probe)

    def count(self) -> int:
        lines = self.run("sandbox logs counter").split()
        assert lines == [str(number + 1) for number in range(len(lines))], f"it began again: {lines}"
        return len(lines)

    def assert_counter_goes_on(self) -> None:
        self.until_state("counter", "running")
        before = self.count()
        until("it counts on", lambda: self.count() > before)


def assert_is_whole(cluster: Cluster) -> None:
    engine = cluster.engine
    assert once_healthy(cluster.words)["failure_tolerance"] == 1
    engine.run("podman healthcheck run sandfleet-server-1-1")
    for host in ("nats-1", "server-2"):
        files = engine.run(f"podman exec sandfleet-{host}-1 ls /etc/sandfleet").split()
        assert "start" in files and "authority.json" not in files, files
    worker = cluster.run("worker get worker-1 --json")
    for label in ("sandfleet/images", "sandfleet/outbound", "sandfleet/checkpoints", "cgroup-v"):
        assert label in worker, f"it lacks {label}: {worker}"


def assert_every_driver_works(cluster: Cluster) -> None:
    page = f"http://example.test:{APT_PORT}/forky/wanted"
    cluster.run("volume create notes --size-mib 16")
    claim = "run --network outbound --volume notes:/notes"
    cluster.run(f"{claim} -- curl --fail --output /notes/page {page}")
    for driver in ("runc", "runsc"):
        cluster.engine.run(f"{COMPOSE} run --rm cli template add {driver} --image busybox --driver {driver}")
        said = cluster.run(f"{claim} --template {driver} -- sh -c 'cat /notes/page; wget -qO- {page}'")
        assert said.split() == ["criu", "criu"], said
    cluster.run("sandbox create --id greedy --image busybox --memory-mib 64 -- tail /dev/zero")
    until("it is out of memory", lambda: "out_of_memory" in cluster.run("sandbox get greedy --json"))
    states = f"podman exec {AGENT} sh -c 'cat /proc/[0-9]*/stat 2>/dev/null || true'"
    until("no zombie is left", lambda: ") Z " not in cluster.engine.run(states))


def assert_kill_spares_what_is_saved(cluster: Cluster) -> None:
    cluster.run(f"sandbox create --id counter --image busybox --ttl 1h -- sh -c {shlex.quote(COUNTER)}")
    cluster.assert_counter_goes_on()
    # The first save also stores the guest's program, which takes long if that is a debug build.
    cluster.run("sandbox pause counter")
    until("it is saved", lambda: cluster.get("sandbox get counter")["status"]["saved"], seconds=900)
    cluster.run("sandbox pause counter --wait hibernated")
    cluster.run("sandbox create --id doomed --image busybox")
    cluster.engine.run(f"podman kill {AGENT}; podman wait {AGENT}; podman start {AGENT}")
    assert cluster.until_state("doomed", "crashed")["reason"] == "worker_restarted"
    cluster.run("sandbox resume counter")
    cluster.assert_counter_goes_on()


def assert_restart_drains(cluster: Cluster) -> None:
    cluster.run("sandbox create --id busy")
    command = commands("Stop or restart an agent", "containers").replace("docker compose", COMPOSE)
    restart = cluster.engine.start("restart", command)
    until("the agent drains", lambda: "sandfleet/draining" in cluster.run("worker list --json"))
    assert cluster.run("sandbox exec busy -- echo alive") == "alive\n"
    cluster.run("sandbox release busy")
    assert restart.wait() == 0
    cluster.assert_counter_goes_on()
    assert cluster.engine.run(f"podman logs {AGENT} 2>&1").count("connected as") == 3


def assert_down_and_up_lose_nothing(cluster: Cluster) -> None:
    cluster.engine.run(f"{COMPOSE} down; {COMPOSE} up --detach")
    assert cluster.run("run --image busybox -- echo back") == "back\n"
    cluster.assert_counter_goes_on()
    cluster.run("sandbox release counter")


def follow_the_page(engine: Engine, build_options: Callable[[], str]) -> None:
    folder = engine.lab.folder
    engine.make_stand_ins(trusted=start_docker_hub(engine))
    assert_context_is_as_predicted(engine)
    run("install", engine.lab.sandfleet, "sandfleet")
    shims = f"""exec 2>&1; sandfleet() {{ {folder}/sandfleet "$@"; }}
        docker() {{
            if [ "$1" = build ]; then podman "$@" {build_options()}
            else podman "$@" 2>>{folder}/compose.log; fi
        }}
        """
    page = "".join(commands(heading, "containers") for heading in ("Run a cluster", "Reach it from the host"))
    try:
        said = engine.run(f"{shims}{page}echo $SANDFLEET_TOKEN")
        assert "\nhello\nhello from an image\n" in said and "worker-1" in said, said
        print(*re.findall(r"^ +(?:Compiling|Finished) .*\n", said, flags=re.MULTILINE), sep="", end="")
        cluster = Cluster(engine, token=said.split()[-1])
        assert_is_whole(cluster)
        assert_every_driver_works(cluster)
        assert_kill_spares_what_is_saved(cluster)
        assert_restart_drains(cluster)
        assert_down_and_up_lose_nothing(cluster)
    finally:
        for name in engine.run("podman ps --all --format {{.Names}}").split():
            engine.run(f"podman logs {name} &>{folder}/{name}.log")
    engine.run(f"{COMPOSE} down --volumes")
    assert engine.run("podman ps --all --quiet; podman volume ls --quiet") == ""


def check(lab: Lab) -> None:
    with Engine(lab) as engine:
        follow_the_page(engine, engine.options_for_own_binary)
