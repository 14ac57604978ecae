//! What passes between a node and the task of each of its sandboxes.

use sandfleet_events::SandboxUid;
use tokio::sync::mpsc;

use crate::lease::Lease;
use crate::runtime::Exit;

/// What the latest order wants of a sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DesiredState {
    Run(Lease),
    Stop,
}

#[derive(Debug)]
pub(crate) enum StatusUpdate {
    /// The start is slow, and goes on.
    Starting,
    LeaseInForce(Lease),
    /// Which limit the sandbox has hit, in words, or none any more.
    LimitReached(Option<String>),
    Exited(Box<Exit>),
    Failed(String),
}

/// A sandbox sends one update for each order, one at its end, and at most one each second, which bounds the channel.
pub(crate) type StatusSender = mpsc::UnboundedSender<(SandboxUid, StatusUpdate)>;
