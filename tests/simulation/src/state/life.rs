//! What the log has said of one sandbox, and what its hosts have really done with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandfleet_events::{
    Checkpoint, Epoch, PartId, Reason, Resources, Resumption, SandboxChange, SandboxEvent, SandboxKey,
    SandboxSpec, SandboxState, Timestamp, WorkerId,
};
use sandfleet_model::SandboxRecord;

pub struct Life {
    pub key: SandboxKey,
    /// The number that its client gave the claim, which a repeat has too.
    pub claim: Option<String>,
    /// The token that claimed it.
    pub owner: Option<String>,
    pub size: Resources,
    pub has_env: bool,
    pub version: u64,
    /// The highest version that a client was told of.
    pub acknowledged: u64,
    /// None unless it is bound now.
    pub worker: Option<WorkerId>,
    pub epoch: Epoch,
    /// The version of its latest `SandboxBound` with a restore, or else 0.
    pub binding: u64,
    /// Every deadline that it has had as far as this log knows, by version.
    pub leases: BTreeMap<u64, Timestamp>,
    /// The same of all logs.
    pub granted: BTreeSet<(u64, Timestamp)>,
    /// The true time of its latest event.
    pub changed_at: Timestamp,
    pub is_of_lost_log: bool,
    /// This log knows nothing of it, or only that it is over.
    pub is_forgotten: bool,
    pub has_ever_ended: bool,
    /// The versions at which it has left a worker and lived on, in any log.
    pub left_at: BTreeSet<u64>,
    /// The version of its binding, or the latest that its agent has confirmed.
    pub in_force: u64,
    pub ended_at: Option<Timestamp>,
    pub holds_its_id: bool,
    pub saving: Saving,
    /// The host that started it.
    pub ran_on: Option<usize>,
    /// The age of its newest state.
    pub age: u64,
    /// The log that had it was lost, and it has not gone back to a backup's state since.
    pub may_go_back: bool,
    /// Where the lost log had it, until the present one has bound it anew.
    pub stranded_on: Option<WorkerId>,
}

/// Where a sandbox stands with its pause, its checkpoint and its way to another worker.
#[derive(Default)]
pub struct Saving {
    /// An order has frozen it, other than for a move.
    pub is_held_still: bool,
    pub checkpoint: Option<Arc<Checkpoint>>,
    /// The checkpoint is its own, and no order has thawed it since.
    pub is_saved: bool,
    pub open: Option<PartId>,
    /// From when it sets out for a worker until that has confirmed its thaw.
    pub journey: Option<Journey>,
    pub hibernates_until: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Journey {
    Resume,
    /// With the lease that it is to go on with.
    Move(Timestamp),
}

impl Saving {
    /// A restore is taken on trust.
    pub fn of(record: &SandboxRecord) -> Self {
        let journey = |resumption: &Resumption| match resumption.deadline.filter(|_| resumption.is_move) {
            Some(deadline) => Journey::Move(deadline),
            None => Journey::Resume,
        };
        let status = record.show().status;
        Self {
            is_held_still: status.state == SandboxState::Paused && status.worker.is_some(),
            checkpoint: record.last_checkpoint().cloned(),
            is_saved: record.checkpoint().is_some(),
            open: record.open_save().map(|save| save.id),
            journey: record.resumption().map(journey),
            hibernates_until: status.deadline.filter(|_| record.is_hibernated()),
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = PartId> {
        self.checkpoint.iter().flat_map(|checkpoint| &checkpoint.parts).map(|part| part.id)
    }
}

impl Life {
    pub fn claimed(key: SandboxKey, spec: &SandboxSpec) -> Self {
        Self {
            key,
            claim: spec.labels.get("claim").map(str::to_owned),
            owner: spec.labels.get("owner").map(str::to_owned),
            size: spec.size(),
            has_env: !spec.env.is_empty(),
            version: 0,
            acknowledged: 0,
            worker: None,
            epoch: Epoch::default(),
            binding: 0,
            leases: BTreeMap::new(),
            granted: BTreeSet::new(),
            changed_at: Timestamp::MIN,
            is_of_lost_log: false,
            is_forgotten: false,
            has_ever_ended: false,
            left_at: BTreeSet::new(),
            in_force: 0,
            ended_at: None,
            holds_its_id: true,
            saving: Saving::default(),
            ran_on: None,
            age: 0,
            may_go_back: false,
            stranded_on: None,
        }
    }

    pub fn lose_the_log(&mut self) {
        self.is_of_lost_log = true;
        self.is_forgotten = true;
        self.may_go_back = true;
        self.holds_its_id = false;
        self.stranded_on = self.worker.take();
        self.binding = 0;
        self.acknowledged = 0;
        self.saving = Saving::default();
    }

    /// A restore or an adoption has brought it into this log.
    pub fn begin_again(&mut self, version: u64) {
        self.version = version;
        self.is_forgotten = false;
        self.ended_at = None;
        self.acknowledged = 0;
        self.in_force = 0;
        self.leases.clear();
    }

    /// The earliest end that its agent may rightly go by.
    pub fn earliest_deadline(&self) -> Timestamp {
        self.leases.range(self.in_force..).map(|(_, &deadline)| deadline).min().unwrap_or(Timestamp::MIN)
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.leases.values().last().copied().filter(|_| self.worker.is_some())
    }

    /// The lease that a moving sandbox has while no agent holds it to one.
    pub fn deadline_on_the_way(&self) -> Option<Timestamp> {
        match self.saving.journey? {
            Journey::Move(deadline) => Some(deadline),
            Journey::Resume => None,
        }
    }

    pub fn apply(&mut self, event: &SandboxEvent, now: Timestamp) {
        self.version = event.version;
        self.changed_at = now;
        let lease = self.follow(event);
        self.leases.extend(lease.map(|deadline| (event.version, deadline)));
        self.granted.extend(lease.map(|deadline| (event.version, deadline)));
    }

    /// Gives the deadline that an order of the event's version has.
    fn follow(&mut self, event: &SandboxEvent) -> Option<Timestamp> {
        let (present, saving) = (self.deadline(), &mut self.saving);
        match event.change {
            SandboxChange::Claimed { ref checkpoint, .. } => {
                *saving = Saving { checkpoint: checkpoint.clone(), ..Saving::default() };
                self.key = event.key();
                self.begin_again(event.version);
                None
            }
            SandboxChange::Bound { epoch, deadline, is_restore, .. } => {
                saving.is_held_still = is_restore;
                saving.hibernates_until = None;
                self.worker.clone_from(&event.worker);
                self.epoch = epoch;
                self.binding = if is_restore { event.version } else { 0 };
                self.in_force = event.version;
                self.stranded_on.take_if(|worker| is_restore || Some(&*worker) == event.worker.as_ref());
                Some(deadline)
            }
            SandboxChange::Started { confirmed, deadline, .. } => {
                self.in_force = confirmed;
                deadline
            }
            SandboxChange::Delayed { deadline } => Some(deadline),
            SandboxChange::Renewed { deadline } => {
                if let Some(Journey::Move(promised)) = &mut saving.journey {
                    *promised = deadline;
                }
                present.filter(|_| !saving.is_held_still).map(|_| deadline)
            }
            SandboxChange::Paused { deadline, .. } => {
                saving.open.take_if(|_| !saving.is_held_still);
                saving.is_held_still = true;
                Some(deadline)
            }
            SandboxChange::Resumed { deadline } => {
                saving.is_held_still = false;
                saving.is_saved = false;
                saving.open = None;
                Some(deadline)
            }
            SandboxChange::LeaseAdopted { deadline, is_paused } => {
                *saving = Saving { is_held_still: is_paused, ..Saving::default() };
                Some(deadline)
            }
            SandboxChange::LeaseConfirmed { confirmed, .. } => {
                if let Some(Journey::Move(_)) = saving.journey.take() {
                    saving.checkpoint = None;
                }
                self.in_force = confirmed;
                None
            }
            SandboxChange::SaveStarted { ref save } => {
                saving.open = Some(save.id);
                present
            }
            SandboxChange::Saved { ref checkpoint } => {
                saving.open = None;
                saving.checkpoint = Some(Arc::clone(checkpoint));
                saving.is_saved = true;
                None
            }
            SandboxChange::SaveFailed { .. } => {
                saving.open = None;
                present.filter(|_| !saving.is_held_still)
            }
            SandboxChange::Hibernated { deadline, .. } => {
                saving.hibernates_until = Some(deadline);
                saving.journey = None;
                saving.is_saved = true;
                self.leave_worker();
                None
            }
            SandboxChange::Departed { .. } => {
                saving.journey = present.map(Journey::Move);
                self.leave_worker();
                None
            }
            SandboxChange::Woken { .. } => {
                saving.hibernates_until = None;
                saving.journey.get_or_insert(Journey::Resume);
                None
            }
            SandboxChange::Requeued { .. } => {
                saving.is_saved = saving.journey.is_some();
                self.leave_worker();
                None
            }
            SandboxChange::Crashed(ref ending) | SandboxChange::Ended(ref ending) => {
                *saving = Saving::default();
                self.worker = None;
                self.ended_at = Some(ending.ended_at);
                self.holds_its_id = ending.reason != Reason::NoCapacity && !self.is_of_lost_log;
                self.has_ever_ended = true;
                None
            }
            SandboxChange::Waiting { .. }
            | SandboxChange::Strained { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {} => None,
        }
    }

    fn leave_worker(&mut self) {
        self.worker = None;
        self.saving.open = None;
        self.saving.is_held_still = false;
        self.left_at.insert(self.version);
    }
}
