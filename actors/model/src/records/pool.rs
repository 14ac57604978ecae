//! A pool's logged state, and how events change it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{GroupId, Labels, PoolChange, Resources, Timestamp, WorkerId, WorkerUid};
use serde::{Deserialize, Serialize};

/// The boot time is the median of this many.
const BOOTS_KEPT: usize = 9;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PoolRecord {
    pub(crate) machines: BTreeMap<WorkerId, MachineRecord>,
    pub(crate) backoffs: BTreeMap<GroupId, Backoff>,
    /// What the machine of each group that booted last could do. A roll forgets it.
    #[serde(default)]
    pub(crate) abilities: BTreeMap<GroupId, Labels>,
    boots: VecDeque<Duration>,
    machines_ever: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MachineRecord {
    pub group: GroupId,
    /// The machine's place in the order in which the pool got its machines.
    pub number: u64,
    /// When it was asked for, or found.
    pub since: Timestamp,
    /// What it was asked to be. None if it was found in the inventory.
    pub asked_as: Option<Arc<Shape>>,
    pub booted_at: Option<Timestamp>,
    pub is_rolled: bool,
    pub successor: Option<WorkerId>,
    pub removal: Option<Removal>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub capacity: Resources,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Removal {
    pub uid: Option<WorkerUid>,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Backoff {
    pub since: Timestamp,
    pub retry_at: Timestamp,
    pub until: Timestamp,
    pub reason: String,
    /// How often it has been backed off since a machine of it last booted.
    pub times: u32,
}

impl PoolRecord {
    pub(crate) fn apply(&mut self, change: &PoolChange) {
        let machine = change.machines().first().and_then(|id| self.machines.get_mut(id));
        match change {
            PoolChange::Configured { .. } => {}
            PoolChange::RollStarted {} => {
                self.machines.values_mut().for_each(|machine| machine.is_rolled = true);
                self.abilities.clear();
            }
            PoolChange::ScaledOut { group, machines, capacity, labels, asked_at, .. } => {
                let shape = Arc::new(Shape { capacity: *capacity, labels: labels.clone() });
                machines.iter().for_each(|id| self.add(id, group, *asked_at, Some(Arc::clone(&shape))));
            }
            PoolChange::MachineAdopted { machine, group, found_at } => {
                self.add(machine, group, *found_at, None)
            }
            &PoolChange::MachineBooted { booted_at, ref abilities, .. } => {
                let Some(machine) = machine else { return };
                self.abilities.extend(abilities.clone().map(|abilities| (machine.group.clone(), abilities)));
                machine.booted_at = Some(booted_at);
                if machine.asked_as.is_some() {
                    self.boots.push_front(booted_at.since(machine.since));
                    self.boots.truncate(BOOTS_KEPT);
                }
                // A machine that was asked for before the failure says nothing of the group as it is now.
                if self.backoffs.get(&machine.group).is_some_and(|backoff| backoff.since < machine.since) {
                    self.backoffs.remove(&machine.group);
                }
            }
            PoolChange::SuccessorChosen { successor, .. } => {
                let Some(machine) = machine else { return };
                machine.successor = Some(successor.clone());
            }
            PoolChange::ScaledIn { uid, reason, .. } => {
                let Some(machine) = machine else { return };
                machine.removal = Some(Removal { uid: *uid, reason: reason.clone() });
            }
            PoolChange::MachineGone { machine } => drop(self.machines.remove(machine)),
            &PoolChange::GroupBackedOff { ref group, since, retry_at, until, ref reason } => {
                let times = self.backoffs.get(group).map_or(0, |backoff| backoff.times).saturating_add(1);
                self.backoffs
                    .insert(group.clone(), Backoff { since, retry_at, until, reason: reason.clone(), times });
            }
        }
    }

    /// Forgets the machines that `is_gone` picks.
    pub(crate) fn forget(&mut self, is_gone: impl Fn(&WorkerId) -> bool) {
        self.machines.retain(|id, _| !is_gone(id));
    }

    pub(crate) fn machine_ids(&self) -> impl Iterator<Item = &WorkerId> {
        self.machines.keys()
    }

    pub(crate) fn first_awaited(&self) -> Option<Timestamp> {
        let asked_for = self.machines.values().filter(|machine| machine.asked_as.is_some());
        let awaited = asked_for.filter(|machine| machine.booted_at.is_none() && machine.removal.is_none());
        awaited.map(|machine| machine.since).min()
    }

    fn add(&mut self, id: &WorkerId, group: &GroupId, since: Timestamp, asked_as: Option<Arc<Shape>>) {
        self.machines_ever = self.machines_ever.saturating_add(1);
        let machine = MachineRecord {
            group: group.clone(),
            number: self.machines_ever,
            since,
            asked_as,
            booted_at: None,
            is_rolled: false,
            successor: None,
            removal: None,
        };
        self.machines.insert(id.clone(), machine);
    }

    /// From `scale_out` to a ready worker. None until a machine has booted.
    pub(crate) fn boot_time(&self) -> Option<Duration> {
        let mut boots = Vec::from(self.boots.clone());
        boots.sort();
        boots.get(boots.len() / 2).copied()
    }
}
