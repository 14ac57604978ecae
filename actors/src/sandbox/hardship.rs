//! What a sandbox's status says of a slow start, and of a limit that it has hit.

use std::time::Duration;

use sandfleet_events::agent::{Report, ReportedState};
use sandfleet_events::{SandboxChange, Timestamp, backoff};

use super::SandboxRecord;
use super::state::Lease;

/// A start that takes longer than this is said to wait for its image.
const NOTABLE_DELAY: Duration = Duration::from_secs(2);
/// A lease is put off by the first of these once less than the second is left.
const EXTENSION: Duration = Duration::from_secs(30);
const MARGIN: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_mins(15);
/// The pause between two changes of one sandbox's strain doubles, so that none can flood the log.
const FIRST_STRAIN_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_STRAIN_PAUSE: Duration = Duration::from_mins(5);

impl SandboxRecord {
    /// The wait for an image must not use up a ttl before the sandbox has run at all.
    pub(super) fn decide_delay(&self, lease: &Lease, now: Timestamp) -> Option<SandboxChange> {
        let waited = now.since(lease.bound_at);
        if lease.is_started || self.spec.pin.is_none() || waited > LONGEST_DELAY {
            None
        } else if self.is_from_ttl(lease) && lease.deadline < now + MARGIN {
            Some(SandboxChange::Delayed { deadline: now + EXTENSION })
        } else {
            (!lease.is_delayed && waited >= NOTABLE_DELAY)
                .then_some(SandboxChange::Delayed { deadline: lease.deadline })
        }
    }

    /// A change that comes too soon is not lost, since the agent says it again.
    pub(super) fn decide_strain(&self, report: &Report, now: Timestamp) -> Option<SandboxChange> {
        let lease =
            self.live_lease().filter(|lease| lease.is_started && report.version >= lease.confirmed)?;
        let message = report.short_strain();
        let is_news = lease.strain.as_ref().map_or(message.is_some(), |strain| {
            let pause = backoff(FIRST_STRAIN_PAUSE, strain.earlier_changes, LONGEST_STRAIN_PAUSE);
            strain.message != message && strain.since + pause <= now
        });
        (is_news && matches!(report.state, ReportedState::Running | ReportedState::Paused))
            .then_some(SandboxChange::Strained { message, since: now })
    }
}

impl Lease {
    pub(super) fn hardship(&self) -> Option<String> {
        if self.is_delayed && !self.is_started {
            return Some(format!("worker {} has not finished getting its image ready", self.worker));
        }
        self.strain.as_ref()?.message.clone()
    }
}
