//! A sandbox's record, and how events change it. A sandbox has at most one binding at a time.

use std::cmp::Reverse;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Ending, Env, EnvFingerprint, Epoch, Fields, LeaseRequest, Reason, RequestId, Sandbox,
    SandboxChange, SandboxEvent, SandboxKey, SandboxSpec, SandboxState, SandboxStatus, SandboxUid, StoredEnv,
    TenantId, Timestamp, ValidClaim, WorkerId,
};
use serde::{Deserialize, Serialize};

use super::lease::{Lease, LeasePhase, LeaseSource};

/// Whichever actor has the record may record events about the sandbox.
#[derive(Clone, Debug, PartialEq)]
pub struct SandboxRecord {
    pub key: SandboxKey,
    pub uid: SandboxUid,
    pub(crate) version: u64,
    /// Orders claims by age, also within one millisecond.
    pub(crate) arrival: u64,
    pub(crate) created_at: Timestamp,
    pub(crate) spec: Arc<SandboxSpec>,
    pub(crate) request_id: Option<RequestId>,
    /// Kept only while a `start` order may need it.
    pub(crate) env: Option<Arc<StoredEnv>>,
    pub(crate) env_fingerprint: Option<Arc<EnvFingerprint>>,
    pub(crate) phase: Phase,
    pub(crate) failed_starts: Vec<FailedStart>,
    /// A restored backup had the sandbox starting. If that start failed, it may have been run elsewhere since.
    pub(crate) may_have_run: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Phase {
    Pending {
        why: Option<String>,
        /// A restore has held the claim back. Any event about the claim ends that.
        is_held: bool,
    },
    Bound {
        binding: Binding,
        lease: Lease,
    },
    /// With its last binding and lease, if it ended while it was bound.
    Ended {
        binding: Option<Binding>,
        lease: Option<Lease>,
        ending: Box<Ending>,
    },
}

/// One stay of a sandbox on one worker.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Binding {
    pub worker: WorkerId,
    pub epoch: Epoch,
    pub bound_at: Timestamp,
    pub limit_reached: Option<Box<LimitReached>>,
}

/// The agent's last word on the limits that a sandbox has hit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LimitReached {
    pub message: Option<String>,
    pub since: Timestamp,
    pub earlier_changes: u32,
}

/// A sandbox that is bound now.
#[derive(Clone, Copy)]
pub(crate) struct BoundSandbox<'a> {
    pub record: &'a SandboxRecord,
    pub binding: &'a Binding,
    pub lease: &'a Lease,
}

impl BoundSandbox<'_> {
    /// Whether the deadline still follows from the claim's ttl, and so may move with a slow start.
    pub fn is_on_first_ttl(&self) -> bool {
        self.lease.source == LeaseSource::Claim && !matches!(self.record.spec.lease(), LeaseRequest::Until(_))
    }
}

/// Says that a request about a sandbox is committed. The view has the sandbox itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Receipt {
    pub key: SandboxKey,
    pub uid: SandboxUid,
    pub version: u64,
    /// False if the request was a repeat, and changed nothing.
    pub is_new: bool,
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

/// A claim's place in a queue: by priority, and then by age.
pub(crate) type Rank = (Reverse<u32>, u64, SandboxUid);

/// A claim without an id is named after its uid.
pub(crate) fn claimed_event(
    tenant: TenantId,
    claim: ValidClaim,
    uid: SandboxUid,
    store_env: impl FnOnce(Env) -> StoredEnv,
    now: Timestamp,
) -> SandboxEvent {
    let env = (!claim.env.is_empty()).then(|| Arc::new(store_env(claim.env)));
    SandboxEvent {
        sandbox: claim.id.unwrap_or_else(|| uid.into()),
        tenant,
        uid,
        pool: claim.spec.pool.clone(),
        worker: None,
        version: 1,
        asked_by: None,
        change: SandboxChange::Claimed {
            created_at: now,
            spec: Arc::new(claim.spec),
            request_id: claim.request_id,
            env_digest: env.as_ref().map(|env| env.digest()),
            env,
        },
    }
}

impl SandboxRecord {
    /// The record that a `SandboxClaimed` event begins.
    pub fn claimed(event: &SandboxEvent, arrival: u64) -> Option<Self> {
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
            phase: Phase::Pending { why: None, is_held: false },
            failed_starts: Vec::new(),
            may_have_run: false,
        })
    }

    pub fn apply(&mut self, event: &SandboxEvent) {
        self.version = event.version;
        if let Phase::Pending { is_held, .. } = &mut self.phase {
            *is_held = false;
        }
        // No leader writes an event that does not suit the phase, and the checker reports a log that has one.
        match &event.change {
            SandboxChange::Claimed { .. } => {}
            SandboxChange::Waiting { message } => {
                if let Phase::Pending { why, .. } = &mut self.phase {
                    *why = Some(message.clone());
                }
            }
            &SandboxChange::Bound { epoch, bound_at, deadline, .. } => {
                if let (Phase::Pending { .. }, Some(worker)) = (&self.phase, &event.worker) {
                    let binding = Binding { worker: worker.clone(), epoch, bound_at, limit_reached: None };
                    self.phase = Phase::Bound { binding, lease: Lease::granted(deadline, event.version) };
                }
            }
            SandboxChange::Delayed { .. }
            | SandboxChange::Started { .. }
            | SandboxChange::Renewed { .. }
            | SandboxChange::Paused { .. }
            | SandboxChange::Resumed { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::LeaseConfirmed { .. } => {
                if let Phase::Bound { lease, .. } = &mut self.phase {
                    lease.apply(event);
                }
            }
            SandboxChange::Strained { message, since } => {
                if let Phase::Bound { binding, .. } = &mut self.phase {
                    let last = binding.limit_reached.as_ref();
                    let earlier_changes = last.map_or(0, |last| last.earlier_changes.saturating_add(1));
                    let limit = LimitReached { message: message.clone(), since: *since, earlier_changes };
                    binding.limit_reached = Some(Box::new(limit));
                }
            }
            SandboxChange::Requeued { message, is_untried } => {
                if let Phase::Bound { binding, .. } = &self.phase {
                    if !is_untried {
                        let worker = binding.worker.clone();
                        self.failed_starts.push(FailedStart { worker, message: message.clone() });
                    }
                    self.phase = Phase::Pending { why: Some(message.clone()), is_held: false };
                }
            }
            SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => {
                self.phase = Phase::Ended {
                    binding: self.binding().cloned(),
                    lease: self.lease().copied(),
                    ending: Box::new(ending.clone()),
                };
            }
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

    pub(crate) fn as_bound(&self) -> Option<BoundSandbox<'_>> {
        match &self.phase {
            Phase::Bound { binding, lease } => Some(BoundSandbox { record: self, binding, lease }),
            Phase::Pending { .. } | Phase::Ended { .. } => None,
        }
    }

    /// The present binding, or the one that the sandbox ended in.
    pub(crate) fn binding(&self) -> Option<&Binding> {
        match &self.phase {
            Phase::Pending { .. } => None,
            Phase::Bound { binding, .. } => Some(binding),
            Phase::Ended { binding, .. } => binding.as_ref(),
        }
    }

    /// The present lease, or the last one.
    pub(crate) fn lease(&self) -> Option<&Lease> {
        match &self.phase {
            Phase::Pending { .. } => None,
            Phase::Bound { lease, .. } => Some(lease),
            Phase::Ended { lease, .. } => lease.as_ref(),
        }
    }

    /// None unless the sandbox is bound.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.as_bound().map(|bound| bound.lease.deadline)
    }

    pub(crate) fn is_held(&self) -> bool {
        matches!(self.phase, Phase::Pending { is_held: true, .. })
    }

    /// The lowest goes first.
    pub(crate) fn rank(&self) -> Rank {
        (Reverse(self.spec.priority), self.arrival, self.uid)
    }

    /// A claim that was never placed has given its id up.
    pub fn holds_its_id(&self) -> bool {
        self.ending().is_none_or(|end| end.reason != Reason::NoCapacity)
    }

    /// The conflict that answers any use of a sandbox that has ended.
    pub fn refusal_if_over(&self) -> Option<ApiError> {
        let Ending { reason, message, .. } = self.ending()?;
        let advice = message.as_deref().unwrap_or("claim a new one");
        Some(ApiError::conflict(format!("sandbox {} has {} ({reason}): {advice}", self.key, reason.state())))
    }

    pub fn created_at(&self) -> Timestamp {
        self.created_at
    }

    pub fn spec(&self) -> &Arc<SandboxSpec> {
        &self.spec
    }

    pub fn worker(&self) -> Option<&WorkerId> {
        self.binding().map(|binding| &binding.worker)
    }

    pub fn ending(&self) -> Option<&Ending> {
        match &self.phase {
            Phase::Ended { ending, .. } => Some(ending),
            Phase::Pending { .. } | Phase::Bound { .. } => None,
        }
    }

    pub fn state(&self) -> SandboxState {
        match &self.phase {
            Phase::Pending { .. } => SandboxState::Pending,
            Phase::Bound { lease, .. } => lease.state(),
            Phase::Ended { ending, .. } => ending.reason.state(),
        }
    }

    /// Whether the agent has carried out this change of the lease, or a later one. A new binding is neither.
    pub fn has_confirmed(&self, change: &Receipt) -> bool {
        self.lease().is_some_and(|lease| match change.is_new {
            true => lease.source == LeaseSource::Replacement && lease.confirmed >= change.version,
            false => lease.is_confirmed(),
        })
    }

    pub(crate) fn has_failed_on(&self, worker: &WorkerId) -> bool {
        self.failed_starts.iter().any(|failure| failure.worker == *worker)
    }

    /// Tells of a slow start, or of a limit that the sandbox has hit.
    fn binding_message(&self) -> Option<String> {
        let binding = self.binding()?;
        if self.lease()?.phase == LeasePhase::FetchingImage {
            return Some(format!("worker {} has not finished getting its image ready", binding.worker));
        }
        binding.limit_reached.as_ref()?.message.clone()
    }

    /// The sandbox as replies show it.
    pub fn show(&self) -> Sandbox {
        let (lease, ending) = (self.lease(), self.ending());
        let message = match &self.phase {
            Phase::Pending { why, .. } => why.clone(),
            Phase::Bound { .. } => self.binding_message(),
            Phase::Ended { ending, .. } => ending.message.clone().or_else(|| self.binding_message()),
        };
        Fields::<Sandbox> {
            id: self.key.id.clone(),
            uid: self.uid.plain(),
            tenant: self.key.tenant.clone(),
            version: self.version,
            created_at: self.created_at,
            spec: Arc::clone(&self.spec),
            region: None,
            status: Fields::<SandboxStatus> {
                state: self.state(),
                worker: self.worker().cloned(),
                epoch: self.binding().map(|binding| binding.epoch),
                deadline: lease.map(|lease| lease.deadline),
                confirmed: lease.is_some_and(Lease::is_confirmed),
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
