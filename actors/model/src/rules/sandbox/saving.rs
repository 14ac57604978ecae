//! The saves of a bound sandbox. Each next step follows from its record, so a new leader goes on with it.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{Report, SaveOutcome};
use sandfleet_events::{
    Move, MoveReason, OnDeadline, Pause, PauseCause, Reason, Resumption, SandboxChange, Save, SaveFailure,
    SaveFailureCause, Saved, Timestamp, backoff,
};

use super::facts::{Facts, Timer};
use super::pausing::new_pause;
use crate::records::lease::LeasePhase;
use crate::records::sandbox::BoundSandbox;
use crate::records::saved::Standing;

/// An agent reports a failure long before these. A moving sandbox stands still meanwhile, so it gets less.
const SAVE_TIMEOUT: Duration = Duration::from_hours(1);
const MOVE_TIMEOUT: Duration = Duration::from_mins(10);
/// A move gets this much more for each GiB of the sandbox's memory.
const MOVE_TIMEOUT_PER_GIB: Duration = Duration::from_secs(30);
/// How long a frozen sandbox may go on being saved after a preemption, or past a drain's deadline.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_mins(3);

fn retry_delay(cause: SaveFailureCause, earlier_failures: u32) -> Duration {
    let (first, longest) = match cause {
        SaveFailureCause::Memory => (Duration::from_mins(1), Duration::from_hours(1)),
        SaveFailureCause::Quota => (Duration::from_secs(30), Duration::from_mins(10)),
        SaveFailureCause::Busy => (Duration::from_secs(10), Duration::from_mins(5)),
        SaveFailureCause::Other => (Duration::from_secs(2), Duration::from_mins(5)),
    };
    backoff(first, earlier_failures, longest)
}

impl BoundSandbox<'_> {
    /// What the sandbox does next by itself. With none, `timer` has when to ask again.
    pub(super) fn next_step(&self, facts: &Facts<'_>, timer: &mut Timer) -> Option<SandboxChange> {
        let grace = if self.may_outlive_drain(facts) { LAST_SAVE_TIMEOUT } else { Duration::ZERO };
        if facts.drain_deadline().is_some_and(|deadline| timer.is_due(deadline + grace)) {
            return Some(self.decide_eviction(Reason::Drained, facts));
        }
        let preemption = self.record.pause().filter(|pause| pause.cause == PauseCause::Preemption);
        let is_at_limit =
            self.record.save_failure().is_some_and(|failure| failure.cause == SaveFailureCause::Quota);
        if let Some(pause) =
            preemption.filter(|pause| pause.is_by_own_tenant && is_at_limit && facts.drain.is_none())
        {
            return Some(self.call_off_preemption(pause, facts));
        }
        if let Some(pause) = preemption.filter(|pause| timer.is_due(pause.since + LAST_SAVE_TIMEOUT)) {
            let why = "its room went to another claim";
            return Some(
                self.survival(why, facts).unwrap_or_else(|| self.give_up_preempted(pause, facts.now)),
            );
        }
        if let Some(save) = self.record.open_save() {
            let timeout = match save.for_move {
                Some(_) => MOVE_TIMEOUT + MOVE_TIMEOUT_PER_GIB * (self.record.spec.memory_mib >> 10),
                None => SAVE_TIMEOUT,
            };
            let message = || format!("worker {} did not finish it in time", self.binding.worker);
            return timer
                .is_due(save.started_at + timeout)
                .then(|| self.save_failed(SaveFailureCause::Other, message(), facts));
        }
        match self.lease.phase {
            LeasePhase::Starting | LeasePhase::FetchingImage | LeasePhase::Restoring => None,
            LeasePhase::Moving => self.record.checkpoint().map(|_| self.departed(facts.now)),
            // The agent has yet to confirm that the restored copy is the sandbox.
            LeasePhase::Running | LeasePhase::Resuming | LeasePhase::Paused
                if self.record.resumption().is_some() =>
            {
                None
            }
            LeasePhase::Running | LeasePhase::Resuming => self.next_in_drain(facts, timer),
            LeasePhase::Paused => match self.record.pause() {
                Some(pause) => self.next_in_pause(pause, facts, timer),
                // It was paused before the upgrade, or was found frozen after a restore.
                None => self
                    .can_save(facts)
                    .then(|| self.paused(new_pause(PauseCause::Request, facts.now), facts)),
            },
        }
    }

    pub(super) fn may_outlive_drain(&self, facts: &Facts<'_>) -> bool {
        match self.lease.phase == LeasePhase::Paused {
            true => self.can_save(facts),
            false => self.lease.has_started() && self.can_move(facts) && facts.now < self.lease.deadline,
        }
    }

    fn next_in_pause(&self, pause: &Pause, facts: &Facts<'_>, timer: &mut Timer) -> Option<SandboxChange> {
        let is_forced = matches!(pause.cause, PauseCause::Preemption | PauseCause::Drain);
        let Some(checkpoint) =
            self.record.checkpoint().filter(|_| self.record.standing() == Some(Standing::Current))
        else {
            // Otherwise a tenant could store without limit, by preempting its own sandboxes.
            let is_exempt = is_forced && !pause.is_by_own_tenant || facts.drain.is_some();
            return self.decide_save_of_pause(pause, is_exempt, facts, timer);
        };
        let leases = &facts.settings.leases;
        let must_leave = is_forced || facts.leave_by().is_some_and(|deadline| timer.is_due(deadline));
        let (at_once, after) = match checkpoint.memory {
            Some(_) => (pause.hibernates || facts.drain.is_some(), leases.hibernate_after),
            // Memory that a save has failed to keep is given up only by a caller who knows that.
            None => (
                pause.hibernates && (pause.keeps == Saved::Files || !self.record.saves_memory()),
                leases.max_resident,
            ),
        };
        let why = match pause.preempted_by {
            Some(by) => Some(format!("its room went to a claim of higher priority, with uid {by}")),
            None => must_leave.then(|| format!("worker {} was drained", self.binding.worker)),
        };
        (must_leave || at_once || timer.is_due(pause.since + after)).then(|| self.hibernated(why, facts))
    }

    fn decide_save_of_pause(
        &self,
        pause: &Pause,
        is_exempt: bool,
        facts: &Facts<'_>,
        timer: &mut Timer,
    ) -> Option<SandboxChange> {
        self.binding.saves?;
        let may_try = self.record.save_failure().is_none_or(|failure| match failure.cause {
            SaveFailureCause::Memory => true,
            SaveFailureCause::Quota if is_exempt => true,
            SaveFailureCause::Quota | SaveFailureCause::Busy | SaveFailureCause::Other => {
                timer.is_due(failure.retry_at)
            }
        });
        // The memory may be what does not fit the disk or the quota. Every other try still has it, in case it was an outage.
        let has_failed_oddly = self.record.save_state().is_some_and(|state| state.failures % 2 == 1);
        let settles_for_files = has_failed_oddly && self.last_resort_at(pause, facts) <= facts.now;
        let has_memory =
            self.record.saves_memory() && self.record.memory_failure().is_none() && !settles_for_files;
        let keeps = if has_memory { pause.keeps } else { Saved::Files };
        may_try.then(|| self.save_started(keeps, None, is_exempt, facts))?
    }

    /// From then on, files alone are better than keeping the room, or losing all.
    fn last_resort_at(&self, pause: &Pause, facts: &Facts<'_>) -> Timestamp {
        let of_preemption =
            (pause.cause == PauseCause::Preemption).then_some(pause.since + LAST_SAVE_TIMEOUT);
        let of_drain =
            facts.drain_deadline().map(|deadline| deadline + LAST_SAVE_TIMEOUT).or(facts.leave_by());
        let last_minute = of_preemption.into_iter().chain(of_drain).map(|end| end - Duration::from_mins(1));
        last_minute.fold(pause.since + facts.settings.leases.max_resident, Timestamp::min)
    }

    /// The Planner moves sandboxes while there is room for them. Towards the deadline they leave with or without.
    fn next_in_drain(&self, facts: &Facts<'_>, timer: &mut Timer) -> Option<SandboxChange> {
        let (drain, deadline) = facts.drain.zip(facts.leave_by()).filter(|_| self.can_move(facts))?;
        let ends_first = self.lease.deadline <= deadline && self.record.spec.on_deadline == OnDeadline::End;
        if ends_first || !timer.is_due(drain.evacuate_at) {
            return None;
        }
        match self
            .record
            .save_failure()
            .filter(|failure| !matches!(failure.cause, SaveFailureCause::Busy | SaveFailureCause::Quota))
        {
            // It may run no longer, and a pause keeps at least its files.
            Some(_) if timer.is_due(deadline) => {
                Some(self.paused(new_pause(PauseCause::Drain, facts.now), facts))
            }
            Some(failure) if !timer.is_due(failure.retry_at) => None,
            Some(_) | None => {
                self.move_started(Move { reason: MoveReason::Drain, to: None, is_forced: true }, true, facts)
            }
        }
    }

    pub(super) fn move_started(&self, to: Move, is_exempt: bool, facts: &Facts<'_>) -> Option<SandboxChange> {
        self.save_started(Saved::Memory, Some(to), is_exempt, facts)
    }

    fn save_started(
        &self,
        keeps: Saved,
        for_move: Option<Move>,
        is_exempt: bool,
        facts: &Facts<'_>,
    ) -> Option<SandboxChange> {
        // The store may lack the checkpoint of a backup.
        let base =
            self.record.last_checkpoint().filter(|_| self.record.standing() != Some(Standing::FromBackup));
        let key = facts.settings.keys.key_source(base.map(|base| &**base), (facts.new_uid)())?;
        let base = base.filter(|base| base.key == key).map(|base| base.id);
        // An idle pause may have raced with a call, whose server then wakes the sandbox before it can hibernate.
        let waits_for_transfers = for_move.as_ref().is_some_and(|to| to.reason == MoveReason::Request)
            || self.record.pause().is_some_and(|pause| pause.cause == PauseCause::Idle);
        let save = Save {
            id: (facts.new_uid)().into(),
            keeps,
            key,
            base,
            started_at: facts.now,
            is_exempt,
            waits_for_transfers,
            for_move,
        };
        Some(SandboxChange::SaveStarted { save: Arc::new(save) })
    }

    fn departed(&self, now: Timestamp) -> SandboxChange {
        let deadline = Some(self.lease.deadline);
        let resumption =
            Resumption { since: now, keeps: Saved::Memory, ttl_seconds: None, deadline, is_move: true };
        SandboxChange::Departed { resumption: Box::new(resumption) }
    }

    pub(super) fn decide_save_outcome(&self, report: &Report, facts: &Facts<'_>) -> Option<SandboxChange> {
        let (outcome, save) = report.save.as_deref().zip(self.record.open_save())?;
        match outcome {
            SaveOutcome::Stored(checkpoint) if checkpoint.id == save.id => {
                let base = self.record.last_checkpoint().filter(|base| Some(base.id) == save.base);
                let is_as_ordered = checkpoint.is_made_by(save.id, save.key, base.map(|base| &**base))
                    && checkpoint.keeps() == save.keeps
                    && checkpoint.worker == self.binding.worker;
                let message = "its agent reported a checkpoint that was not ordered";
                Some(match is_as_ordered {
                    true => SandboxChange::Saved { checkpoint: Arc::clone(checkpoint) },
                    false => self.save_failed(SaveFailureCause::Other, message.to_owned(), facts),
                })
            }
            &SaveOutcome::Failed { id, cause, .. } if id == save.id => {
                // These three lead to another save at once, so each must be one that the next cannot have.
                let is_possible = match cause {
                    SaveFailureCause::Memory => save.keeps == Saved::Memory,
                    SaveFailureCause::Quota => !save.is_exempt,
                    SaveFailureCause::Busy => save.for_move.as_ref().is_some_and(|to| !to.is_forced),
                    SaveFailureCause::Other => true,
                };
                let cause = if is_possible { cause } else { SaveFailureCause::Other };
                Some(self.save_failed(cause, report.short_save_failure()?, facts))
            }
            SaveOutcome::Stored(_) | SaveOutcome::Failed { .. } => None,
        }
    }

    fn save_failed(&self, cause: SaveFailureCause, message: String, facts: &Facts<'_>) -> SandboxChange {
        let earlier_failures = self.record.save_state().map_or(0, |state| state.failures);
        let is_preempted = self.record.pause().is_some_and(|pause| pause.cause == PauseCause::Preemption);
        let is_hurried = (is_preempted || facts.leave_by().is_some()) && cause == SaveFailureCause::Other;
        let retry_at = facts.now
            + retry_delay(cause, if is_hurried { earlier_failures.min(2) } else { earlier_failures });
        SandboxChange::SaveFailed { failure: Box::new(SaveFailure { cause, message, retry_at }) }
    }
}
