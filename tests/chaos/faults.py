"""The faults, and a seed's schedule of them. Three tracks at once strike NATS, programs and sessions."""

import errno
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from lab import until
from regions import dropping, partition

from .cluster import (
    EXECUTOR,
    HOSTS,
    NODES,
    REAL_AGENTS,
    SERVERS,
    SESSION_AGENTS,
    SIMULATED_AGENT,
    Cluster,
)
from .history import REBOOT, SESSIONS

# It lasts while its context does.
Fault = Callable[[Cluster, random.Random], AbstractContextManager[object]]
Target = Callable[[Cluster, random.Random], str]
Harm = Callable[[Cluster, str], AbstractContextManager[object]]
SHORTEST_ELECTION = 4
SPLIT_TRIES = 5
# How long a fault waits for a worker that holds a saved session.
AIM_SECONDS = 3


def others(*hosts: str) -> list[str]:
    return [host for host in HOSTS if host not in hosts]


def a_node(cluster: Cluster, dice: random.Random) -> str:
    return cluster.leading_node() if dice.random() < 0.7 else dice.choice(NODES)


def a_server(cluster: Cluster, dice: random.Random) -> str:
    return cluster.leading_server() if dice.random() < 0.8 else dice.choice(SERVERS)


def one_of(*hosts: str) -> Target:
    return lambda _, dice: dice.choice(hosts)


def announce(what: str) -> None:
    print(time.strftime("%H:%M:%S", time.gmtime()), what, flush=True)


def strike(target: Target, harm: Harm) -> Fault:
    def fault(cluster: Cluster, dice: random.Random) -> AbstractContextManager[object]:
        host = target(cluster, dice)
        announce(f"{harm.__name__}: {cluster.programs[host].name}")
        return harm(cluster, host)

    return fault


def kill(cluster: Cluster, host: str) -> AbstractContextManager[None]:
    return cluster.programs[host].killed()


@contextmanager
def freeze(cluster: Cluster, host: str) -> Iterator[None]:
    cluster.programs[host].process.send_signal(signal.SIGSTOP)
    yield
    cluster.programs[host].process.send_signal(signal.SIGCONT)


def cut(_: Cluster, host: str) -> AbstractContextManager[None]:
    return partition([host], others(host))


def deafen(_: Cluster, host: str) -> AbstractContextManager[None]:
    return dropping(others(host), [host])


def mute(_: Cluster, host: str) -> AbstractContextManager[None]:
    return dropping([host], others(host))


def one_way(target: Target) -> Fault:
    return lambda cluster, dice: strike(target, dice.choice([deafen, mute]))(cluster, dice)


@contextmanager
def split(cluster: Cluster, node: str) -> Iterator[None]:
    """It keeps its clients, if possible with one server. Each side then has a server that hears NATS."""
    standby = SERVERS[SERVERS.index(cluster.leading_server()) - 1]
    for _ in range(SPLIT_TRIES):
        if len(cluster.clients_of(node) & set(SERVERS)) == 1:
            break
        # A server picks its node at random.
        with kill(cluster, standby):
            pass
        until("the server has a node", lambda: any(standby in cluster.clients_of(one) for one in NODES))
    side = [node, *cluster.clients_of(node)]
    with partition(side, others(*side)):
        # The schedule's time is spent with a leader on each side, if they elect one that soon.
        time.sleep(SHORTEST_ELECTION)
        yield


def cut_one_route(_: Cluster, node: str) -> AbstractContextManager[None]:
    return partition([node], [NODES[NODES.index(node) - 1]])


def fill(disk: Path) -> Path:
    filler = disk / "filler"
    with filler.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC, error
    return filler


@contextmanager
def fill_disk(cluster: Cluster, node: str) -> Iterator[None]:
    filler = fill(cluster.disks[node])
    yield
    # A node that could not write has turned its JetStream off.
    with kill(cluster, node):
        filler.unlink()


@contextmanager
def wipe(cluster: Cluster, node: str) -> Iterator[None]:
    with kill(cluster, node):
        for path in cluster.disks[node].iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    yield


@contextmanager
def wipe_a_witness(cluster: Cluster, leader: str) -> Iterator[None]:
    """Two nodes store frames that the third lacks. Then one of the two is down, and the other is empty."""
    witness, behind = (node for node in NODES if node != leader)

    def length() -> int:
        return int(cluster.replica(leader).get("state", {}).get("last_seq", 0))

    with ExitStack() as later:
        with kill(cluster, behind):
            goal = length() + 20
            until("two nodes have stored more", lambda: length() >= goal)
            later.enter_context(kill(cluster, leader))
            later.enter_context(wipe(cluster, witness))
        yield


def on_all(hosts: list[str], harm: Harm) -> Fault:
    @contextmanager
    def fault(cluster: Cluster, dice: random.Random) -> Iterator[None]:
        with ExitStack() as stack:
            for host in hosts:
                stack.enter_context(strike(one_of(host), harm)(cluster, dice))
            yield

    return fault


def the_leading_node(cluster: Cluster, _: random.Random) -> str:
    return cluster.leading_node()


def a_session_agent(cluster: Cluster, dice: random.Random) -> str:
    """If possible one with a saved sandbox, which could then be restored beside its old copy."""
    give_up_at = time.monotonic() + AIM_SECONDS
    while time.monotonic() < give_up_at:
        paused = cluster.get(f"sandboxes?pool={SESSIONS}&state=paused", timeout=1) or {}
        for status in (sandbox["status"] for sandbox in paused.get("items", [])):
            if status["saved"] and status["worker"]:
                return SESSION_AGENTS[status["worker"]]
        time.sleep(0.1)
    return dice.choice(list(SESSION_AGENTS.values()))


@contextmanager
def reboot(cluster: Cluster, host: str) -> Iterator[None]:
    worker = cluster.programs[host].name
    cluster.struck_workers.append(worker)
    with kill(cluster, host):
        cluster.machines[worker].cut_power()
        yield


@contextmanager
def give_up(cluster: Cluster, host: str) -> Iterator[None]:
    """The log ends the worker's bindings while its agent, which still holds the sandboxes, hears nothing."""
    path = f"workers/{cluster.programs[host].name}"
    cluster.struck_workers.append(cluster.programs[host].name)

    def raise_epoch() -> object:
        worker = cluster.get(path, timeout=2)
        return worker and cluster.get(path, worker | {"epoch": worker["epoch"] + 1}, timeout=2, method="PUT")

    with cut(cluster, host):
        until("the worker has a new epoch", raise_epoch)
        yield


@contextmanager
def drain(cluster: Cluster, host: str) -> Iterator[None]:
    path = f"workers/{cluster.programs[host].name}"
    until("the worker drains", lambda: cluster.get(f"{path}/drain", {}))
    yield
    until("the worker is active again", lambda: cluster.get(f"{path}/uncordon", {}))


# A run takes neighbours. Those that lose data are apart, since nothing survives the loss of two copies.
ON_NATS: dict[str, Fault] = {
    "nats-kill": strike(a_node, kill),
    "nats-wipe": strike(a_node, wipe),
    "nats-freeze": strike(a_node, freeze),
    "nats-split": strike(the_leading_node, split),
    "nats-disk-full": strike(a_node, fill_disk),
    "nats-kill-all": on_all(NODES, kill),
    "nats-one-route": strike(a_node, cut_one_route),
    "nats-wipe-witness": strike(the_leading_node, wipe_a_witness),
    "nats-one-way": one_way(a_node),
    "nats-cut": strike(a_node, cut),
    "nats-all-disks-full": on_all(NODES, fill_disk),
}
LOSING_DATA = {"nats-wipe", "nats-wipe-witness"}
ON_PROGRAMS: dict[str, Fault] = {
    "server-kill": strike(a_server, kill),
    "agent-freeze": strike(one_of(*REAL_AGENTS), freeze),
    "server-cut": strike(a_server, cut),
    "executor-kill": strike(one_of(EXECUTOR), kill),
    "agent-cut": strike(one_of(*REAL_AGENTS, SIMULATED_AGENT), cut),
    "server-freeze": strike(a_server, freeze),
    "agent-kill": strike(one_of(*REAL_AGENTS), kill),
    "executor-cut": strike(one_of(EXECUTOR), cut),
    "server-one-way": one_way(a_server),
    REBOOT: strike(one_of(SIMULATED_AGENT), kill),
    "server-kill-all": on_all(SERVERS, kill),
    "agent-one-way": one_way(one_of(*REAL_AGENTS, SIMULATED_AGENT)),
    "executor-freeze": strike(one_of(EXECUTOR), freeze),
}
ON_SESSIONS: dict[str, Fault] = {
    "session-agent-kill": strike(one_of(*SESSION_AGENTS.values()), kill),
    "session-worker-given-up": strike(a_session_agent, give_up),
    "session-worker-drain": strike(one_of(*SESSION_AGENTS.values()), drain),
    "session-worker-reboot": strike(a_session_agent, reboot),
    "session-agent-one-way": one_way(one_of(*SESSION_AGENTS.values())),
}
KINDS = ON_NATS | ON_PROGRAMS | ON_SESSIONS
# The faults, how many a run has, and how long one lasts. NATS takes up to 9 s to elect a leader.
TRACKS = [(ON_NATS, 2, (4, 13)), (ON_PROGRAMS, 4, (0.5, 6)), (ON_SESSIONS, 3, (1, 7))]


class Step(NamedTuple):
    kind: str
    pause: float
    seconds: float
    seed: int

    def take(self, cluster: Cluster) -> None:
        time.sleep(self.pause)
        with KINDS[self.kind](cluster, random.Random(self.seed)):
            time.sleep(self.seconds)
        announce(f"{self.kind} is over")


def schedule(seed: int, only: list[str]) -> list[list[Step]]:
    """Any ten seeds in a row have every kind between them."""
    dice, tracks = random.Random(seed), []
    for faults, count, seconds in TRACKS:
        names = list(faults)
        kinds = [names[(seed + step) % len(names)] for step in range(count)]
        dice.shuffle(kinds)
        # Last, since the runbook has the operator wait until such a node has been replaced.
        kinds.sort(key=lambda kind: kind in LOSING_DATA)
        if only:
            kinds = [kind for kind in only if kind in faults]
        tracks.append(
            [Step(kind, dice.uniform(0.5, 3), dice.uniform(*seconds), dice.getrandbits(32)) for kind in kinds]
        )
    return tracks
