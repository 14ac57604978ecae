//! A machine, as one plan sees it.

use sandfleet_events::executor::MachineState;
use sandfleet_events::{MoveReason, Owner, Standing, WorkerId, WorkerState};

use crate::records::pool::MachineRecord;
use crate::records::worker::Liveness;
use crate::rules::placement::members::Member;

pub(super) struct Machine<'a> {
    pub id: WorkerId,
    pub record: MachineRecord,
    pub worker: Option<&'a Member>,
    /// What the last inventory says of it, however old that is.
    pub listed: Option<MachineState>,
    /// Why it has failed, by the same inventory.
    pub listed_reason: Option<String>,
    /// Whether the inventory and the network can be trusted enough to take it out of service.
    pub may_go: bool,
    /// By the planner.
    pub is_cordoned: bool,
    /// The machine is sound, and its sandboxes move because the pool can do without it.
    pub is_emptying: bool,
    pub standing: Standing,
    pub flaw: Option<Flaw>,
    pub need: Option<Need>,
}

/// Why a machine must go, needed or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(super) enum Flaw {
    #[strum(to_string = "its worker did not register within boot_timeout")]
    Unregistered,
    #[strum(to_string = "its worker has joined another pool")]
    InOtherPool,
    #[strum(to_string = "the executor reports that it failed, and its log says why")]
    Failed,
    #[strum(to_string = "its worker is lost")]
    Lost,
    #[strum(to_string = "its worker has retired")]
    Retired,
    #[strum(to_string = "its agent is stopping, or has had a spot notice")]
    Stopping,
    #[strum(to_string = "its worker keeps failing starts")]
    FailsStarts,
    #[strum(to_string = "the pool or its group has more than max_machines")]
    OverMaximum,
    #[strum(to_string = "the pool is being rolled")]
    Rolled,
    #[strum(to_string = "it is older than max_machine_age")]
    TooOld,
}

impl Flaw {
    /// Such a machine works well, and serves until another can take its place.
    pub fn is_age(self) -> bool {
        matches!(self, Self::Rolled | Self::TooOld)
    }
}

impl Machine<'_> {
    pub fn sandboxes(&self) -> u32 {
        self.worker.map_or(0, |worker| worker.reserved.slots)
    }

    pub fn liveness(&self) -> Option<Liveness> {
        self.worker.and_then(|worker| worker.availability.liveness)
    }

    pub fn is_retired(&self) -> bool {
        self.worker.is_some_and(|worker| worker.availability.state == WorkerState::Retired)
    }

    /// Its agent has said that it, or the machine, is about to end.
    pub fn is_stopping(&self) -> bool {
        self.worker.is_some_and(|worker| worker.availability.is_agent_stopping())
    }

    /// The flaw in words, with the executor's own if it gave any.
    pub fn explain(&self, flaw: Flaw) -> String {
        match (flaw, &self.listed_reason) {
            (Flaw::Failed, Some(reason)) => format!("the executor reports: {reason}"),
            _ => flaw.to_string(),
        }
    }

    pub fn is_outdated(&self) -> bool {
        self.flaw.is_some_and(Flaw::is_age)
    }

    /// Why the plan moves its sandboxes away, if it does.
    pub fn move_reason(&self) -> Option<MoveReason> {
        let must_go = self.standing == Standing::Leaving && self.is_cordoned && self.sandboxes() > 0;
        match (must_go, self.is_outdated()) {
            (true, true) => Some(MoveReason::Roll),
            (true, false) => Some(MoveReason::Drain),
            (false, _) => self.is_emptying.then_some(MoveReason::Consolidation),
        }
    }

    /// Whether it counts against `max_machines`.
    pub fn is_paid_for(&self) -> bool {
        // One that was taken back before its agent could say that it was empty stays on record until it is lost.
        let has_ended = self.standing == Standing::Removed || (self.is_stopping() && self.may_go);
        !has_ended || self.listed.is_some_and(|state| state != MachineState::Failed)
    }

    pub fn judge(&self) -> Standing {
        let is_held = self.worker.is_some_and(|worker| {
            worker.availability.state == WorkerState::Draining
                || worker.availability.cordoned_by == Some(Owner::Operator)
        });
        match self.flaw {
            _ if self.record.removal.is_some() => Standing::Removed,
            _ if is_held => Standing::Held,
            Some(Flaw::InOtherPool) => Standing::Held,
            Some(flaw) if self.is_cordoned || !flaw.is_age() => Standing::Leaving,
            _ if self.record.booted_at.is_none() => Standing::Booting,
            _ if self.liveness() != Some(Liveness::Ready) => Standing::Silent,
            _ if self.is_cordoned => Standing::Resting,
            _ => Standing::Serving,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub(super) enum Need {
    #[strum(to_string = "for running sandboxes")]
    Sandboxes,
    #[strum(to_string = "for waiting claims")]
    Waiting,
    #[strum(to_string = "for sandboxes that must move")]
    Moves,
    #[strum(to_string = "for spare_machines")]
    Spare,
    #[strum(to_string = "for headroom")]
    Headroom,
    #[strum(to_string = "for warm sandboxes")]
    Warm,
    #[strum(to_string = "for min_machines")]
    Minimum,
    #[strum(to_string = "to replace another machine")]
    Successor,
    /// The machine would not be added, and is not removed either. The gap keeps a steady load from making a loop.
    #[strum(to_string = "for the load of the last empty_grace")]
    Lately,
}
