//! The warm sandboxes that a worker keeps. They live in its free room, and give way to any claim.
//!
//! A claim takes one by an ordinary `start`. The agent then starts another, so the share stays as it is.

use sandfleet_events::agent::Order;
use sandfleet_events::{Ability, Resources, SandboxSpec, WarmShare, WarmStock, WorkerChange};

use super::step::Step;
use crate::limits::MAX_VERSION;
use crate::records::worker::WorkerRecord;
use crate::rules::commands::actors::PlannerCommand;
use crate::rules::warm::{suits, within_room};

impl WorkerRecord {
    fn room_for_warm(&self) -> Resources {
        if self.keeps_warm() { self.capacity() - self.allocated } else { Resources::default() }
    }
}

impl Step<'_> {
    /// Admits as much of what the Planner asks for as it can.
    pub(super) fn keep_warm(&mut self, mut shares: Vec<WarmShare>) {
        shares.retain(|share| self.worker.has_labels(&Ability::labels(share.pin.needs())));
        let shares = within_room(shares, self.worker.room_for_warm());
        if shares != self.worker.warm.shares {
            self.record_shares(shares, self.worker.warm.version);
        }
    }

    /// Withdraws what it may keep no longer.
    pub(super) fn settle_warm_shares(&mut self) {
        if !self.worker.warm.shares.is_empty() {
            self.shrink_to(self.worker.room_for_warm(), |_| {});
        }
    }

    /// Makes room for a claim. The first to go is the one that the claim itself will take.
    pub(super) fn give_way_to(&mut self, spec: &SandboxSpec) {
        if !self.worker.warm.shares.is_empty() {
            self.shrink_to(self.worker.room_for_warm() - spec.size(), |shares| {
                if let Some(own) = shares.iter_mut().find(|share| suits(share, spec)) {
                    own.count = own.count.saturating_sub(1);
                }
            });
        }
    }

    fn shrink_to(&mut self, room: Resources, shed_first: impl FnOnce(&mut [WarmShare])) {
        if !room.holds(WarmShare::room(&self.worker.warm.shares)) {
            let mut shares = self.worker.warm.shares.clone();
            shed_first(&mut shares);
            self.record_shares(within_room(shares, room), self.worker.warm.version);
        }
    }

    fn record_shares(&mut self, shares: Vec<WarmShare>, after_version: u64) {
        self.record(WorkerChange::WarmShared { version: after_version + 1, shares });
        self.tell_planner_the_shares();
        self.owes_warm_order = true;
    }

    pub(super) fn tell_planner_the_shares(&mut self) {
        self.tell_planner(PlannerCommand::WarmShared(self.worker.uid, self.worker.warm.shares.clone()));
    }

    /// The order follows this step's starts, or the agent would discard the very sandbox that one of them is to take.
    pub(super) fn send_warm_order(&mut self) {
        if std::mem::take(&mut self.owes_warm_order) {
            let (version, shares) = (self.worker.warm.version, self.worker.warm.shares.clone());
            self.order(Order::warm(version, shares));
        }
    }

    /// With no `stock`, the agent knows nothing of warm sandboxes.
    pub(super) fn hear_of_warm_stock(&mut self, stock: Option<WarmStock>) {
        self.settle_warm_shares();
        let (version, keeps_none) = (self.worker.warm.version, self.worker.warm.shares.is_empty());
        match stock {
            // The agent's version was set by another log, by an earlier record of this worker, or after the restored backup.
            Some(stock) if (version + 1..MAX_VERSION).contains(&stock.version) => {
                self.record_shares(self.worker.warm.shares.clone(), stock.version);
            }
            Some(stock) if stock.version != version || (keeps_none && stock.held > 0) => {
                self.owes_warm_order = true
            }
            Some(stock) if !keeps_none => {
                self.tell_planner(PlannerCommand::WarmReady(self.worker.uid, stock))
            }
            _ if self.worker.warm.may_be_held => self.record(WorkerChange::WarmCleared {}),
            _ => {}
        }
    }
}
