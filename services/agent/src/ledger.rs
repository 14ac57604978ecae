//! What one worker holds, and what each order means for it. Orders may come twice, late or never.

mod recall;
mod revocations;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use sandfleet_events::agent::{
    Cause, LEASE_GRACE, Report, ReportedState, Roster, RosterEntry, Target, roster_digest,
};
use sandfleet_events::{Epoch, LogId, Resources, SandboxId, SandboxUid, Timestamp, Uid};
use tokio::sync::watch;

use crate::lease::{Lease, LeaseClock};
use crate::runtime::Allocation;
use crate::status::{DesiredState, StatusUpdate};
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
    /// Earlier runs of the agent tried to start these.
    pub attempted: HashSet<SandboxUid>,
    /// Not sent yet.
    pub reports: Vec<Report>,
}

struct Held {
    allocation: Allocation,
    /// The version of the latest order.
    version: u64,
    /// None while the sandbox starts.
    in_force: Option<Lease>,
    desired: watch::Sender<DesiredState>,
    /// Whether the sandbox is stopped with no order, so that its report must say why.
    is_evicted: bool,
    limit_message: Option<String>,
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
        report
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
            attempted: HashSet::new(),
            reports: Vec::new(),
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

    pub fn hold(&mut self, allocation: Allocation, lease: Lease) -> watch::Receiver<DesiredState> {
        let (desired, changes) = watch::channel(DesiredState::Run(lease));
        self.held.insert(
            allocation.uid,
            Held {
                allocation,
                version: lease.version,
                in_force: None,
                desired,
                is_evicted: false,
                limit_message: None,
            },
        );
        changes
    }

    /// Whether this `start` is new. A repeat is answered here. One that is past its deadline is not, since the
    /// server either renews it or stops it.
    pub fn should_start(&mut self, target: &Target) -> bool {
        let uid = &SandboxUid::from(target.uid);
        if self.held.contains_key(uid) || self.gone.contains_key(uid) || self.attempted.contains(uid) {
            self.renew(target);
            return false;
        }
        self.clock.now() < target.deadline + LEASE_GRACE && target.epoch >= self.epoch
    }

    /// Also for `resume`.
    pub fn renew(&mut self, target: &Target) {
        self.set_lease(target, false);
    }

    pub fn pause(&mut self, target: &Target) {
        self.set_lease(target, true);
    }

    fn set_lease(&mut self, target: &Target, is_paused: bool) {
        let Some(held) = self.held.get_mut(&target.uid.into()) else {
            return self.answer_as_gone(target, Some(Cause::Vanished));
        };
        let lease = self.clock.lease(target, held.allocation.on_deadline, is_paused);
        match held.in_force {
            _ if held.is_stopping() => {}
            Some(in_force) if in_force.version >= lease.version => self.reports.push(held.report()),
            _ if lease.version >= held.version => {
                held.version = lease.version;
                held.desired.send_replace(DesiredState::Run(lease));
            }
            _ => {}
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

    pub fn apply(&mut self, uid: SandboxUid, update: StatusUpdate) {
        let Some(held) = self.held.get_mut(&uid) else { return };
        let ended = |state| report(&held.allocation.id, uid, held.version, state);
        let mut last_report = match update {
            StatusUpdate::LeaseInForce(lease) => {
                held.in_force = Some(lease);
                return self.reports.push(held.report());
            }
            StatusUpdate::LimitReached(message) => {
                held.limit_message = message;
                return self.reports.push(held.report());
            }
            StatusUpdate::Starting => return self.reports.push(held.report()),
            StatusUpdate::Failed(message) => explained(ended(ReportedState::Failed), Some(message), None),
            StatusUpdate::Exited(_) if held.is_evicted => explained(
                ended(ReportedState::Exited),
                Some("its agent was stopped, and it outlasted --drain-on-stop".to_owned()),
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
    pub fn remember(&mut self, report: Report) {
        if self.gone_order.len() >= self.most_gone
            && let Some(oldest) = self.gone_order.pop_front()
        {
            self.gone.remove(&oldest);
        }
        self.gone_order.push_back(report.uid.into());
        self.gone.insert(report.uid.into(), report);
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
            if let DesiredState::Run(Lease { deadline, is_paused, .. }) = *desired.borrow() {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Exit;
    use sandfleet_events::{Fields, OnDeadline};

    const UID: SandboxUid = SandboxUid::new(7);
    const LOG: LogId = LogId::new(1);
    const OTHER_LOG: LogId = LogId::new(2);

    fn target(version: u64) -> Target {
        let deadline = Timestamp::from_millis(version * 100_000);
        Fields::<Target> { id: "a".parse().unwrap(), uid: UID.plain(), version, epoch: 1.into(), deadline }
            .into()
    }

    fn allocation() -> Allocation {
        Allocation {
            memory_max_mib: None,
            binding: 0,
            id: target(2).id,
            uid: UID,
            epoch: 1.into(),
            log: LOG,
            origin: None,
            size: Resources::MAX,
            on_deadline: OnDeadline::End,
        }
    }

    fn lease(version: u64) -> Lease {
        LeaseClock::default().lease(&target(version), OnDeadline::End, false)
    }

    fn empty() -> Ledger {
        Ledger { log: Some(LOG), ..Ledger::new(1.into(), 1) }
    }

    fn running() -> (Ledger, watch::Receiver<DesiredState>) {
        let mut ledger = empty();

        let desired = ledger.hold(allocation(), lease(2));
        ledger.apply(UID, StatusUpdate::LeaseInForce(lease(2)));
        ledger.reports.clear();
        (ledger, desired)
    }

    fn said(ledger: &mut Ledger) -> Vec<(ReportedState, u64, Option<i32>)> {
        ledger.reports.drain(..).map(|report| (report.state, report.version, report.exit_code)).collect()
    }

    #[test]
    fn a_repeated_start_runs_nothing_and_is_answered_again() {
        let (mut ledger, _) = running();
        assert!(!ledger.should_start(&target(2)));
        assert_eq!(said(&mut ledger), [(ReportedState::Running, 2, None)]);
        ledger.apply(UID, StatusUpdate::Exited(Box::new(Exit { exit_code: Some(3), ..Exit::default() })));
        assert!(!ledger.should_start(&target(2)));
        assert_eq!(said(&mut ledger), [(ReportedState::Exited, 2, Some(3)); 2]);
    }

    #[test]
    fn a_start_that_an_earlier_run_tried_runs_nothing() {
        let mut ledger = Ledger { attempted: [UID].into(), ..empty() };
        assert!(!ledger.should_start(&target(2)));
        assert_eq!(ledger.reports[0].cause, Some(Cause::Vanished));
    }

    #[test]
    fn a_start_that_is_overtaken_late_or_from_an_earlier_epoch_runs_nothing() {
        assert!(empty().should_start(&target(2)));
        let mut stopped = empty();
        stopped.stop(&target(3));
        assert!(!stopped.should_start(&target(2)));
        let mut late = empty();
        let orders =
            serde_json::json!({"instance": "a", "log": LOG, "sent_at": Timestamp::MAX, "orders": []});
        late.clock.set(&serde_json::from_value(orders).unwrap(), Default::default(), Timestamp::default);
        assert!(!late.should_start(&target(2)));
        assert!(!Ledger::new(2.into(), 1).should_start(&target(2)));
    }

    #[test]
    fn it_never_goes_back_to_a_lower_version_or_from_a_stop() {
        let (mut ledger, desired) = running();
        ledger.renew(&target(5));
        ledger.renew(&target(4));
        ledger.stop(&target(3));
        assert_eq!(*desired.borrow(), DesiredState::Run(lease(5)));
        assert_eq!(said(&mut ledger), [], "a renewal is confirmed only once it is in force");
        ledger.stop(&target(6));
        ledger.renew(&target(7));
        assert_eq!(*desired.borrow(), DesiredState::Stop);
    }

    #[test]
    fn another_log_stops_nothing_and_is_not_offered_the_room() {
        let (mut ledger, desired) = running();
        ledger.log = Some(OTHER_LOG);
        ledger.stop(&target(9));
        ledger.enter(5.into());
        assert_ne!(*desired.borrow(), DesiredState::Stop);
        assert_eq!((ledger.roster(Uid(0), &[]).sandboxes, ledger.foreign_load()), (vec![], Resources::MAX));
    }

    #[test]
    fn a_roster_brings_an_exit_whose_report_was_lost() {
        let (mut ledger, _) = running();
        ledger.apply(UID, StatusUpdate::Exited(Box::new(Exit { exit_code: Some(3), ..Exit::default() })));
        ledger.reports.clear();
        let roster = ledger.roster(Uid(0), &[UID.plain()]);
        assert_eq!((roster.sandboxes, roster.ended), (vec![], vec![UID.plain()]));
        assert_eq!(said(&mut ledger), [(ReportedState::Exited, 2, Some(3))]);
    }

    #[test]
    fn orders_of_a_replaced_leader_are_late_unless_they_are_of_another_log_or_its_clock_was_ahead() {
        let (mut ledger, at) = (Ledger::new(1.into(), 1), Timestamp::from_millis);
        let heard = [(LOG, 20), (LOG, 10), (LOG, 20), (OTHER_LOG, 5), (OTHER_LOG, 900), (OTHER_LOG, 30)];
        assert_eq!(
            heard.map(|(log, elected)| ledger.follows(log, at(elected), at(100))),
            [true, false, true, true, true, true]
        );
    }
}
