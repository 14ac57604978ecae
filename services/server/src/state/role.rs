//! Whether this server leads, stands by, or knows of no leader.

use sandfleet_actors::{Fleet, Restore};
use sandfleet_events::ServerId;
use tokio::sync::mpsc;

#[derive(Clone)]
pub(crate) enum ServerRole {
    /// The channel closes with the term.
    Leader(Fleet, mpsc::Sender<Interruption>),
    Standby(ServerId),
    /// The server knows of no leader, for this reason.
    Waiting(String),
}

/// Ends a term on purpose.
pub(crate) enum Interruption {
    Restore(Box<Restore>),
    HandOverTo(ServerId),
}
