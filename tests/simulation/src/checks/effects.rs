//! Checks of all that leaves a server or an executor: orders, replies, decisions and calls to the provider.

use sandfleet_events::agent::Order;
use sandfleet_events::executor::{Action, Decision};
use sandfleet_events::{Worker, WorkerId};
use sandfleet_model::Receipt;

use crate::state::history::target_of;
use crate::state::rules::Rule;
use crate::tally::Sight;
use crate::world::World;

impl World {
    pub fn check_order(&mut self, worker: &WorkerId, order: &Order) {
        let history = &self.history;
        let (career, life) = (
            history.workers.get(worker),
            target_of(order).and_then(|target| history.sandboxes.get(&target.uid)),
        );
        let is_logged = match (order, target_of(order)) {
            (Order::Stop(target), _) => {
                life.is_some_and(|life| life.has_ever_ended || life.left_at.contains(&target.version))
                    || history.strays.contains(&target.uid)
            }
            (_, Some(target)) => history.has_granted(target.uid, target.version, target.deadline),
            (Order::Epoch { epoch, .. }, _) => career.is_some_and(|career| *epoch <= career.highest_epoch),
            (Order::Warm { version, .. }, _) => {
                career.is_some_and(|career| *version <= career.highest_warm_version)
            }
            _ => career.is_some(),
        };
        self.require(
            is_logged,
            Rule::CommitFirst,
            format_args!("the log has no cause for {order:?} to {worker}"),
        );
    }

    pub fn count_claim(&mut self, receipt: &Receipt) {
        self.tally.count(if receipt.is_new { Sight::ClaimAcknowledged } else { Sight::ClaimRepeatAnswered });
    }

    pub fn check_receipt(&mut self, receipt: &Receipt) {
        let life = self.history.sandboxes.get_mut(&receipt.uid.plain());
        // The backup may have it as ended, at a version of its own.
        let life = life
            .filter(|life| life.key == receipt.key && receipt.version <= life.version || life.is_forgotten);
        let is_logged = life.map(|life| life.acknowledged = life.acknowledged.max(receipt.version)).is_some();
        self.require(is_logged, Rule::CommitFirst, format_args!("the log lacks what {receipt:?} says"));
    }

    pub fn check_shown(&mut self, worker: &Worker) {
        let career = self.history.workers.get(&worker.id);
        let present = self.disk.view.worker(&worker.id).ok().filter(|present| present.uid == worker.uid);
        let is_logged = career.is_some_and(|career| career.records.contains(&worker.uid))
            && present.is_none_or(|present| worker.version <= present.version);
        self.require(
            is_logged,
            Rule::CommitFirst,
            format_args!("the log lacks what a reply shows: {worker:?}"),
        );
    }

    pub fn check_decision(&mut self, index: u64, decision: &Decision) {
        if let Action::ScaleIn { machine, .. } = &decision.action {
            self.check_is_unused(machine);
        }
        let frame = self.disk.frames.iter().rfind(|frame| frame.first_index <= index);
        let logged = frame.zip(self.disk.view.log_id()).and_then(|(frame, log)| {
            Decision::of(log, index, frame.at, frame.events.get((index - frame.first_index) as usize)?)
        });
        self.require(
            logged.as_ref() == Some(decision),
            Rule::CommitFirst,
            format_args!("the log lacks {decision:?}"),
        );
    }

    /// It holds no sandbox that the log knows as live, and no leader could give it one.
    pub fn check_is_unused(&mut self, machine: &WorkerId) {
        let is_busy = self.history.sandboxes.values().any(|life| life.worker.as_ref() == Some(machine));
        let is_open = self
            .history
            .workers
            .get(machine)
            .is_some_and(|career| career.is_registered && !career.is_retired);
        self.require(!is_busy, Rule::ScaleIn, format_args!("machine {machine} goes, and holds a sandbox"));
        self.require(
            !is_open,
            Rule::ScaleIn,
            format_args!("machine {machine} goes, and could be given a sandbox"),
        );
    }

    /// A lost worker can report nothing.
    pub fn check_is_cold(&mut self, machine: &WorkerId) {
        let is_heard =
            self.history.workers.get(machine).is_some_and(|career| career.is_registered && !career.is_lost);
        let is_warm = self.rented(machine).is_some_and(|host| self.hosts[host].warm_sandboxes() > 0);
        self.require(
            !(is_heard && is_warm),
            Rule::ScaleIn,
            format_args!("machine {machine} goes, and holds a warm sandbox"),
        );
    }

    pub fn check_creation(&mut self, machine: &WorkerId) {
        let is_asked_for = self.history.asked_for.contains(machine);
        self.require(
            is_asked_for,
            Rule::ExecutorObeys,
            format_args!("machine {machine} is created with no scale_out"),
        );
    }

    pub fn check_deletion(&mut self, machine: &WorkerId) {
        let is_scaled_in = self.history.scaled_in.contains(machine);
        self.require(
            is_scaled_in,
            Rule::ExecutorObeys,
            format_args!("machine {machine} is deleted with no scale_in"),
        );
    }
}
