//! What a sandbox's status says of a slow start, and of a limit that it has hit.

use std::time::Duration;

use sandfleet_events::agent::{Report, ReportedState};
use sandfleet_events::{SandboxChange, Timestamp, backoff};

use crate::records::lease::LeasePhase;
use crate::records::sandbox::BoundSandbox;

/// A start that takes longer than this is said to wait for its image.
const NOTABLE_DELAY: Duration = Duration::from_secs(2);
/// A lease is put off by the first of these once less than the second is left.
const EXTENSION: Duration = Duration::from_secs(30);
const MARGIN: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_mins(15);
/// The interval between two reports of a sandbox's limits doubles, so that no sandbox can flood the log.
const FIRST_LIMIT_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_LIMIT_INTERVAL: Duration = Duration::from_mins(5);

impl BoundSandbox<'_> {
    /// The wait for an image must not use up a ttl before the sandbox has run at all.
    pub(super) fn decide_delay(&self, now: Timestamp) -> Option<SandboxChange> {
        let (lease, waited) = (self.lease, now.since(self.binding.bound_at));
        let has_image = self.record.spec.pin.is_some() || self.record.saved.is_some();
        let can_be_extended = self.is_on_first_ttl() || lease.phase == LeasePhase::Restoring;
        if lease.has_started() || !has_image || waited > LONGEST_DELAY {
            None
        } else if can_be_extended && lease.deadline < now + MARGIN {
            Some(SandboxChange::Delayed { deadline: now + EXTENSION })
        } else {
            (lease.phase == LeasePhase::Starting && waited >= NOTABLE_DELAY)
                .then_some(SandboxChange::Delayed { deadline: lease.deadline })
        }
    }

    /// A change that comes too soon is not lost, since the agent says it again.
    pub(super) fn decide_limit(&self, report: &Report, now: Timestamp) -> Option<SandboxChange> {
        if !self.lease.has_started() || report.version < self.lease.confirmed {
            return None;
        }
        let message = report.short_strain();
        let is_due = self.binding.limit_reached.as_ref().map_or(message.is_some(), |last| {
            let interval = backoff(FIRST_LIMIT_INTERVAL, last.earlier_changes, LONGEST_LIMIT_INTERVAL);
            last.message != message && last.since + interval <= now
        });
        (is_due && matches!(report.state, ReportedState::Running | ReportedState::Paused))
            .then_some(SandboxChange::Strained { message, since: now })
    }
}
