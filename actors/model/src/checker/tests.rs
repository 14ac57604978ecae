//! Each rule about checkpoints must be able to fail. Those about workers are tested on the actors' own logs.

use sandfleet_events::frame::{Frame, FrameBuilder, Head};
use sandfleet_events::{
    Digest, Event, OperatorChange, PartId, RegionChange, SandboxEvent, Template, Uid, WorkerEvent,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Checker;
use super::parts::REMEMBERED;
use crate::testing::{at, claim};
use crate::view::View;

const LEAVES_UNSAVED: &str = "a binding is given up only for a checkpoint that the sandbox has not run since";
const NAMED: &str = "a part that is named is never collected";
const COLLECTED: &str = "a part that was collected is never named again";
const FOREIGN: &str = "a checkpoint has only its own part, and those of its base";
const JOB: u64 = 50;

fn parsed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// Its own part comes first.
fn checkpoint(parts: &[u64]) -> Value {
    json!({"id": Uid(parts[0]), "manifest": Digest::default(), "key": key(), "worker": "w1",
           "parts": parts.iter().map(|&id| json!({"id": Uid(id), "bytes": 1})).collect::<Value>()})
}

fn key() -> Value {
    json!({"data_key": Uid(1), "salt": Uid(1)})
}

fn template(parts: &[u64]) -> Template {
    let key = parsed(json!({"name": "t"}));
    let mut template = Template::new(key, Digest::default(), &Default::default(), String::new(), at(0));
    template.checkpoint = Some(parsed(checkpoint(parts)));
    template
}

/// A log with two workers, and one sandbox at a time.
#[derive(Clone)]
struct Log {
    events: Vec<Event>,
    uid: u64,
    version: u64,
    worker: Option<&'static str>,
}

impl Log {
    fn new() -> Self {
        let elected = RegionChange::LeaderElected { server: parsed(json!("s")), term: 1, log: Uid(1).into() };
        let mut log = Self { events: vec![elected.into()], uid: 0, version: 0, worker: None };
        for number in [1, 2] {
            let agent = json!({"instance": "i", "labels": {}, "encoding": sandfleet_events::Encoding::Json,
                               "capacity": {"cpu_millis": 4000, "memory_mib": 4096, "slots": 1}});
            let registered = json!({"Registered": {"epoch": 1, "labels": {}}});
            for change in [registered, json!({"Described": {"agent": agent}}), json!({"Ready": {}})] {
                log = log.change_worker(number, change);
            }
        }
        log
    }

    fn change_worker(mut self, number: u64, change: Value) -> Self {
        let event =
            json!({"worker": format!("w{number}"), "uid": Uid(number), "pool": "default", "change": change});
        self.events.push(parsed::<WorkerEvent>(event).into());
        self
    }

    fn running() -> Self {
        Self::new().claim(None).bind("w1", false).then("Started", json!({"confirmed": 2}))
    }

    /// Its checkpoint is in part 1.
    fn saved() -> Self {
        Self::running().pause().save(1, None).store(&[1])
    }

    fn restoring() -> Self {
        Self::saved().hibernate().set_out("Woken").bind("w2", true)
    }

    fn then(mut self, kind: &str, fields: Value) -> Self {
        self.version += 1;
        let event = json!({"sandbox": format!("s{}", self.uid), "tenant": "default", "uid": Uid(self.uid), "pool": "default",
                           "worker": self.worker, "version": self.version, "change": {kind: fields}});
        self.events.push(parsed::<SandboxEvent>(event).into());
        if ["Hibernated", "Departed", "Requeued", "Crashed", "Ended"].contains(&kind) {
            self.worker = None;
        }
        self
    }

    fn operate(mut self, change: OperatorChange) -> Self {
        self.events.push(change.asked_by(None));
        self
    }

    fn claim(self, origin: Option<&[u64]>) -> Self {
        let fields = json!({"created_at": at(0), "spec": claim(1, json!({})).spec, "checkpoint": origin.map(checkpoint)});
        Self { uid: self.uid + 1, version: 0, worker: None, ..self }.then("Claimed", fields)
    }

    fn bind(self, worker: &'static str, is_restore: bool) -> Self {
        let size = claim(1, json!({})).spec.size();
        let fields =
            json!({"epoch": 1, "size": size, "bound_at": at(0), "deadline": at(9), "is_restore": is_restore});
        Self { worker: Some(worker), ..self }.then("Bound", fields)
    }

    fn pause(self) -> Self {
        let pause = json!({"cause": "request", "since": at(0), "keeps": "memory"});
        self.then("Paused", json!({"deadline": at(9), "pause": pause}))
    }

    fn resume(self) -> Self {
        self.then("Resumed", json!({"deadline": at(9)}))
    }

    fn confirm(self) -> Self {
        let confirmed = self.version;
        self.then("LeaseConfirmed", json!({"confirmed": confirmed}))
    }

    fn save(self, id: u64, base: Option<u64>) -> Self {
        let save = json!({"id": Uid(id), "keeps": "memory", "key": key(), "base": base.map(Uid), "started_at": at(0)});
        self.then("SaveStarted", json!({"save": save}))
    }

    fn save_to_move(self, id: u64) -> Self {
        let save = json!({"id": Uid(id), "keeps": "memory", "key": key(), "started_at": at(0), "move": {"reason": "drain"}});
        self.then("SaveStarted", json!({"save": save}))
    }

    fn store(self, parts: &[u64]) -> Self {
        self.then("Saved", json!({"checkpoint": checkpoint(parts)}))
    }

    fn fail_save(self) -> Self {
        self.then("SaveFailed", json!({"failure": {"cause": "other", "message": "", "retry_at": at(9)}}))
    }

    fn hibernate(self) -> Self {
        self.then("Hibernated", json!({"deadline": at(9)}))
    }

    /// `kind` is `Woken` or `Departed`.
    fn set_out(self, kind: &str) -> Self {
        self.then(
            kind,
            json!({"resumption": {"since": at(0), "keeps": "memory", "is_move": kind == "Departed"}}),
        )
    }

    fn requeue(self) -> Self {
        self.then("Requeued", json!({"message": "", "needs_stop": true}))
    }

    fn end(self, kind: &str, reason: &str) -> Self {
        self.then(kind, json!({"reason": reason, "ended_at": at(9), "needs_stop": true}))
    }

    fn release(self) -> Self {
        self.end("Ended", "released")
    }

    fn collect(self, parts: impl IntoIterator<Item = u64>) -> Self {
        self.operate(OperatorChange::PartsCollected { parts: parts.into_iter().map(PartId::new).collect() })
    }

    fn save_template(self, parts: &[u64]) -> Self {
        self.operate(OperatorChange::TemplateSaved { template: template(parts).into() })
    }

    fn start_job(self, base: &[u64]) -> Self {
        let job = json!({"id": Uid(JOB), "server": "s", "tenant": "default", "sandbox": "s1", "uid": Uid(1), "is_admin": true,
                         "checkpoint": checkpoint(base), "memory": key(), "purpose": {"template": {"name": "t"}}});
        self.operate(OperatorChange::SnapshotStarted { snapshot: parsed(job) })
    }

    fn capture(self, parts: &[u64]) -> Self {
        let fields = json!({"job": Uid(JOB), "server": "s", "capture": {"template": template(parts)}});
        self.operate(parsed(json!({"SnapshotCaptured": fields})))
    }

    fn end_job(self) -> Self {
        self.operate(parsed(json!({"SnapshotEnded": {"job": Uid(JOB), "server": "s"}})))
    }

    /// One for each event.
    fn frames(&self) -> Vec<Frame> {
        let mut head = Head::default();
        let frame = |event: &Event| {
            let mut builder = FrameBuilder::default();
            builder.push(event.clone());
            let frame = builder.finish(&head, 1, at(0)).0;
            head = head.follow(&frame).unwrap();
            frame
        };
        self.events.iter().map(frame).collect()
    }

    /// The rule that the last event breaks. No earlier one may break any.
    fn verdict_from(&self, first: usize) -> Option<String> {
        let (frames, view) = (self.frames(), View::default());
        for (sequence, frame) in (1..).zip(&frames[..first]) {
            view.apply(sequence, frame.clone()).unwrap();
        }
        let mut checker = if first == 0 { Checker::default() } else { Checker::after(&view.snapshot()) };
        let (last, earlier) = frames[first..].split_last().unwrap();
        earlier.iter().for_each(|frame| checker.check(frame).unwrap());
        checker.check(last).err().map(|violation| violation.rule.split_once(": ").unwrap().1.to_owned())
    }

    /// Both from the log's beginning, and from a snapshot at any place in it.
    #[track_caller]
    fn assert_verdict(&self, rule: Option<&str>) {
        for first in 0..self.events.len() {
            assert_eq!(self.verdict_from(first).as_deref(), rule, "from event {first}");
        }
    }

    #[track_caller]
    fn passes(&self) {
        self.assert_verdict(None);
    }

    #[track_caller]
    fn breaks(&self, rule: &str) {
        self.assert_verdict(Some(rule));
    }
}

#[test]
fn a_resume_a_move_and_a_restore_that_is_tried_again_pass_and_free_their_room() {
    Log::restoring()
        .resume()
        .confirm()
        .pause()
        .save(2, Some(1))
        .store(&[2, 1])
        .hibernate()
        .release()
        .passes();
    Log::restoring().requeue().bind("w1", true).resume().requeue().bind("w2", true).passes();
    Log::restoring().resume().pause().hibernate().passes();
    let departed = Log::running().save_to_move(1).fail_save().save_to_move(2).store(&[2]).set_out("Departed");
    departed.bind("w2", true).resume().confirm().claim(None).bind("w1", false).passes();
}

#[test]
fn a_sandbox_that_leaves_before_its_checkpoint_is_logged_or_after_it_is_spent_is_caught() {
    Log::running().pause().save(1, None).hibernate().breaks(LEAVES_UNSAVED);
    Log::running().save_to_move(1).set_out("Departed").breaks(LEAVES_UNSAVED);
    Log::saved().resume().hibernate().breaks(LEAVES_UNSAVED);
    Log::saved().resume().pause().hibernate().breaks(LEAVES_UNSAVED);
    Log::restoring().resume().hibernate().breaks(LEAVES_UNSAVED);
    Log::restoring().resume().confirm().pause().hibernate().breaks(LEAVES_UNSAVED);
    Log::new().claim(Some(&[1])).bind("w1", false).hibernate().breaks(LEAVES_UNSAVED);
    for log in [Log::running(), Log::saved(), Log::restoring().resume().confirm()] {
        log.requeue().breaks("a sandbox that has run on its worker is not requeued");
    }
}

#[test]
fn a_thaw_that_is_undone_without_the_word_of_its_agent_is_caught() {
    let lose = |log: Log| log.change_worker(2, json!({"Lost": {}}));
    let untried = json!({"message": "", "is_untried": true, "needs_stop": true});
    for log in [
        lose(Log::restoring().resume()).requeue(),
        lose(Log::restoring().resume().pause()).hibernate(),
        Log::restoring().resume().then("Requeued", untried.clone()),
    ] {
        log.breaks("a thaw is undone only on the word of its agent, which a lost worker cannot give");
    }
    lose(Log::restoring()).then("Requeued", untried).bind("w1", true).passes();
}

#[test]
fn a_restored_copy_that_is_left_behind_without_a_stop_is_caught() {
    let rule = "a restore that is tried again is stopped, unless its agent has restarted without it";
    let restarted = || Log::restoring().change_worker(2, json!({"EpochRaised": {"epoch": 2}}));
    let missed = json!({"message": "", "is_untried": true});
    Log::restoring().then("Requeued", missed.clone()).breaks(rule);
    restarted().then("Requeued", json!({"message": ""})).breaks(rule);
    restarted().then("Requeued", missed).passes();
}

#[test]
fn a_new_binding_beside_the_old_one_or_from_no_checkpoint_is_caught() {
    Log::saved().bind("w2", true).breaks("a sandbox is bound to at most one worker");
    Log::saved().set_out("Woken").breaks("only a pending claim waits, and only a bound one runs");
    Log::new().claim(Some(&[1])).set_out("Woken").breaks("only a saved sandbox is woken");
    for log in [Log::new().claim(None), Log::saved().hibernate()] {
        log.bind("w2", true).breaks("only a saved sandbox that was woken, or has departed, is restored");
    }
    let afresh = Log::saved().hibernate().set_out("Woken").bind("w2", false);
    afresh.breaks("a saved sandbox goes on only from its checkpoint");
}

#[test]
fn a_thaw_that_does_not_spend_the_checkpoint_is_caught() {
    for log in [Log::saved(), Log::restoring()] {
        log.then("Started", json!({"confirmed": 2})).breaks("a frozen sandbox thaws only on a resume");
    }
    for log in [Log::restoring().confirm(), Log::restoring().pause()] {
        log.breaks("a restored sandbox is resumed before all else");
    }
}

#[test]
fn a_save_out_of_turn_or_an_outcome_of_one_that_was_called_off_is_caught() {
    let saving = || Log::running().pause().save(1, None);
    for log in [
        Log::running().save(2, None),
        Log::saved().save_to_move(2),
        saving().save(2, None),
        Log::restoring().resume().save_to_move(2),
    ] {
        log.breaks("a save is of a paused sandbox, or moves a running one, and is its only one");
    }
    for log in [
        saving().store(&[2]),
        saving().resume().store(&[1]),
        saving().fail_save().fail_save(),
        Log::running().save_to_move(1).pause().store(&[1]),
    ] {
        log.breaks("only an open save has an outcome");
    }
    saving().pause().store(&[1]).passes();
}

#[test]
fn a_saved_sandbox_that_is_lost_with_its_worker_is_caught_and_a_thawed_one_may_be() {
    let rule = "a saved sandbox ends only by a release or at its deadline";
    Log::saved().end("Crashed", "worker_lost").breaks(rule);
    Log::saved().end("Ended", "drained").breaks(rule);
    Log::restoring().end("Crashed", "start_failed").breaks(rule);
    Log::saved().resume().end("Crashed", "worker_lost").passes();
}

#[test]
fn a_checkpoint_with_a_part_that_nothing_kept_for_it_is_caught() {
    let again = || Log::saved().resume().pause();
    again().save(2, Some(1)).store(&[2, 3]).breaks(FOREIGN);
    again().save(2, None).store(&[2, 1]).breaks(FOREIGN);
    again().save(2, Some(3)).breaks("the base of a save is the sandbox's last checkpoint");
    again().save(1, None).breaks("each save stores a part of its own");
    Log::saved().start_job(&[1]).capture(&[JOB, 2]).breaks(FOREIGN);
    Log::saved().start_job(&[1]).capture(&[JOB, 1]).passes();
}

#[test]
fn a_part_is_collected_only_once_its_last_name_has_gone() {
    let deleted = OperatorChange::TemplateDeleted { template: template(&[1]).key() };
    let second = || Log::saved().resume().pause().save(2, Some(1));
    let moved = || Log::running().save_to_move(1).store(&[1]).set_out("Departed").bind("w2", true).resume();
    let of_job = || Log::saved().start_job(&[1]).release();
    let of_template = || Log::saved().save_template(&[1]).release();
    let of_copy = || of_template().claim(Some(&[1])).operate(deleted.clone());
    for (named, unnamed) in [
        (Log::running().pause().save(1, None), Log::running().pause().save(1, None).fail_save()),
        (Log::saved().hibernate(), Log::saved().hibernate().release()),
        (second().store(&[2, 1]), second().store(&[2])),
        (moved(), moved().confirm()),
        (of_job(), of_job().end_job()),
        (of_template(), of_template().save_template(&[2])),
        (of_copy(), of_copy().release()),
    ] {
        named.collect([1]).breaks(NAMED);
        unnamed.collect([1]).passes();
    }
    of_job().collect([JOB]).breaks(NAMED);
}

/// A snapshot does not say what was collected, so only a checker that has read the collection can tell.
#[test]
fn a_name_for_a_collected_part_is_caught_also_after_many_more_collections() {
    let collected = || Log::saved().release().collect([1]);
    let later = collected().collect(100..100 + REMEMBERED as u64).collect([2]);
    for log in [
        collected().claim(Some(&[1])),
        collected().save_template(&[1]),
        collected().start_job(&[1]),
        Log::running().collect([1]).pause().save(1, None),
        later.claim(Some(&[1])),
    ] {
        assert_eq!(log.verdict_from(0).as_deref(), Some(COLLECTED));
    }
}
