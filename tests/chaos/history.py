"""What a run has seen. Times are seconds of the one clock that every host of the run shares."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

# The pools. Only the first has sandboxes that run nothing, and only the last has an executor.
SIMULATED, REAL, ELASTIC = "simulated", "real", "elastic"
# The pool whose driver saves memory.
SESSIONS = "sessions"
# Simulated sandboxes die with their agent, as real ones do with a machine.
REBOOT = "simulated-reboot"


def seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


@dataclass(frozen=True)
class Answer:
    verb: str
    sandbox: str
    server: str
    sent: float
    received: float
    # 0 if none came.
    status: int
    body: Any

    @property
    def shows_sandbox(self) -> bool:
        return "uid" in self.body


@dataclass
class Process:
    """A sandbox's command, or the agent of a machine that the executor made."""

    name: str
    # It was alive after the first time, and gone before the second.
    last_seen: float
    gone_by: float | None = None
    # It has been frozen ever since, as a sandbox is whose lease runs out in an outage.
    frozen_since: float | None = None


@dataclass(frozen=True)
class Beat:
    """What `beacon.py` has sent, and from where."""

    sandbox: str
    secret: str
    tick: int
    nonce: str
    host: str
    received: float


@dataclass(frozen=True)
class Inventory:
    """The parts of checkpoints that NATS had at some time between the two."""

    asked: float
    received: float
    parts: list[str]


@dataclass
class History:
    answers: list[Answer] = field(default_factory=list)
    commands: list[Process] = field(default_factory=list)
    machines: list[Process] = field(default_factory=list)
    beats: list[Beat] = field(default_factory=list)
    # One while the sessions hibernate, and the last once no sandbox is left.
    inventories: list[Inventory] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    # The workers of sessions that a fault has rebooted or given up.
    struck_workers: list[str] = field(default_factory=list)
    # Programs that stopped unasked.
    exits: list[str] = field(default_factory=list)
    # At the end: the lines of `audit export`, each server's sandboxes, and each NATS node's copy of the log.
    log: list[Any] = field(default_factory=list)
    listings: dict[str, list[Any]] = field(default_factory=dict)
    replicas: dict[str, Any] = field(default_factory=dict)
