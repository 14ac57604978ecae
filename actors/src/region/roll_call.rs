//! Just after a restore into another log, a claim's id may be that of a sandbox which runs, and which the backup
//! lacks. Such claims wait until the agents have told of theirs, so that a retry runs nothing twice.

use std::time::Duration;

use actix::{Context, Handler};
use sandfleet_events::Timestamp;

use super::{RegionActor, RegionCommand};
use crate::Settings;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct RollCall {
    /// By then an agent that has not reported counts as silent.
    ends_at: Timestamp,
    /// The door bounds them.
    pub claims: Vec<RegionCommand>,
}

impl RollCall {
    pub fn if_due(settings: &Settings, now: Timestamp) -> Option<Self> {
        let ends_at = now + settings.heartbeats.not_ready_after;
        settings.is_after_restore(now).then_some(Self { ends_at, claims: Vec::new() })
    }
}

impl RegionActor {
    /// Gives when to check again.
    pub(super) fn check_roll_call(&mut self, now: Timestamp, ctx: &mut Context<Self>) -> Option<Timestamp> {
        let ends_at = self.roll_call.as_ref()?.ends_at;
        let workers = self.shared.view.worker_records();
        if now < ends_at && workers.iter().any(|worker| worker.may_tell_of_more()) {
            return Some(now + CHECK_INTERVAL);
        }
        self.roll_call.take()?.claims.into_iter().for_each(|claim| self.handle(claim, ctx));
        None
    }
}
