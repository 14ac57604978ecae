//! How snapshots hold sandboxes and allocations. These shapes are a stored format, and the records are free to differ.
//!
//! Revision 1 stored, on each side of a binding, only those parts of the lease that were read there.

use std::sync::Arc;

use sandfleet_events::{
    Ending, EnvFingerprint, Epoch, RequestId, Resources, SandboxKey, SandboxSpec, SandboxUid, Saves,
    StoredEnv, Timestamp, WorkerId,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::lease::{Lease, LeasePhase, LeaseSource};
use super::sandbox::{Binding, ChangedEgress, FailedStart, LimitReached, Phase, SandboxRecord};
use super::saved::{SaveState, SavedState};
use super::worker::Allocation;

#[derive(Serialize, Deserialize)]
struct StoredSandbox {
    key: SandboxKey,
    uid: SandboxUid,
    version: u64,
    arrival: u64,
    created_at: Timestamp,
    spec: Arc<SandboxSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    request_id: Option<RequestId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    env: Option<Arc<StoredEnv>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    env_fingerprint: Option<Arc<EnvFingerprint>>,
    phase: StoredPhase,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    failed_starts: Vec<FailedStart>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_held: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    may_have_run: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    saved: Option<Box<SavedState>>,
    #[serde(default, skip_serializing_if = "is_zero")]
    moves: u32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_left: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    metered_until: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    changed_egress: Option<Box<ChangedEgress>>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

#[derive(Serialize, Deserialize)]
enum StoredPhase {
    Pending {
        why: Option<String>,
    },
    Bound(StoredBinding),
    Hibernated {
        deadline: Timestamp,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        lease_until: Option<Timestamp>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message: Option<Box<str>>,
    },
    Over {
        last_lease: Option<StoredBinding>,
        ending: Box<Ending>,
    },
}

#[derive(Serialize, Deserialize)]
struct StoredBinding {
    worker: WorkerId,
    epoch: Epoch,
    bound_at: Timestamp,
    deadline: Timestamp,
    is_started: bool,
    is_paused: bool,
    is_replaced: bool,
    ordered: u64,
    confirmed: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_delayed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    strain: Option<Box<LimitReached>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_resuming: bool,
    /// None if it is `deadline`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    latest_deadline: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_restoring: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_moving: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    saves: Option<Saves>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    save_state: Option<Box<SaveState>>,
}

#[derive(Serialize, Deserialize)]
struct StoredAllocation {
    key: SandboxKey,
    epoch: Epoch,
    size: Resources,
    deadline: Timestamp,
    latest_deadline: Timestamp,
    ordered: u64,
    /// None until the start is reported.
    confirmed: Option<u64>,
    motion: Motion,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_pinned: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_delayed: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_replaced: bool,
}

#[derive(Serialize, Deserialize)]
enum Motion {
    Free,
    Paused,
    Resuming,
    Restoring,
    Moving,
}

fn source(is_replaced: bool) -> LeaseSource {
    if is_replaced { LeaseSource::Replacement } else { LeaseSource::Claim }
}

impl StoredBinding {
    fn new(binding: Binding, lease: Lease) -> Self {
        Self {
            worker: binding.worker,
            epoch: binding.epoch,
            bound_at: binding.bound_at,
            deadline: lease.deadline,
            is_started: lease.has_started(),
            is_paused: lease.phase == LeasePhase::Paused,
            is_replaced: lease.source == LeaseSource::Replacement,
            ordered: lease.ordered,
            confirmed: lease.confirmed,
            is_delayed: lease.phase == LeasePhase::FetchingImage,
            strain: binding.limit_reached,
            is_resuming: lease.phase == LeasePhase::Resuming,
            latest_deadline: Some(lease.latest_deadline).filter(|&latest| latest != lease.deadline),
            is_restoring: lease.phase == LeasePhase::Restoring,
            is_moving: lease.phase == LeasePhase::Moving,
            saves: binding.saves,
            save_state: binding.save_state,
        }
    }

    fn lease(&self) -> Lease {
        Lease {
            phase: match self {
                Self { is_restoring: true, .. } => LeasePhase::Restoring,
                Self { is_moving: true, .. } => LeasePhase::Moving,
                Self { is_started: false, is_delayed: false, .. } => LeasePhase::Starting,
                Self { is_started: false, is_delayed: true, .. } => LeasePhase::FetchingImage,
                Self { is_paused: true, .. } => LeasePhase::Paused,
                Self { is_resuming: true, .. } => LeasePhase::Resuming,
                Self { is_resuming: false, .. } => LeasePhase::Running,
            },
            source: source(self.is_replaced),
            deadline: self.deadline,
            latest_deadline: self.latest_deadline.unwrap_or(self.deadline),
            ordered: self.ordered,
            confirmed: self.confirmed,
        }
    }

    fn into_binding(self) -> Binding {
        Binding {
            worker: self.worker,
            epoch: self.epoch,
            bound_at: self.bound_at,
            limit_reached: self.strain,
            saves: self.saves,
            save_state: self.save_state,
        }
    }
}

impl Serialize for SandboxRecord {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let record = self.clone();
        let stored = StoredSandbox {
            key: record.key,
            uid: record.uid,
            version: record.version,
            arrival: record.arrival,
            created_at: record.created_at,
            spec: record.spec,
            request_id: record.request_id,
            env: record.env,
            env_fingerprint: record.env_fingerprint,
            phase: match record.phase {
                Phase::Pending { why, .. } => StoredPhase::Pending { why },
                Phase::Bound { binding, lease } => StoredPhase::Bound(StoredBinding::new(binding, lease)),
                Phase::Hibernated { deadline, lease_until, message } => {
                    StoredPhase::Hibernated { deadline, lease_until, message }
                }
                Phase::Ended { binding, lease, ending } => {
                    let last_lease =
                        binding.zip(lease).map(|(binding, lease)| StoredBinding::new(binding, lease));
                    StoredPhase::Over { last_lease, ending }
                }
            },
            failed_starts: record.failed_starts,
            is_held: self.is_held(),
            may_have_run: record.may_have_run,
            saved: record.saved,
            moves: record.moves,
            has_left: record.has_left_a_worker,
            metered_until: Some(record.metered_until).filter(|&time| time != Timestamp::MIN),
            changed_egress: record.changed_egress,
        };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SandboxRecord {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredSandbox::deserialize(deserializer)?;
        Ok(Self {
            key: stored.key,
            uid: stored.uid,
            version: stored.version,
            arrival: stored.arrival,
            created_at: stored.created_at,
            spec: stored.spec,
            request_id: stored.request_id,
            env: stored.env,
            env_fingerprint: stored.env_fingerprint,
            phase: match stored.phase {
                StoredPhase::Pending { why } => Phase::Pending { why, is_held: stored.is_held },
                StoredPhase::Bound(bound) => {
                    Phase::Bound { lease: bound.lease(), binding: bound.into_binding() }
                }
                StoredPhase::Hibernated { deadline, lease_until, message } => {
                    Phase::Hibernated { deadline, lease_until, message }
                }
                StoredPhase::Over { last_lease, ending } => Phase::Ended {
                    lease: last_lease.as_ref().map(StoredBinding::lease),
                    binding: last_lease.map(StoredBinding::into_binding),
                    ending,
                },
            },
            failed_starts: stored.failed_starts,
            may_have_run: stored.may_have_run,
            saved: stored.saved,
            moves: stored.moves,
            has_left_a_worker: stored.has_left,
            metered_until: stored.metered_until.unwrap_or_default(),
            changed_egress: stored.changed_egress,
        })
    }
}

impl Serialize for Allocation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let lease = self.lease;
        let stored = StoredAllocation {
            key: self.key.clone(),
            epoch: self.epoch,
            size: self.size,
            deadline: lease.deadline,
            latest_deadline: lease.latest_deadline,
            ordered: lease.ordered,
            confirmed: lease.has_started().then_some(lease.confirmed),
            motion: match lease.phase {
                LeasePhase::Starting | LeasePhase::FetchingImage | LeasePhase::Running => Motion::Free,
                LeasePhase::Paused => Motion::Paused,
                LeasePhase::Resuming => Motion::Resuming,
                LeasePhase::Restoring => Motion::Restoring,
                LeasePhase::Moving => Motion::Moving,
            },
            is_pinned: self.is_pinned,
            is_delayed: lease.phase == LeasePhase::FetchingImage,
            is_replaced: lease.source == LeaseSource::Replacement,
        };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Allocation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredAllocation::deserialize(deserializer)?;
        let lease = Lease {
            phase: match (stored.confirmed, stored.motion) {
                (_, Motion::Restoring) => LeasePhase::Restoring,
                (_, Motion::Moving) => LeasePhase::Moving,
                (None, _) if stored.is_delayed => LeasePhase::FetchingImage,
                (None, _) => LeasePhase::Starting,
                (Some(_), Motion::Free) => LeasePhase::Running,
                (Some(_), Motion::Paused) => LeasePhase::Paused,
                (Some(_), Motion::Resuming) => LeasePhase::Resuming,
            },
            source: source(stored.is_replaced),
            deadline: stored.deadline,
            latest_deadline: stored.latest_deadline,
            ordered: stored.ordered,
            confirmed: stored.confirmed.unwrap_or(0),
        };
        Ok(Self {
            key: stored.key,
            epoch: stored.epoch,
            size: stored.size,
            lease,
            is_pinned: stored.is_pinned,
        })
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Reason, SandboxChange};
    use serde::de::DeserializeOwned;
    use serde_json::json;

    use super::*;
    use crate::records::sandbox::ending;
    use crate::testing::{at, bound};

    fn through_bytes<T: Serialize + DeserializeOwned>(value: &T) -> T {
        rmp_serde::from_slice(&rmp_serde::to_vec_named(value).unwrap()).unwrap()
    }

    #[test]
    fn both_sides_of_a_binding_come_back_whole_in_every_phase() {
        let mut sandbox = bound(json!({}));
        for change in [
            SandboxChange::Renewed { deadline: at(30) },
            SandboxChange::Delayed { deadline: at(40) },
            SandboxChange::Started { confirmed: 2, deadline: None, saves: None },
            SandboxChange::Strained { message: Some("full".to_owned()), since: at(1) },
            SandboxChange::Paused { deadline: at(900), pause: None },
            SandboxChange::Resumed { deadline: at(60) },
            ending(Reason::Released, at(2)).into(),
        ] {
            sandbox.record(change);
            assert_eq!(through_bytes(&sandbox), sandbox);
            let allocation = Allocation {
                key: sandbox.key.clone(),
                epoch: 1.into(),
                size: sandbox.spec.size(),
                lease: *sandbox.lease().unwrap(),
                is_pinned: true,
            };
            assert_eq!(through_bytes(&allocation), allocation);
        }
    }
}
