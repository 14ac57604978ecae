//! What a bound sandbox does about requests, reports and time.

use std::time::Duration;

use sandfleet_events::agent::{Cause, Report, ReportedState, RosterEntry};
use sandfleet_events::{
    ApiError, Ending, LeaseRequest, OnDeadline, Reason, SandboxChange, SandboxState, SandboxUid, Timestamp,
};

use crate::records::lease::{Lease, LeasePhase};
use crate::records::sandbox::{BoundSandbox, ending};
use crate::rules::commands::requests::{Action, LeaseChange};
use crate::rules::leases::grant;
use crate::settings::Settings;

/// A claim is given up after failing to start on this many workers.
const MAX_STARTS: usize = 5;
/// A start that takes longer than this does not count against the ttl.
const PROMPT_START: Duration = Duration::from_secs(1);

impl BoundSandbox<'_> {
    /// For a lease that has run out. By now its agent may have frozen the sandbox.
    pub(super) fn decide_expiry(
        &self,
        settings: &Settings,
        was_in_grace: bool,
        now: Timestamp,
    ) -> SandboxChange {
        if self.record.spec.on_deadline == OnDeadline::Pause && self.lease.state() == SandboxState::Running {
            return SandboxChange::Paused { deadline: now + settings.leases.max_paused };
        }
        let message =
            was_in_grace.then(|| "its lease ran out in an outage, and no renewal came after it".to_owned());
        Ending { needs_stop: true, message, ..ending(Reason::Expired, now) }.into()
    }

    pub(super) fn decide_eviction(&self, reason: Reason, now: Timestamp) -> SandboxChange {
        stop(reason, now)
    }

    /// For a sandbox whose agent has restarted, and says that it never tried this start.
    pub(super) fn decide_missed_start(&self) -> Option<SandboxChange> {
        let worker = &self.binding.worker;
        (!self.lease.has_started() && !self.record.may_have_run).then(|| SandboxChange::Requeued {
            message: format!("the agent of worker {worker} restarted before it could start it"),
            is_untried: true,
        })
    }

    /// The claim's id is not named, since it may be another tenant's.
    pub(super) fn decide_preemption(&self, by: SandboxUid, priority: u32, now: Timestamp) -> SandboxChange {
        let message = Some(format!("its room went to a claim of priority {priority}, with uid {by}"));
        Ending { needs_stop: true, message, preempted_by: Some(by), ..ending(Reason::Preempted, now) }.into()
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
    pub(super) fn decide_action(
        &self,
        action: Action,
        settings: &Settings,
        now: Timestamp,
    ) -> Result<Option<SandboxChange>, ApiError> {
        let Action::Change { change, not_after } = action else {
            return Ok(Some(stop(Reason::Released, now)));
        };
        let limit = not_after.unwrap_or(Timestamp::MAX);
        let granted = |request| grant(request, &self.record.spec.pool, settings, now).min(limit);
        let conflict = |fix| {
            Err(ApiError::conflict(format!("sandbox {} is {}: {fix}", self.record.key, self.lease.state())))
        };
        let change = match (change, self.lease.phase) {
            (LeaseChange::Renew(_), LeasePhase::Paused) => {
                return conflict("resume it, which grants a new ttl");
            }
            (
                LeaseChange::Renew(request),
                LeasePhase::Starting | LeasePhase::FetchingImage | LeasePhase::Running | LeasePhase::Resuming,
            ) => SandboxChange::Renewed { deadline: granted(request) },
            (
                LeaseChange::Pause | LeaseChange::Resume(_),
                LeasePhase::Starting | LeasePhase::FetchingImage,
            ) => {
                return conflict("wait until it runs");
            }
            (LeaseChange::Pause, LeasePhase::Running | LeasePhase::Resuming) => {
                SandboxChange::Paused { deadline: limit.min(now + settings.leases.max_paused) }
            }
            (LeaseChange::Resume(LeaseRequest::Default), LeasePhase::Paused) => SandboxChange::Resumed {
                deadline: granted(LeaseRequest::new(self.record.spec.ttl_seconds, None)),
            },
            (LeaseChange::Resume(request), LeasePhase::Paused) => {
                SandboxChange::Resumed { deadline: granted(request) }
            }
            (LeaseChange::Pause, LeasePhase::Paused)
            | (LeaseChange::Resume(_), LeasePhase::Running | LeasePhase::Resuming) => return Ok(None),
        };
        Ok(Some(change))
    }

    pub(super) fn decide_report(
        &self,
        report: &Report,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<SandboxChange> {
        let lease = self.lease;
        let is_awaited = (lease.confirmed + 1..=lease.ordered).contains(&report.version);
        let is_as_ordered = report.version < lease.ordered
            || (report.state == ReportedState::Paused) == (lease.phase == LeasePhase::Paused);
        match report.state {
            ReportedState::Running | ReportedState::Paused if !(is_awaited && is_as_ordered) => None,
            ReportedState::Running | ReportedState::Paused if lease.has_started() => {
                Some(SandboxChange::LeaseConfirmed { confirmed: report.version })
            }
            ReportedState::Running => Some(SandboxChange::Started {
                confirmed: report.version,
                deadline: self.deadline_after_slow_start(settings, now),
            }),
            ReportedState::Starting => self.decide_delay(now),
            ReportedState::Exited => Some(reported_end(exit_reason(report, lease, now), report, now).into()),
            // The sandbox has run, so it must not run again elsewhere.
            ReportedState::Failed if lease.has_started() || self.record.may_have_run => {
                Some(reported_end(Reason::Vanished, report, now).into())
            }
            ReportedState::Failed => Some(self.decide_failed_start(report, now)),
            _ => None,
        }
    }

    fn deadline_after_slow_start(&self, settings: &Settings, now: Timestamp) -> Option<Timestamp> {
        let is_slow =
            self.lease.phase == LeasePhase::FetchingImage || now.since(self.binding.bound_at) > PROMPT_START;
        (is_slow && self.is_on_first_ttl())
            .then(|| grant(self.record.spec.lease(), &self.record.spec.pool, settings, now))
    }

    fn decide_failed_start(&self, report: &Report, now: Timestamp) -> SandboxChange {
        let cause = report.short_message().unwrap_or_else(|| "its agent gave no reason".to_owned());
        let message = format!("the start failed on worker {}: {cause}", self.binding.worker);
        if self.record.failed_starts.len() + 1 < MAX_STARTS {
            return SandboxChange::Requeued { message, is_untried: false };
        }
        Ending { message: Some(message), ..reported_end(Reason::StartFailed, report, now) }.into()
    }
}

/// An end that the server decides, and the agent must be told of.
fn stop(reason: Reason, now: Timestamp) -> SandboxChange {
    Ending { needs_stop: true, ..ending(reason, now) }.into()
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
    use serde_json::json;

    use super::*;
    use crate::records::sandbox::SandboxRecord;
    use crate::testing::{at, bound, report};

    fn decide(
        sandbox: &SandboxRecord,
        version: u64,
        state: ReportedState,
        now: u64,
    ) -> Option<SandboxChange> {
        sandbox.as_bound().unwrap().decide_report(
            &report(sandbox, version, state),
            &Settings::default(),
            at(now),
        )
    }

    #[test]
    fn a_prompt_start_keeps_its_deadline_and_a_slow_one_is_given_back() {
        let sandbox = bound(json!({"ttl_seconds": 60}));
        let started = |deadline| Some(SandboxChange::Started { confirmed: 2, deadline });
        assert_eq!(decide(&sandbox, 2, ReportedState::Running, 1), started(None));
        assert_eq!(decide(&sandbox, 2, ReportedState::Running, 7), started(Some(at(67))));
    }

    #[test]
    fn a_slow_start_moves_neither_a_shutdown_time_nor_a_renewal() {
        let mut renewed = bound(json!({"ttl_seconds": 60}));
        renewed.record(SandboxChange::Renewed { deadline: at(20) });
        for sandbox in [renewed, bound(json!({"shutdown_time": at(60)}))] {
            let change = decide(&sandbox, 2, ReportedState::Running, 7);
            assert_eq!(change, Some(SandboxChange::Started { confirmed: 2, deadline: None }));
        }
    }

    #[test]
    fn only_a_new_version_that_was_ordered_confirms_anything() {
        let mut sandbox = bound(json!({}));
        sandbox.record(SandboxChange::Started { confirmed: 2, deadline: None });
        sandbox.record(SandboxChange::Renewed { deadline: at(900) });
        for version in [0, 2, 5, u64::MAX] {
            assert_eq!(decide(&sandbox, version, ReportedState::Running, 1), None);
        }
        let confirmed = decide(&sandbox, 4, ReportedState::Running, 1);
        assert_eq!(confirmed, Some(SandboxChange::LeaseConfirmed { confirmed: 4 }));
    }

    #[test]
    fn a_sandbox_that_has_run_is_never_started_again() {
        let mut sandbox = bound(json!({}));
        assert!(matches!(
            decide(&sandbox, 2, ReportedState::Failed, 1),
            Some(SandboxChange::Requeued { .. })
        ));
        sandbox.record(SandboxChange::Started { confirmed: 2, deadline: None });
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
        let renew = |not_after| {
            let action = Action::Change {
                change: LeaseChange::Renew(LeaseRequest::For(Duration::from_secs(30))),
                not_after,
            };
            bound(json!({}))
                .as_bound()
                .unwrap()
                .decide_action(action, &Settings::default(), at(100))
                .unwrap()
                .unwrap()
        };
        assert_eq!(renew(None), SandboxChange::Renewed { deadline: at(130) });
        assert_eq!(renew(Some(at(110))), SandboxChange::Renewed { deadline: at(110) });
    }
}
