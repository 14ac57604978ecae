//! Checks of how each sandbox starts, lives and ends, on its host and in the log.

use std::time::Duration;

use sandfleet_actors::Receipt;
use sandfleet_agent::internal::{Lease, Tag};

use sandfleet_events::{Reason, Resources, SandboxChange, SandboxEvent, Timestamp, Uid};

use super::Rule;
use crate::driver::{GUEST_GRACE, ProcessId};
use crate::host::Place;
use crate::tally::Sight;
use crate::world::World;

impl World {
    pub fn check_start(&mut self, &Place { host, .. }: &Place, tag: &Tag, lease: Lease) {
        let (uid, worker) = (tag.uid, self.hosts[host].id.clone());
        self.check_lease((host, uid), lease);
        let Some(life) = self.history.sandboxes.get_mut(&uid) else { return };
        match life.ran_on.replace(host) {
            Some(earlier) if earlier == host => {
                self.require(false, Rule::AnyDelivery, format_args!("{worker} started sandbox {uid} twice"));
            }
            Some(_) => {
                self.require(false, Rule::Binding, format_args!("sandbox {uid} has run on two workers"))
            }
            None => {}
        }
        // What the log has ended may linger until its `stop` arrives.
        let others = self.processes.living().filter(|(id, _)| id.0 == host).map(|(_, process)| &process.tag);
        let bound = others.chain([tag]).filter(|tag| self.history.is_bound_to(tag.uid, &worker));
        let load = bound.fold(Resources::default(), |sum, tag| sum + tag.size);
        let capacity = self.hosts[host].capacity;
        self.require(
            capacity.holds(load),
            Rule::Binding,
            format_args!("{worker} runs {load}, and has {capacity}"),
        );
    }

    /// An agent puts in force only what the log has, and never goes back.
    pub fn check_lease(&mut self, id: ProcessId, lease: Lease) {
        let logged = self.history.sandboxes.get(&id.1).and_then(|life| life.leases.get(&lease.version));
        let is_logged = logged == Some(&lease.deadline);
        self.require(
            is_logged,
            Rule::Leases,
            format_args!("the log did not give sandbox {} {lease:?}", id.1),
        );
        let is_late = self.processes.0.get(&id).is_some_and(|process| lease.version < process.lease.version);
        self.require(!is_late, Rule::AnyDelivery, format_args!("sandbox {} went back to {lease:?}", id.1));
    }

    /// While its agent runs, with or without a server.
    pub fn check_within_lease(&mut self, id: ProcessId) {
        let deadline = self.processes.0[&id].lease.deadline;
        let is_new = self.hosts[id.0]
            .agent
            .as_ref()
            .is_some_and(|agent| agent.since.elapsed() < Duration::from_secs(1));
        let is_frozen = self.processes.0[&id].lease.is_frozen();
        let is_within = is_new || is_frozen || self.now() < deadline + GUEST_GRACE + self.weather.skew;
        self.require(
            is_within,
            Rule::Leases,
            format_args!("sandbox {} outlives its deadline, {deadline}", id.1),
        );
    }

    /// A leader was at work at `awake_at`, and has committed all that it decided a second later.
    pub fn check_reaped(&mut self, awake_at: Timestamp) {
        let is_overdue = |deadline: Timestamp| deadline + self.weather.skew < awake_at;
        let overdue = self.history.sandboxes.iter().find(|(_, life)| life.deadline().is_some_and(is_overdue));
        if let Some(&uid) = overdue.map(|(uid, _)| uid) {
            self.require(false, Rule::Leases, format_args!("the leader has not reaped sandbox {uid}"));
        }
    }

    /// The change is being answered with 200.
    pub fn check_renewal_holds(&mut self, &Receipt { uid, version, is_new, .. }: &Receipt) {
        let Some(life) = self.history.sandboxes.get(&uid).filter(|_| is_new) else {
            return;
        };
        let is_behind =
            self.processes.living().any(|(id, process)| id.1 == uid && process.lease.version < version);
        let holds = version <= life.in_force && !is_behind;
        self.require(
            holds,
            Rule::Leases,
            format_args!("version {version} of sandbox {uid} got a 200, and is not in force"),
        );
        self.tally.count(Sight::RenewalConfirmed);
    }

    fn has_run_out(&self, uid: Uid) -> bool {
        self.history.sandboxes[&uid].earliest_deadline() <= self.now() + self.weather.skew
    }

    /// An agent ends a sandbox only because the log says so, or because its lease has run out.
    pub fn check_removal(&mut self, id @ (host, uid): ProcessId) {
        let Some(process) = self.processes.0.get(&id).filter(|process| process.end.is_none()) else { return };
        let worker = &self.hosts[host].id;
        let is_ordered = !self.history.is_bound_to(uid, worker)
            || process.tag.epoch < self.history.workers[worker].highest_epoch;
        let rule =
            if process.lease.kept_until <= self.agent_uptime() { Rule::Leases } else { Rule::Survival };
        self.require(
            is_ordered || self.has_run_out(uid),
            rule,
            format_args!("its agent ended sandbox {uid} within its lease"),
        );
    }

    /// A sandbox leaves its worker in the log only if that was asked for, or its lease is over, or it is dead.
    pub fn check_unbinding(&mut self, event: &SandboxEvent) {
        let reason = match &event.change {
            SandboxChange::Requeued { .. } => Some(Reason::StartFailed),
            change => change.ending().map(|ending| ending.reason),
        };
        let (uid, wishes) = (event.uid, &self.wishes);
        let (Some(reason), Some(worker), Some(life)) =
            (reason, &event.worker, self.history.sandboxes.get(&uid))
        else {
            return;
        };
        let is_dead = self.processes.living().all(|(id, _)| id.1 != uid);
        let is_justified = match reason {
            Reason::Expired => self.has_run_out(uid),
            Reason::Released => wishes.released.contains(&life.key),
            Reason::Drained => wishes.drained_by_force.contains(worker),
            Reason::WorkerDeleted => wishes.deleted.contains(worker),
            Reason::WorkerRestarted => {
                is_dead || wishes.contested.contains(worker) || wishes.epochs.get(worker) > Some(&life.epoch)
            }
            // The loss itself is checked. Whom a claim may preempt is policy.
            Reason::WorkerLost | Reason::Preempted => true,
            _ => is_dead,
        };
        let rule = if reason == Reason::Expired { Rule::Leases } else { Rule::Survival };
        self.require(
            is_justified,
            rule,
            format_args!("sandbox {uid} left {worker} as {reason}, for no such cause"),
        );
    }
}
