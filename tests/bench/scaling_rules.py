"""Models of two published scaling rules at their defaults. They are not the programs themselves.

The accounting is that of `sandfleet simulate`. Machines have 32 CPUs, 64 GiB and 64 slots, boot in 90 s,
and are paid for from request to deletion. The fleet starts with one. Hours run from the first arrival to
the last.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

CPU, MEMORY, SLOTS, BOOT_S, PLAN_EVERY_S = 32000, 65536, 64, 90, 10


class Claim(NamedTuple):
    at: int
    lifetime: int
    ttl: int
    cpu: int
    memory: int


@dataclass(eq=False)
class Machine:
    ready_at: int
    cordoned_at: int | None = None
    last_end: int = 0
    cpu: int = 0
    memory: int = 0
    sandboxes: int = 0

    def fits(self, claim: Claim) -> bool:
        return self.cpu + claim.cpu <= CPU and self.memory + claim.memory <= MEMORY and self.sandboxes < SLOTS

    def add(self, claim: Claim, sign: int = 1) -> None:
        self.cpu += sign * claim.cpu
        self.memory += sign * claim.memory
        self.sandboxes += sign

    def empty_for(self, now: int) -> int:
        return 0 if self.sandboxes else now - max(self.ready_at, self.last_end)


class Rule(Protocol):
    def pick(self, candidates: list[Machine]) -> Machine: ...

    def plan(self, fleet: list[Machine], waiting: deque[Claim], now: int) -> None: ...


class Threshold:
    """AgentENV's fleet planner: round robin, one spare machine, 85% memory, 15 + 15 minutes of grace."""

    turn = demand = demand_at = 0

    def pick(self, candidates: list[Machine]) -> Machine:
        self.turn += 1
        return candidates[self.turn % len(candidates)]

    def plan(self, fleet: list[Machine], waiting: deque[Claim], now: int) -> None:
        up = [machine for machine in fleet if machine.ready_at <= now]
        cordoned = [machine for machine in up if machine.cordoned_at is not None]
        booting, ready = len(fleet) - len(up), len(up) - len(cordoned)
        by_count = math.ceil(sum(machine.sandboxes for machine in up) / SLOTS)
        by_memory = math.ceil(sum(machine.memory for machine in up) / (MEMORY * 0.85))
        if waiting:
            self.demand, self.demand_at = max(self.demand, ready + 1), now
        elif now - self.demand_at > 120:
            self.demand = 0
        desired = max(1 + by_count, 1 + by_memory, self.demand)
        for machine in cordoned[: max(0, desired - ready - booting)]:
            machine.cordoned_at = None
        fleet += [Machine(now + BOOT_S) for _ in range(desired - len(fleet))]
        if booting or len(fleet) <= desired:
            return
        empty = [machine for machine in up if not machine.sandboxes]
        if due := [m for m in empty if m.cordoned_at is not None and now - m.cordoned_at >= 900]:
            fleet.remove(due[-1])
        elif idle := [m for m in empty if m.cordoned_at is None and m.empty_for(now) >= 900]:
            idle[-1].cordoned_at = now


class PendingDriven:
    """cluster-autoscaler with bin packing: add what waiting work needs, remove after 10 empty minutes."""

    added_at = -math.inf

    def pick(self, candidates: list[Machine]) -> Machine:
        return max(candidates, key=lambda machine: machine.cpu / CPU + machine.memory / MEMORY)

    def plan(self, fleet: list[Machine], waiting: deque[Claim], now: int) -> None:
        bins: list[Machine] = []
        for claim in sorted(waiting, key=lambda claim: -claim.cpu):
            if not any(machine.fits(claim) for machine in bins):
                bins.append(Machine(0))
            next(machine for machine in bins if machine.fits(claim)).add(claim)
        for _ in range(len(bins) - sum(machine.ready_at > now for machine in fleet)):
            fleet.append(Machine(now + BOOT_S))
            self.added_at = now
        for machine in list(fleet):
            if min(machine.empty_for(now), now - self.added_at) >= 600 and len(fleet) > 1:
                fleet.remove(machine)


def run(rule: Rule, claims: list[Claim]) -> tuple[float, float]:
    """Machine hours, and the share of claims that waited over a second."""
    fleet, coming, waiting = [Machine(0)], deque(claims), deque[Claim]()
    endings: dict[int, list[tuple[Machine, Claim]]] = {}
    now = paid = waited = 0
    while coming or waiting:
        for machine, claim in endings.pop(now, []):
            machine.add(claim, -1)
            machine.last_end = now
        while coming and coming[0].at <= now:
            waiting.append(coming.popleft())
        while waiting:
            candidates = [
                m for m in fleet if m.ready_at <= now and m.cordoned_at is None and m.fits(waiting[0])
            ]
            if not candidates:
                break
            machine, claim = rule.pick(candidates), waiting.popleft()
            machine.add(claim)
            endings.setdefault(now + claim.lifetime, []).append((machine, claim))
            waited += now - claim.at > 1
        if now % PLAN_EVERY_S == 0:
            rule.plan(fleet, waiting, now)
        paid += len(fleet) * (now <= claims[-1].at)
        now += 1
    return paid / 3600, waited / len(claims)
