//! The door to the actors. Mailboxes have no limit of their own, so the work is bounded here.

use std::sync::Arc;

use actix::Addr;
use sandfleet_events::agent::{EpochBump, Heartbeat, Reports};
use sandfleet_events::{
    ApiError, Encoding, NewWorker, Plan, PoolId, RegionChange, SandboxId, SandboxKey, TenantId, Timestamp,
    TokenId, Uid, ValidClaim, Worker, WorkerId,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::Reported;
use crate::journal::{Batch, Confirmed, Journal, Reply};
use crate::region::{Changes, Control, RegionActor, RegionCommand};
use crate::sandbox::{Action, LeaseChange, Request};
use crate::worker::{Operation, Signal};

/// Requests that may be uncommitted at once. Past it, the answer is `overloaded`.
pub(crate) const MAX_REQUESTS: usize = 8192;
/// Agents' messages have a door of their own, so that a flood of claims cannot shut them out.
const MAX_SIGNALS: usize = 1024;

/// Says that a request about a sandbox is committed. The view has the sandbox itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Receipt {
    pub key: SandboxKey,
    pub uid: Uid,
    pub version: u64,
    /// False if the request was a repeat, and changed nothing.
    pub is_new: bool,
}

/// Whose request it is. The default is sandfleet's own.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub token: Option<TokenId>,
    /// It may claim while `reject_claims` is set.
    pub is_admin: bool,
}

/// Each call is handed over at once, and is carried out even if its future is dropped later.
#[derive(Clone)]
pub struct Fleet {
    door: Arc<Door>,
    caller: Caller,
}

struct Door {
    region: Addr<RegionActor>,
    journal: Addr<Journal>,
    requests: Arc<Semaphore>,
    signals: Arc<Semaphore>,
}

impl Fleet {
    pub(crate) fn new(region: Addr<RegionActor>, journal: Addr<Journal>) -> Self {
        let [requests, signals] = [MAX_REQUESTS, MAX_SIGNALS].map(|most| Arc::new(Semaphore::new(most)));
        Self { door: Arc::new(Door { region, journal, requests, signals }), caller: Caller::default() }
    }

    #[must_use]
    pub fn on_behalf_of(&self, caller: Caller) -> Self {
        Self { door: Arc::clone(&self.door), caller }
    }

    /// How many more requests the door would let in now.
    pub fn room(&self) -> usize {
        self.door.requests.available_permits()
    }

    /// The view has the result.
    pub async fn control(&self, control: Control) -> Result<(), ApiError> {
        self.ask(|reply| RegionCommand::Control(Box::new(control), reply)).await
    }

    pub async fn claim(&self, tenant: TenantId, claim: ValidClaim) -> Result<Receipt, ApiError> {
        self.ask(|reply| RegionCommand::Claim { tenant, claim: Box::new(claim), reply }).await
    }

    /// Takes a claim from the work queue. A refusal is logged, since there is nobody to answer.
    /// An error means that nothing is known to be committed, so the claim must be delivered again.
    pub async fn claim_or_record_refusal(
        &self,
        tenant: TenantId,
        sandbox: Option<SandboxId>,
        claim: Result<ValidClaim, ApiError>,
    ) -> Result<(), ApiError> {
        let error = match claim {
            Ok(claim) => {
                let (reply, answer) = Reply::new(self.caller.clone(), admit(&self.door.requests).await);
                self.door.region.do_send(RegionCommand::Claim {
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
        self.commit(Batch::of(RegionChange::ClaimRefused { tenant, sandbox, error })).await
    }

    pub async fn release(&self, key: SandboxKey) -> Result<Receipt, ApiError> {
        self.ask(|reply| RegionCommand::Request(Request { key, action: Action::Release, reply })).await
    }

    pub async fn change_lease(&self, key: SandboxKey, change: LeaseChange) -> Result<Receipt, ApiError> {
        let action = Action::Change { change, not_after: None };
        self.ask(|reply| RegionCommand::Request(Request { key, action, reply })).await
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
        let (reply, answer) = Reply::new(self.caller.clone(), admit(&self.door.signals).await);
        self.door.region.do_send(RegionCommand::Inventory { pool, reported, reply });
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
        let (reply, answer) = Reply::new(self.caller.clone(), admit(&self.door.requests).await);
        self.signal(bump.worker.clone(), Signal::EpochBump { bump, reply }).await;
        answer.await.map_err(stepped_down)?
    }

    /// Proves that this server still leads. An idle leader has no other way to learn that it does not.
    /// Once called, it must be called each second: a longer gap counts as an outage.
    pub async fn confirm_leadership(&self) -> Result<(), ApiError> {
        self.commit(Batch::default()).await?;
        self.door.journal.do_send(Confirmed);
        Ok(())
    }

    async fn commit(&self, mut batch: Batch) -> Result<(), ApiError> {
        let (reply, answer) = Reply::new(self.caller.clone(), admit(&self.door.requests).await);
        batch.reply(reply, Ok(()));
        self.door.journal.do_send(batch);
        answer.await.map_err(stepped_down)?
    }

    async fn signal(&self, worker: WorkerId, signal: Signal) {
        let pass = admit(&self.door.signals).await;
        self.door.region.do_send(RegionCommand::Signal { worker, signal, pass });
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> RegionCommand) -> Result<T, ApiError> {
        let pass = Arc::clone(&self.door.requests).try_acquire_owned().map_err(|_| {
            ApiError::overloaded(format!("{MAX_REQUESTS} requests are under way: try again in a moment"))
        })?;
        let (reply, answer) = Reply::new(self.caller.clone(), pass);
        self.door.region.do_send(command(reply));
        answer.await.map_err(stepped_down)?
    }
}

async fn admit(door: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    Arc::clone(door).acquire_owned().await.expect("the door is never closed")
}

fn stepped_down(_: oneshot::error::RecvError) -> ApiError {
    ApiError::no_leader(
        "the server could not write to the log, and stepped down. \
         The request may or may not have taken effect: send it again, with the same id",
    )
}
