"""Shows that the rules can fail: each run's own history is doctored, and each forgery must be caught."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from . import rules
from .history import Answer, History, Process, seconds
from .rules import Facts, Rule


def forge(history: History) -> Iterator[tuple[str, Rule, History]]:
    facts, log = Facts(history), history.log

    def with_event(event: object) -> History:
        return replace(history, log=[*log, event])

    def with_answer(answer: Answer) -> History:
        return replace(history, answers=[*history.answers, answer])

    def with_command(process: Process) -> History:
        return replace(history, commands=[*history.commands, process])

    renewal = next(answer for answer in facts.shown if (answer.verb, answer.status) == ("renew", 200))
    events = facts.events[renewal.body["uid"]]
    renewed, ended = events[renewal.body["version"]], events[max(events)]
    bound = next(event for event in events.values() if event["type"] == "SandboxBound")
    lost = replace(history, log=[event for event in log if event is not renewed])
    yield "a lost event", rules.nothing_acknowledged_is_lost, lost
    moved = renewal.body | {"status": renewal.body["status"] | {"worker": "another"}}
    yield "another worker", rules.nothing_acknowledged_is_lost, with_answer(replace(renewal, body=moved))
    yield "a second binding", rules.nothing_runs_in_two_places, with_event(bound)
    yield "a second process", rules.nothing_runs_in_two_places, with_command(history.commands[0])

    later = replace(renewal, verb="read", sent=renewal.received + 1, received=renewal.received + 2)
    yield "an old version", rules.reads_are_fresh, with_answer(replace(later, body=moved | {"version": 1}))
    yield "a late 404", rules.reads_are_fresh, with_answer(replace(later, status=404, body={}))
    yield "an old list", rules.reads_are_fresh, with_answer(replace(later, body={"index": bound["index"]}))

    early = ended | {"type": "SandboxEnded", "reason": "expired", "at": bound["at"]}
    yield "an early expiry", rules.leases_are_honoured, with_event(early)
    start, end = seconds(bound["at"]), facts.promised[renewal.sandbox]
    yield "an early death", rules.leases_are_honoured, with_command(Process(renewal.sandbox, start, start))
    frozen = Process(renewal.sandbox, end + 3600, frozen_since=start)
    yield "a sandbox frozen for ever", rules.nothing_outlives_its_lease, with_command(frozen)
    yield "a late death", rules.nothing_outlives_its_lease, with_command(Process(renewal.sandbox, end + 3600))
    yield "a crash", rules.no_outage_ends_a_sandbox, with_event(ended | {"reason": "vanished"})

    removal = bound | {"type": "PoolScaledIn", "machine": bound["worker"]}
    yield "a busy machine removed", rules.every_scale_in_is_safe, with_event(removal)
    deleted = replace(history, machines=[replace(history.machines[0], gone_by=seconds(log[0]["at"]))])
    yield "a machine deleted unasked", rules.every_scale_in_is_safe, deleted

    listings = {server: sandboxes[1:] for server, sandboxes in history.listings.items()}
    yield "a server that forgot", rules.all_agree, replace(history, listings=listings)
    yield (
        "a copy that differs",
        rules.all_agree,
        replace(history, replicas=history.replicas | {"another": {}}),
    )
    yield "a 500", rules.nothing_fails_by_itself, with_answer(replace(later, status=500, body={}))


def forge_checkpoints(history: History) -> Iterator[tuple[str, Rule, History]]:
    log, beat = history.log, history.beats[-1]
    facts = Facts(history)
    before, hibernated = next(
        (before, event)
        for before, event in facts.steps
        if event["type"] == "SandboxHibernated"
        and before.phase == "paused"
        and before.is_saved
        and before.parts
    )

    def after_hibernation(event: Any) -> History:
        place = log.index(hibernated) + 1
        return replace(history, log=[*log[:place], hibernated | event, *log[place:]])

    one_place, kept = rules.nothing_runs_in_two_places, rules.memory_and_files_are_kept
    unsaved = [event for event in log if event["type"] != "SandboxSaved"]
    yield "a binding given up unsaved", one_place, replace(history, log=unsaved)
    yield (
        "a restore that nothing woke",
        one_place,
        after_hibernation({"type": "SandboxBound", "is_restore": True}),
    )
    yield (
        "an old copy thawed",
        one_place,
        replace(history, beats=[*history.beats, replace(beat, nonce="other")]),
    )

    yield "a fresh start", kept, replace(history, beats=[*history.beats, replace(beat, secret="other")])
    write = next(answer for answer in history.answers if (answer.verb, answer.status) == ("write", 200))
    emptied = replace(write, body=write.body | {"stdout": ""})
    yield "a lost write", kept, replace(history, answers=[*history.answers, emptied])
    yield "a saved sandbox lost", kept, after_hibernation({"type": "SandboxCrashed", "reason": "worker_lost"})

    collected = after_hibernation({"type": "PartsCollected", "parts": before.parts[-1:]})
    yield "a named part collected", rules.no_named_part_is_deleted, collected
    full, empty = history.inventories
    yield (
        "a store that lost parts",
        rules.no_named_part_is_deleted,
        replace(history, inventories=[replace(full, parts=[])]),
    )
    yield (
        "a part left behind",
        rules.no_part_is_left,
        replace(history, inventories=[replace(empty, parts=full.parts)]),
    )


def missed(history: History) -> list[str]:
    """For a history that breaks no rule."""
    forgeries = [*forge(history), *forge_checkpoints(history)]
    assert {rule for _, rule, _ in forgeries} == set(rules.RULES), "every rule needs a forgery"
    return [
        f"{rule.__name__} does not notice {what}"
        for what, rule, forged in forgeries
        if not any(rule(Facts(forged)))
    ]
