//! The only way to the actors. Mailboxes have no limit of their own, so the work is bounded here.
//!
//! Agents, the operator, leases and claims each have a lane, and within one each party has a fair share.

use std::sync::Arc;

use actix::Addr;
use sandfleet_events::agent::{EpochBump, Heartbeat, Reports};
use sandfleet_events::{
    ApiError, Encoding, NewWorker, PartId, Plan, PoolId, RegionChange, SandboxId, SandboxKey, TenantId,
    Timestamp, ValidClaim, Worker, WorkerId,
};
use sandfleet_model::deciders::{Action, Batch, RegionCommand, Reply, Request, Signal};
use sandfleet_model::{
    Caller, Changes, Control, KeyChange, LeaseChange, MAX_REQUESTS, Operation, Receipt, Reported, text_bytes,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::fairness::{ConcurrencyLimit, FairShares, Party};
use crate::journal::writer::{Confirmed, Journal, Submit};
use crate::mailboxes::{Mail, RegionActor};

/// So many of them are with the actors, and so ahead of others' work. It is enough to keep the frames full.
const MAX_HANDED_OVER: u32 = 512;
/// Changes to settings commit one at a time, so fewer of those may be ahead.
const MAX_CONTROLS_HANDED_OVER: u32 = 64;
/// A claim counts as one more request for each time that it has this much text.
const BYTES_PER_REQUEST: usize = 4 << 10;
/// Heartbeats and reports.
const MAX_SIGNALS: usize = 1024;
/// Epochs, and the leader's own writes.
const MAX_INTERNAL: usize = 4096;

/// A call that has been handed over is carried out even if its future is dropped. It waits for that only behind
/// its own party's.
#[derive(Clone)]
pub struct Fleet {
    lanes: Arc<Lanes>,
    caller: Caller,
}

struct Lanes {
    region: Addr<RegionActor>,
    journal: Addr<Journal>,
    signals: Arc<Semaphore>,
    internal: Arc<Semaphore>,
    controls: Lane,
    leases: Lane,
    claims: Lane,
    moves: Lane,
}

struct Lane {
    /// What its requests are called.
    name: &'static str,
    shares: FairShares,
    handed_over: ConcurrencyLimit,
}

impl Lane {
    fn new(name: &'static str, handed_over: u32) -> Self {
        let shares = FairShares::new(2 * MAX_REQUESTS);
        Self { name, shares, handed_over: ConcurrencyLimit::new(handed_over) }
    }
}

/// How many requests a claim counts as.
fn weight(claim: &ValidClaim) -> u32 {
    let values: usize = claim.env.expose().values().map(String::len).sum();
    1 + ((text_bytes(&claim.spec) + values) / BYTES_PER_REQUEST) as u32
}

impl Fleet {
    pub(crate) fn new(region: Addr<RegionActor>, journal: Addr<Journal>) -> Self {
        let lanes = Lanes {
            region,
            journal,
            signals: Arc::new(Semaphore::new(MAX_SIGNALS)),
            internal: Arc::new(Semaphore::new(MAX_INTERNAL)),
            controls: Lane::new("changes", MAX_CONTROLS_HANDED_OVER),
            leases: Lane::new("renewals and releases", MAX_HANDED_OVER),
            claims: Lane::new("claims", MAX_HANDED_OVER),
            moves: Lane::new("moves", MAX_HANDED_OVER),
        };
        Self { lanes: Arc::new(lanes), caller: Caller::default() }
    }

    #[must_use]
    pub fn on_behalf_of(&self, caller: Caller) -> Self {
        Self { lanes: Arc::clone(&self.lanes), caller }
    }

    /// Whether another claim of this party would be let in now.
    pub fn has_room_for_claim(&self, party: &Party) -> bool {
        self.lanes.claims.shares.has_room(party)
    }

    /// The view has the result.
    pub async fn control(&self, control: Control) -> Result<(), ApiError> {
        self.ask(|reply| RegionCommand::Control(Box::new(control), reply)).await
    }

    /// The view has the result.
    pub async fn change_keys(&self, change: KeyChange) -> Result<(), ApiError> {
        self.ask(|reply| RegionCommand::ChangeKeys(change, reply)).await
    }

    /// Logs what has been done to the store, which changes no state.
    pub async fn note(&self, change: sandfleet_events::OperatorChange) -> Result<(), ApiError> {
        self.commit(Batch::of(change.asked_by(self.caller.token.clone()))).await
    }

    pub async fn claim(&self, tenant: TenantId, claim: ValidClaim) -> Result<Receipt, ApiError> {
        let (party, weight, claim) = (self.party_in(&tenant), weight(&claim), Box::new(claim));
        self.ask_in(&self.lanes.claims, party, weight, |reply| RegionCommand::Claim { tenant, claim, reply })
            .await
    }

    /// For a sandbox's manifest. A new one, or one with a claim, is in the lane of claims.
    pub async fn change_manifest(
        &self,
        request: Box<sandfleet_model::ManifestRequest>,
    ) -> Result<Receipt, ApiError> {
        let (lane, weight) = match &request.action {
            sandfleet_model::ManifestAction::Save(save) => {
                let bytes =
                    save.document.len() + save.secrets.as_ref().map_or(0, |secrets| secrets.expose().len());
                let lane = if save.cas == 0 || save.claim.is_some() {
                    &self.lanes.claims
                } else {
                    &self.lanes.leases
                };
                (
                    lane,
                    save.claim.as_ref().map_or(1, |(claim, _)| weight(claim))
                        + (bytes / BYTES_PER_REQUEST) as u32,
                )
            }
            _ => (&self.lanes.leases, 1),
        };
        let party = self.party_in(&request.key.tenant);
        self.ask_in(lane, party, weight, |reply| RegionCommand::Manifest(request, reply)).await
    }

    /// Takes a claim from the work queue. A refusal is logged, since there is nobody to answer.
    /// An error means that nothing is known to be committed, so the claim must be delivered again.
    pub async fn claim_or_record_refusal(
        &self,
        tenant: TenantId,
        sandbox: Option<SandboxId>,
        claim: Result<ValidClaim, ApiError>,
    ) -> Result<(), ApiError> {
        let party = self.party_in(&tenant);
        let wait_for_turn = |weight| self.lanes.claims.handed_over.acquire(&party, weight);
        let error = match claim {
            Ok(claim) => {
                let (reply, answer) = Reply::new(self.caller.clone(), wait_for_turn(weight(&claim)).await);
                self.tell_region(RegionCommand::Claim {
                    tenant: tenant.clone(),
                    claim: Box::new(claim),
                    reply,
                });
                match answer.await.map_err(stepped_down)? {
                    Ok(_) => return Ok(()),
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };
        let refusal = Batch::of(RegionChange::ClaimRefused { tenant, sandbox, error });
        self.commit_with(wait_for_turn(1).await, refusal).await
    }

    pub async fn release(&self, key: SandboxKey) -> Result<Receipt, ApiError> {
        self.act_on(key, Action::Release).await
    }

    pub async fn change_lease(&self, key: SandboxKey, change: LeaseChange) -> Result<Receipt, ApiError> {
        self.act_on(key, Action::Change(change)).await
    }

    /// Answers once the change is logged. It weighs as a claim with such lists does.
    pub async fn change_egress(
        &self,
        key: SandboxKey,
        egress: Option<Box<sandfleet_events::Egress>>,
    ) -> Result<Receipt, ApiError> {
        let bytes = egress.as_ref().map_or(0, |egress| Encoding::MessagePack.encode(egress).len());
        let (party, weight) = (self.party_in(&key.tenant), 1 + (bytes / BYTES_PER_REQUEST) as u32);
        self.ask_in(&self.lanes.claims, party, weight, |reply| {
            RegionCommand::Request(Request { key, action: Action::ChangeEgress(egress), reply })
        })
        .await
    }

    /// Answers once the move is logged. With no worker, the Planner chooses one.
    pub async fn move_sandbox(&self, key: SandboxKey, to: Option<WorkerId>) -> Result<Receipt, ApiError> {
        // It may wait long for an image, and must not hold a renewal's place meanwhile.
        let party = self.party_in(&key.tenant);
        self.ask_in(&self.lanes.moves, party, 1, |reply| {
            RegionCommand::Request(Request { key, action: Action::Move(to), reply })
        })
        .await
    }

    /// Of these parts, which the blob store has, those that the log will never name again. They are logged as collected.
    pub async fn collect_parts(&self, parts: Vec<PartId>) -> Result<Vec<PartId>, ApiError> {
        let (reply, answer) = Reply::new(self.caller.clone(), admit(&self.lanes.internal).await);
        self.tell_region(RegionCommand::Collect { parts, is_second_look: false, reply });
        answer.await.map_err(stepped_down)?
    }

    async fn act_on(&self, key: SandboxKey, action: Action) -> Result<Receipt, ApiError> {
        let party = self.party_in(&key.tenant);
        self.ask_in(&self.lanes.leases, party, 1, |reply| {
            RegionCommand::Request(Request { key, action, reply })
        })
        .await
    }

    pub async fn register(&self, worker: NewWorker) -> Result<Worker, ApiError> {
        self.ask(|reply| RegionCommand::Register { worker, reply }).await
    }

    pub async fn operate(&self, worker: WorkerId, operation: Operation) -> Result<Worker, ApiError> {
        self.ask(|reply| RegionCommand::Operate { worker, operation, reply }).await
    }

    /// With `cas`, only if that is the pool's `modify_index`. The view has the result.
    pub async fn configure(&self, pool: PoolId, changes: Changes, cas: Option<u64>) -> Result<(), ApiError> {
        self.ask(|reply| RegionCommand::Configure { pool, changes, cas, reply }).await
    }

    pub async fn plan(&self, pool: PoolId) -> Result<Arc<Plan>, ApiError> {
        self.ask(|reply| RegionCommand::ShowPlan { pool, reply }).await
    }

    pub async fn roll(&self, pool: PoolId) -> Result<Arc<Plan>, ApiError> {
        self.ask(|reply| RegionCommand::Roll { pool, reply }).await
    }

    pub async fn inventory(&self, pool: PoolId, reported: Reported) -> Result<(), ApiError> {
        let (reply, answer) = Reply::new(self.caller.clone(), admit(&self.lanes.signals).await);
        self.tell_region(RegionCommand::Inventory { pool, reported, reply });
        answer.await.map_err(stepped_down)?
    }

    /// Every decision up to this index is in its stream, and no later leader need publish it.
    pub async fn note_published(&self, through: u64) -> Result<(), ApiError> {
        self.commit(Batch::of(RegionChange::DecisionsPublished { through })).await
    }

    /// From now on the log may hold what only this release and later ones can read.
    pub async fn raise_revision(&self) -> Result<(), ApiError> {
        self.commit(Batch::of(RegionChange::RevisionRaised { revision: sandfleet_events::REVISION })).await
    }

    /// `heard_at` is when NATS received the heartbeat.
    pub async fn heartbeat(&self, heartbeat: Heartbeat, encoding: Encoding, heard_at: Timestamp) {
        let worker = heartbeat.worker.clone();
        self.signal(worker, Signal::Heartbeat { heartbeat: Box::new(heartbeat), encoding, heard_at }).await;
    }

    pub async fn reports(&self, worker: WorkerId, reports: Reports) {
        self.signal(worker, Signal::Reports(reports)).await;
    }

    /// Returns once the rise, if it is one, is committed.
    pub async fn bump_epoch(&self, bump: EpochBump) -> Result<(), ApiError> {
        let (reply, answer) = Reply::new(self.caller.clone(), admit(&self.lanes.internal).await);
        self.signal(bump.worker.clone(), Signal::EpochBump { bump, reply }).await;
        answer.await.map_err(stepped_down)?
    }

    /// Proves that this server still leads. An idle leader has no other way to learn that it does not.
    /// Once called, it must be called each second: a longer gap counts as an outage.
    pub async fn confirm_leadership(&self) -> Result<(), ApiError> {
        self.commit(Batch::default()).await?;
        self.lanes.journal.do_send(Confirmed);
        Ok(())
    }

    async fn commit(&self, batch: Batch) -> Result<(), ApiError> {
        self.commit_with(admit(&self.lanes.internal).await, batch).await
    }

    async fn commit_with(&self, pass: OwnedSemaphorePermit, mut batch: Batch) -> Result<(), ApiError> {
        let (reply, answer) = Reply::new(self.caller.clone(), pass);
        batch.reply(reply, Ok(()));
        self.lanes.journal.do_send(Submit(batch));
        answer.await.map_err(stepped_down)?
    }

    async fn signal(&self, worker: WorkerId, signal: Signal) {
        let pass = admit(&self.lanes.signals).await;
        self.tell_region(RegionCommand::Signal { worker, signal, pass });
    }

    fn tell_region(&self, command: RegionCommand) {
        self.lanes.region.do_send(Mail(command));
    }

    fn party_in(&self, tenant: &TenantId) -> Party {
        if self.caller.is_admin { Party::Admins(tenant.clone()) } else { Party::Tenant(tenant.clone()) }
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> RegionCommand) -> Result<T, ApiError> {
        let party =
            self.caller.token.clone().map_or_else(|| Party::Admins(TenantId::default()), Party::Token);
        self.ask_in(&self.lanes.controls, party, 1, command).await
    }

    async fn ask_in<T>(
        &self,
        lane: &Lane,
        party: Party,
        weight: u32,
        command: impl FnOnce(Reply<T>) -> RegionCommand,
    ) -> Result<T, ApiError> {
        let _share = lane.shares.try_take(&party, weight as usize).ok_or_else(|| {
            ApiError::overloaded(format!(
                "{party} has too many {} under way: try again in a moment",
                lane.name
            ))
        })?;
        let (reply, answer) = Reply::new(self.caller.clone(), lane.handed_over.acquire(&party, weight).await);
        self.tell_region(command(reply));
        answer.await.map_err(stepped_down)?
    }
}

async fn admit(lane: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    Arc::clone(lane).acquire_owned().await.expect("a lane is never closed")
}

fn stepped_down(_: oneshot::error::RecvError) -> ApiError {
    ApiError::no_leader(
        "the server could not write to the log, and stepped down. \
         The request may or may not have taken effect: send it again, with the same id",
    )
}
