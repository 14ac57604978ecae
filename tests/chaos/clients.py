"""Clients that use sandboxes in every way, and a watch on the real processes. All of them only record."""

import contextlib
import itertools
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .cluster import SERVERS, Cluster
from .history import ELASTIC, REAL, SIMULATED, Answer, History, Process

# Each server has these writers: a pool, and the mean pause between two requests.
WRITERS = [(SIMULATED, 0.1), (SIMULATED, 0.1), (REAL, 0.4), (ELASTIC, 0.5)]
READ_PAUSE, WATCH_PAUSE = 0.1, 0.1
# Longer than a server waits for a leader, so that its own refusals are seen too.
TIMEOUT = 4
# The elastic pool has claims for the first part of each such period, so that machines come and go.
PERIOD, BUSY_PART = 12, 3
PAUSE_WAITS = ["frozen", "saved", "hibernated"]
IDS = itertools.count(1)

# It works until the event is set.
Job = Callable[[threading.Event], None]


class Client:
    """It keeps to one server, so that a frozen one holds up only its own."""

    def __init__(self, cluster: Cluster, history: History, server: str) -> None:
        self.cluster, self.history, self.server = cluster, history, server
        self.connection = cluster.connect(server, TIMEOUT)

    def ask(self, verb: str, sandbox: str, path: str, body: object = None, method: str = "") -> Answer:
        sent = time.time()
        status, reply = self.cluster.call(self.connection, path, body, method)
        answer = Answer(verb, sandbox, self.server, sent, time.time(), status, reply)
        self.history.answers.append(answer)
        return answer

    def claim(self, sandbox: str, pool: str, ttl: int) -> Answer:
        body = {"id": sandbox, "pool": pool, "ttl_seconds": ttl, "cpu_millis": 100, "memory_mib": 64}
        # By its last word, the watch knows whose process it is.
        return self.ask(
            "claim", sandbox, "sandboxes?timeout=1s", body | {"command": ["sleep", "1d", sandbox]}
        )

    def renew(self, sandbox: str, ttl: int) -> Answer:
        return self.ask("renew", sandbox, f"sandboxes/{sandbox}/renew?timeout=1s", {"ttl_seconds": ttl})

    def pause(self, sandbox: str, wait: str) -> Answer:
        return self.ask("pause", sandbox, f"sandboxes/{sandbox}/pause?wait={wait}&timeout=1s", {})

    def resume(self, sandbox: str, ttl: int) -> Answer:
        return self.ask("resume", sandbox, f"sandboxes/{sandbox}/resume?timeout=1s", {"ttl_seconds": ttl})

    def move(self, sandbox: str) -> Answer:
        return self.ask("move", sandbox, f"sandboxes/{sandbox}/move?timeout=1s", {})

    def interrupt(self, sandbox: str, pool: str, ttl: int, dice: random.Random) -> None:
        """Bubblewrap saves only files, so its sandboxes stay where they are."""
        if pool == SIMULATED and dice.random() < 0.4:
            self.move(sandbox)
            return
        self.pause(sandbox, dice.choice(PAUSE_WAITS if pool == SIMULATED else PAUSE_WAITS[:-1]))
        if dice.random() < 0.8:
            self.resume(sandbox, ttl)

    def release(self, sandbox: str) -> Answer:
        return self.ask("release", sandbox, f"sandboxes/{sandbox}", method="DELETE")

    def read(self, sandbox: str) -> Answer:
        return self.ask("read", sandbox, f"sandboxes/{sandbox}")

    def keep_writing(self, pool: str, pause: float, dice: random.Random, stop: threading.Event) -> None:
        # Each keeps its ttl, so that no renewal shortens a lease.
        ttls: dict[str, int] = {}
        unanswered, began = None, time.monotonic()
        while not stop.wait(dice.uniform(0, 2 * pause)):
            if pool == ELASTIC and (time.monotonic() - began) % PERIOD > BUSY_PART:
                continue
            roll = dice.random()
            if unanswered or not ttls or roll < 0.35:
                sandbox = unanswered or str(next(IDS))
                ttl = ttls.setdefault(sandbox, dice.randint(2, 3 if pool == ELASTIC else 7))
                unanswered = None if self.claim(sandbox, pool, ttl).shows_sandbox else sandbox
                continue
            sandbox = dice.choice(list(ttls)[-4:])
            if roll < 0.5 and pool != ELASTIC:
                self.interrupt(sandbox, pool, ttls[sandbox], dice)
            elif roll < 0.8:
                self.renew(sandbox, ttls[sandbox])
            elif roll < 0.87:
                self.claim(sandbox, pool, ttls[sandbox])
            elif self.release(sandbox).shows_sandbox:
                del ttls[sandbox]

    def keep_reading(self, dice: random.Random, stop: threading.Event) -> None:
        """It asks for what the other server has just acknowledged, which is likeliest to be stale here."""
        while not stop.wait(READ_PAUSE):
            theirs = (one for one in reversed(self.history.answers) if one.server != self.server)
            latest = next((one for one in theirs if one.shows_sandbox and one.verb != "read"), None)
            if latest and dice.random() < 0.7:
                self.read(latest.sandbox)
            else:
                self.ask("list", "", "sandboxes?page_size=1")


def command_lines() -> Iterator[tuple[str, list[str]]]:
    """Of the run's own processes, since it has a PID namespace."""
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            yield path.name, (path / "cmdline").read_text().split("\0")


def is_killed(pid: str) -> bool:
    """SIGKILL wakes a frozen process, but only to die. The signal stays pending until it is reaped."""
    pending = Path(f"/proc/{pid}/status").read_text().split("ShdPnd:")[1].split()[0]
    return bool(int(pending, 16) & (1 << (signal.SIGKILL - 1)))


def is_frozen(pid: str) -> bool:
    """By its cgroup's freezer, or by SIGSTOP. One that has just gone does not run either."""
    try:
        cgroup = Path(f"/proc/{pid}/cgroup").read_text().split("0::")[1].strip()
        is_stopped = ") T " in Path(f"/proc/{pid}/stat").read_text()
        events = Path(f"/sys/fs/cgroup{cgroup}/cgroup.events")
        return is_stopped or "frozen 1" in events.read_text() or is_killed(pid)
    except OSError:
        return not Path(f"/proc/{pid}").exists()


def keep_watching(cluster: Cluster, history: History, stop: threading.Event) -> None:
    alive: dict[tuple[str, str], Process] = {}
    while not stop.wait(WATCH_PAUSE):
        began, lines = time.time(), dict(command_lines())
        for pid, words in lines.items():
            if words[:2] == ["sleep", "1d"]:
                name, seen = words[2], history.commands
            elif words[1:2] == ["agent"] and "--group" in words:
                name, seen = words[words.index("--id") + 1], history.machines
                # Until it runs another program, an agent's child has the agent's words.
                pid = "any"
            else:
                continue
            if (pid, name) not in alive:
                seen.append(alive.setdefault((pid, name), Process(name, began)))
            process = alive[pid, name]
            process.last_seen = began
            if seen is history.commands:
                process.frozen_since = (process.frozen_since or began) if is_frozen(pid) else None
        for key in [key for key, process in alive.items() if process.last_seen < began]:
            alive.pop(key).gone_by = time.time()
        for program in cluster.programs.values():
            if (status := program.revive()) is not None:
                history.exits.append(f"{program.name} exited with {status}")


@contextlib.contextmanager
def meanwhile(*jobs: Job) -> Iterator[None]:
    stop = threading.Event()
    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(job, stop) for job in jobs]
        try:
            yield
        finally:
            stop.set()
        for job in running:
            job.result()


def load(cluster: Cluster, history: History, seed: int) -> list[Job]:
    jobs: list[Job] = []
    for server in SERVERS:
        for pool, pause in WRITERS:
            dice = random.Random(f"{seed} {len(jobs)}")
            jobs.append(partial(Client(cluster, history, server).keep_writing, pool, pause, dice))
        jobs.append(partial(Client(cluster, history, server).keep_reading, random.Random(f"{seed} {server}")))
    return jobs
