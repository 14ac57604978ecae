//! The rules for sandboxes, and invariant 11 as far as a log shows it: a sandbox gives up a binding only for a
//! checkpoint that it has not run since, and goes on from no other.

use std::collections::HashMap;

use sandfleet_events::{
    Checkpoint, Ending, PartId, Reason, SandboxChange, SandboxEvent, SandboxKey, SandboxUid, Save, WorkerId,
};

use super::parts::{Names, Parts, parts_of};
use super::verdict::{Verdict, require};
use super::workers::Workers;
use crate::records::lease::LeasePhase;
use crate::records::sandbox::SandboxRecord;
use crate::snapshot::Snapshot;

const LEAVES_UNSAVED: &str = "a binding is given up only for a checkpoint that the sandbox has not run since";
const UNVOUCHED: &str = "a thaw is undone only on the word of its agent, which a lost worker cannot give";

#[derive(Default)]
pub(super) struct Sandboxes(HashMap<SandboxKey, Sandbox>);

/// There may be millions, so it has only the ids of a checkpoint.
struct Sandbox {
    uid: SandboxUid,
    version: u64,
    worker: Option<WorkerId>,
    phase: Phase,
    /// From when the sandbox sets out for a worker until that has confirmed its thaw.
    journey: Option<Journey>,
    checkpoint: Option<Stored>,
    save: Option<Box<OpenSave>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Waiting,
    Starting,
    Restoring,
    Running,
    Moving,
    Paused,
    Hibernated,
}

#[derive(Clone, Copy, PartialEq)]
enum Journey {
    Resume,
    Move,
}

struct Stored {
    id: PartId,
    names: Names,
    /// The checkpoint is the sandbox's own, and no order has thawed the sandbox since.
    is_unspent: bool,
}

struct OpenSave {
    id: PartId,
    has_base: bool,
    name: Names,
}

// A million then take about 300 MB, with the slack of their table.
const _: () = assert!(size_of::<(SandboxKey, Sandbox)>() <= 144);

impl Sandboxes {
    pub fn of(snapshot: &Snapshot, parts: &mut Parts) -> Self {
        let mut sandboxes = HashMap::with_capacity(snapshot.live_sandboxes().count());
        sandboxes.extend(
            snapshot.live_sandboxes().map(|record| (record.key.clone(), Sandbox::of(&record, parts))),
        );
        Self(sandboxes)
    }

    pub fn check(&mut self, event: &SandboxEvent, workers: &mut Workers, parts: &mut Parts) -> Verdict {
        require(!has_clear_value(&event.change), "the value of a header is logged only encrypted")?;
        if let SandboxChange::Claimed { checkpoint, .. } = &event.change {
            let sandbox = Sandbox::claimed(event, checkpoint.as_deref(), parts)?;
            return require(self.0.insert(event.key(), sandbox).is_none(), "an id names one live sandbox");
        }
        let sandbox = self.0.get_mut(&event.key()).filter(|sandbox| sandbox.uid == event.uid);
        let sandbox = sandbox.ok_or("a sandbox's events lie between its claim and its end")?;
        let rise = event.version.saturating_sub(sandbox.version);
        let may_leap = matches!(event.change, SandboxChange::LeaseAdopted { .. });
        require(rise == 1 || (rise > 1 && may_leap), "a sandbox's version rises by one")?;
        sandbox.version = event.version;

        if let SandboxChange::Bound { epoch, size, is_restore, .. } = event.change {
            require(sandbox.worker.is_none(), "a sandbox is bound to at most one worker")?;
            let is_adopted = workers.has_spared(event.worker.as_ref(), event.uid) && !is_restore;
            workers.bind(event.worker.as_ref(), event.uid, epoch, size)?;
            sandbox.worker.clone_from(&event.worker);
            return sandbox.bind(is_restore, is_adopted, parts);
        }
        require(event.worker == sandbox.worker, "an event names the worker that its sandbox is bound to")?;
        require(sandbox.suits(&event.change), "only a pending claim waits, and only a bound one runs")?;
        sandbox.follow(event, workers, parts)?;
        let is_over = event.change.ending().is_some();
        if is_over || matches!(sandbox.phase, Phase::Waiting | Phase::Hibernated) {
            sandbox.close_save(parts);
            sandbox.worker.take().inspect(|worker| workers.unbind(worker, event.uid));
        }
        if is_over {
            sandbox.replace_checkpoint(None, parts);
            self.0.remove(&event.key());
        }
        Ok(())
    }
}

/// Invariant 15, as far as an event's shape shows it.
fn has_clear_value(change: &SandboxChange) -> bool {
    let of_claim = if let SandboxChange::Claimed { spec, .. } = change { spec.egress.as_ref() } else { None };
    let changed =
        if let SandboxChange::EgressChanged { egress, .. } = change { egress.as_ref() } else { None };
    of_claim.or(changed).is_some_and(|egress| egress.headers.iter().any(|header| header.value.is_some()))
}

impl Sandbox {
    fn of(record: &SandboxRecord, parts: &mut Parts) -> Self {
        let phase = match record.lease().map(|lease| lease.phase) {
            None if record.is_hibernated() => Phase::Hibernated,
            None => Phase::Waiting,
            Some(LeasePhase::Starting | LeasePhase::FetchingImage) => Phase::Starting,
            Some(LeasePhase::Restoring) => Phase::Restoring,
            Some(LeasePhase::Running | LeasePhase::Resuming) => Phase::Running,
            Some(LeasePhase::Moving) => Phase::Moving,
            Some(LeasePhase::Paused) => Phase::Paused,
        };
        let checkpoint = record.last_checkpoint().map(|checkpoint| Stored {
            id: checkpoint.id,
            names: parts.hold(parts_of(Some(checkpoint))),
            is_unspent: record.checkpoint().is_some(),
        });
        let save = record.open_save().map(|save| {
            Box::new(OpenSave {
                id: save.id,
                has_base: save.base.is_some(),
                name: parts.hold([save.id].into_iter()),
            })
        });
        Self {
            uid: record.uid,
            version: record.version,
            worker: record.worker().cloned(),
            phase,
            journey: record.resumption().map(|resumption| Journey::of(resumption.is_move)),
            checkpoint,
            save,
        }
    }

    fn claimed(
        event: &SandboxEvent,
        origin: Option<&Checkpoint>,
        parts: &mut Parts,
    ) -> Result<Self, &'static str> {
        let names = parts.name(parts_of(origin))?;
        Ok(Self {
            uid: event.uid,
            version: event.version,
            worker: None,
            phase: Phase::Waiting,
            journey: None,
            checkpoint: origin.map(|origin| Stored { id: origin.id, names, is_unspent: false }),
            save: None,
        })
    }

    fn is_saved(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.is_unspent)
    }

    /// An adopted sandbox was found on its worker after a restore, and its `SandboxLeaseAdopted` follows.
    fn bind(&mut self, is_restore: bool, is_adopted: bool, parts: &mut Parts) -> Verdict {
        if is_restore {
            let has_set_out = self.journey.is_some() && self.is_saved();
            require(has_set_out, "only a saved sandbox that was woken, or has departed, is restored")?;
        } else {
            require(is_adopted || !self.is_saved(), "a saved sandbox goes on only from its checkpoint")?;
            self.journey = None;
            if self.is_saved() {
                self.replace_checkpoint(None, parts);
            }
        }
        self.phase = if is_restore { Phase::Restoring } else { Phase::Starting };
        Ok(())
    }

    fn suits(&self, change: &SandboxChange) -> bool {
        match change {
            SandboxChange::Claimed { .. } | SandboxChange::Waiting { .. } | SandboxChange::Bound { .. } => {
                self.phase == Phase::Waiting
            }
            SandboxChange::Woken { .. } => self.worker.is_none(),
            SandboxChange::Renewed { .. } | SandboxChange::Hibernated { .. } => {
                self.worker.is_some() || self.is_saved()
            }
            SandboxChange::Delayed { .. }
            | SandboxChange::Started { .. }
            | SandboxChange::Paused { .. }
            | SandboxChange::Resumed { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::SaveStarted { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::Departed { .. }
            | SandboxChange::Strained { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Requeued { .. } => self.worker.is_some(),
            SandboxChange::EgressChanged { .. } => true,
            SandboxChange::Crashed(_) | SandboxChange::Ended(_) => true,
        }
    }

    fn follow(&mut self, event: &SandboxEvent, workers: &Workers, parts: &mut Parts) -> Verdict {
        let worker = event.worker.as_ref();
        match &event.change {
            SandboxChange::Started { .. } => {
                require(self.phase == Phase::Starting, "a frozen sandbox thaws only on a resume")?;
                self.phase = Phase::Running;
            }
            SandboxChange::Paused { .. } => {
                require(self.phase != Phase::Restoring, "a restored sandbox is resumed before all else")?;
                if self.phase == Phase::Moving {
                    self.close_save(parts);
                }
                self.phase = Phase::Paused;
            }
            SandboxChange::Resumed { .. } => {
                self.close_save(parts);
                self.set_unspent(false);
                self.phase = Phase::Running;
            }
            SandboxChange::LeaseConfirmed { .. } => {
                require(self.phase != Phase::Restoring, "a restored sandbox is resumed before all else")?;
                // Nobody has asked for the checkpoint of a move to be kept.
                if self.journey.take() == Some(Journey::Move) {
                    self.replace_checkpoint(None, parts);
                }
            }
            &SandboxChange::LeaseAdopted { is_paused, .. } => {
                self.close_save(parts);
                self.replace_checkpoint(None, parts);
                self.journey = None;
                self.phase = if is_paused { Phase::Paused } else { Phase::Running };
            }
            SandboxChange::SaveStarted { save } => self.open_save(save, parts)?,
            SandboxChange::Saved { checkpoint } => self.finish_save(checkpoint, parts)?,
            SandboxChange::SaveFailed { .. } => {
                require(self.save.is_some(), "only an open save has an outcome")?;
                self.close_save(parts);
                if self.phase == Phase::Moving {
                    self.phase = Phase::Running;
                }
            }
            SandboxChange::Hibernated { .. } => {
                if self.phase == Phase::Paused {
                    self.undo_unconfirmed_thaw(!workers.is_lost(worker))?;
                }
                require(self.is_saved(), LEAVES_UNSAVED)?;
                self.journey = None;
                self.phase = Phase::Hibernated;
            }
            SandboxChange::Departed { resumption } => {
                require(self.is_saved(), LEAVES_UNSAVED)?;
                self.journey = Some(Journey::of(resumption.is_move));
                self.phase = Phase::Waiting;
            }
            SandboxChange::Woken { resumption } => {
                require(self.is_saved(), "only a saved sandbox is woken")?;
                self.journey = Some(Journey::of(resumption.is_move));
                self.phase = Phase::Waiting;
            }
            &SandboxChange::Requeued { is_untried, needs_stop, .. } => {
                let has_not_run = self.phase == Phase::Starting || self.journey.is_some();
                require(has_not_run, "a sandbox that has run on its worker is not requeued")?;
                self.undo_unconfirmed_thaw(!is_untried && !workers.is_lost(worker))?;
                let is_missed = is_untried && workers.has_restarted(worker, event.uid);
                require(
                    self.journey.is_none() || needs_stop || is_missed,
                    "a restore that is tried again is stopped, unless its agent has restarted without it",
                )?;
                self.phase = Phase::Waiting;
            }
            SandboxChange::Crashed(Ending { reason, .. }) | SandboxChange::Ended(Ending { reason, .. }) => {
                let is_due = matches!(reason, Reason::Released | Reason::Expired);
                require(
                    is_due || !self.is_saved(),
                    "a saved sandbox ends only by a release or at its deadline",
                )?;
            }
            SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::Bound { .. }
            | SandboxChange::Delayed { .. }
            | SandboxChange::Renewed { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Strained { .. } => {}
        }
        Ok(())
    }

    /// Until the thaw is confirmed, the agent can vouch that the restored copy never ran. No log can show that it did.
    fn undo_unconfirmed_thaw(&mut self, could_vouch: bool) -> Verdict {
        if self.journey.is_some() && !self.is_saved() {
            require(could_vouch, UNVOUCHED)?;
            self.set_unspent(true);
        }
        Ok(())
    }

    fn set_unspent(&mut self, is_unspent: bool) {
        if let Some(checkpoint) = &mut self.checkpoint {
            checkpoint.is_unspent = is_unspent;
        }
    }

    fn open_save(&mut self, save: &Save, parts: &mut Parts) -> Verdict {
        let phase = if save.for_move.is_some() { Phase::Running } else { Phase::Paused };
        let is_free = self.phase == phase && self.save.is_none() && self.journey.is_none();
        require(is_free, "a save is of a paused sandbox, or moves a running one, and is its only one")?;
        let last = self.checkpoint.as_ref().map(|checkpoint| checkpoint.id);
        require(
            save.base.is_none() || save.base == last,
            "the base of a save is the sandbox's last checkpoint",
        )?;
        parts.check_is_new(save.id)?;
        let name = parts.name([save.id].into_iter())?;
        self.save = Some(Box::new(OpenSave { id: save.id, has_base: save.base.is_some(), name }));
        if save.for_move.is_some() {
            self.phase = Phase::Moving;
        }
        Ok(())
    }

    fn finish_save(&mut self, checkpoint: &Checkpoint, parts: &mut Parts) -> Verdict {
        let save = self.save.as_ref().filter(|save| save.id == checkpoint.id);
        let save = save.ok_or("only an open save has an outcome")?;
        let base = self.checkpoint.as_ref().filter(|_| save.has_base);
        let is_usable = |part| part == save.id || base.is_some_and(|base| base.names.has(part));
        require(
            parts_of(Some(checkpoint)).all(is_usable),
            "a checkpoint has only its own part, and those of its base",
        )?;
        let names = parts.name(parts_of(Some(checkpoint)))?;
        self.replace_checkpoint(Some(Stored { id: checkpoint.id, names, is_unspent: true }), parts);
        self.close_save(parts);
        Ok(())
    }

    fn close_save(&mut self, parts: &mut Parts) {
        if let Some(save) = self.save.take() {
            parts.release(save.name);
        }
    }

    fn replace_checkpoint(&mut self, new: Option<Stored>, parts: &mut Parts) {
        if let Some(old) = std::mem::replace(&mut self.checkpoint, new) {
            parts.release(old.names);
        }
    }
}

impl Journey {
    fn of(is_move: bool) -> Self {
        if is_move { Self::Move } else { Self::Resume }
    }
}
