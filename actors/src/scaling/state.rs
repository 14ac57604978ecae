//! A pool's logged state, and how events change it.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{GroupId, Labels, PoolChange, Resources, Timestamp, Uid, WorkerId};

/// The boot time is the median of this many.
const BOOTS_KEPT: usize = 9;
/// Past this many, the oldest tombstone is forgotten. Changing it changes what a log replays to.
const MAX_TOMBSTONES: usize = 250_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PoolRecord {
    pub(super) machines: BTreeMap<WorkerId, MachineRecord>,
    pub(super) backoffs: BTreeMap<GroupId, Backoff>,
    boots: VecDeque<Duration>,
    machines_ever: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct MachineRecord {
    pub group: GroupId,
    /// Its place in the order in which the pool got its machines.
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

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shape {
    pub capacity: Resources,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Removal {
    pub uid: Option<Uid>,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Backoff {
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
        match (change, machine) {
            (PoolChange::RollStarted {}, _) => {
                self.machines.values_mut().for_each(|machine| machine.is_rolled = true)
            }
            (PoolChange::ScaledOut { group, machines, capacity, labels, asked_at, .. }, _) => {
                let shape = Arc::new(Shape { capacity: *capacity, labels: labels.clone() });
                machines.iter().for_each(|id| self.add(id, group, *asked_at, Some(Arc::clone(&shape))));
            }
            (PoolChange::MachineAdopted { machine, group, found_at }, _) => {
                self.add(machine, group, *found_at, None)
            }
            (&PoolChange::MachineBooted { booted_at, .. }, Some(machine)) => {
                machine.booted_at = Some(booted_at);
                if machine.asked_as.is_some() {
                    self.boots.push_front(booted_at.since(machine.since));
                    self.boots.truncate(BOOTS_KEPT);
                }
                // One that was asked for before the failure says nothing of the group as it is now.
                if self.backoffs.get(&machine.group).is_some_and(|backoff| backoff.since < machine.since) {
                    self.backoffs.remove(&machine.group);
                }
            }
            (PoolChange::SuccessorChosen { successor, .. }, Some(machine)) => {
                machine.successor = Some(successor.clone())
            }
            (PoolChange::ScaledIn { uid, reason, .. }, Some(machine)) => {
                machine.removal = Some(Removal { uid: *uid, reason: reason.clone() });
            }
            (PoolChange::MachineGone { machine }, _) => drop(self.machines.remove(machine)),
            (&PoolChange::GroupBackedOff { ref group, since, retry_at, until, ref reason }, _) => {
                let times = self.backoffs.get(group).map_or(0, |backoff| backoff.times).saturating_add(1);
                self.backoffs
                    .insert(group.clone(), Backoff { since, retry_at, until, reason: reason.clone(), times });
            }
            _ => {}
        }
    }

    fn add(&mut self, id: &WorkerId, group: &GroupId, since: Timestamp, asked_as: Option<Arc<Shape>>) {
        self.machines_ever += 1;
        let (group, number) = (group.clone(), self.machines_ever);
        let (booted_at, is_rolled, successor, removal) = Default::default();
        let machine =
            MachineRecord { group, number, since, asked_as, booted_at, is_rolled, successor, removal };
        self.machines.insert(id.clone(), machine);
    }

    /// From `scale_out` to a ready worker. None until a machine has booted.
    pub(super) fn boot_time(&self) -> Option<Duration> {
        let mut boots = Vec::from(self.boots.clone());
        boots.sort();
        boots.get(boots.len() / 2).copied()
    }
}

/// The ids of machines that were scaled in.
#[derive(Clone, Default)]
pub(crate) struct Tombstones {
    ids: HashSet<WorkerId>,
    oldest_first: VecDeque<WorkerId>,
}

impl Tombstones {
    pub fn add(&mut self, id: WorkerId) {
        if self.ids.insert(id.clone()) {
            self.oldest_first.push_back(id);
        }
        if self.ids.len() > MAX_TOMBSTONES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.ids.remove(&oldest);
        }
    }

    pub fn contains(&self, id: &WorkerId) -> bool {
        self.ids.contains(id)
    }
}
