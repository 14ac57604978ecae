//! A Sandbox owns its lease and life cycle, from binding to its end.

mod hardship;
mod lease;
mod mailbox;
mod rules;
mod state;

use sandfleet_events::agent::{Report, RosterEntry};
use sandfleet_events::{LeaseRequest, Reason, SandboxKey, Timestamp, Uid};

pub(crate) use lease::{grant, refuse_past};
pub(crate) use mailbox::{Dormant, Expiry, SandboxActor};
pub use state::SandboxRecord;
pub(crate) use state::{Phase, ending};

use crate::Receipt;
use crate::journal::Reply;

pub(crate) enum SandboxCommand {
    Request(Request),
    Report(Report),
    /// Its deadline has come.
    Due,
    /// Its Worker can keep it no longer.
    Evict(Reason),
    /// Its agent is in a new epoch, and never tried to start it.
    StartMissed,
    /// A claim of this uid and priority takes its room.
    Preempt(Uid, u32),
    /// After a restore, its agent has a later lease.
    Adopt(RosterEntry),
    /// Its agent has reported since the restore, so its lease can be trusted.
    Verified,
}

/// A caller's wish for a sandbox. It follows the claim from actor to actor, and only the holder answers.
pub(crate) struct Request {
    pub key: SandboxKey,
    pub action: Action,
    pub reply: Reply<Receipt>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Release,
    /// The Worker sets `not_after` to its drain deadline, so that no new lease promises more.
    Change {
        change: LeaseChange,
        not_after: Option<Timestamp>,
    },
}

/// Each gives a bound sandbox a new lease, which its worker must confirm.
#[derive(Clone, Copy, Debug)]
pub enum LeaseChange {
    Renew(LeaseRequest),
    Pause,
    /// The default is the ttl that the sandbox was claimed with.
    Resume(LeaseRequest),
}
