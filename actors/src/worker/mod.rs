//! A Worker owns its epoch, liveness, state, capacity, bindings and warm shares, and the talk with its agent.
//! It has the last word on admission.

mod admission;
mod adoption;
mod drain;
mod epoch;
#[cfg(test)]
mod given;
mod liveness;
mod mailbox;
mod operations;
mod orders;
mod preemption;
mod removal;
mod roster;
mod sandboxes;
mod scale_in;
mod state;
mod step;
mod turns;
mod warm;

use sandfleet_events::agent::{EpochBump, Heartbeat, Reports, RosterEntry};
use sandfleet_events::{Encoding, SandboxEvent, Timestamp, Uid, WarmShare, Worker};
use tokio::sync::OwnedSemaphorePermit;

pub(crate) use adoption::Adoption;
pub use adoption::Hints;
pub(crate) use mailbox::WorkerActor;
pub use operations::Operation;
pub(crate) use sandboxes::Resting;
pub(crate) use scale_in::Directive;
pub use state::WorkerRecord;
pub(crate) use state::{Hold, Liveness};
pub(crate) use turns::Turns;

use crate::SandboxRecord;
use crate::journal::Reply;
use crate::sandbox::Request;

pub(crate) enum WorkerCommand {
    /// From the Planner: take this claim, or hand it back.
    Bind(Box<SandboxRecord>),
    /// From the Planner: end these sandboxes and take this claim, or hand it back and end none.
    Preempt {
        claim: Box<SandboxRecord>,
        victims: Vec<Uid>,
    },
    /// From the Planner, on its way to the Sandbox.
    Request(Uid, Request),
    /// From the Planner: the silence is this worker's own, and not the network's.
    GiveUp,
    Direct(Directive),
    /// From the Planner: keep these warm sandboxes, and no others.
    KeepWarm(Vec<WarmShare>),
    /// From a Sandbox: what it has recorded, and its claim if that needs another worker.
    Changed {
        event: Box<SandboxEvent>,
        requeued: Option<Box<SandboxRecord>>,
    },
    /// From a Sandbox that no longer holds the claim.
    Missed(Request),
    /// From the Region: bind this spared sandbox, or stop it.
    Adopt(Box<Adoption>),
    Disown(RosterEntry),
    Operate(Operation, Reply<Worker>),
    Signal(Signal, OwnedSemaphorePermit),
}

/// A message from an agent.
pub(crate) enum Signal {
    Heartbeat { heartbeat: Box<Heartbeat>, encoding: Encoding, heard_at: Timestamp },
    EpochBump { bump: EpochBump, reply: Reply<()> },
    Reports(Reports),
}

impl Signal {
    /// Its name in the count of dropped messages.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Heartbeat { .. } => "heartbeats",
            Self::EpochBump { .. } => "epochs",
            Self::Reports(_) => "reports",
        }
    }
}
