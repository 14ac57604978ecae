//! What one worker holds, and what each order means for it. Orders may come twice, late or never.

mod recall;
mod revocations;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use sandfleet_events::agent::{
    Cause, LEASE_GRACE, Report, ReportedState, RestoreOrder, Roster, RosterEntry, SaveOrder, SaveOutcome,
    Target, roster_digest,
};
use sandfleet_events::agent::{EgressOrder, EgressReport};
use sandfleet_events::{Epoch, LogId, PartId, Resources, SandboxId, SandboxUid, Saves, Timestamp, Uid};
use tokio::sync::watch;

use crate::lease::{Lease, LeaseClock};
use crate::runtime::Allocation;
use crate::status::{Attempt, DesiredEgress, DesiredState, EgressOrders, StatusUpdate};
use revocations::Revocations;

/// Ended sandboxes are remembered, so that a repeated `start` runs nothing and a lost exit is told again.
const REMEMBERED_PER_SLOT: usize = 4;

pub(crate) struct Ledger {
    pub epoch: Epoch,
    /// The log of the latest orders. Sandboxes of another are left to finish their leases.
    pub log: Option<LogId>,
    /// The sandboxes of these logs count as those of `log`.
    pub merged_logs: Vec<LogId>,
    pub revocations: Revocations,
    /// When the leader that sent the latest orders was elected.
    elected_at: Timestamp,
    pub clock: LeaseClock,
    /// In order, so that a seeded run repeats exactly.
    held: BTreeMap<SandboxUid, Held>,
    gone: HashMap<SandboxUid, Report>,
    gone_order: VecDeque<SandboxUid>,
    most_gone: usize,
    /// Earlier runs of the agent tried to start these, each with its latest binding.
    attempted: HashMap<SandboxUid, u64>,
    /// Not sent yet.
    pub reports: Vec<Report>,
    /// Likewise.
    pub egress_reports: Vec<EgressReport>,
}

struct Held {
    allocation: Allocation,
    /// The version of the latest order.
    version: u64,
    /// None while the sandbox starts.
    in_force: Option<Lease>,
    desired: watch::Sender<DesiredState>,
    egress: watch::Sender<Option<DesiredEgress>>,
    /// Whether the sandbox is stopped with no order, so that its report must say why.
    is_evicted: bool,
    limit_message: Option<String>,
    saves: Option<Saves>,
    /// How the save of the latest order has ended.
    outcome: Option<Box<SaveOutcome>>,
}

/// The way to a sandbox's task.
pub(crate) struct Hold {
    pub desired: watch::Receiver<DesiredState>,
    pub egress: EgressOrders,
    /// Closes once the same sandbox's copy of an earlier binding has been removed.
    pub earlier: Option<watch::Sender<DesiredState>>,
}

/// What an order with a lease asks for.
enum Wanted {
    Running,
    Paused,
    /// Frozen, until another order comes.
    Restored,
    Saved(Arc<SaveOrder>),
}

impl Wanted {
    fn after(order: &RestoreOrder) -> Self {
        if order.is_copy { Self::Running } else { Self::Restored }
    }
}

fn id_of(outcome: &SaveOutcome) -> PartId {
    match outcome {
        SaveOutcome::Stored(checkpoint) => checkpoint.id,
        SaveOutcome::Failed { id, .. } => *id,
    }
}

impl Held {
    fn report(&self) -> Report {
        let (version, state) = match self.in_force {
            None => (self.version, ReportedState::Starting),
            Some(Lease { version, is_paused: true, .. }) => (version, ReportedState::Paused),
            Some(Lease { version, .. }) => (version, ReportedState::Running),
        };
        let mut report = report(&self.allocation.id, self.allocation.uid, version, state);
        report.strain.clone_from(&self.limit_message);
        report.saves = self.saves;
        report.save.clone_from(&self.outcome);
        report
    }

    fn save_id(&self) -> Option<PartId> {
        self.desired.borrow().save().map(|order| order.id)
    }

    fn is_stopping(&self) -> bool {
        *self.desired.borrow() == DesiredState::Stop
    }

    /// The server expects an evicted sandbox until its report, and would take a gap for a vanishing.
    fn is_on_roster(&self) -> bool {
        self.is_evicted || !self.is_stopping()
    }
}

fn report(id: &SandboxId, uid: SandboxUid, version: u64, state: ReportedState) -> Report {
    Report::new(id.clone(), uid.plain(), version, state)
}

impl Ledger {
    pub fn new(epoch: Epoch, slots: u32) -> Self {
        let most_gone = (slots as usize).max(64) * REMEMBERED_PER_SLOT;
        Self {
            epoch,
            log: None,
            merged_logs: Vec::new(),
            revocations: Revocations::default(),
            elected_at: Timestamp::MIN,
            clock: LeaseClock::default(),
            held: BTreeMap::new(),
            gone: HashMap::new(),
            gone_order: VecDeque::new(),
            most_gone,
            attempted: HashMap::new(),
            reports: Vec::new(),
            egress_reports: Vec::new(),
        }
    }

    /// False if the orders are from a leader that has since been replaced. A time in the future is not
    /// remembered, so that one wrong clock cannot shut out the next leader.
    pub fn follows(&mut self, log: LogId, elected_at: Timestamp, now: Timestamp) -> bool {
        let is_late = self.log == Some(log) && elected_at < self.elected_at;
        if !is_late {
            self.log = Some(log);
            self.elected_at = if elected_at <= now { elected_at } else { Timestamp::MIN };
        }
        !is_late
    }

    pub fn count(&self) -> u32 {
        self.held.len().try_into().unwrap_or(u32::MAX)
    }

    pub fn note_earlier_attempt(&mut self, Attempt { uid, binding }: Attempt) {
        let latest = self.attempted.entry(uid).or_default();
        *latest = binding.max(*latest);
    }

    /// Call it after [`Self::note_earlier_attempt`]. An exit says nothing of a copy that was restored later.
    pub fn note_earlier_exit(&mut self, exit: &Report) {
        if self.attempted.get(&exit.uid.into()).is_none_or(|&binding| binding <= exit.version) {
            self.remember(exit.clone());
        }
    }

    /// A copy of an earlier binding is stopped, and nothing more is reported of it.
    pub fn hold(&mut self, allocation: Allocation, lease: Lease) -> Hold {
        let (desired, changes) = watch::channel(DesiredState::Run(lease));
        let (egress, egress_orders) = watch::channel(None);
        let uid = allocation.uid;
        let held = Held {
            egress,
            allocation,
            version: lease.version,
            in_force: None,
            desired,
            is_evicted: false,
            limit_message: None,
            saves: None,
            outcome: None,
        };
        self.forget_end(uid);
        let earlier = self.held.insert(uid, held).map(|earlier| earlier.desired);
        if let Some(earlier) = &earlier {
            earlier.send_replace(DesiredState::Stop);
        }
        Hold { desired: changes, egress: egress_orders, earlier }
    }

    /// The sandbox's task answers, once it runs. One that is not held here gets no answer.
    pub fn set_egress(&mut self, uid: SandboxUid, order: Arc<EgressOrder>) {
        let Some(held) = self.held.get(&uid).filter(|held| self.is_own(held)) else { return };
        held.egress.send_modify(|desired| {
            let asked = order.policy.stamp;
            let later = desired.take().map(|known| known.order).filter(|known| known.policy.stamp > asked);
            *desired = Some(DesiredEgress { order: later.unwrap_or(order), asked });
        });
    }

    /// Whether this `start` is new. A repeat is answered here.
    pub fn should_start(&mut self, target: &Target) -> bool {
        let uid = &SandboxUid::from(target.uid);
        if self.held.contains_key(uid) || self.gone.contains_key(uid) || self.attempted.contains_key(uid) {
            self.renew(target);
            return false;
        }
        self.is_in_time(target)
    }

    /// Likewise for a `restore`, to which all that is known of earlier bindings is void.
    pub fn should_restore(&mut self, target: &Target, order: &RestoreOrder) -> bool {
        let uid = SandboxUid::from(target.uid);
        let is_repeat = match self.held.get(&uid) {
            // A `stop` may have overtaken this order, and have met an earlier copy.
            Some(held) if held.is_stopping() => held.version >= order.binding,
            Some(held) => held.allocation.binding >= order.binding,
            None => {
                if self.gone.get(&uid).is_some_and(|end| end.version < order.binding) {
                    self.forget_end(uid);
                }
                self.gone.contains_key(&uid)
                    || self.attempted.get(&uid).is_some_and(|&binding| binding >= order.binding)
            }
        };
        if is_repeat {
            self.set_lease(target, Wanted::after(order));
        }
        !is_repeat && self.is_in_time(target)
    }

    /// An order that is past its deadline gets no answer, since the server either renews it or stops it.
    fn is_in_time(&self, target: &Target) -> bool {
        self.clock.now() < target.deadline + LEASE_GRACE && target.epoch >= self.epoch
    }

    /// The first lease of a sandbox.
    pub fn first_lease(
        &self,
        target: &Target,
        allocation: &Allocation,
        restore: Option<&RestoreOrder>,
    ) -> Lease {
        self.lease(target, allocation, &restore.map_or(Wanted::Running, Wanted::after))
    }

    fn lease(&self, target: &Target, allocation: &Allocation, wanted: &Wanted) -> Lease {
        let lease = |is_paused| self.clock.lease(target, allocation.on_deadline, is_paused);
        // The deadline of a move or a restore is that of a running sandbox, which is kept accordingly.
        let frozen = Lease { is_paused: true, ..lease(false) };
        match wanted {
            Wanted::Running => lease(false),
            Wanted::Restored => frozen,
            Wanted::Saved(order) if order.is_move => frozen,
            Wanted::Paused | Wanted::Saved(_) => lease(true),
        }
    }

    /// Also for `resume`.
    pub fn renew(&mut self, target: &Target) {
        self.set_lease(target, Wanted::Running);
    }

    pub fn pause(&mut self, target: &Target) {
        self.set_lease(target, Wanted::Paused);
    }

    pub fn save(&mut self, target: &Target, order: Arc<SaveOrder>) {
        self.set_lease(target, Wanted::Saved(order));
    }

    fn set_lease(&mut self, target: &Target, wanted: Wanted) {
        let uid = SandboxUid::from(target.uid);
        let Some(lease) = self.held.get(&uid).map(|held| self.lease(target, &held.allocation, &wanted))
        else {
            return self.answer_as_gone(target, Some(Cause::Vanished));
        };
        let Some(held) = self.held.get_mut(&uid).filter(|held| !held.is_stopping()) else { return };
        let desired = match wanted {
            Wanted::Saved(order) => DesiredState::Save(lease, order),
            Wanted::Running | Wanted::Paused | Wanted::Restored => DesiredState::Run(lease),
        };
        let (save, open_save) = (desired.save().map(|order| order.id), held.save_id());
        let is_in_force = held.in_force.is_some_and(|in_force| in_force.version >= lease.version);
        // After the agent's restart the lease of a save is in force, and the save itself is yet to begin again.
        let is_wanted = lease.version > held.version
            || (lease.version == held.version && open_save.is_none() && (save.is_some() || !is_in_force));
        if is_wanted {
            held.outcome.take_if(|outcome| Some(id_of(outcome)) != save);
            held.version = lease.version;
            held.desired.send_replace(desired);
        } else if let DesiredState::Save(_, order) = desired {
            held.desired.send_if_modified(|known| known.hurry(order));
        }
        if is_in_force {
            self.reports.push(held.report());
        }
    }

    pub fn stop(&mut self, target: &Target) {
        let is_own = self.held.get(&target.uid.into()).is_some_and(|held| self.is_own(held));
        match self.held.get_mut(&target.uid.into()) {
            None => self.answer_as_gone(target, None),
            Some(held) if target.version >= held.version && is_own => {
                held.version = target.version;
                held.desired.send_replace(DesiredState::Stop);
            }
            Some(_) => {}
        }
    }

    /// Stops the sandboxes of earlier epochs.
    pub fn enter(&mut self, epoch: Epoch) {
        self.epoch = epoch;
        for held in self.own().filter(|held| held.allocation.epoch < epoch) {
            held.desired.send_replace(DesiredState::Stop);
        }
    }

    /// Stops every sandbox, at the end of a drain.
    pub fn evict(&mut self) {
        for held in self.held.values_mut().filter(|held| !held.is_stopping()) {
            held.is_evicted = true;
            held.desired.send_replace(DesiredState::Stop);
        }
    }

    pub fn apply(&mut self, attempt: Attempt, update: StatusUpdate) {
        let uid = attempt.uid;
        let Some(held) = self.held.get_mut(&uid).filter(|held| held.allocation.binding == attempt.binding)
        else {
            return;
        };
        let ended = |state| report(&held.allocation.id, uid, held.version, state);
        let mut last_report = match update {
            StatusUpdate::LeaseInForce(lease, saves) => {
                held.in_force = Some(lease);
                held.saves = saves;
                return self.reports.push(held.report());
            }
            StatusUpdate::LimitReached(message) => {
                held.limit_message = message;
                return self.reports.push(held.report());
            }
            StatusUpdate::Idle => {
                let mut report = held.report();
                report.is_idle = true;
                return self.reports.push(report);
            }
            StatusUpdate::SaveEnded(outcome) => {
                if held.save_id() == Some(id_of(&outcome)) {
                    held.outcome = Some(outcome);
                    self.reports.push(held.report());
                }
                return;
            }
            StatusUpdate::EgressInForce(report) => return self.egress_reports.push(report),
            StatusUpdate::Starting => return self.reports.push(held.report()),
            StatusUpdate::Failed(message) => explained(ended(ReportedState::Failed), Some(message), None),
            // Its checkpoint still stands, so it may be tried elsewhere.
            StatusUpdate::Exited(exit) if exit.never_ran => {
                let why = exit.message.map(|message| format!(": {message}")).unwrap_or_default();
                explained(
                    ended(ReportedState::Failed),
                    Some(format!("it ended before it was resumed{why}")),
                    None,
                )
            }
            StatusUpdate::Exited(_) if held.is_evicted => explained(
                ended(ReportedState::Exited),
                Some("it outlasted its agent's --drain-on-stop, or a spot notice".to_owned()),
                Some(Cause::Vanished),
            ),
            StatusUpdate::Exited(_) if held.is_stopping() => ended(ReportedState::Exited),
            StatusUpdate::Exited(exit) => {
                let mut report = explained(ended(ReportedState::Exited), exit.message, exit.cause);
                report.exit_code = exit.exit_code;
                report
            }
        };
        self.held.remove(&uid);
        last_report.message = last_report.short_message();
        self.report_end(last_report);
    }

    fn answer_as_gone(&mut self, target: &Target, cause: Option<Cause>) {
        match self.gone.get_mut(&target.uid.into()) {
            Some(report) => {
                report.version = report.version.max(target.version);
                self.reports.push(report.clone());
            }
            None => self.report_end(explained(
                report(&target.id, target.uid.into(), target.version, ReportedState::Exited),
                None,
                cause,
            )),
        }
    }

    fn report_end(&mut self, report: Report) {
        self.reports.push(report.clone());
        self.remember(report);
    }

    /// Keeps an end, to be told again when the server asks.
    fn remember(&mut self, report: Report) {
        self.forget_end(report.uid.into());
        if self.gone_order.len() >= self.most_gone
            && let Some(oldest) = self.gone_order.pop_front()
        {
            self.gone.remove(&oldest);
        }
        self.gone_order.push_back(report.uid.into());
        self.gone.insert(report.uid.into(), report);
    }

    fn forget_end(&mut self, uid: SandboxUid) {
        if self.gone.remove(&uid).is_some() {
            self.gone_order.retain(|&other| other != uid);
        }
    }

    fn own(&self) -> impl Iterator<Item = &Held> {
        self.held.values().filter(|held| self.is_own(held))
    }

    fn is_own(&self, held: &Held) -> bool {
        self.log.is_none_or(|log| log == held.allocation.log)
            || self.merged_logs.contains(&held.allocation.log)
    }

    /// The room taken by sandboxes that are not on their way out.
    pub fn load(&self) -> Resources {
        let staying = self.held.values().filter(|held| !held.is_stopping());
        staying.fold(Resources::default(), |sum, held| sum + held.allocation.size)
    }

    pub fn is_starting(&self, uid: SandboxUid) -> bool {
        self.held.get(&uid).is_some_and(|held| held.in_force.is_none())
    }

    /// The room taken by sandboxes that the present log knows nothing of.
    pub fn foreign_load(&self) -> Resources {
        let foreign = self.held.values().filter(|held| !self.is_own(held));
        foreign.fold(Resources::default(), |sum, held| sum + held.allocation.size)
    }

    pub fn digest(&self) -> Uid {
        roster_digest(
            self.own()
                .filter(|held| held.is_on_roster())
                .filter_map(|held| Some((held.allocation.uid.plain(), held.in_force?.version))),
        )
    }

    /// Also reports again how any of `expected` ended.
    pub fn roster(&mut self, nonce: Uid, expected: &[Uid]) -> Roster {
        self.reports.extend(expected.iter().filter_map(|&uid| self.gone.get(&uid.into())).cloned());
        let listed = self.own().filter(|held| held.is_on_roster());
        let entry = |Held { allocation, version, desired, .. }: &Held| {
            let mut entry = RosterEntry::new(allocation.id.clone(), allocation.uid.plain(), *version);
            entry.size = Some(allocation.size);
            if let Some(Lease { deadline, is_paused, .. }) = desired.borrow().lease() {
                entry.deadline = Some(deadline);
                entry.is_paused = is_paused;
            }
            entry
        };
        let mut roster = Roster::new(nonce, listed.map(entry).collect());
        roster.ended = expected.iter().copied().filter(|&uid| self.gone.contains_key(&uid.into())).collect();
        roster
    }
}

fn explained(mut report: Report, message: Option<String>, cause: Option<Cause>) -> Report {
    report.message = message;
    report.cause = cause;
    report
}
