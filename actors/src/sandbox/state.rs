//! A sandbox's state, and how events change it.

use std::sync::Arc;

use sandfleet_events::{
    Ending, EnvFingerprint, Epoch, Fields, Reason, RequestId, Sandbox, SandboxChange, SandboxEvent,
    SandboxKey, SandboxSpec, SandboxState, SandboxStatus, StoredEnv, Timestamp, Uid, WorkerId,
};

use serde::{Deserialize, Serialize};

use crate::Receipt;

/// It is also the claim's token: whichever actor has it may record events about it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub key: SandboxKey,
    pub uid: Uid,
    pub(crate) version: u64,
    /// Orders claims by age, also within one millisecond.
    pub(crate) arrival: u64,
    pub(crate) created_at: Timestamp,
    pub(crate) spec: Arc<SandboxSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request_id: Option<RequestId>,
    /// Kept only while a `start` order may need it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) env: Option<Arc<StoredEnv>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) env_fingerprint: Option<Arc<EnvFingerprint>>,
    pub(crate) phase: Phase,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) failed_starts: Vec<FailedStart>,
    /// A restore has held this waiting claim back. Any event about it ends that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_held: bool,
    /// A restored backup had it starting. If that start failed, it may have been run elsewhere since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) may_have_run: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Pending { why: Option<String> },
    Bound(Lease),
    Over { last_lease: Option<Lease>, ending: Box<Ending> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub worker: WorkerId,
    pub epoch: Epoch,
    pub bound_at: Timestamp,
    pub deadline: Timestamp,
    pub is_started: bool,
    pub is_paused: bool,
    /// Whether the lease that it was bound with has been replaced on request, or by a pause.
    pub is_replaced: bool,
    /// The version that set `deadline`.
    pub ordered: u64,
    /// The highest version that the agent has echoed.
    pub confirmed: u64,
    /// Whether its start had to wait for its image.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_delayed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strain: Option<Box<Strain>>,
}

/// The last word on the limits that a sandbox has hit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Strain {
    pub message: Option<String>,
    pub since: Timestamp,
    pub earlier_changes: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FailedStart {
    pub worker: WorkerId,
    pub message: String,
}

/// An ending that says nothing more, and needs no `stop` order.
pub(crate) fn ending(reason: Reason, now: Timestamp) -> Ending {
    Ending { reason, ended_at: now, exit_code: None, message: None, needs_stop: false, preempted_by: None }
}

impl SandboxRecord {
    /// The record that a `SandboxClaimed` event begins.
    pub(crate) fn claimed(event: &SandboxEvent, arrival: u64) -> Option<Self> {
        let SandboxChange::Claimed { created_at, spec, request_id, env, .. } = &event.change else {
            return None;
        };
        Some(Self {
            key: event.key(),
            uid: event.uid,
            version: event.version,
            arrival,
            created_at: *created_at,
            spec: Arc::clone(spec),
            request_id: request_id.clone(),
            env: env.clone(),
            env_fingerprint: env.as_ref().map(|env| Arc::new(env.fingerprint())),
            phase: Phase::Pending { why: None },
            failed_starts: Vec::new(),
            is_held: false,
            may_have_run: false,
        })
    }

    pub(crate) fn apply(&mut self, event: &SandboxEvent) {
        self.version = event.version;
        self.is_held = false;
        match (&event.change, &mut self.phase, &event.worker) {
            (SandboxChange::Waiting { message }, Phase::Pending { why }, _) => *why = Some(message.clone()),
            (
                &SandboxChange::Bound { epoch, bound_at, deadline, .. },
                Phase::Pending { .. },
                Some(worker),
            ) => {
                self.phase = Phase::Bound(Lease {
                    worker: worker.clone(),
                    epoch,
                    bound_at,
                    deadline,
                    is_started: false,
                    is_paused: false,
                    is_replaced: false,
                    ordered: event.version,
                    confirmed: 0,
                    is_delayed: false,
                    strain: None,
                });
            }
            (&SandboxChange::Delayed { deadline }, Phase::Bound(lease), _) => {
                (lease.deadline, lease.ordered, lease.is_delayed) = (deadline, event.version, true);
            }
            (SandboxChange::Strained { message, since }, Phase::Bound(lease), _) => {
                let earlier_changes =
                    lease.strain.as_ref().map_or(0, |last| last.earlier_changes.saturating_add(1));
                lease.strain =
                    Some(Box::new(Strain { message: message.clone(), since: *since, earlier_changes }));
            }
            (&SandboxChange::Started { confirmed, deadline }, Phase::Bound(lease), _) => {
                (lease.is_started, lease.confirmed) = (true, confirmed);
                if let Some(deadline) = deadline {
                    (lease.deadline, lease.ordered) = (deadline, event.version);
                }
            }
            (
                &(SandboxChange::Renewed { deadline }
                | SandboxChange::Paused { deadline }
                | SandboxChange::Resumed { deadline }),
                Phase::Bound(lease),
                _,
            ) => {
                (lease.deadline, lease.ordered, lease.is_replaced) = (deadline, event.version, true);
                lease.is_paused = matches!(event.change, SandboxChange::Paused { .. });
            }
            (&SandboxChange::LeaseAdopted { deadline, is_paused }, Phase::Bound(lease), _) => {
                (lease.deadline, lease.ordered, lease.is_paused) = (deadline, event.version, is_paused);
                (lease.is_started, lease.is_replaced) = (true, true);
            }
            (&SandboxChange::LeaseConfirmed { confirmed }, Phase::Bound(lease), _) => {
                lease.confirmed = confirmed
            }
            (SandboxChange::Requeued { message, is_untried }, Phase::Bound(lease), _) => {
                if !is_untried {
                    self.failed_starts
                        .push(FailedStart { worker: lease.worker.clone(), message: message.clone() });
                }
                self.phase = Phase::Pending { why: Some(message.clone()) };
            }
            (SandboxChange::Crashed(ending) | SandboxChange::Ended(ending), ..) => {
                self.phase =
                    Phase::Over { last_lease: self.lease().cloned(), ending: Box::new(ending.clone()) };
            }
            // No leader writes any other pair, and the checker reports a log that has one.
            _ => {}
        }
        if !matches!(self.state(), SandboxState::Pending | SandboxState::Starting) {
            self.env = None;
        }
    }

    /// Makes the next event about this sandbox, and applies it.
    pub(crate) fn record(&mut self, change: impl Into<SandboxChange>) -> SandboxEvent {
        let worker = self.worker().cloned();
        self.record_on(worker, change.into())
    }

    pub(crate) fn record_on(&mut self, worker: Option<WorkerId>, change: SandboxChange) -> SandboxEvent {
        let event = SandboxEvent {
            sandbox: self.key.id.clone(),
            tenant: self.key.tenant.clone(),
            uid: self.uid,
            pool: self.spec.pool.clone(),
            worker,
            version: self.version + 1,
            asked_by: None,
            change,
        };
        self.apply(&event);
        event
    }

    pub fn receipt(&self, is_new: bool) -> Receipt {
        Receipt { key: self.key.clone(), uid: self.uid, version: self.version, is_new }
    }

    /// The present lease, or the last one.
    pub(crate) fn lease(&self) -> Option<&Lease> {
        match &self.phase {
            Phase::Pending { .. } => None,
            Phase::Bound(lease) => Some(lease),
            Phase::Over { last_lease, .. } => last_lease.as_ref(),
        }
    }

    pub fn created_at(&self) -> Timestamp {
        self.created_at
    }

    pub fn spec(&self) -> &Arc<SandboxSpec> {
        &self.spec
    }

    pub fn worker(&self) -> Option<&WorkerId> {
        self.lease().map(|lease| &lease.worker)
    }

    pub fn ending(&self) -> Option<&Ending> {
        match &self.phase {
            Phase::Over { ending, .. } => Some(ending),
            _ => None,
        }
    }

    pub fn state(&self) -> SandboxState {
        match &self.phase {
            Phase::Pending { .. } => SandboxState::Pending,
            Phase::Bound(Lease { is_started: false, .. }) => SandboxState::Starting,
            Phase::Bound(Lease { is_paused: true, .. }) => SandboxState::Paused,
            Phase::Bound(_) => SandboxState::Running,
            Phase::Over { ending, .. } => ending.reason.state(),
        }
    }

    /// Whether the agent has carried out this change of the lease, or a later one. A new binding is neither.
    pub fn has_confirmed(&self, change: &Receipt) -> bool {
        self.lease().is_some_and(|lease| match change.is_new {
            true => lease.is_replaced && lease.confirmed >= change.version,
            false => lease.confirmed >= lease.ordered,
        })
    }

    pub(crate) fn has_failed_on(&self, worker: &WorkerId) -> bool {
        self.failed_starts.iter().any(|failure| failure.worker == *worker)
    }

    /// The sandbox as replies show it.
    pub fn show(&self) -> Sandbox {
        let (lease, ending) = (self.lease(), self.ending());
        let message = match &self.phase {
            Phase::Pending { why } => why.clone(),
            _ => ending.and_then(|ending| ending.message.clone()).or_else(|| lease?.hardship()),
        };
        Fields::<Sandbox> {
            id: self.key.id.clone(),
            uid: self.uid,
            tenant: self.key.tenant.clone(),
            version: self.version,
            created_at: self.created_at,
            spec: Arc::clone(&self.spec),
            region: None,
            status: Fields::<SandboxStatus> {
                state: self.state(),
                worker: self.worker().cloned(),
                epoch: lease.map(|lease| lease.epoch),
                deadline: lease.map(|lease| lease.deadline),
                confirmed: lease.is_some_and(|lease| lease.confirmed >= lease.ordered),
                reason: ending.map(|ending| ending.reason),
                exit_code: ending.and_then(|ending| ending.exit_code),
                message,
                ended_at: ending.map(|ending| ending.ended_at),
            }
            .into(),
        }
        .into()
    }
}
