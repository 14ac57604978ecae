//! What executors and the server say to each other. Unknown fields are ignored, so that versions can mix.

use std::collections::HashSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::shortened;
use crate::pool::MAX_MACHINES;
use crate::{
    ApiError, Event, GroupId, Labels, LogId, Owner, PoolChange, PoolId, Resources, Timestamp, Uid,
    WorkerChange, WorkerId, WorkerUid,
};

/// An inventory older than this no longer lets the planner remove a machine that has run.
#[doc(hidden)]
pub const STALE_AFTER: Duration = Duration::from_mins(5);
/// Machines on their way out may still be listed beside a full pool.
const MAX_LISTED: usize = 2 * MAX_MACHINES as usize;
const MAX_REASON_CHARS: usize = 240;

/// Every machine that an executor has made for a pool, and that still exists.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Inventory {
    pub machines: Vec<Machine>,
}

impl Inventory {
    pub fn new(machines: Vec<Machine>) -> Self {
        Self { machines }
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        if self.machines.len() > MAX_LISTED {
            return Err(ApiError::invalid(format!("machines: are too many: list at most {MAX_LISTED}")));
        }
        let mut seen = HashSet::new();
        match self.machines.iter().find(|machine| !seen.insert(&machine.id)) {
            Some(Machine { id, .. }) => {
                Err(ApiError::invalid(format!("machines: has {id} twice: list each once")))
            }
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Machine {
    /// Also its worker's id.
    pub id: WorkerId,
    pub group: GroupId,
    pub state: MachineState,
    /// Why it is `failed`, such as a type that is sold out. The plan shows the first 240 characters, and the log
    /// keeps them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Machine {
    pub fn new(id: WorkerId, group: GroupId, state: MachineState) -> Self {
        Self { id, group, state, reason: None }
    }

    pub fn failed(id: WorkerId, group: GroupId, reason: &str) -> Self {
        Self { id, group, state: MachineState::Failed, reason: one_line(reason) }
    }

    /// The reason, as a plan may show it.
    #[doc(hidden)]
    pub fn short_reason(&self) -> Option<String> {
        one_line(self.reason.as_deref()?)
    }
}

fn one_line(text: &str) -> Option<String> {
    let line = shortened(text.trim(), MAX_REASON_CHARS).replace(char::is_control, " ");
    Some(line).filter(|line| !line.is_empty())
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum MachineState {
    Booting,
    Running,
    /// It could not be created, or has stopped.
    Failed,
    /// A state from a later release.
    #[serde(other)]
    Unknown,
}

/// One message on `decisions.<pool>.<kind>`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Decision {
    /// The same in every delivery: the log's id, and the index of the event.
    pub id: String,
    #[serde(flatten)]
    pub action: Action,
    pub pool: PoolId,
    pub at: Timestamp,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Create these machines. `capacity` and `labels` are the group's.
    #[non_exhaustive]
    ScaleOut {
        group: GroupId,
        machines: Vec<WorkerId>,
        #[serde(default)]
        capacity: Resources,
        #[serde(default)]
        labels: Labels,
    },
    /// Delete this machine. It is final, and overtakes any `scale_out` that names the machine.
    /// `uid` is null if it has no worker.
    #[non_exhaustive]
    ScaleIn { machine: WorkerId, uid: Option<Uid> },
    #[non_exhaustive]
    Cordon { machine: WorkerId, uid: Uid },
    #[non_exhaustive]
    Uncordon { machine: WorkerId, uid: Uid },
    #[non_exhaustive]
    Drain { machine: WorkerId, uid: Uid, deadline: Option<Timestamp> },
    /// A kind from a later release, to be skipped.
    #[serde(other)]
    Unknown,
}

impl Decision {
    /// The decision that the event at `index` of log `log` is, if it is one.
    #[doc(hidden)]
    pub fn of(log: LogId, index: u64, at: Timestamp, event: &Event) -> Option<Self> {
        let (pool, action, reason) = match event {
            Event::Pool(event) => match event.change.clone() {
                PoolChange::ScaledOut { group, machines, capacity, labels, reason, .. } => {
                    (&event.pool, Action::ScaleOut { group, machines, capacity, labels }, reason)
                }
                PoolChange::ScaledIn { machine, uid, reason } => {
                    (&event.pool, Action::ScaleIn { machine, uid: uid.map(WorkerUid::plain) }, reason)
                }
                PoolChange::Configured { .. }
                | PoolChange::RollStarted {}
                | PoolChange::MachineAdopted { .. }
                | PoolChange::MachineBooted { .. }
                | PoolChange::SuccessorChosen { .. }
                | PoolChange::MachineGone { .. }
                | PoolChange::GroupBackedOff { .. } => return None,
            },
            Event::Worker(event) => {
                let (machine, uid) = (event.worker.clone(), event.uid.plain());
                let (action, reason) = match &event.change {
                    WorkerChange::Cordoned { reason, .. } => {
                        (Action::Cordon { machine, uid }, reason.clone())
                    }
                    WorkerChange::Uncordoned { reason, .. } => {
                        (Action::Uncordon { machine, uid }, reason.clone())
                    }
                    &WorkerChange::Draining { deadline } => (Action::Drain { machine, uid, deadline }, None),
                    WorkerChange::Registered { .. }
                    | WorkerChange::Described { .. }
                    | WorkerChange::Ready {}
                    | WorkerChange::NotReady {}
                    | WorkerChange::Lost {}
                    | WorkerChange::Relabelled { .. }
                    | WorkerChange::EpochRaised { .. }
                    | WorkerChange::EpochObserved { .. }
                    | WorkerChange::Retired {}
                    | WorkerChange::Tombstoned {}
                    | WorkerChange::SetAside { .. }
                    | WorkerChange::Reinstated {}
                    | WorkerChange::WarmShared { .. }
                    | WorkerChange::WarmCleared {}
                    | WorkerChange::StrayFound { .. }
                    | WorkerChange::StraySpared { .. }
                    | WorkerChange::Unverified {}
                    | WorkerChange::Verified {}
                    | WorkerChange::StopsSettled { .. }
                    | WorkerChange::Deleting { .. }
                    | WorkerChange::Deleted {} => return None,
                };
                (&event.pool, action, reason.unwrap_or_else(|| format!("an {} asked", Owner::Operator)))
            }
            Event::Region(_) | Event::Operator(_) | Event::Sandbox(_) => return None,
        };
        Some(Self { id: format!("{log}-{index}"), action, pool: pool.clone(), at, reason })
    }

    /// Its kind, and the machine if it names just one.
    #[doc(hidden)]
    pub fn summary(&self) -> String {
        match &self.action {
            Action::ScaleIn { machine, .. }
            | Action::Cordon { machine, .. }
            | Action::Uncordon { machine, .. }
            | Action::Drain { machine, .. } => format!("{} {machine}", self.kind()),
            Action::ScaleOut { .. } | Action::Unknown => self.kind().to_owned(),
        }
    }

    /// The last token of its subject.
    pub fn kind(&self) -> &'static str {
        (&self.action).into()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::PoolEvent;

    #[test]
    fn a_decision_is_one_flat_map_and_an_unknown_kind_can_be_read() {
        let change = PoolChange::ScaledIn {
            machine: "m1".parse().unwrap(),
            uid: Some(WorkerUid::new(2)),
            reason: "why".into(),
        };
        let event = PoolEvent::new(PoolId::default(), change).into();
        let mut written =
            serde_json::to_value(Decision::of(LogId::new(1), 7, Timestamp::from_millis(0), &event)).unwrap();
        assert_eq!(
            written,
            json!({"id": "0000000000000001-7", "kind": "scale_in", "machine": "m1", "uid": "0000000000000002",
                   "pool": "default", "at": "1970-01-01T00:00:00Z", "reason": "why"})
        );
        written["kind"] = "reboot".into();
        assert_eq!(serde_json::from_value::<Decision>(written).unwrap().action, Action::Unknown);
    }
}
