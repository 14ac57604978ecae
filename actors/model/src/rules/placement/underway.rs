//! The moves that a Planner has begun, and the workers that it is emptying. None of it is logged: after an election, a
//! sandbox that has left its worker is placed like any claim.

use std::collections::{BTreeMap, BTreeSet};

use sandfleet_events::{Move, MoveReason, Pin, Resources, SandboxUid, Timestamp, WorkerUid};

use crate::records::sandbox::Receipt;
use crate::rules::commands::requests::Reply;

#[derive(Default)]
pub(crate) struct Moves {
    pub by_sandbox: BTreeMap<SandboxUid, Underway>,
    /// The workers that the last plan wants emptied.
    pub emptying: BTreeMap<WorkerUid, MoveReason>,
    pub draining: BTreeSet<WorkerUid>,
    /// When to begin further moves, and to ask again for images.
    pub due: Option<Timestamp>,
}

pub(crate) struct Underway {
    pub from: WorkerUid,
    /// It has `size` kept for the sandbox.
    pub to: WorkerUid,
    pub size: Resources,
    /// Set while the sandbox still runs, and its new worker gets its image ready.
    pub prefetch: Option<Prefetch>,
}

pub(crate) struct Prefetch {
    pub pin: Pin,
    /// The move then goes on all the same.
    pub until: Timestamp,
    pub order: Move,
    pub reply: Option<Reply<Receipt>>,
}

impl Moves {
    pub fn look_by(&mut self, time: Timestamp) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }
}
