//! How a bound sandbox is paused, and how it leaves its worker without ending.

use sandfleet_events::agent::{Report, ReportedState};
use sandfleet_events::{Ending, Pause, PauseCause, Reason, SandboxChange, SandboxUid, Saved, Timestamp};

use super::facts::Facts;
use crate::records::lease::LeasePhase;
use crate::records::sandbox::{BoundSandbox, ending};
use crate::rules::commands::notices::Preemptor;

pub(super) fn new_pause(cause: PauseCause, now: Timestamp) -> Pause {
    let hibernates = matches!(cause, PauseCause::Preemption | PauseCause::Drain);
    Pause {
        cause,
        since: now,
        keeps: Saved::Memory,
        hibernates,
        lease_until: None,
        preempted_by: None,
        is_by_own_tenant: false,
        ran_until: None,
    }
}

impl BoundSandbox<'_> {
    pub(super) fn can_save(&self, facts: &Facts<'_>) -> bool {
        facts.may_save() && self.binding.saves.is_some()
    }

    pub(super) fn can_move(&self, facts: &Facts<'_>) -> bool {
        facts.may_save() && self.record.is_movable()
    }

    /// A sandbox that cannot be saved keeps its room throughout, and ends with its worker's drain.
    pub(super) fn paused(&self, pause: Pause, facts: &Facts<'_>) -> SandboxChange {
        let leases = &facts.settings.leases;
        let deadline = match self.can_save(facts) {
            true => pause.since + leases.max_paused,
            false => facts
                .drain_deadline()
                .unwrap_or(Timestamp::MAX)
                .min(pause.since + leases.max_paused_unsaved()),
        };
        SandboxChange::Paused { deadline, pause: facts.may_save().then(|| Box::new(pause)) }
    }

    /// A repeat changes nothing, unless it asks for the room to be given up, or the last save has failed.
    pub(super) fn decide_pause(
        &self,
        keeps: Saved,
        hibernates: bool,
        facts: &Facts<'_>,
    ) -> Option<SandboxChange> {
        let is_paused = self.lease.phase == LeasePhase::Paused;
        let mut pause =
            self.record.pause().cloned().unwrap_or_else(|| new_pause(PauseCause::Request, facts.now));
        pause.hibernates |= hibernates || keeps == Saved::Files;
        if keeps == Saved::Files {
            pause.keeps = keeps;
        }
        let is_repeat = self.record.pause() == Some(&pause) && self.record.save_failure().is_none();
        (!is_paused || self.can_save(facts) && !is_repeat).then(|| self.paused(pause, facts))
    }

    /// Only a report of the present lease counts, so that a late one cannot pause a sandbox that has just been woken.
    pub(super) fn decide_idleness(&self, report: &Report, facts: &Facts<'_>) -> Option<SandboxChange> {
        let is_idle = report.is_idle
            && report.state == ReportedState::Running
            && report.version == self.lease.ordered
            && self.record.has_resumed()
            && self.record.spec.idle_pause_seconds.is_some()
            && facts.may_save()
            && facts.now < self.lease.deadline;
        let pause =
            Pause { lease_until: Some(self.lease.deadline), ..new_pause(PauseCause::Idle, facts.now) };
        is_idle.then(|| self.paused(pause, facts))
    }

    /// Call it only for a sandbox whose checkpoint is not spent.
    pub(super) fn hibernated(&self, message: Option<String>, facts: &Facts<'_>) -> SandboxChange {
        let pause = self.record.pause();
        let deadline = pause.map_or(facts.now, |pause| pause.since) + facts.settings.leases.max_paused;
        let loss = self.record.has_lost_memory().then(|| {
            format!(
                "only its files are kept: {}",
                self.record.memory_failure().unwrap_or(match self.record.saves_memory() {
                    true => "its memory could not be stored",
                    false => "its driver cannot save memory",
                })
            )
        });
        let message = message.into_iter().chain(loss).reduce(|why, loss| format!("{why}, and {loss}"));
        SandboxChange::Hibernated { deadline, lease_until: self.record.lease_until(), message }
    }

    /// What becomes of a sandbox whose copy on this worker is gone, if it has not run since its checkpoint.
    pub(super) fn survival(&self, why: &str, facts: &Facts<'_>) -> Option<SandboxChange> {
        self.record.checkpoint()?;
        Some(match self.lease.phase == LeasePhase::Restoring {
            true => SandboxChange::Requeued { message: why.to_owned(), is_untried: true, needs_stop: true },
            false => self.hibernated(Some(why.to_owned()), facts),
        })
    }

    pub(super) fn decide_eviction(&self, reason: Reason, facts: &Facts<'_>) -> SandboxChange {
        let why = format!("it had to leave worker {} ({reason})", self.binding.worker);
        self.survival(&why, facts).unwrap_or_else(|| {
            let message = self.unsaved_because();
            Ending { needs_stop: true, message, ..ending(reason, facts.now) }.into()
        })
    }

    fn unsaved_because(&self) -> Option<String> {
        Some(format!("it could not be saved: {}", self.record.save_state()?.failure.as_ref()?.message))
    }

    /// The claim's id is not named, since it may be another tenant's.
    pub(super) fn decide_preemption(&self, by: &Preemptor, facts: &Facts<'_>) -> SandboxChange {
        let why = format!("its room went to a claim of priority {}, with uid {}", by.priority, by.uid);
        let can_be_saved = match self.lease.phase == LeasePhase::Paused {
            true => self.can_save(facts),
            false => self.lease.has_started() && self.can_move(facts),
        };
        match self.survival(&why, facts) {
            Some(change) => change,
            None if can_be_saved => {
                let mut pause = new_pause(PauseCause::Preemption, facts.now);
                pause.preempted_by = Some(by.uid);
                pause.is_by_own_tenant = by.tenant == self.record.key.tenant;
                pause.ran_until = Some(self.lease.deadline)
                    .filter(|_| pause.is_by_own_tenant && self.lease.phase != LeasePhase::Paused);
                pause.lease_until = self.record.lease_until();
                self.paused(pause, facts)
            }
            None => preempted(why, Some(by.uid), facts.now),
        }
    }

    /// The sandbox's own tenant has no room to store it, so it keeps its worker and goes on as it was.
    pub(super) fn call_off_preemption(&self, pause: &Pause, facts: &Facts<'_>) -> SandboxChange {
        if let Some(deadline) = pause.ran_until.filter(|&deadline| facts.now < deadline) {
            return SandboxChange::Resumed { deadline };
        }
        let cause = if pause.lease_until.is_some() { PauseCause::Idle } else { PauseCause::Request };
        self.paused(Pause { lease_until: pause.lease_until, ..new_pause(cause, pause.since) }, facts)
    }

    /// For a sandbox that was to hibernate for a claim, and is still not saved.
    pub(super) fn give_up_preempted(&self, pause: &Pause, now: Timestamp) -> SandboxChange {
        let why = self.unsaved_because().unwrap_or_else(|| "it was not saved in time".to_owned());
        preempted(format!("its room went to another claim, and {why}"), pause.preempted_by, now)
    }
}

fn preempted(message: String, preempted_by: Option<SandboxUid>, now: Timestamp) -> SandboxChange {
    Ending { needs_stop: true, message: Some(message), preempted_by, ..ending(Reason::Preempted, now) }.into()
}
