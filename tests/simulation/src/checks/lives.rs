//! Checks of how each sandbox starts, lives and ends, on its host and in the log.

use sandfleet_agent::internal::{Allocation, Lease};
use sandfleet_events::{Reason, Resources, SandboxChange, SandboxEvent, Uid, WorkerId};
use sandfleet_model::Receipt;

use crate::place::Place;
use crate::state::hosts::{Process, ProcessId};
use crate::state::life::Life;
use crate::state::rules::Rule;
use crate::tally::Sight;
use crate::world::World;

impl World {
    pub fn check_start(&mut self, &Place { host, .. }: &Place, allocation: &Allocation, lease: Lease) {
        let (uid, worker) = (allocation.uid.plain(), self.hosts[host].id.clone());
        self.check_lease((host, uid), lease);
        let Some(life) = self.history.sandboxes.get_mut(&uid) else { return };
        match life.ran_on.replace(host) {
            // Its state shows whether a restored sandbox may run.
            _ if allocation.binding > 0 => {
                let is_alone = !self.processes.0.contains_key(&(host, uid));
                self.require(
                    is_alone,
                    Rule::OnePlace,
                    format_args!("{worker} has two copies of sandbox {uid}"),
                );
            }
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
        // The lease of a sandbox that no worker runs is checked when it arrives at one.
        let is_ordered = |life: &&Life| is_new && life.worker.is_some() && life.leases.contains_key(&version);
        let Some(life) = self.history.sandboxes.get(&uid.plain()).filter(is_ordered) else { return };
        let is_behind = self.processes.living().any(|(id, process)| {
            id.1 == uid.plain() && self.is_of_present_binding(id) && process.lease.version < version
        });
        let holds = version <= life.in_force && !is_behind;
        self.require(
            holds,
            Rule::Leases,
            format_args!("version {version} of sandbox {uid} got a 200, and is not in force"),
        );
        self.tally.count(Sight::RenewalConfirmed);
    }

    fn is_of_present_binding(&self, id @ (host, uid): ProcessId) -> bool {
        self.history.is_bound_to(uid, &self.hosts[host].id)
            && self.processes.0[&id].allocation.binding >= self.history.sandboxes[&uid].binding
    }

    /// Whether the backup's binding is a frozen copy that a lost log had left behind, for one on another host.
    fn is_superseded(&self, uid: Uid) -> bool {
        let life = &self.history.sandboxes[&uid];
        let copies = || self.processes.living().filter(|(id, _)| id.1 == uid);
        let is_behind = |bound: &Process| {
            bound.content.age < life.age
                || copies().any(|(_, other)| other.allocation.binding > bound.allocation.binding)
        };
        let mut bound = copies().filter(|&(id, _)| self.is_of_present_binding(id));
        life.is_of_lost_log && bound.all(|(_, bound)| bound.lease.is_frozen() && is_behind(bound))
    }

    /// Whether the operator or a fault has ever given the worker's sandboxes a cause to end.
    pub fn is_given_up(&self, worker: &WorkerId) -> bool {
        let wishes = &self.wishes;
        wishes.deleted.contains(worker)
            || wishes.contested.contains(worker)
            || wishes.epochs.contains_key(worker)
            || self.history.scaled_in.contains(worker)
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
            false => !self.is_of_present_binding(id),
        };
        let is_ordered = is_disowned || process.allocation.epoch < self.history.workers[worker].highest_epoch;
        self.require(
            is_ordered || self.is_kept_long_enough(process),
            Rule::Survival,
            format_args!("sandbox {uid} was ended on its host, with no order and before its time"),
        );
        self.check_survives_the_restore(id);
    }

    /// A sandbox leaves its worker in the log only if that was asked for, or its lease is over, or it is dead.
    pub fn check_unbinding(&mut self, office: usize, event: &SandboxEvent) {
        let reason = match &event.change {
            // A restored copy may be left behind, frozen.
            SandboxChange::Requeued { needs_stop, .. } => (!needs_stop).then_some(Reason::StartFailed),
            change => change.ending().map(|ending| ending.reason),
        };
        let (uid, wishes) = (event.uid, &self.wishes);
        let (Some(reason), Some(worker), Some(life)) =
            (reason, &event.worker, self.history.sandboxes.get(&uid.plain()))
        else {
            return;
        };
        // The backup may have it in an epoch in which it did not start.
        let is_bound_anew = |epoch| life.is_of_lost_log && epoch > life.epoch;
        let is_dead = self.processes.living().all(|(id, process)| {
            id.1 != uid.plain() || !self.is_of_present_binding(id) || is_bound_anew(process.allocation.epoch)
        });
        let deadline = life.deadline();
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
            Reason::Vanished => is_dead || self.is_superseded(uid.plain()),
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
        let expiry = event.change.ending().filter(|ending| reason == Reason::Expired && ending.needs_stop);
        if let Some((ending, deadline)) = expiry.zip(deadline) {
            self.check_had_its_chance(office, uid.plain(), deadline, ending.ended_at);
        }
    }
}
