//! The servers, and their terms as leader.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::Range;

use sandfleet_events::agent::{EpochBump, Heartbeat, Reports};
use sandfleet_events::executor::Inventory;
use sandfleet_events::{Timestamp, WorkerId};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::calls::Call;
use super::clocks::Offset;

pub struct Server {
    /// None until it has heard a leader, or has stood for election.
    pub log_time: Option<Offset>,
    pub blows: mpsc::UnboundedSender<Blow>,
    pub frozen_since: Option<Instant>,
    /// From a blow until it runs again.
    pub is_hit: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Blow {
    Kill,
    Freeze,
}

/// One attempt to lead, from the subscriptions that come before the election to the end of the term.
pub struct Office {
    pub server: usize,
    pub inbox: Option<mpsc::UnboundedSender<Mail>>,
    pub opened_at: Instant,
    /// Once its election is in the log.
    pub term: Option<u64>,
    pub last_written: u64,
    pub log_time: Offset,
    /// When it certainly could renew no lease.
    pub outages: Vec<Range<Timestamp>>,
    pub has_confirmed: bool,
    pub heard_at: BTreeMap<WorkerId, Instant>,
    /// Workers that it has gone without for long enough to lose them.
    pub missed: BTreeSet<WorkerId>,
}

impl Office {
    pub fn is_open(&self) -> bool {
        self.inbox.is_some()
    }
}

#[derive(Clone, Debug)]
pub enum Mail {
    Heartbeat(Box<Heartbeat>),
    Reports(WorkerId, Reports),
    EpochBump(EpochBump),
    /// With its sequence, and when it was stored.
    Inventory(Inventory, u64, Instant),
    Call(Box<Call>),
    Disconnected,
}
