//! The commands that each actor takes.

use std::sync::Arc;

use sandfleet_events::agent::{Report, RosterEntry};
use sandfleet_events::{
    Digest, GroupId, Move, NewWorker, PartId, Pin, Plan, PoolId, Reason, Resumption, SandboxEvent,
    SandboxKey, SandboxUid, TenantId, Timestamp, ValidClaim, WarmShare, WarmStock, Worker, WorkerId,
    WorkerUid,
};
use tokio::sync::OwnedSemaphorePermit;

use super::notices::{
    Adoption, Availability, Directive, Drain, Findings, Preemptor, Reservation, Retirement,
};
use super::requests::{Changes, Control, Operation, Reply, Reported, Request, Signal};
use crate::keys::ring::KeyChange;
use crate::records::sandbox::{Receipt, SandboxRecord};

pub enum RegionCommand {
    Claim {
        tenant: TenantId,
        claim: Box<ValidClaim>,
        reply: Reply<Receipt>,
    },
    /// For a sandbox's manifest.
    Manifest(Box<super::manifests::ManifestRequest>, Reply<Receipt>),
    /// From a Planner: the claim under this id is committed or refused.
    Settled(SandboxKey),
    Request(Request),
    Register {
        worker: NewWorker,
        reply: Reply<Worker>,
    },
    Operate {
        worker: WorkerId,
        operation: Operation,
        reply: Reply<Worker>,
    },
    Signal {
        worker: WorkerId,
        signal: Signal,
        pass: OwnedSemaphorePermit,
    },
    /// From a Worker: what its agent knows of the time before a restore.
    Found(Box<Findings>),
    /// From a Worker: it has recorded the adoption under this id, or gives a held claim back.
    Adopted {
        key: SandboxKey,
        unadopted: Option<Box<SandboxRecord>>,
    },
    /// From a Worker: tell it once this tenant's secrets are no longer these.
    WatchSecrets {
        worker: WorkerId,
        tenant: TenantId,
        seen: Option<crate::state::secrets::TenantSecrets>,
    },
    /// From a Worker: its record is gone.
    Deleted(WorkerId),
    /// From a Worker: it has recorded its tombstone.
    Tombstoned(WorkerId),
    /// From a Planner: tombstone this machine, unless its worker has registered since.
    RetireUnregistered {
        pool: PoolId,
        machine: WorkerId,
        reason: String,
    },
    Configure {
        pool: PoolId,
        changes: Changes,
        cas: Option<u64>,
        reply: Reply<()>,
    },
    Control(Box<Control>, Reply<()>),
    ChangeKeys(KeyChange, Reply<()>),
    /// Which of these parts may be deleted. `is_second_look` comes from the Region itself, after a commit.
    Collect {
        parts: Vec<PartId>,
        is_second_look: bool,
        reply: Reply<Vec<PartId>>,
    },
    /// From itself: revocations that an agent has proved are committed.
    TokensRevoked,
    /// From itself: the last control is committed.
    NextControl,
    /// From itself: a change to this pool's settings is committed.
    Configured(PoolId),
    Inventory {
        pool: PoolId,
        reported: Reported,
        reply: Reply<()>,
    },
    ShowPlan {
        pool: PoolId,
        reply: Reply<Arc<Plan>>,
    },
    Roll {
        pool: PoolId,
        reply: Reply<Arc<Plan>>,
    },
    /// From a Planner: after this many commands from the Region, it has no worker and no claim.
    Idle {
        pool: PoolId,
        commands: u64,
    },
}

pub enum PlannerCommand {
    /// From the Region: a `SandboxClaimed` to record, unless the claim would overfill the queue.
    /// `is_named` says that the Region keeps the id reserved until it hears the outcome.
    Claim {
        event: Box<SandboxEvent>,
        /// Is recorded just before it, if it is accepted.
        manifest: Vec<sandfleet_events::Event>,
        is_named: bool,
        /// With no room now, it goes on to another region.
        spills: bool,
        reply: Reply<Receipt>,
    },
    /// From the Region: a hibernated sandbox to resume, unless its tenant's quotas forbid it. Its id is reserved.
    Wake {
        sandbox: Box<SandboxRecord>,
        resumption: Resumption,
        reply: Reply<Receipt>,
    },
    Request(SandboxUid, Request),
    /// From a Worker that no longer has the claim.
    Missed(Request),
    /// From the Region: a pending claim that the last leader left.
    Recovered(Box<SandboxRecord>),
    /// From a Worker: a claim that it could not take or start.
    Returned(Box<SandboxRecord>),
    /// From a Worker: this claim's tenant has no room to store its own sandbox, which the claim has preempted.
    CannotPreempt(SandboxUid),
    /// After a restore, this sandbox was found running.
    Adopted(SandboxUid, Reservation),
    /// This sandbox has left its worker.
    Freed(SandboxUid),
    /// Whether this sandbox could now give up its room and lose nothing.
    Saved(SandboxUid, bool),
    /// This sandbox stays where it is, so it needs no room elsewhere.
    MoveEnded(SandboxUid),
    /// From a Worker: its agent has these images ready.
    Prefetched(WorkerUid, Vec<Digest>),
    Joined {
        uid: WorkerUid,
        availability: Availability,
        bound: Vec<(SandboxUid, Reservation)>,
    },
    Update(WorkerUid, Availability),
    Left(WorkerUid),
    /// This worker has been silent for long enough to be lost.
    LongSilent(WorkerUid),
    /// This sandbox's lease now ends at another time.
    Leased(SandboxUid, Timestamp),
    /// From the Region: the pool has settings that the Planner has not seen.
    Configured,
    /// From the Region: so has the scheduler.
    Rescheduled,
    /// From the Region: templates ask for other warm sandboxes than before.
    WarmWanted,
    /// From a Worker: the warm sandboxes that it now keeps.
    WarmShared(WorkerUid, Vec<WarmShare>),
    /// From a Worker: how many of those its agent has ready.
    WarmReady(WorkerUid, WarmStock),
    Inventory(Reported, Reply<()>),
    ShowPlan(Reply<Arc<Plan>>),
    Roll(Reply<Arc<Plan>>),
    /// From a Worker or the Region: it has made sure of this, so the machine may go.
    Retired(Retirement),
    /// The remote expander's answer.
    Advised(Result<Vec<GroupId>, String>),
}

pub enum WorkerCommand {
    /// From the Planner: take this claim, or hand it back.
    Bind(Box<SandboxRecord>),
    /// From the Planner: have these sandboxes leave and take this claim, or hand it back.
    Preempt {
        claim: Box<SandboxRecord>,
        victims: Vec<SandboxUid>,
        /// They only hibernate, and one that has been resumed meanwhile stays.
        are_saved: bool,
    },
    /// From the Planner: a claim waits for this saved sandbox's room.
    Hibernate(SandboxUid),
    /// From the Region, after a restore: another worker has a later copy of this sandbox.
    Superseded(SandboxUid),
    /// From the Planner: a sandbox with this image is about to move here.
    Prefetch(Pin),
    /// From the Planner, on its way to the Sandbox.
    Move(SandboxUid, Move, Option<Reply<Receipt>>),
    /// From a Sandbox: it cannot hibernate, or cannot move, as it was told to.
    Stays(SandboxUid),
    MoveRefused(SandboxUid),
    /// From a Sandbox: its preemption by `claim` is called off.
    Spared {
        victim: SandboxUid,
        claim: SandboxUid,
    },
    /// From the Planner, on its way to the Sandbox.
    Request(SandboxUid, Request),
    /// From the Planner: the silence is this worker's own, and not the network's.
    GiveUp,
    Direct(Directive),
    /// From the Planner: keep these warm sandboxes, and no others.
    KeepWarm(Vec<WarmShare>),
    /// From a Sandbox: what it has recorded, and its claim if that needs another worker.
    Changed {
        event: Box<SandboxEvent>,
        requeued: Option<Box<SandboxRecord>>,
    },
    /// From a Sandbox that no longer holds the claim.
    Missed(Request),
    /// From the Region: bind this spared sandbox, or stop it.
    Adopt(Box<Adoption>),
    Disown(RosterEntry),
    /// From the Region, which was asked to watch them.
    SecretsChanged(TenantId),
    Operate(Operation, Reply<Worker>),
    Signal(Signal, OwnedSemaphorePermit),
}

pub enum SandboxCommand {
    Request(Request),
    Report(Report),
    /// The sandbox's deadline has come.
    Due,
    /// The Worker can keep the sandbox no longer.
    Evict(Reason),
    /// The worker's drain has begun, changed or been called off.
    Drain(Option<Arc<Drain>>),
    /// If it loses nothing by that.
    Hibernate,
    Move(Move, Option<Reply<Receipt>>),
    /// The agent is in a new epoch, and never tried to start the sandbox.
    StartMissed,
    Preempt(Box<Preemptor>),
    /// After a restore, its agent has a later lease.
    Adopt(RosterEntry),
    /// Its agent enforces the lists that were set at this time.
    EgressInForce(Timestamp),
    /// After a restore, its agent has later lists.
    AdoptEgress(Box<sandfleet_events::agent::EgressPolicy>),
    /// The agent has reported since the restore, so the lease can be trusted.
    Verified,
}
