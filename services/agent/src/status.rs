//! What passes between a node and the task of each of its sandboxes.

use std::sync::Arc;

use sandfleet_events::agent::{EgressOrder, EgressReport, EgressStamp, SaveOrder, SaveOutcome};
use sandfleet_events::{SandboxUid, Saves};
use tokio::sync::{mpsc, watch};

use crate::lease::Lease;
use crate::runtime::{Allocation, Exit};

/// What the latest order wants of a sandbox.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DesiredState {
    Run(Lease),
    Save(Lease, Arc<SaveOrder>),
    Stop,
}

impl DesiredState {
    /// None if the sandbox is to stop.
    pub fn lease(&self) -> Option<Lease> {
        match self {
            Self::Run(lease) | Self::Save(lease, _) => Some(*lease),
            Self::Stop => None,
        }
    }

    /// Takes a repeat of the open save's order if that has become urgent, and says whether it has.
    pub fn hurry(&mut self, repeat: Arc<SaveOrder>) -> bool {
        match self {
            Self::Save(_, order) if order.id == repeat.id && order.precopies && !repeat.precopies => {
                *order = repeat;
                true
            }
            Self::Save(..) | Self::Run(_) | Self::Stop => false,
        }
    }

    pub fn save(&self) -> Option<&Arc<SaveOrder>> {
        match self {
            Self::Save(_, order) => Some(order),
            Self::Run(_) | Self::Stop => None,
        }
    }
}

/// What the `egress` orders so far want of a sandbox. They are apart from its leases, and each gets an answer.
#[derive(Clone)]
pub(crate) struct DesiredEgress {
    /// The one with the highest stamp.
    pub order: Arc<EgressOrder>,
    /// The stamp of the one that came last.
    pub asked: EgressStamp,
}

pub(crate) type EgressOrders = watch::Receiver<Option<DesiredEgress>>;

#[derive(Debug)]
pub(crate) enum StatusUpdate {
    EgressInForce(EgressReport),
    /// The start is slow, and goes on.
    Starting,
    /// With what could be saved of the sandbox.
    LeaseInForce(Lease, Option<Saves>),
    /// Which limit the sandbox has hit, in words, or none any more.
    LimitReached(Option<String>),
    Idle,
    SaveEnded(Box<SaveOutcome>),
    Exited(Box<Exit>),
    Failed(String),
}

/// One stay of a sandbox on this worker. The same sandbox can leave and come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub uid: SandboxUid,
    /// That of its `restore` order, or 0 after a `start`.
    pub binding: u64,
}

impl Attempt {
    pub(crate) fn of(allocation: &Allocation) -> Self {
        Self { uid: allocation.uid, binding: allocation.binding }
    }
}

/// A sandbox sends two updates for each order, one at its end, and at most two each second, which bounds the channel.
pub(crate) type StatusSender = mpsc::UnboundedSender<(Attempt, StatusUpdate)>;
