//! Checks of how each sandbox starts, lives and ends, on its host and in the log.

use sandfleet_agent::internal::{Allocation, Lease};
use sandfleet_events::{Reason, Resources, SandboxChange, SandboxEvent, Uid};
use sandfleet_model::Receipt;

use crate::place::Place;
use crate::state::hosts::ProcessId;
use crate::state::rules::Rule;
use crate::tally::Sight;
use crate::world::World;

impl World {
    pub fn check_start(&mut self, &Place { host, .. }: &Place, allocation: &Allocation, lease: Lease) {
        let (uid, worker) = (allocation.uid.plain(), self.hosts[host].id.clone());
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
        let others =
            self.processes.living().filter(|(id, _)| id.0 == host).map(|(_, process)| &process.allocation);
        // An empty log gives out room before the agent has told it of a lost log's sandboxes.
        let is_counted =
            |uid| self.history.is_bound_to(uid, &worker) && !self.history.sandboxes[&uid].is_of_lost_log;
        let bound = others.chain([allocation]).filter(|allocation| is_counted(allocation.uid.plain()));
        let load = bound.fold(Resources::default(), |sum, allocation| sum + allocation.size);
        let capacity = self.hosts[host].capacity;
        self.require(
            capacity.holds(load),
            Rule::Binding,
            format_args!("{worker} runs {load}, and has {capacity}"),
        );
    }

    /// An agent puts in force only what the log has, and never goes back.
    pub fn check_lease(&mut self, id: ProcessId, lease: Lease) {
        let is_logged = self.history.has_granted(id.1, lease.version, lease.deadline);
        self.require(
            is_logged,
            Rule::Leases,
            format_args!("the log did not give sandbox {} {lease:?}", id.1),
        );
        let is_late = self.processes.0.get(&id).is_some_and(|process| lease.version < process.lease.version);
        self.require(!is_late, Rule::AnyDelivery, format_args!("sandbox {} went back to {lease:?}", id.1));
    }

    /// The change is being answered with 200.
    pub fn check_renewal_holds(&mut self, &Receipt { uid, version, is_new, .. }: &Receipt) {
        let Some(life) = self.history.sandboxes.get(&uid.plain()).filter(|_| is_new) else {
            return;
        };
        let is_behind = self
            .processes
            .living()
            .any(|(id, process)| id.1 == uid.plain() && process.lease.version < version);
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

    /// An agent or a guest ends a sandbox only because the log says so, or because it has been kept long enough.
    pub fn check_removal(&mut self, id @ (host, uid): ProcessId) {
        let Some(process) = self.processes.0.get(&id).filter(|process| process.end.is_none()) else { return };
        let (worker, life) = (&self.hosts[host].id, &self.history.sandboxes[&uid]);
        let is_disowned = match life.is_forgotten {
            true => life.has_ever_ended || self.history.deleted_since_loss.contains(&life.key.tenant),
            false => !self.history.is_bound_to(uid, worker),
        };
        let is_ordered = is_disowned || process.allocation.epoch < self.history.workers[worker].highest_epoch;
        self.require(
            is_ordered || self.is_kept_long_enough(process),
            Rule::Survival,
            format_args!("sandbox {uid} was ended on its host, with no order and before its time"),
        );
    }

    /// A sandbox leaves its worker in the log only if that was asked for, or its lease is over, or it is dead.
    pub fn check_unbinding(&mut self, office: usize, event: &SandboxEvent) {
        let reason = match &event.change {
            SandboxChange::Requeued { .. } => Some(Reason::StartFailed),
            change => change.ending().map(|ending| ending.reason),
        };
        let (uid, wishes) = (event.uid, &self.wishes);
        let (Some(reason), Some(worker), Some(life)) =
            (reason, &event.worker, self.history.sandboxes.get(&uid.plain()))
        else {
            return;
        };
        // The backup may have it on a worker, or in an epoch, in which it did not start.
        let is_bound_anew = |host: usize, epoch| {
            life.is_of_lost_log && (self.hosts[host].id != *worker || epoch > life.epoch)
        };
        let is_dead = self
            .processes
            .living()
            .all(|(id, process)| id.1 != uid.plain() || is_bound_anew(id.0, process.allocation.epoch));
        let is_justified = match reason {
            // Its agent may have gone by a shorter lease than the backup has.
            Reason::Expired => self.has_run_out(uid.plain()) || is_dead && life.is_of_lost_log,
            Reason::Released => wishes.released.contains(&life.key),
            Reason::Drained => wishes.drained_by_force.contains(worker),
            Reason::WorkerDeleted => {
                wishes.deleted.contains(worker) || self.history.scaled_in.contains(worker)
            }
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
        if let Some(ending) =
            event.change.ending().filter(|ending| reason == Reason::Expired && ending.needs_stop)
        {
            self.check_had_its_chance(office, uid.plain(), ending.ended_at);
        }
    }
}
