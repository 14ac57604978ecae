//! Which machines the pool has. The log says so, and not the inventory, so a wrong inventory creates nothing.

use std::time::Duration;

use sandfleet_events::executor::STALE_AFTER;
use sandfleet_events::{Ability, Labels, PoolChange, WorkerId, executor};

use super::memory::Sample;
use super::packing::Platforms;
use super::round::Round;
use crate::records::pool::{MachineRecord, Removal, Shape};
use crate::records::worker::Liveness;
use crate::rules::commands::notices::Directive;

/// How long a machine that has gone still shows what its group is like.
const SAMPLE_LIFE: Duration = Duration::from_mins(30);
/// The agent of a worker that an operator has deleted is back within this, if it still runs.
const RETURN_GRACE: Duration = Duration::from_secs(30);

impl Round<'_> {
    pub(super) fn update_machines(&mut self) {
        if self.facts.settings.groups.is_empty() && self.fresh_listing().is_none() {
            self.memory.listing = None;
        }
        if !self.facts.is_paused {
            self.adopt();
        }
        self.memory.samples.retain(|_, sample| self.facts.now < sample.seen_at + SAMPLE_LIFE);
        for (id, machine) in self.record.machines.clone() {
            match machine.removal {
                Some(_) => self.follow_removed(&id, &machine),
                None => self.follow_present(&id, &machine),
            }
        }
        self.memory.waited_for_since.retain(|id, _| self.record.machines.contains_key(id));
        self.memory.blamed.retain(|id| self.record.machines.contains_key(id));
    }

    fn adopt(&mut self) {
        let listed = self.fresh_listing().into_iter().flat_map(|listing| listing.machines.values());
        let unknown: Vec<_> =
            listed.filter(|machine| !self.record.machines.contains_key(&machine.id)).cloned().collect();
        for executor::Machine { id, group, .. } in unknown {
            if let Some(pool) = self.facts.view.pool_of(&id).filter(|pool| pool != self.facts.pool) {
                self.warn(format!("the inventory has machine {id} of pool {pool}, which is left alone: list only this pool's"));
            } else if !self.facts.settings.groups.contains_key(&group) {
                self.warn(format!(
                    "the inventory has machines of group {group}, which are left alone: add that group"
                ));
            } else {
                self.record(PoolChange::MachineAdopted {
                    machine: id.clone(),
                    group,
                    found_at: self.facts.now,
                });
                if self.facts.view.is_tombstoned(&id) && !self.workers.contains_key(&id) {
                    let reason = "it was scaled in before, and the inventory has it again".to_owned();
                    self.repeat_scale_in(&id, Removal { uid: None, reason });
                }
            }
        }
    }

    fn repeat_scale_in(&mut self, id: &WorkerId, Removal { uid, reason }: Removal) {
        self.record(PoolChange::ScaledIn { machine: id.clone(), uid, reason });
        self.memory.waited_for_since.insert(id.clone(), self.facts.now);
    }

    fn follow_removed(&mut self, id: &WorkerId, machine: &MachineRecord) {
        let (since, now, listing) =
            (self.waited_for_since(id, machine), self.facts.now, self.memory.listing.as_ref());
        if !listing.is_some_and(|listing| listing.machines.contains_key(id)) {
            if listing.is_some_and(|listing| since <= listing.at) || since + STALE_AFTER <= now {
                self.forget(id);
            }
        } else if let Some(removal) = &machine.removal
            && !self.facts.is_paused
            && self
                .fresh_listing()
                .is_some_and(|listing| since + self.facts.settings.boot_timeout <= listing.at)
        {
            self.repeat_scale_in(id, removal.clone());
        }
    }

    fn follow_present(&mut self, id: &WorkerId, machine: &MachineRecord) {
        let liveness = self.workers.get(id).and_then(|worker| worker.availability.liveness);
        if liveness == Some(Liveness::Ready) {
            self.memory.waited_for_since.insert(id.clone(), self.facts.now);
            self.take_sample(id, machine);
        }
        if liveness.is_some() && machine.booted_at.is_none() {
            let labels = &self.workers[id].availability.labels;
            let abilities =
                Some(Ability::labels(Ability::ALL.into_iter().filter(|ability| ability.is_among(labels))));
            self.record(PoolChange::MachineBooted {
                machine: id.clone(),
                booted_at: self.facts.now,
                abilities,
            });
        }
        let is_unlisted = self.fresh_listing().is_some_and(|listing| !listing.machines.contains_key(id));
        if !is_unlisted || liveness.is_some_and(|liveness| liveness != Liveness::Lost) {
            return;
        }
        if liveness.is_some() || machine.asked_as.is_none() || self.other_pool_of(id).is_some() {
            self.forget(id);
        } else if machine.booted_at.is_some()
            && self.waited_for_since(id, machine) + RETURN_GRACE <= self.facts.now
        {
            if self.workers.contains_key(id) {
                // A record that was never heard would make the Region refuse the `scale_in`.
                return self.forget(id);
            }
            // Nothing else would overtake its `scale_out`, for an executor that reads that again.
            self.steps
                .unregistered
                .push((id.clone(), "it has no worker, and the inventory has lost it".to_owned()));
        }
    }

    /// The worker's record goes first.
    fn forget(&mut self, id: &WorkerId) {
        match self.workers.get(id) {
            Some(worker) => self.steps.directives.push((worker.uid, Directive::Forget)),
            None => self.record(PoolChange::MachineGone { machine: id.clone() }),
        }
    }

    fn take_sample(&mut self, id: &WorkerId, machine: &MachineRecord) {
        let is_newest =
            self.memory.samples.get(&machine.group).is_none_or(|sample| sample.number <= machine.number);
        let Some(asked) = machine.asked_as.clone().filter(|_| is_newest) else { return };
        let worker = &self.workers[id].availability;
        // A stopping agent offers no slots, which says nothing of its group.
        if worker.is_agent_stopping() {
            return;
        }
        let kept = asked.labels.iter().filter(|&(key, value)| worker.labels.get(key) == Some(value));
        let labels = Labels::new(kept).expect("a part of valid labels is valid");
        let found = Shape { capacity: asked.capacity.at_most(worker.capacity), labels };
        let platforms = Platforms::of(worker);
        let sample = Sample { asked, found, platforms, number: machine.number, seen_at: self.facts.now };
        self.memory.samples.insert(machine.group.clone(), sample);
    }
}
