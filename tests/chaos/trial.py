"""One run: start a cluster, load it, strike it, require progress, and compare."""

import json
import random
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lab import Lab, run, succeeds, until

from . import forgeries, rules
from .clients import IDS, Client, keep_watching, load, meanwhile
from .cluster import NODES, REAL_AGENTS, SERVERS, SESSION_AGENTS, SIMULATED_WORKERS, Cluster
from .faults import Step, announce, wipe
from .history import ELASTIC, REAL, SESSIONS, SIMULATED, History, Inventory
from .machines import Machine
from .sessions import Session, keep_listening
from .store import take_inventory

REPORT = "report.json"
EXPORT = "audit export >log.jsonl"
EVERY_STATE = "pending,starting,running,paused,ended,crashed"
COUNTED_EVENTS = {
    "LeaderElected": "terms",
    "PoolScaledIn": "scale_ins",
    "SandboxClaimed": "sandboxes",
    "SandboxSaved": "saves",
    "SandboxSaveFailed": "failed saves",
    "SandboxHibernated": "hibernations",
    "SandboxDeparted": "moves",
}
COLLECTION_SECONDS = 60
SESSION_COUNT = 3
SESSION_DRIVERS = ["runsc", "runc"]
CHECKPOINTS_LABEL = "sandfleet/checkpoints"


class Trial:
    def __init__(self, lab: Lab, seed: int, machines: dict[str, Machine]) -> None:
        self.seed, self.history, self.replaced = seed, History(), 0
        self.cluster = Cluster(
            lab,
            is_executor_on_http=seed % 3 == 0,
            machines=machines,
            session_driver=SESSION_DRIVERS[seed % 2],
        )
        self.clients = [Client(self.cluster, self.history, server) for server in SERVERS]
        self.sessions = [
            Session(Client(self.cluster, self.history, SERVERS[number % len(SERVERS)]))
            for number in range(SESSION_COUNT)
        ]

    def run(self, tracks: list[list[Step]]) -> None:
        with meanwhile(
            partial(keep_watching, self.cluster, self.history), partial(keep_listening, self.history)
        ):
            self.until_whole()
            self.require_checkpoints()
            # They must outlive every fault.
            elders = [self.start(client, REAL) for client in self.clients]
            jobs = load(self.cluster, self.history, self.seed)
            for session in self.sessions:
                session.until_it_runs()
                jobs.append(partial(session.keep_working, random.Random(f"{self.seed} {session.sandbox}")))
            with meanwhile(*jobs), ThreadPoolExecutor() as pool:
                until("the executor has made a machine", lambda: self.history.machines)
                list(pool.map(self.follow, tracks))
            announce("every fault is over")
            self.history.struck_workers = self.cluster.struck_workers
            self.require_progress(elders)
            self.until_whole()
        self.collect()

    def require_checkpoints(self) -> None:
        for worker in until("the workers are listed", lambda: self.items(f"workers?pool={SESSIONS}")):
            fix = "run `sandfleet doctor` to see what this machine lacks"
            assert CHECKPOINTS_LABEL in json.dumps(worker), f"{worker['id']} cannot save memory: {fix}"

    def require_sessions(self) -> None:
        """Each goes through the store once more, which must have all that the log names meanwhile."""
        self.until_whole()
        for session in self.sessions:
            session.until_it_runs()
            session.hibernate()
        self.history.inventories.append(until("NATS lists its parts", partial(take_inventory, self.cluster)))
        for session in self.sessions:
            session.until_it_runs()
        announce("sessions are resumed again")
        self.sessions[0].move()
        self.sessions[0].until_it_runs()
        announce("a session has moved")

    def release_the_paused(self) -> bool:
        """Their leases last for days. True once no sandbox is left."""
        sandboxes = self.items("sandboxes")
        for sandbox in sandboxes or []:
            if sandbox["status"]["state"] == "paused" or sandbox["spec"]["pool"] == SESSIONS:
                self.clients[0].release(sandbox["id"])
        return bool(sandboxes == [])

    def await_collection(self) -> None:
        """The rules judge what is left."""
        give_up_at = time.monotonic() + COLLECTION_SECONDS

        def last_inventory() -> Inventory | None:
            inventory = take_inventory(self.cluster)
            return None if inventory and inventory.parts and time.monotonic() < give_up_at else inventory

        self.history.inventories.append(until("NATS lists its parts", last_inventory))

    def follow(self, track: list[Step]) -> None:
        for step in track:
            self.history.faults.append(step.kind)
            step.take(self.cluster)

    def items(self, path: str) -> Any:
        """None if there is no answer."""
        return (self.cluster.get(path) or {}).get("items")

    def until_whole(self) -> None:
        def ready_workers() -> int:
            workers = self.items("workers") or []
            return sum(worker["status"]["ready"] and worker["pool"] != ELASTIC for worker in workers)

        until(
            "every worker is ready",
            lambda: ready_workers() == len(REAL_AGENTS) + len(SESSION_AGENTS) + SIMULATED_WORKERS,
        )
        until("the log has three sound copies", self.has_sound_copies)

    def has_sound_copies(self) -> bool:
        """A node that full disks have left stuck is replaced, as the health report advises."""
        health = self.cluster.health()
        stuck = [warning for warning in health.get("warnings", []) if " is stuck" in warning]
        is_replacing = sum(peer["kind"] == "nats" for peer in health.get("servers", [])) != len(NODES)
        for node in NODES if stuck and not is_replacing and self.has_filled_the_disks() else []:
            if stuck[0].startswith(self.cluster.programs[node].name):
                announce(stuck[0])
                self.replaced += 1
                with wipe(self.cluster, node):
                    return False
        lengths = {self.cluster.replica(node).get("state", {}).get("last_seq") for node in NODES}
        return health.get("failure_tolerance") == 1 and not is_replacing and len(lengths) == 1

    def has_filled_the_disks(self) -> bool:
        return "nats-all-disks-full" in self.history.faults

    def start(self, client: Client, pool: str) -> str:
        sandbox = str(next(IDS))

        def runs() -> bool:
            nonlocal sandbox
            state = client.claim(sandbox, pool, 3600).body.get("status", {}).get("state")
            # The rules judge whether it had a reason to.
            if state == "crashed":
                sandbox = str(next(IDS))
            return bool(state == "running")

        until(f"{client.server} starts a sandbox in pool {pool}", runs)
        until(f"{sandbox} is renewed", lambda: client.renew(sandbox, 3600).status == 200)
        return sandbox

    def require_progress(self, elders: list[str]) -> None:
        first, second = self.clients
        newcomers = [self.start(first, SIMULATED), self.start(second, REAL)]
        announce("claims are placed again")
        for sandbox in elders:
            answer = partial(self.cluster.get, f"sandboxes/{sandbox}/exec", {"command": ["echo", "alive"]})
            assert until(f"{sandbox} runs a command", answer)["stdout"] == "alive\n"
        self.require_sessions()
        for sandbox in [*elders, *newcomers]:
            until(f"{sandbox} is released", partial(lambda one: first.release(one).shows_sandbox, sandbox))
        until("every claim has resolved, and every lease is reaped", self.release_the_paused)
        until("every command has ended", lambda: all(one.gone_by for one in self.history.commands))
        announce("no sandbox is left")
        plan = partial(self.cluster.get, f"pools/{ELASTIC}/plan")
        until("the planner has no machine left", lambda: (plan() or {}).get("machines") == [])
        until("every machine is deleted", lambda: all(one.gone_by for one in self.history.machines))
        announce("no machine is left")
        self.await_collection()

    def listing(self, server: str) -> list[Any]:
        found, token = list[Any](), ""
        while token is not None:
            path = f"sandboxes?state={EVERY_STATE}&page_token={token}"
            page = until(f"{server} lists its sandboxes", partial(self.cluster.get, path, server=server))
            found, token = [*found, *page["items"]], page["next_page_token"]
        return found

    def collect(self) -> None:
        history, cli = self.history, self.cluster.cli
        history.listings = {server: self.listing(server) for server in SERVERS}
        self.export()
        # The log passes the checker, and goes through the head of the export.
        run(*cli(f"audit verify --head {history.log[-1]['frame']['hash']}"))

        def are_equally_long() -> bool:
            for node in NODES:
                state = self.cluster.replica(node).get("state", {})
                history.replicas[node] = [state.get(key) for key in ("last_seq", "messages", "bytes")]
            return len({last for last, *_ in history.replicas.values()}) == 1

        until("the copies of the log are equally long", are_equally_long)

    def export(self) -> None:
        until("the log is exported", lambda: succeeds(*self.cluster.cli(EXPORT)))
        self.history.log = [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]

    def counts(self) -> Counter[str]:
        history = self.history
        counts = Counter(history.faults)
        counts.update(
            COUNTED_EVENTS[event["type"]] for event in history.log if event["type"] in COUNTED_EVENTS
        )
        of_sessions = [event for event in history.log if event.get("pool") == SESSIONS]
        counts.update("restores of real memory" for event in of_sessions if event.get("is_restore"))
        counts.update("moves of real memory" for event in of_sessions if event["type"] == "SandboxDeparted")
        counts.update(
            "refusals and timeouts" if one.status in (0, 503) else "answers" for one in history.answers
        )
        return counts + Counter(
            {"real sandboxes": len(history.commands), "stuck nodes replaced": self.replaced}
        )

    def keep_evidence(self) -> None:
        Path("history.json").write_text(json.dumps(asdict(self.history)))
        for node, disk in self.cluster.disks.items():
            with self.cluster.programs[node].killed():
                shutil.copytree(disk, f"disk-{node}", ignore=shutil.ignore_patterns("filler"))


def passes(lab: Lab, seed: int, tracks: list[list[Step]]) -> bool:
    with ExitStack() as cleanup:
        machines = {worker: Machine(lab, worker) for worker in SESSION_AGENTS}
        for machine in machines.values():
            cleanup.callback(machine.remove)
        return judge(Trial(lab, seed, machines), tracks)


def judge(trial: Trial, tracks: list[list[Step]]) -> bool:
    try:
        trial.run(tracks)
        problems = rules.breaches(trial.history) or forgeries.missed(trial.history)
    except AssertionError as error:
        problems = [str(error), *trial.history.exits[:3]]
        succeeds(*trial.cluster.cli(EXPORT))
        Path("health.json").write_text(json.dumps(trial.cluster.health()))
    Path(REPORT).write_text(json.dumps({"counts": trial.counts(), "problems": problems}))
    if problems:
        trial.keep_evidence()
    return not problems
