//! The room that a plan can count on: that of each machine, and of each worker that someone else started.

use std::cmp::Reverse;

use sandfleet_events::{Resources, Standing, WorkerId};

use super::machine::Need;
use super::packing::{Offer, fill};
use super::round::Round;
use crate::rules::expansion::Want;
use crate::rules::placement::members::Member;

/// In the order in which room is counted on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Occupied,
    Empty,
    Silent,
    Booting,
    Resting,
}

pub(super) struct Bin<'a> {
    pub id: WorkerId,
    pub machine: Option<usize>,
    pub stage: Stage,
    /// What the plan has not given out yet.
    pub room: Resources,
    /// The room before spares and headroom took theirs, since warm sandboxes may wait in what those keep free.
    pub unoccupied: Resources,
    /// What saved sandboxes would give up for a claim. A move or a warm sandbox cannot have it.
    pub saved_room: Resources,
    pub offer: Offer<'a>,
    pub counts_as_machine: bool,
    pub need: Option<Need>,
}

impl<'a> Bin<'a> {
    fn new(id: &WorkerId, stage: Stage, room: Resources, offer: Offer<'a>) -> Self {
        Self {
            id: id.clone(),
            machine: None,
            stage,
            room,
            unoccupied: room,
            saved_room: Resources::default(),
            offer,
            counts_as_machine: true,
            need: None,
        }
    }

    fn of_worker(worker: &'a Member, stage: Stage) -> Self {
        Self {
            saved_room: worker.room_for_claims() - worker.room(),
            ..Self::new(&worker.availability.id, stage, worker.room(), Offer::of(&worker.availability))
        }
    }
}

impl<'a> Round<'a> {
    pub(super) fn bins(&self) -> Vec<Bin<'a>> {
        let is_hand_started = |id| !self.record.machines.contains_key(id);
        let others = self.facts.members.iter();
        let others = others
            .filter(|worker| worker.availability.takes_claims && is_hand_started(&worker.availability.id));
        let mut bins: Vec<_> = others
            .map(|worker| Bin {
                // The worker may be a machine that the inventory fails to show.
                counts_as_machine: worker.availability.group.is_some() || self.fresh_listing().is_none(),
                need: (worker.reserved.slots > 0).then_some(Need::Sandboxes),
                ..Bin::of_worker(
                    worker,
                    if worker.reserved.slots > 0 { Stage::Occupied } else { Stage::Empty },
                )
            })
            .chain((0..self.machines.len()).filter_map(|machine| self.bin_of(machine)))
            .collect();
        // Of the empty machines, those that cannot go are counted on first, then those that keep the most warm,
        // then those that were used last. One that is being emptied comes after all others.
        bins.sort_by_key(|bin| {
            let machine = bin.machine.map(|machine| &self.machines[machine]);
            let rank = machine.filter(|_| bin.stage == Stage::Empty).map(|machine| {
                let quiet_since = machine.worker.map(|worker| worker.quiet_since);
                let warm = machine.worker.map_or(0, |worker| self.facts.warm.count_on(worker.uid));
                (machine.may_go, machine.is_outdated(), Reverse((warm, quiet_since)))
            });
            (bin.stage, machine.is_some_and(|machine| machine.is_emptying), rank)
        });
        bins
    }

    pub(super) fn bin_of(&self, position: usize) -> Option<Bin<'a>> {
        let machine = &self.machines[position];
        let is_occupied = machine.sandboxes() > 0;
        let stage = match machine.standing {
            Standing::Serving if is_occupied => Stage::Occupied,
            Standing::Serving => Stage::Empty,
            Standing::Silent if !machine.is_cordoned => Stage::Silent,
            Standing::Booting => Stage::Booting,
            Standing::Resting => Stage::Resting,
            _ => return None,
        };
        let bin = match (stage, machine.worker) {
            (Stage::Booting, _) => {
                let name = &machine.record.group;
                let shape = match &machine.record.asked_as {
                    Some(asked) => self.expected_of(name, (**asked).clone()),
                    None => self.expected(name, self.facts.settings.groups.get(name)?),
                };
                let room = self.facts.settings.usable(shape.capacity);
                Bin::new(&machine.id, stage, room, self.expected_offer(name, shape.labels))
            }
            (Stage::Silent, _) | (_, None) => {
                Bin::new(&machine.id, stage, Resources::default(), Offer::default())
            }
            (_, Some(worker)) => Bin::of_worker(worker, stage),
        };
        let need = (is_occupied && !machine.is_emptying).then_some(Need::Sandboxes);
        Some(Bin { machine: Some(position), need, ..bin })
    }
}

pub(super) fn pack<'a, 'b: 'a>(
    bins: impl Iterator<Item = &'a mut Bin<'b>>,
    wants: &mut Vec<Want>,
    need: Need,
) {
    for bin in bins {
        if fill(&mut bin.room, &bin.offer, &bin.id, wants) {
            bin.need.get_or_insert(need);
        }
    }
}
