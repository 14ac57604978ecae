//! The plan, as people and executors read it.

use std::collections::BTreeMap;

use sandfleet_events::{Creation, Deletion, Plan, PlannedMachine, Standing};

use super::allotment::Need;
use super::round::Round;
use super::survey::Machine;

impl Round<'_> {
    pub(super) fn report(&mut self) -> Plan {
        if !self.facts.settings.groups.is_empty() {
            self.warn_of_inventory();
            self.warn_of_groups();
        }
        let mut needs = BTreeMap::new();
        for need in
            self.machines.iter().filter_map(|machine| machine.need).filter(|&need| need != Need::Lately)
        {
            *needs.entry(need).or_insert(0) += 1;
        }
        let reason = match needs.iter().map(|(need, count)| format!("{count} {need}")).collect::<Vec<_>>() {
            _ if self.facts.settings.groups.is_empty() => {
                "the pool has no groups, so it is not scaled".to_owned()
            }
            parts if parts.is_empty() => "nothing needs a machine".to_owned(),
            parts => parts.join(", "),
        };
        Plan {
            pool: self.facts.pool.clone(),
            at: self.facts.now,
            desired: needs.values().sum(),
            reason,
            warnings: std::mem::take(&mut self.warnings),
            waiting: self.facts.queue.len() as u32,
            headroom: self.headroom.room(),
            inventory_at: self.memory.listing.as_ref().map(|listing| listing.at),
            create: self.machines.iter().filter_map(creation).collect(),
            delete: self.machines.iter().filter_map(deletion).collect(),
            machines: self.machines.iter().map(describe).collect(),
        }
    }

    fn warn_of_inventory(&mut self) {
        let has_booted = |machine: &&Machine<'_>| {
            machine.record.booted_at.is_some() && machine.standing != Standing::Removed
        };
        let is_unlisted = |machine: &Machine<'_>| machine.listed.is_none();
        let trouble = match (&self.memory.listing, self.fresh_listing()) {
            (None, _) => Some(
                "no executor has reported this pool's machines, so none is removed: start `sandfleet executor`",
            ),
            (_, None) => {
                Some("the inventory is over 5 minutes old, so no machine is removed: check the executor")
            }
            (_, Some(listing)) => {
                let is_missed = |machine: &Machine<'_>| {
                    is_unlisted(machine) && machine.record.booted_at < Some(listing.at)
                };
                self.machines.iter().filter(has_booted).any(is_missed).then_some(
                    "the inventory lacks machines that have workers, and those are not removed: check the executor",
                )
            }
        };
        trouble.into_iter().for_each(|trouble| self.warn(trouble.to_owned()));
        if self.facts.suspects_network {
            self.warn(
                "the network is suspect, so no machine is removed, and only waiting claims add any"
                    .to_owned(),
            );
        }
        for position in self.those(|machine| machine.worker.is_none()) {
            let machine = &self.machines[position];
            if let Some(pool) = self.other_pool_of(&machine.id) {
                self.warn(format!(
                    "the worker of machine {} has joined pool {pool}: start its agent with the right --pool",
                    machine.id
                ));
            }
        }
    }

    fn warn_of_groups(&mut self) {
        for (name, group) in &self.facts.settings.groups {
            if let Some(backoff) =
                self.record.backoffs.get(name).filter(|backoff| self.facts.now < backoff.until)
            {
                self.warn(format!(
                    "group {name} is not tried before {}, and comes last until {}, because of {}",
                    backoff.retry_at, backoff.until, backoff.reason
                ));
            }
            let found = self.expected(name, group);
            if found.capacity != group.capacity() {
                let (capacity, slots) = (found.capacity, found.capacity.slots);
                self.warn(format!(
                    "machines of group {name} offer only {capacity} in {slots} slots: set the group to what they have"
                ));
            }
            if found.labels != group.labels {
                self.warn(format!(
                    "machines of group {name} lack some of its labels: start their agents with --label"
                ));
            }
        }
    }
}

fn creation(machine: &Machine<'_>) -> Option<Creation> {
    let is_missing = machine.standing == Standing::Booting && machine.listed.is_none();
    let shape = machine.record.asked_as.as_ref().filter(|_| is_missing)?;
    let (id, group) = (machine.id.clone(), machine.record.group.clone());
    Some(Creation { id, group, capacity: shape.capacity, labels: shape.labels.clone() })
}

fn deletion(machine: &Machine<'_>) -> Option<Deletion> {
    let removal = machine.record.removal.as_ref().filter(|_| machine.listed.is_some())?;
    Some(Deletion { id: machine.id.clone(), uid: removal.uid })
}

fn describe(machine: &Machine<'_>) -> PlannedMachine {
    let reason = match (&machine.record.removal, machine.standing, machine.flaw, machine.need) {
        (Some(removal), ..) => removal.reason.clone(),
        (_, Standing::Held, ..) if machine.worker.is_some() => {
            "an operator has cordoned or drained it".to_owned()
        }
        (_, _, Some(flaw), _) => flaw.to_string(),
        (_, _, _, Some(need)) => format!("it is needed {need}"),
        _ => "it is not needed".to_owned(),
    };
    PlannedMachine {
        id: machine.id.clone(),
        group: machine.record.group.clone(),
        standing: machine.standing,
        sandboxes: machine.sandboxes(),
        reason,
    }
}
