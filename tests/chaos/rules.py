"""Compares what was seen with the final log. It shares no code with the servers."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .fold import Sandbox, Status
from .history import REBOOT, SIMULATED, Answer, Beat, History, seconds

# A sandbox is frozen or ended within 2 s of its deadline. The rest is for a busy machine.
GRACE = 6
# After an outage a frozen sandbox has a minute for its renewal. The rest is for a fault of its agent.
KEPT = 90
# The log's times are cut to milliseconds.
ROUNDING = 0.002
# Their deadlines are for keeping a sandbox, and not for running it.
PAUSING = ("SandboxPaused", "SandboxHibernated")


class Facts:
    def __init__(self, history: History) -> None:
        self.history = history
        # By uid, and then by version.
        self.events: dict[str, dict[int, Any]] = defaultdict(dict)
        self.statuses: dict[tuple[str, int], Status] = {}
        self.last: dict[str, Sandbox] = {}
        # Each event about a sandbox, with the sandbox as it was before.
        self.steps: list[tuple[Sandbox, Any]] = []
        for event in history.log:
            if event["type"].startswith("Sandbox"):
                uid = event["uid"]
                self.events[uid][event["version"]] = event
                self.steps.append((before := self.last.get(uid, Sandbox()), event))
                self.last[uid] = before.after(event)
                self.statuses[uid, event["version"]] = self.last[uid].status
        self.shown = [answer for answer in history.answers if answer.shows_sandbox]
        # By id: when a release was first sent, and the latest deadline that a client was promised.
        self.released: dict[str, float] = defaultdict(lambda: math.inf)
        self.promised: dict[str, float] = defaultdict(float)
        for answer in history.answers:
            if answer.verb == "release":
                self.released[answer.sandbox] = min(self.released[answer.sandbox], answer.sent)
            if is_promise(answer):
                deadline = seconds(answer.body["status"]["deadline"])
                self.promised[answer.sandbox] = max(self.promised[answer.sandbox], deadline)

    def of_type(self, *types: str) -> list[Any]:
        return [event for event in self.history.log if event["type"] in types]

    def index_shown_by(self, answer: Answer) -> int:
        """The log was at least this long."""
        event = (
            self.events[answer.body["uid"]].get(answer.body["version"], {}) if answer.shows_sandbox else {}
        )
        return int(event.get("index", answer.body.get("index", 0)))

    def may_crash(self, event: Any) -> bool:
        is_rebooted = event["pool"] == SIMULATED and REBOOT in self.history.faults
        is_struck = event.get("worker") in self.history.struck_workers
        return event["reason"] == "worker_restarted" and (is_rebooted or is_struck)

    def sandboxes_until(self, is_past: Callable[[Any], bool]) -> list[Sandbox]:
        """As they were before the first event that `is_past`."""
        sandboxes: dict[str, Sandbox] = {}
        for before, event in itertools.takewhile(lambda step: not is_past(step[1]), self.steps):
            sandboxes[event["uid"]] = before.after(event)
        return list(sandboxes.values())


def is_promise(answer: Answer) -> bool:
    if not answer.shows_sandbox:
        return False
    status = answer.body["status"]
    return (answer.verb, answer.status) == ("renew", 200) or (
        status["state"] == "running" and status["confirmed"]
    )


def describe(answer: Answer) -> str:
    return f"{answer.server}'s answer to {answer.verb} {answer.sandbox} at {answer.received:.3f}"


def nothing_acknowledged_is_lost(facts: Facts) -> Iterator[str]:
    for answer in facts.shown:
        told, version = Status.shown_by(answer.body), answer.body["version"]
        if (logged := facts.statuses.get((answer.body["uid"], version))) != told:
            yield f"{describe(answer)} was {told}, and at version {version} the log has {logged}"


def nothing_runs_in_two_places(facts: Facts) -> Iterator[str]:
    for before, event in facts.steps:
        kind, sandbox = event["type"], event["sandbox"]
        # Until a thaw is confirmed, its agent can vouch that it never happened.
        is_still = before.is_saved or before.resumption is not None
        if kind == "SandboxBound" and (
            before.phase != "pending" or is_still != event.get("is_restore", False)
        ):
            yield f"{sandbox} was bound at event {event['index']}, as {before}"
        is_leaving = kind in ("SandboxHibernated", "SandboxDeparted", "SandboxRequeued")
        if is_leaving and not is_still and (kind, before.phase) != ("SandboxRequeued", "starting"):
            yield f"{sandbox} left its worker unsaved at event {event['index']}"
    runs = Counter(process.name for process in facts.history.commands)
    yield from (f"the command of {sandbox} ran {count} times" for sandbox, count in runs.items() if count > 1)
    firsts: dict[tuple[str, int], Beat] = {}
    for beat in facts.history.beats:
        if (first := firsts.setdefault((beat.secret, beat.tick), beat)).nonce != beat.nonce:
            yield f"{beat.sandbox} took step {beat.tick} twice: {first} and {beat}"


def memory_and_files_are_kept(facts: Facts) -> Iterator[str]:
    secrets = Counter(sandbox for sandbox, _ in {(beat.sandbox, beat.secret) for beat in facts.history.beats})
    yield from (f"{sandbox} has had {count} secrets" for sandbox, count in secrets.items() if count > 1)
    notes: dict[str, str] = defaultdict(str)
    for answer in facts.history.answers:
        if (answer.verb, answer.status) == ("write", 200) and answer.body["exit_code"] == 0:
            earlier, notes[answer.sandbox] = notes[answer.sandbox], answer.body["stdout"]
            if not notes[answer.sandbox].startswith(earlier):
                yield f"{describe(answer)} has {notes[answer.sandbox]!r}, and not all of {earlier!r}"
    for before, event in facts.steps:
        if before.is_saved and event.get("reason") not in (None, "released", "expired"):
            yield f"{event['sandbox']} was saved, and ended as {event['reason']}"


def no_named_part_is_deleted(facts: Facts) -> Iterator[str]:
    for event in facts.of_type("PartsCollected"):
        for sandbox in facts.sandboxes_until(partial(is_later_than, event["index"])):
            for part in {*sandbox.parts, sandbox.open_save} & set(event["parts"]):
                yield f"part {part} was collected at event {event['index']}, and named by {sandbox}"
    for inventory in facts.history.inventories:
        for part in named_at(facts, inventory.asked) & named_at(facts, inventory.received) - {
            *inventory.parts
        }:
            yield f"NATS lacked part {part} at {inventory.received:.3f}, which the log named"


def is_later_than(index: int, event: Any) -> bool:
    return bool(event["index"] > index)


def named_at(facts: Facts, time: float) -> set[str]:
    sandboxes = facts.sandboxes_until(lambda event: seconds(event["at"]) > time)
    return {part for sandbox in sandboxes for part in sandbox.parts}


def no_part_is_left(facts: Facts) -> Iterator[str]:
    yield from (f"part {part} has outlived every sandbox" for part in facts.history.inventories[-1].parts)


def reads_are_fresh(facts: Facts) -> Iterator[str]:
    """No answer lacks an event that another had shown before the request was sent."""
    earlier = sorted(facts.history.answers, key=lambda answer: -answer.received)
    known, first_events = 0, {event["sandbox"]: event for event in reversed(facts.of_type("SandboxClaimed"))}
    for answer in sorted(facts.history.answers, key=lambda answer: answer.sent):
        while earlier and earlier[-1].received < answer.sent:
            known = max(known, facts.index_shown_by(earlier.pop()))
        if answer.shows_sandbox:
            lacking = facts.events[answer.body["uid"]].get(answer.body["version"] + 1)
        elif answer.status == 404:
            lacking = first_events.get(answer.sandbox)
        else:
            lacking = {"index": answer.body["index"] + 1} if "index" in answer.body else None
        if lacking and lacking["index"] <= known:
            yield f"{describe(answer)} lacks event {lacking['index']}, and {known} had been shown"


def leases_are_honoured(facts: Facts) -> Iterator[str]:
    for event in facts.of_type("SandboxEnded"):
        early = facts.promised[event["sandbox"]] - seconds(event["at"])
        if event["reason"] == "expired" and early > ROUNDING:
            yield f"{event['sandbox']} expired {early:.3f} s before the deadline that was promised"
    for process in facts.history.commands:
        early = min(facts.promised[process.name], facts.released[process.name]) - (
            process.gone_by or math.inf
        )
        if early > ROUNDING:
            yield f"the command of {process.name} was gone {early:.3f} s before its deadline or release"


def nothing_outlives_its_lease(facts: Facts) -> Iterator[str]:
    deadlines: dict[str, float] = defaultdict(float)
    kept_until: dict[str, float] = defaultdict(float)
    for event in facts.history.log:
        if "sandbox" in event and "deadline" in event:
            for latest in [kept_until] if event["type"] in PAUSING else [kept_until, deadlines]:
                latest[event["sandbox"]] = max(latest[event["sandbox"]], seconds(event["deadline"]))
    last_election = max(seconds(event["at"]) for event in facts.of_type("LeaderElected"))
    for process in facts.history.commands:
        if (late := (process.frozen_since or process.last_seen) - deadlines[process.name]) > GRACE:
            yield f"the command of {process.name} ran {late:.1f} s after its last deadline"
        elif (late := process.last_seen - max(kept_until[process.name], last_election)) > KEPT + GRACE:
            yield f"the command of {process.name} was kept for {late:.1f} s with a leader and no lease"


def no_outage_ends_a_sandbox(facts: Facts) -> Iterator[str]:
    for event in facts.of_type("SandboxEnded", "SandboxCrashed"):
        was_released = event["reason"] == "released" and facts.released[event["sandbox"]] < math.inf
        if not (was_released or event["reason"] in ("expired", "no_capacity") or facts.may_crash(event)):
            yield f"{event['sandbox']} on {event.get('worker')} ended as {event['reason']}"


def every_scale_in_is_safe(facts: Facts) -> Iterator[str]:
    removed = {event["machine"]: event for event in reversed(facts.of_type("PoolScaledIn"))}
    for event in facts.of_type(
        "SandboxBound", "SandboxDeparted", "SandboxHibernated", "SandboxEnded", "SandboxCrashed"
    ):
        if (removal := removed.get(event.get("worker"))) and removal["index"] < event["index"]:
            yield f"{event['worker']} held {event['sandbox']} after its scale_in"
    for machine in facts.history.machines:
        allowed_at = seconds(removed[machine.name]["at"]) if machine.name in removed else math.inf
        if (machine.gone_by or math.inf) < allowed_at:
            yield f"the machine {machine.name} was gone before any scale_in"


def all_agree(facts: Facts) -> Iterator[str]:
    # An id that ended as `no_capacity` can be claimed again, and only its last sandbox is listed.
    uids = {event["sandbox"]: event["uid"] for event in facts.of_type("SandboxClaimed")}
    logged = {uid: facts.last[uid].status for uid in uids.values()}
    for server, sandboxes in facts.history.listings.items():
        listed = {sandbox["uid"]: Status.shown_by(sandbox) for sandbox in sandboxes}
        for uid in listed.keys() | logged.keys():
            if listed.get(uid) != logged.get(uid):
                yield f"{server} has {listed.get(uid)} for {uid}, and the log has {logged.get(uid)}"
    if len(set(map(str, facts.history.replicas.values()))) > 1:
        yield f"the copies of the log differ: {facts.history.replicas}"


def nothing_fails_by_itself(facts: Facts) -> Iterator[str]:
    yield from facts.history.exits
    for answer in facts.history.answers:
        refusals = {"claim": [], "list": [], "read": [404], "release": [404]}.get(answer.verb, [404, 409])
        if answer.status not in (0, 200, 201, 202, 429, 503, *refusals):
            yield f"{describe(answer)} was {answer.status}: {answer.body}"


Rule = Callable[[Facts], Iterator[str]]
RULES: list[Rule] = [
    nothing_acknowledged_is_lost,
    nothing_runs_in_two_places,
    memory_and_files_are_kept,
    no_named_part_is_deleted,
    no_part_is_left,
    reads_are_fresh,
    leases_are_honoured,
    nothing_outlives_its_lease,
    no_outage_ends_a_sandbox,
    every_scale_in_is_safe,
    all_agree,
    nothing_fails_by_itself,
]


def breaches(history: History) -> list[str]:
    """The first of each rule."""
    facts = Facts(history)
    found = {rule.__name__: list(rule(facts)) for rule in RULES}
    return [f"{rule} ({len(all_)} times): {all_[0]}" for rule, all_ in found.items() if all_]
