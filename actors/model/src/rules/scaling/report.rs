//! The plan, as people and executors read it.

use std::collections::BTreeMap;

use sandfleet_events::executor::MachineState;
use sandfleet_events::{Ability, Creation, Deletion, Fields, Plan, PlannedMachine, Standing, WorkerUid};

use super::facts::Facts;
use super::machine::{Machine, Need};
use super::round::Round;

impl Round<'_> {
    pub(super) fn report(&mut self) -> Plan {
        if !self.facts.settings.groups.is_empty() {
            self.warn_of_inventory();
            self.warn_of_machines();
            self.warn_of_groups();
        } else if !self.machines.is_empty() || self.memory.listing.is_some() {
            self.warn("the pool has machines or an executor, and no groups, so none is added or removed: give it a group".to_owned());
        }
        self.warn_of_warm_pools();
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
            _ if self.facts.is_paused => "placement is paused, so no machine is added or removed".to_owned(),
            parts if parts.is_empty() && self.facts.queue.len() > 0 => {
                "no machine can be added now".to_owned()
            }
            parts if parts.is_empty() => "nothing needs a machine".to_owned(),
            parts => parts.join(", "),
        };
        Fields::<Plan> {
            pool: self.facts.pool.clone(),
            at: self.facts.now,
            desired: match self.facts.is_paused {
                true => self.those(|machine| machine.standing != Standing::Removed).len() as u32,
                false => needs.values().sum(),
            },
            reason,
            warnings: std::mem::take(&mut self.warnings),
            waiting: self.facts.queue.len() as u32,
            headroom: self.headroom.room(),
            warm: self.facts.warm.show(),
            inventory_at: self.memory.listing.as_ref().map(|listing| listing.at),
            create: self.machines.iter().filter_map(creation).collect(),
            delete: self.machines.iter().filter_map(deletion).collect(),
            machines: self.machines.iter().map(|machine| describe(machine, self.facts.is_paused)).collect(),
        }
        .into()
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
    }

    fn warn_of_machines(&mut self) {
        let warning = |machine: &Machine<'_>| {
            let (id, is_booting) = (&machine.id, machine.standing == Standing::Booting);
            if let Some(pool) = machine.worker.is_none().then(|| self.other_pool_of(id)).flatten() {
                Some(format!(
                    "the worker of machine {id} has joined pool {pool}: start its agent with the right --pool"
                ))
            } else if is_booting && machine.record.asked_as.is_none() {
                Some(format!(
                    "machine {id} was not asked for, and is deleted unless it registers within boot_timeout: list only this pool's"
                ))
            } else {
                let is_doubted =
                    machine.standing == Standing::Serving && machine.listed == Some(MachineState::Failed);
                is_doubted.then(|| {
                    format!(
                        "machine {id} is reported as failed, and serves on while its worker beats: drain it"
                    )
                })
            }
        };
        for warning in self.machines.iter().filter_map(warning).collect::<Vec<_>>() {
            self.warn(warning);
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
            if !found.labels.satisfy(&group.labels) {
                self.warn(format!(
                    "machines of group {name} lack some of its labels: start their agents with --label"
                ));
            }
        }
        self.warn_of_abilities();
    }

    fn warn_of_abilities(&mut self) {
        let warm = self.facts.warm.wanted.iter().flat_map(|wanted| wanted.pin.needs());
        let needs: Vec<_> = self.facts.queue.claims().flat_map(|claim| claim.needs()).chain(warm).collect();
        let (groups, pool) = (&self.facts.settings.groups, self.facts.pool);
        for need in Ability::ALL.into_iter().filter(|need| needs.contains(need)) {
            if !groups.iter().any(|(name, group)| need.is_among(&self.expected(name, group).labels)) {
                self.warn(format!(
                    "no group's machines can {}, going by their labels and the last of each that booted: \
                     change how they are set up, and then run `sandfleet pool roll {pool}`",
                    need.describe()
                ));
            }
        }
    }

    fn warn_of_warm_pools(&mut self) {
        let Facts { warm, members, settings, .. } = *self.facts;
        for wanted in warm.wanted.iter().filter(|_| settings.groups.is_empty() && !members.is_empty()) {
            let is_lacking =
                |need: &Ability| !members.iter().any(|member| need.is_among(&member.availability.labels));
            if let Some(need) = wanted.pin.needs().find(is_lacking) {
                let (template, lacked, fix) = (&wanted.template, need.describe(), need.fix());
                self.warn(format!(
                    "template {template} is not kept warm, because no worker can {lacked}: {fix}"
                ));
            }
        }
        for (worker, trouble) in
            warm.troubles().filter_map(|(uid, trouble)| Some((members.get(uid)?, trouble)))
        {
            self.warn(format!(
                "warm sandboxes fail to start on worker {}, whose log has more: {trouble}",
                worker.availability.id
            ));
        }
    }
}

fn creation(machine: &Machine<'_>) -> Option<Creation> {
    let is_missing = machine.standing == Standing::Booting && machine.listed.is_none();
    let shape = machine.record.asked_as.as_ref().filter(|_| is_missing)?;
    let (id, group) = (machine.id.clone(), machine.record.group.clone());
    Some(Fields::<Creation> { id, group, capacity: shape.capacity, labels: shape.labels.clone() }.into())
}

fn deletion(machine: &Machine<'_>) -> Option<Deletion> {
    let removal = machine.record.removal.as_ref().filter(|_| machine.listed.is_some())?;
    Some(Fields::<Deletion> { id: machine.id.clone(), uid: removal.uid.map(WorkerUid::plain) }.into())
}

fn describe(machine: &Machine<'_>, is_paused: bool) -> PlannedMachine {
    let reason = match (&machine.record.removal, machine.standing, machine.flaw, machine.need) {
        (Some(removal), ..) => removal.reason.clone(),
        (_, Standing::Held, ..) if machine.worker.is_some() => {
            match machine.worker.is_some_and(|worker| worker.availability.cordoned_by.is_some()) {
                true => "an operator has cordoned it: drain it to have it removed".to_owned(),
                false => "an operator has drained it. It goes once it is empty".to_owned(),
            }
        }
        (_, Standing::Serving, Some(flaw), _) if machine.record.successor.is_some() => {
            format!("{flaw}, and it serves until its successor does")
        }
        (_, Standing::Serving, Some(flaw), _) => {
            format!("{flaw}, and it waits its turn within budget_percent")
        }
        (_, Standing::Leaving, Some(flaw), _) if machine.move_reason().is_some() => {
            format!("{flaw}. The sandboxes that can move do, and it goes once it is empty")
        }
        (_, Standing::Leaving, Some(flaw), _) if machine.sandboxes() > 0 => {
            format!("{}. It goes once it is empty", machine.explain(flaw))
        }
        _ if machine.is_emptying => "its sandboxes fit on other machines, and are moving there".to_owned(),
        (_, _, Some(flaw), _) => machine.explain(flaw),
        (_, _, _, Some(need)) => format!("it is needed {need}"),
        _ if is_paused => "placement is paused".to_owned(),
        _ => "it is not needed".to_owned(),
    };
    Fields::<PlannedMachine> {
        id: machine.id.clone(),
        group: machine.record.group.clone(),
        standing: machine.standing,
        sandboxes: machine.sandboxes(),
        reason,
    }
    .into()
}
