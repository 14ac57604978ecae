//! What each machine is needed for: its sandboxes, waiting claims, spares, headroom, warm sandboxes, then
//! the minimum.
//!
//! Machines on their way count, and the planner's own cordons are lifted before any machine is added.

use std::borrow::Cow;

use sandfleet_events::{Labels, Resources, Standing, WorkerId};

use super::growth::Growth;
use super::machine::Need;
use super::packing::{fill, waiting_claims, warm_sandboxes};
use super::round::Round;
use crate::records::pool::Shape;
use crate::rules::commands::notices::Directive;
use crate::rules::expansion::Want;

/// In the order in which room is counted on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Occupied,
    Empty,
    Silent,
    Booting,
    Resting,
}

/// A machine, or a worker that someone else started.
struct Bin<'a> {
    id: WorkerId,
    machine: Option<usize>,
    stage: Stage,
    room: Resources,
    /// The room with spares and headroom left out, since warm sandboxes may wait in what those keep free.
    room_for_warm: Resources,
    labels: Cow<'a, Labels>,
    counts_as_machine: bool,
    need: Option<Need>,
}

impl<'a> Round<'a> {
    pub(super) fn allot(&mut self) {
        let mut bins = self.bins();
        self.allot_waiting_claims(&mut bins);
        bins.iter_mut().for_each(|bin| bin.room_for_warm = bin.room);
        // Workers that the network hides may all come back, so only waiting claims add machines.
        let (settings, may_add) = (self.facts.settings, !self.facts.suspects_network);

        let spares = (settings.spare_machines, "spare_machines");
        let is_spare = |bin: &Bin<'_>| bin.need == Some(Need::Spare);
        self.allot_machines(&mut bins, Need::Spare, spares, is_spare, may_add);
        bins.iter_mut().filter(|bin| is_spare(bin)).for_each(|bin| bin.room = Resources::default());

        let (size, wanted, kept) = (self.headroom.claim, self.headroom.wanted, self.headroom.kept);
        let claims = |count| vec![Want { size, selector: Labels::default(), count, failed_on: Vec::new() }];
        if wanted > 0 {
            let mut wants = claims(wanted);
            pack(bins.iter_mut(), &mut wants, Need::Headroom);
            let purpose = format!("to keep {} free for the claims of one boot time", self.headroom.room());
            self.add_for_claims(&mut bins, &mut wants, Need::Headroom, |_| purpose.clone());
        }
        self.allot_warm_sandboxes(&mut bins, may_add);
        let minimum = (settings.min_machines, "min_machines");
        self.allot_machines(&mut bins, Need::Minimum, minimum, |bin| bin.need.is_some(), may_add);
        let in_service = bins.iter_mut().filter(|bin| bin.stage != Stage::Resting);
        pack(in_service, &mut claims(kept.saturating_sub(wanted)), Need::Lately);
        self.keep_what_warm_sandboxes_lately_needed(&mut bins);

        for Bin { machine, stage, need, .. } in bins {
            let Some((machine, need)) = machine.zip(need) else { continue };
            self.machines[machine].need = Some(need);
            if stage == Stage::Resting {
                self.direct(machine, Directive::Uncordon(format!("it is needed {need}")));
            }
        }
    }

    /// No waiting claim fits on a worker that takes claims, and a resting one is there sooner than a booting one.
    fn allot_waiting_claims(&mut self, bins: &mut Vec<Bin<'a>>) {
        let mut wants = waiting_claims(self.facts.queue);
        for stage in [Stage::Resting, Stage::Booting] {
            pack(bins.iter_mut().filter(|bin| bin.stage == stage), &mut wants, Need::Waiting);
        }
        self.add_for_claims(bins, &mut wants, Need::Waiting, |held| match held {
            1 => "for 1 waiting claim".to_owned(),
            _ => format!("for {held} waiting claims"),
        });
        self.warn_of_unmet(&wants, "claims wait");
    }

    /// Warm sandboxes cost a machine only where the machines that are needed anyway lack the room.
    fn allot_warm_sandboxes(&mut self, bins: &mut Vec<Bin<'a>>, may_add: bool) {
        let mut wants = warm_sandboxes(&self.facts.warm.wanted);
        for is_needed in [true, false] {
            for bin in bins.iter_mut().filter(|bin| bin.need.is_some() == is_needed) {
                if fill(&mut bin.room_for_warm, &bin.labels, &bin.id, &mut wants) {
                    bin.need.get_or_insert(Need::Warm);
                }
            }
        }
        if may_add {
            self.add_for_claims(bins, &mut wants, Need::Warm, |held| format!("to keep {held} warm"));
            self.warn_of_unmet(&wants, "warm sandboxes are wanted");
        }
    }

    /// A load that hovers where they just fit would otherwise add and remove one machine over and over.
    fn keep_what_warm_sandboxes_lately_needed(&mut self, bins: &mut [Bin<'a>]) {
        let (needed_at, now) = (&mut self.memory.needed_warm_at, self.facts.now);
        needed_at.retain(|_, &mut at| now < at + self.facts.settings.empty_grace);
        for bin in bins.iter_mut() {
            if bin.need == Some(Need::Warm) {
                needed_at.insert(bin.id.clone(), now);
            } else if bin.stage != Stage::Resting && needed_at.contains_key(&bin.id) {
                bin.need.get_or_insert(Need::Lately);
            }
        }
    }

    fn add_for_claims(
        &mut self,
        bins: &mut Vec<Bin<'a>>,
        wants: &mut Vec<Want>,
        need: Need,
        purpose: impl Fn(u32) -> String,
    ) {
        while !wants.is_empty()
            && let Some(added) = self.scale_out(Growth::Claims(wants), &purpose)
        {
            let first = bins.len();
            bins.extend(added.filter_map(|machine| self.bin_of(machine)));
            pack(bins[first..].iter_mut(), wants, need);
        }
    }

    /// Sets whole machines aside until `is_counted` picks `least` of them.
    fn allot_machines(
        &mut self,
        bins: &mut Vec<Bin<'a>>,
        need: Need,
        (least, setting): (u32, &str),
        is_counted: impl Fn(&Bin<'_>) -> bool,
        may_add: bool,
    ) {
        let counted = bins.iter().filter(|bin| bin.counts_as_machine && is_counted(bin)).count();
        let mut missing = (least as usize).saturating_sub(counted);
        for bin in bins.iter_mut().filter(|bin| bin.counts_as_machine && bin.need.is_none()).take(missing) {
            bin.need = Some(need);
            missing -= 1;
        }
        while missing > 0 && may_add {
            let order = Growth::Machines { count: missing as u32, like: None };
            let Some(added) = self.scale_out(order, &|_| format!("for {setting} = {least}")) else { break };
            missing -= added.len();
            bins.extend(
                added.filter_map(|machine| self.bin_of(machine)).map(|bin| Bin { need: Some(need), ..bin }),
            );
        }
    }

    fn bins(&self) -> Vec<Bin<'a>> {
        let is_hand_started = |id| !self.record.machines.contains_key(id);
        let others = self.facts.members.iter();
        let others = others
            .filter(|worker| worker.availability.takes_claims && is_hand_started(&worker.availability.id));
        let mut bins: Vec<_> = others
            .map(|worker| Bin {
                id: worker.availability.id.clone(),
                machine: None,
                stage: if worker.reserved.slots > 0 { Stage::Occupied } else { Stage::Empty },
                room: worker.room(),
                room_for_warm: worker.room(),
                labels: Cow::Borrowed(&worker.availability.labels),
                // The worker may be a machine that the inventory fails to show.
                counts_as_machine: worker.availability.group.is_some() || self.fresh_listing().is_none(),
                need: (worker.reserved.slots > 0).then_some(Need::Sandboxes),
            })
            .chain((0..self.machines.len()).filter_map(|machine| self.bin_of(machine)))
            .collect();
        // Of the empty machines, those that cannot go are counted on first, then those that keep the most warm,
        // then those that were used last.
        bins.sort_by_key(|bin| {
            let machine =
                bin.machine.map(|machine| &self.machines[machine]).filter(|_| bin.stage == Stage::Empty);
            let rank = machine.map(|machine| {
                let quiet_since = machine.worker.map(|worker| worker.quiet_since);
                let warm = machine.worker.map_or(0, |worker| self.facts.warm.count_on(worker.uid));
                (machine.may_go, machine.is_outdated(), std::cmp::Reverse((warm, quiet_since)))
            });
            (bin.stage, rank)
        });
        bins
    }

    fn bin_of(&self, position: usize) -> Option<Bin<'a>> {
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
        let (room, labels) = match (stage, machine.worker) {
            (Stage::Booting, _) => {
                let name = &machine.record.group;
                let Shape { capacity, labels } = match &machine.record.asked_as {
                    Some(asked) => self.expected_of(name, (**asked).clone()),
                    None => self.expected(name, self.facts.settings.groups.get(name)?),
                };
                (self.facts.settings.usable(capacity), Cow::Owned(labels))
            }
            (Stage::Silent, _) | (_, None) => Default::default(),
            (_, Some(worker)) => (worker.room(), Cow::Borrowed(&worker.availability.labels)),
        };
        let need = is_occupied.then_some(Need::Sandboxes);
        Some(Bin {
            id: machine.id.clone(),
            machine: Some(position),
            stage,
            room,
            room_for_warm: room,
            labels,
            counts_as_machine: true,
            need,
        })
    }
}

fn pack<'a, 'b: 'a>(bins: impl Iterator<Item = &'a mut Bin<'b>>, wants: &mut Vec<Want>, need: Need) {
    for bin in bins {
        if fill(&mut bin.room, &bin.labels, &bin.id, wants) {
            bin.need.get_or_insert(need);
        }
    }
}
