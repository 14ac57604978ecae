//! What a Sandbox's rules know, beside its record.

use sandfleet_events::{Timestamp, Uid};

use crate::rules::commands::notices::Drain;
use crate::settings::Settings;

pub(super) struct Facts<'a> {
    pub settings: &'a Settings,
    pub now: Timestamp,
    pub drain: Option<&'a Drain>,
    pub new_uid: &'a dyn Fn() -> Uid,
}

impl Facts<'_> {
    /// A log has keys only from revision 2, which is the first to have saves.
    pub fn may_save(&self) -> bool {
        self.settings.keys.current().is_some()
    }

    /// When a sandbox that is still on its worker is ended.
    pub fn drain_deadline(&self) -> Option<Timestamp> {
        self.drain.filter(|drain| !drain.is_agents_own)?.deadline
    }

    /// Also if it is the agent that would end it.
    pub fn leave_by(&self) -> Option<Timestamp> {
        self.drain?.deadline
    }
}

/// Keeps the earliest of the times that a rule has found to lie ahead.
pub(super) struct Timer {
    now: Timestamp,
    pub next: Timestamp,
}

impl Timer {
    pub fn new(now: Timestamp) -> Self {
        Self { now, next: Timestamp::MAX }
    }

    pub fn is_due(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.next = self.next.min(time);
        }
        time <= self.now
    }
}
