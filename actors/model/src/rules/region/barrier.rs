//! Just after a restore into another log, a claim's id may be that of a sandbox which runs, and which the backup
//! lacks. Such claims wait until the agents have told of theirs, so that a retry runs nothing twice.
//! Likewise, a sandbox that the backup has as frozen may have moved since, and run elsewhere.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::Timestamp;

use super::state::{RegionDecider, RestoreBarrier};
use crate::records::worker::WorkerRecord;
use crate::rules::commands::actors::RegionCommand;
use crate::settings::Settings;

pub(super) const BARRIER_CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl RestoreBarrier {
    pub fn if_due(settings: &Settings, now: Timestamp) -> Option<Self> {
        let ends_at = now + settings.heartbeats.not_ready_after;
        settings.is_after_restore(now).then_some(Self { ends_at, claims: Vec::new() })
    }
}

impl RegionDecider {
    /// The agents of workers that the backup lacks get `not_ready_after` to show themselves.
    pub(super) fn review_awaited_agents(&self) {
        let settings = self.shared.settings();
        let is_within = |span| self.now < self.shared.began + span;
        let may_bring_more = |worker: &Arc<WorkerRecord>| {
            worker.is_awaited() || worker.may_tell_of_more() && is_within(settings.heartbeats.lost_after)
        };
        let awaits_agents = settings.is_after_restore(self.now)
            && (is_within(settings.heartbeats.not_ready_after)
                || self.shared.view.worker_records().iter().any(may_bring_more));
        if awaits_agents != settings.hints.awaits_agents {
            self.shared.change_settings(|settings| settings.hints.awaits_agents = awaits_agents);
        }
    }

    /// Gives the claims that may now go on.
    pub(super) fn lift_barrier_if_due(&mut self) -> Vec<RegionCommand> {
        let is_awaited = || self.shared.view.worker_records().iter().any(|worker| worker.may_tell_of_more());
        let lifted = self.barrier.take_if(|barrier| barrier.ends_at <= self.now || !is_awaited());
        lifted.map(|barrier| barrier.claims).unwrap_or_default()
    }
}
