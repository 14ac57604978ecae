//! A server's connections to NATS.

use std::fmt::Display;

use sandfleet_bus::internal::{Bus, EventLog, System};

use crate::log_end::LogEnd;

/// The purpose in the name of a connection that takes `exec` and `logs` from the bus.
pub(crate) const GUEST_CALLS: &str = "calls";

/// What NATS lists a server's first connection as. The others add their purpose.
pub(crate) fn connection_name(server: impl Display) -> String {
    format!("sandfleet server {server}")
}

pub(crate) struct Link {
    /// For appends, orders and other small messages.
    pub bus: Bus,
    /// Requests between servers have a connection of their own, so that they are never ahead of an append.
    pub forwarding: Bus,
    /// For layers, snapshots and backups. It runs on the data threads.
    pub bulk: Bus,
    pub system: Option<System>,
    pub log: EventLog,
    pub(super) end: LogEnd,
}
