//! What a Worker knows that is not logged. A new leader starts it afresh.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandfleet_events::agent::{RestoreOrder, SaveOrder};
use sandfleet_events::{Epoch, RequestId, SandboxSpec, SandboxUid, Timestamp, Uid, Worker};

use crate::maps::SandboxMap;
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::actors::RegionCommand;
use crate::rules::commands::notices::Drain;
use crate::rules::commands::requests::{Reply, Request};

pub(super) struct Memory {
    pub last_heard: Timestamp,
    /// When to ask the Planner again whether this worker is lost.
    pub next_loss_check: Timestamp,
    /// The last heartbeat counted no sandbox, and none has been bound since.
    pub is_agent_empty: bool,
    /// What `start` orders carry, env values included, until the start is reported.
    pub starting: SandboxMap<PendingStart>,
    /// Sandboxes that have been told to go, and have not answered yet.
    pub evicting: BTreeSet<SandboxUid>,
    pub preempting: Vec<Preemption>,
    /// What `save` orders carry, until the outcome is reported.
    pub saving: BTreeMap<SandboxUid, Arc<SaveOrder>>,
    pub egress: super::policies::Policies,
    /// The drain that the Sandboxes have been told of.
    pub drain: Option<Arc<Drain>>,
    /// When its agent means to stop.
    pub agent_stops_at: Option<Timestamp>,
    /// Bindings from before this epoch have been told to go.
    pub swept_epoch: Epoch,
    /// When it was given a start, if its agent has reported nothing since.
    pub unanswered_since: Option<Timestamp>,
    pub resending: Resending,
    pub roster_question: Option<RosterQuestion>,
    pub roster_questions_asked: u64,
    /// The agent has said in this term what it knows of the time before a restore.
    pub has_recalled: bool,
    /// What waits for this record's deletion.
    pub after_deletion: Vec<Deferred>,
    pub is_deleted: bool,
}

impl Memory {
    /// Gives the worker a full grace from `now`.
    pub fn new(now: Timestamp) -> Self {
        Self {
            last_heard: now,
            next_loss_check: now,
            is_agent_empty: false,
            starting: SandboxMap::default(),
            evicting: BTreeSet::new(),
            preempting: Vec::new(),
            saving: BTreeMap::new(),
            egress: Default::default(),
            drain: None,
            agent_stops_at: None,
            swept_epoch: Epoch::default(),
            unanswered_since: None,
            resending: Resending::default(),
            roster_question: None,
            roster_questions_asked: 0,
            has_recalled: false,
            after_deletion: Vec::new(),
            is_deleted: false,
        }
    }
}

pub(super) struct PendingStart {
    pub spec: Arc<SandboxSpec>,
    pub request_id: Option<RequestId>,
    pub created_at: Timestamp,
    pub restore: Option<Arc<RestoreOrder>>,
}

/// A claim that is bound once these sandboxes have left, which takes as long as their saves.
pub(super) struct Preemption {
    pub claim: SandboxRecord,
    pub awaited: Vec<SandboxUid>,
    /// Requests about the claim. Each holds a place in a lane, which bounds them.
    pub requests: Vec<Request>,
}

#[derive(Default)]
pub(super) struct Resending {
    pub due: Option<Timestamp>,
    /// What was unconfirmed at the last round. Only that is old enough to send again.
    pub overdue: BTreeSet<(SandboxUid, u64)>,
}

pub(super) struct RosterQuestion {
    pub nonce: Uid,
    /// Known to run when the question was asked, in order. Only these can be found missing.
    pub expected: Vec<SandboxUid>,
    pub recall: Option<Vec<SandboxUid>>,
}

/// Work that waits for the record to go. Each holds a place in a lane, which bounds them.
pub(super) enum Deferred {
    Answer(Reply<Worker>),
    /// The command is for whichever record comes next.
    Resend(RegionCommand),
}
