//! What a bound sandbox does about requests, reports and time.

use std::time::Duration;

use sandfleet_events::agent::{Cause, Report, ReportedState, RosterEntry};
use sandfleet_events::{
    ApiError, Ending, OnDeadline, PauseCause, Reason, SandboxChange, SandboxState, Saved, Timestamp,
};

use super::facts::Facts;
use super::pausing::new_pause;
use crate::limits::MAX_STARTS;
use crate::records::lease::{Lease, LeasePhase};
use crate::records::sandbox::{BoundSandbox, ending};
use crate::rules::commands::requests::LeaseChange;
use crate::rules::leases::grant;
use crate::settings::Settings;

/// A start that takes longer than this does not count against the ttl.
const PROMPT_START: Duration = Duration::from_secs(1);

impl BoundSandbox<'_> {
    /// For a lease that has run out. By now its agent may have frozen the sandbox.
    pub(super) fn decide_expiry(&self, was_in_grace: bool, facts: &Facts<'_>) -> SandboxChange {
        if self.record.spec.on_deadline == OnDeadline::Pause && self.lease.state() == SandboxState::Running {
            let mut pause = new_pause(PauseCause::Deadline, facts.now);
            if !self.record.spec.pause_memory {
                pause.keeps = Saved::Files;
                pause.hibernates = true;
            }
            return self.paused(pause, facts);
        }
        let message =
            was_in_grace.then(|| "its lease ran out in an outage, and no renewal came after it".to_owned());
        Ending { needs_stop: true, message, ..ending(Reason::Expired, facts.now) }.into()
    }

    /// The restored copy has never run, so another worker can be tried even if this one is silent.
    pub(super) fn restore_timed_out(&self, was_outage: bool) -> SandboxChange {
        let message = format!("worker {} did not restore it in time", self.binding.worker);
        SandboxChange::Requeued { message, is_untried: was_outage, needs_stop: true }
    }

    /// For a sandbox whose agent has restarted, and says that it never tried this start.
    pub(super) fn decide_missed_start(&self) -> Option<SandboxChange> {
        let worker = &self.binding.worker;
        (!self.lease.has_started() && !self.record.may_have_run).then(|| SandboxChange::Requeued {
            message: format!("the agent of worker {worker} restarted before it could start it"),
            is_untried: true,
            needs_stop: false,
        })
    }

    /// No agent can give a sandbox more than a renewal could.
    pub(super) fn decide_adoption(
        &self,
        entry: &RosterEntry,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<SandboxChange> {
        let lease = Some(self.lease).filter(|lease| lease.ordered < entry.version)?;
        let longest = if entry.is_paused {
            settings.leases.max_paused
        } else {
            settings.max_ttl(&self.record.spec.pool)
        };
        let deadline = entry.deadline.unwrap_or(lease.deadline).min(now + longest);
        Some(SandboxChange::LeaseAdopted { deadline, is_paused: entry.is_paused })
    }

    /// None if it is as asked already. A lease that has run out must be ended or reprieved first.
    pub(super) fn decide_change(
        &self,
        change: LeaseChange,
        facts: &Facts<'_>,
    ) -> Result<Option<SandboxChange>, ApiError> {
        let Facts { settings, now, .. } = *facts;
        // No lease promises more than a drain leaves.
        let limit = facts.drain_deadline().filter(|_| !self.can_move(facts)).unwrap_or(Timestamp::MAX);
        let granted = |request| grant(request, &self.record.spec.pool, settings, now).min(limit);
        let conflict = |fix| {
            Err(ApiError::conflict(format!("sandbox {} is {}: {fix}", self.record.key, self.lease.state())))
        };
        let is_paused = self.lease.phase == LeasePhase::Paused;
        let is_restoring = self.lease.phase == LeasePhase::Restoring;
        let is_starting = !self.lease.has_started() && !is_restoring;
        match change {
            LeaseChange::Renew(_) if is_paused && self.record.lease_until().is_none() => {
                conflict("resume it, which grants a new ttl")
            }
            LeaseChange::Renew(request) => Ok(Some(SandboxChange::Renewed { deadline: granted(request) })),
            _ if is_starting => conflict("wait until it runs"),
            LeaseChange::Pause { .. } if is_restoring => {
                Ok(Some(self.record.back_to_hibernation(None, settings, now)))
            }
            LeaseChange::Pause { keeps, hibernates } => Ok(self.decide_pause(keeps, hibernates, facts)),
            _ if !is_paused => Ok(None),
            _ if self.is_leaving(facts) => Err(ApiError::overloaded(format!(
                "sandbox {} must leave its worker, and is being saved: try again in a moment",
                self.record.key
            ))),
            LeaseChange::Resume(_) | LeaseChange::Wake(_) | LeaseChange::Restart(_) => {
                let deadline = granted(self.record.lease_to_resume(change, settings, now));
                Ok(Some(SandboxChange::Resumed { deadline }))
            }
        }
    }

    fn is_leaving(&self, facts: &Facts<'_>) -> bool {
        self.record.pause().is_some_and(|pause| pause.cause == PauseCause::Preemption)
            || facts.drain_deadline().is_some_and(|deadline| deadline <= facts.now)
    }

    /// Whether the report is about an earlier stay of the sandbox on the same worker.
    pub(super) fn is_stale(&self, report: &Report) -> bool {
        self.record.save_state().is_some_and(|state| report.version < state.first_version)
    }

    pub(super) fn decide_report(&self, report: &Report, facts: &Facts<'_>) -> Option<SandboxChange> {
        let Facts { settings, now, .. } = *facts;
        let lease = self.lease;
        let is_awaited = (lease.confirmed + 1..=lease.ordered).contains(&report.version);
        let is_frozen = matches!(lease.phase, LeasePhase::Paused | LeasePhase::Restoring);
        let is_restoring = lease.phase == LeasePhase::Restoring;
        let is_as_ordered = (report.version < lease.ordered && !is_restoring)
            || lease.phase == LeasePhase::Moving
            || (report.state == ReportedState::Paused) == is_frozen;
        let saves = report.saves.filter(|&saves| Some(saves) != self.binding.saves && facts.may_save());
        match report.state {
            ReportedState::Running | ReportedState::Paused if !(is_awaited && is_as_ordered) => None,
            ReportedState::Paused if is_restoring => {
                Some(SandboxChange::Resumed { deadline: self.record.next_deadline(settings, now) })
            }
            // This repeats the report of the restore, and says nothing of the thaw.
            ReportedState::Paused if self.record.resumption().is_some() && report.version < lease.ordered => {
                None
            }
            ReportedState::Running | ReportedState::Paused if lease.has_started() => {
                Some(SandboxChange::LeaseConfirmed { confirmed: report.version, saves })
            }
            ReportedState::Running => Some(SandboxChange::Started {
                confirmed: report.version,
                deadline: self.deadline_after_slow_start(settings, now),
                saves,
            }),
            ReportedState::Starting => self.decide_delay(now),
            ReportedState::Exited | ReportedState::Failed => Some(self.decide_reported_end(report, facts)),
            _ => None,
        }
    }

    fn decide_reported_end(&self, report: &Report, facts: &Facts<'_>) -> SandboxChange {
        let (lease, now, has_failed) = (self.lease, facts.now, report.state == ReportedState::Failed);
        let cause = || report.short_message().unwrap_or_else(|| "its agent gave no reason".to_owned());
        let worker = &self.binding.worker;
        // With `failed`, the agent vouches that the restored copy was never thawed.
        if self.record.resumption().is_some() && (has_failed || lease.phase == LeasePhase::Restoring) {
            let message = format!("the restore failed on worker {worker}: {}", cause());
            return match lease.phase == LeasePhase::Paused {
                true => self.hibernated(None, facts),
                false => SandboxChange::Requeued { message, is_untried: false, needs_stop: true },
            };
        }
        if self.record.checkpoint().is_some() {
            return self.hibernated(Some(format!("its frozen copy on worker {worker} has ended")), facts);
        }
        if !has_failed {
            return reported_end(exit_reason(report, lease, now), report, now).into();
        }
        // The sandbox has run, so it must not run again elsewhere.
        if lease.has_started() || self.record.may_have_run {
            return reported_end(Reason::Vanished, report, now).into();
        }
        let message = format!("the start failed on worker {worker}: {}", cause());
        if self.record.failed_starts.len() + 1 < MAX_STARTS {
            return SandboxChange::Requeued { message, is_untried: false, needs_stop: false };
        }
        Ending { message: Some(message), ..reported_end(Reason::StartFailed, report, now) }.into()
    }

    fn deadline_after_slow_start(&self, settings: &Settings, now: Timestamp) -> Option<Timestamp> {
        let is_slow =
            self.lease.phase == LeasePhase::FetchingImage || now.since(self.binding.bound_at) > PROMPT_START;
        (is_slow && self.is_on_first_ttl())
            .then(|| grant(self.record.spec.lease(), &self.record.spec.pool, settings, now))
    }
}

fn reported_end(reason: Reason, report: &Report, now: Timestamp) -> Ending {
    Ending { exit_code: report.exit_code, message: report.short_message(), ..ending(reason, now) }
}

fn exit_reason(report: &Report, lease: &Lease, now: Timestamp) -> Reason {
    match report.cause {
        Some(Cause::Expired) => Reason::Expired,
        Some(Cause::OutOfMemory) => Reason::OutOfMemory,
        Some(Cause::Vanished) => Reason::Vanished,
        _ if report.exit_code.is_none() && lease.deadline <= now => Reason::Expired,
        _ => Reason::Exited,
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{LeaseRequest, Uid};
    use serde_json::json;

    use super::*;
    use crate::records::sandbox::SandboxRecord;
    use crate::rules::commands::notices::Drain;
    use crate::testing::{at, bound, report};

    fn decide(
        sandbox: &SandboxRecord,
        version: u64,
        state: ReportedState,
        now: u64,
    ) -> Option<SandboxChange> {
        let facts = Facts { settings: &Settings::default(), now: at(now), drain: None, new_uid: &|| Uid(1) };
        sandbox.as_bound().unwrap().decide_report(&report(sandbox, version, state), &facts)
    }

    #[test]
    fn a_prompt_start_keeps_its_deadline_and_a_slow_one_is_given_back() {
        let sandbox = bound(json!({"ttl_seconds": 60}));
        let started = |deadline| Some(SandboxChange::Started { confirmed: 2, deadline, saves: None });
        assert_eq!(decide(&sandbox, 2, ReportedState::Running, 1), started(None));
        assert_eq!(decide(&sandbox, 2, ReportedState::Running, 7), started(Some(at(67))));
    }

    #[test]
    fn a_slow_start_moves_neither_a_shutdown_time_nor_a_renewal() {
        let mut renewed = bound(json!({"ttl_seconds": 60}));
        renewed.record(SandboxChange::Renewed { deadline: at(20) });
        for sandbox in [renewed, bound(json!({"shutdown_time": at(60)}))] {
            let change = decide(&sandbox, 2, ReportedState::Running, 7);
            assert_eq!(change, Some(SandboxChange::Started { confirmed: 2, deadline: None, saves: None }));
        }
    }

    #[test]
    fn only_a_new_version_that_was_ordered_confirms_anything() {
        let mut sandbox = bound(json!({}));
        sandbox.record(SandboxChange::Started { confirmed: 2, deadline: None, saves: None });
        sandbox.record(SandboxChange::Renewed { deadline: at(900) });
        for version in [0, 2, 5, u64::MAX] {
            assert_eq!(decide(&sandbox, version, ReportedState::Running, 1), None);
        }
        let confirmed = decide(&sandbox, 4, ReportedState::Running, 1);
        assert_eq!(confirmed, Some(SandboxChange::LeaseConfirmed { confirmed: 4, saves: None }));
    }

    #[test]
    fn a_sandbox_that_has_run_is_never_started_again() {
        let mut sandbox = bound(json!({}));
        assert!(matches!(
            decide(&sandbox, 2, ReportedState::Failed, 1),
            Some(SandboxChange::Requeued { .. })
        ));
        sandbox.record(SandboxChange::Started { confirmed: 2, deadline: None, saves: None });
        assert_eq!(
            decide(&sandbox, 2, ReportedState::Failed, 1),
            Some(ending(Reason::Vanished, at(1)).into())
        );
    }

    #[test]
    fn an_exit_without_a_code_after_the_deadline_is_an_expiry() {
        let sandbox = bound(json!({"ttl_seconds": 60}));
        assert_eq!(
            decide(&sandbox, 2, ReportedState::Exited, 59),
            Some(ending(Reason::Exited, at(59)).into())
        );
        assert_eq!(
            decide(&sandbox, 2, ReportedState::Exited, 60),
            Some(ending(Reason::Expired, at(60)).into())
        );
    }

    #[test]
    fn a_renewal_counts_from_now_and_stops_at_a_drain_deadline() {
        let renew = |deadline| {
            let drain = Drain { deadline, evacuate_at: at(0), is_agents_own: false };
            let facts = Facts {
                settings: &Settings::default(),
                now: at(100),
                drain: Some(&drain),
                new_uid: &|| Uid(1),
            };
            let change = LeaseChange::Renew(LeaseRequest::For(Duration::from_secs(30)));
            bound(json!({})).as_bound().unwrap().decide_change(change, &facts).unwrap().unwrap()
        };
        assert_eq!(renew(None), SandboxChange::Renewed { deadline: at(130) });
        assert_eq!(renew(Some(at(110))), SandboxChange::Renewed { deadline: at(110) });
    }
}
