//! A sandbox's record, and how events change it. A sandbox has at most one binding at a time.

use std::cmp::Reverse;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Digest, Ending, Env, EnvFingerprint, Epoch, LeaseRequest, Reason, RequestId, Resumption,
    SandboxChange, SandboxEvent, SandboxKey, SandboxSpec, SandboxUid, Saved, Saves, StoredEnv, TenantId,
    Timestamp, ValidClaim, WorkerId,
};
use serde::{Deserialize, Serialize};

use super::lease::{Lease, LeasePhase, LeaseSource};
use super::saved::{Resuming, SaveState, SavedState, Standing};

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
    pub(crate) saved: Option<Box<SavedState>>,
    pub(crate) moves: u32,
    /// It has hibernated or moved, so its present binding is not its first.
    pub(crate) has_left_a_worker: bool,
    /// The ledger has the sandbox's usage up to then. Only the view sets it, and only once the sandbox pauses or moves.
    pub(crate) metered_until: Timestamp,
    pub(crate) changed_egress: Option<Box<ChangedEgress>>,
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
    /// The sandbox is paused, and is only its checkpoint.
    Hibernated {
        deadline: Timestamp,
        lease_until: Option<Timestamp>,
        message: Option<Box<str>>,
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
    pub saves: Option<Saves>,
    pub save_state: Option<Box<SaveState>>,
}

/// Of a sandbox whose spec no longer has the lists of its claim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChangedEgress {
    #[serde(default, deserialize_with = "sandfleet_events::known_lists")]
    pub claimed: Option<Box<sandfleet_events::Egress>>,
    pub changed_at: Timestamp,
    pub is_confirmed: bool,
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
            checkpoint: claim.checkpoint,
        },
    }
}

impl SandboxRecord {
    /// The record that a `SandboxClaimed` event begins.
    pub fn claimed(event: &SandboxEvent, arrival: u64) -> Option<Self> {
        let SandboxChange::Claimed { created_at, spec, request_id, env, checkpoint, .. } = &event.change
        else {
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
            saved: checkpoint.clone().map(|checkpoint| SavedState::new(checkpoint, Standing::Origin)),
            moves: 0,
            has_left_a_worker: false,
            metered_until: Timestamp::MIN,
            changed_egress: None,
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
            &SandboxChange::Bound { epoch, bound_at, deadline, is_restore, .. } => {
                if let (Phase::Pending { .. } | Phase::Hibernated { .. }, Some(worker)) =
                    (&self.phase, &event.worker)
                {
                    let binding = Binding {
                        worker: worker.clone(),
                        epoch,
                        bound_at,
                        limit_reached: None,
                        saves: None,
                        save_state: None,
                    };
                    self.bind(binding, Lease::granted(deadline, event.version, is_restore));
                }
            }
            SandboxChange::Delayed { .. } => self.change_binding(event, |_| {}),
            &SandboxChange::Started { saves, .. } => {
                self.change_binding(event, |binding| binding.saves = saves);
                self.spend_checkpoint();
            }
            &SandboxChange::LeaseConfirmed { saves, .. } => {
                self.change_binding(event, |binding| binding.saves = saves.or(binding.saves));
                self.arrive();
            }
            &SandboxChange::Renewed { deadline } => {
                self.change_binding(event, |_| {});
                self.promise(deadline);
            }
            SandboxChange::Paused { pause, .. } => {
                self.change_saves(event, |state| state.note_pause(pause.as_deref()));
                if let Some((saved, pause)) = self.saved.as_mut().zip(pause.as_deref()) {
                    saved.lacks_memory &= pause.keeps == Saved::Memory;
                }
            }
            SandboxChange::Resumed { .. } => {
                self.change_saves(event, SaveState::forget_saves);
                self.spend_checkpoint();
            }
            SandboxChange::LeaseAdopted { .. } => {
                self.change_saves(event, SaveState::forget_saves);
                self.saved = None;
            }
            SandboxChange::SaveStarted { save } => {
                self.change_saves(event, |state| state.open = Some(Arc::clone(save)))
            }
            SandboxChange::Saved { checkpoint } => {
                self.change_saves(event, SaveState::note_saved);
                let mut saved = SavedState::new(Arc::clone(checkpoint), Standing::Current);
                saved.lacks_memory = self
                    .pause()
                    .is_some_and(|pause| pause.keeps == Saved::Memory && checkpoint.memory.is_none());
                self.saved = Some(saved);
            }
            SandboxChange::SaveFailed { failure } => {
                self.change_saves(event, |state| state.note_failure(failure))
            }
            &SandboxChange::Hibernated { deadline, lease_until, ref message } => {
                if let Some(saved) = &mut self.saved {
                    saved.unspend();
                    saved.resuming = None;
                    self.has_left_a_worker = true;
                    self.failed_starts = Vec::new();
                    self.phase = Phase::Hibernated {
                        deadline,
                        lease_until,
                        message: message.as_deref().map(Box::from),
                    };
                }
            }
            SandboxChange::Departed { resumption } | SandboxChange::Woken { resumption } => {
                self.set_out(resumption)
            }
            SandboxChange::EgressChanged { egress, changed_at } => {
                self.change_egress(egress.clone(), *changed_at)
            }
            SandboxChange::EgressConfirmed {} => self.confirm_egress(),
            SandboxChange::Strained { message, since } => {
                if let Phase::Bound { binding, .. } = &mut self.phase {
                    let last = binding.limit_reached.as_ref();
                    let earlier_changes = last.map_or(0, |last| last.earlier_changes.saturating_add(1));
                    let limit = LimitReached { message: message.clone(), since: *since, earlier_changes };
                    binding.limit_reached = Some(Box::new(limit));
                }
            }
            SandboxChange::Requeued { message, is_untried, .. } => {
                if let Phase::Bound { binding, .. } = &self.phase {
                    if !is_untried {
                        let worker = binding.worker.clone();
                        self.failed_starts.push(FailedStart { worker, message: message.clone() });
                    }
                    let is_move = self.resumption().is_some_and(|resumption| resumption.is_move);
                    self.phase = Phase::Pending { why: (!is_move).then(|| message.clone()), is_held: false };
                    self.saved.iter_mut().for_each(|saved| saved.unspend());
                }
            }
            SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => {
                self.phase = Phase::Ended {
                    binding: self.binding().map(|binding| Binding { save_state: None, ..binding.clone() }),
                    lease: self.lease().copied(),
                    ending: Box::new(ending.clone()),
                };
                self.forget_egress_changes();
                self.saved = None;
            }
        }
        if self.ending().is_some() || self.lease().is_some_and(Lease::has_started) {
            self.env = None;
        }
    }

    fn bind(&mut self, mut binding: Binding, lease: Lease) {
        if lease.phase == LeasePhase::Restoring {
            let saves = |keeps, driver| Saves { keeps, driver };
            binding.saves = Some(match self.memory_to_restore() {
                Some(platform) => saves(Saved::Memory, platform.driver),
                None => saves(Saved::Files, None),
            });
            binding.save_state =
                Some(Box::new(SaveState { first_version: lease.ordered, ..SaveState::default() }));
        } else if self.standing() != Some(Standing::Origin) {
            // After a restore, the sandbox was found running.
            self.saved = None;
        }
        self.phase = Phase::Bound { binding, lease };
        self.confirm_egress();
    }

    fn change_binding(&mut self, event: &SandboxEvent, change: impl FnOnce(&mut Binding)) {
        if let Phase::Bound { binding, lease } = &mut self.phase {
            lease.apply(event);
            change(binding);
        }
    }

    fn change_saves(&mut self, event: &SandboxEvent, change: impl FnOnce(&mut SaveState)) {
        self.change_binding(event, |binding| {
            change(binding.save_state.get_or_insert_default());
            binding.save_state.take_if(|state| **state == SaveState::default());
        });
    }

    fn spend_checkpoint(&mut self) {
        if let Some(saved) = &mut self.saved {
            saved.standing = Standing::Spent;
        }
    }

    /// A renewal of a sandbox that does not run now is kept for when it does.
    fn promise(&mut self, deadline: Timestamp) {
        if let Some(resuming) = self.saved.as_mut().and_then(|saved| saved.resuming.as_mut()) {
            resuming.resumption.deadline = Some(deadline);
        }
        match &mut self.phase {
            Phase::Hibernated { lease_until, .. } => *lease_until = Some(deadline),
            Phase::Bound { binding, .. } => {
                if let Some(pause) = binding.save_state.as_mut().and_then(|state| state.pause.as_mut()) {
                    pause.lease_until = Some(deadline);
                }
            }
            Phase::Pending { .. } | Phase::Ended { .. } => {}
        }
    }

    fn set_out(&mut self, resumption: &Resumption) {
        if let Some(saved) = &mut self.saved {
            saved.resuming = Some(Box::new(Resuming { resumption: resumption.clone(), turn: 0 }));
            self.failed_starts.clear();
            self.has_left_a_worker = true;
            self.phase = Phase::Pending { why: None, is_held: false };
        }
    }

    /// A resumed sandbox waits behind the claims that came before the request. `turn` counts as `arrival` does.
    pub(crate) fn take_turn(&mut self, turn: u64) {
        let resuming = self.saved.as_mut().and_then(|saved| saved.resuming.as_mut());
        if let Some(resuming) = resuming.filter(|resuming| !resuming.resumption.is_move) {
            resuming.turn = turn;
        }
    }

    /// The checkpoint of a move is dropped, since its tenant has not asked for it to be stored.
    fn arrive(&mut self) {
        let worker = self.worker().cloned();
        let Some(saved) = &mut self.saved else { return };
        let Some(resuming) = saved.resuming.take() else { return };
        self.moves = self.moves.saturating_add(u32::from(worker.as_ref() != Some(&saved.checkpoint.worker)));
        self.failed_starts = Vec::new();
        if resuming.resumption.is_move {
            self.saved = None;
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
            Phase::Pending { .. } | Phase::Hibernated { .. } | Phase::Ended { .. } => None,
        }
    }

    /// The present binding, or the one that the sandbox ended in.
    pub(crate) fn binding(&self) -> Option<&Binding> {
        match &self.phase {
            Phase::Pending { .. } | Phase::Hibernated { .. } => None,
            Phase::Bound { binding, .. } => Some(binding),
            Phase::Ended { binding, .. } => binding.as_ref(),
        }
    }

    /// The present lease, or the last one.
    pub(crate) fn lease(&self) -> Option<&Lease> {
        match &self.phase {
            Phase::Pending { .. } | Phase::Hibernated { .. } => None,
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
        let resuming = self.saved.as_ref().and_then(|saved| saved.resuming.as_ref());
        (Reverse(self.spec.priority), resuming.map_or(self.arrival, |resuming| resuming.turn), self.uid)
    }

    /// Whether it is with its Planner. A moving sandbox is so for a moment, though its state is `running`.
    pub(crate) fn is_unplaced(&self) -> bool {
        matches!(self.phase, Phase::Pending { .. })
    }

    /// Whether its id is not its uid.
    pub(crate) fn is_named(&self) -> bool {
        self.key.id != self.uid.into()
    }

    /// None once the sandbox has ended.
    pub(crate) fn image_in_use(&self) -> Option<Digest> {
        self.spec.pin.as_ref().filter(|_| self.ending().is_none()).map(|pin| pin.image)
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
            Phase::Pending { .. } | Phase::Bound { .. } | Phase::Hibernated { .. } => None,
        }
    }

    pub(crate) fn has_failed_on(&self, worker: &WorkerId) -> bool {
        self.failed_starts.iter().any(|failure| failure.worker == *worker)
    }
}
