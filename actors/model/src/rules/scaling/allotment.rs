//! What each machine is needed for: its sandboxes, waiting claims, sandboxes that must move, spares, headroom, warm
//! sandboxes, then the minimum.
//!
//! Machines on their way count, and the planner's own cordons are lifted before any machine is added.

use sandfleet_events::{Resources, Standing};

use super::bins::{Bin, Stage, pack};
use super::growth::Growth;
use super::machine::Need;
use super::packing::{fill, moving_sandboxes, waiting_claims, warm_sandboxes};
use super::round::Round;
use crate::rules::commands::notices::Directive;
use crate::rules::expansion::Want;

/// Further sandboxes that must move are planned for once some of these have.
const MAX_MOVING: usize = 8192;

impl<'a> Round<'a> {
    pub(super) fn allot(&mut self) -> Vec<Bin<'a>> {
        let mut bins = self.bins();
        // Workers that the network hides may all come back, so only waiting claims add machines.
        let (settings, may_add) = (self.facts.settings, !self.facts.suspects_network);
        self.allot_waiting_claims(&mut bins);
        self.allot_moves(&mut bins, may_add);
        self.allot_consolidations(&mut bins);
        for bin in &mut bins {
            bin.unoccupied = bin.room;
            bin.room = bin.room + bin.saved_room;
        }

        let spares = (settings.spare_machines, "spare_machines");
        let is_spare = |bin: &Bin<'_>| bin.need == Some(Need::Spare);
        self.allot_machines(&mut bins, Need::Spare, spares, is_spare, may_add);
        bins.iter_mut().filter(|bin| is_spare(bin)).for_each(|bin| bin.room = Resources::default());

        let (size, wanted, kept) = (self.headroom.claim, self.headroom.wanted, self.headroom.kept);
        let claims = |count| vec![Want { size, count, ..Want::default() }];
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

        for bin in &bins {
            let Some((machine, need)) = bin.machine.zip(bin.need) else { continue };
            self.machines[machine].need = Some(need);
            // A spare must be empty, so its moves go on.
            let becomes_spare = need == Need::Spare && self.machines[machine].is_emptying;
            if bin.stage == Stage::Resting && !becomes_spare {
                self.direct(machine, Directive::Uncordon(format!("it is needed {need}")));
            }
        }
        bins
    }

    /// No waiting claim fits on a worker that takes claims, and a resting one is there sooner than a booting one.
    fn allot_waiting_claims(&mut self, bins: &mut Vec<Bin<'a>>) {
        let mut wants = waiting_claims(self.facts.queue);
        let count = |wants: &[Want]| wants.iter().map(|want| want.count).sum::<u32>();
        pack(bins.iter_mut().filter(|bin| bin.stage == Stage::Resting), &mut wants, Need::Waiting);
        let without_room = count(&wants);
        pack(bins.iter_mut().filter(|bin| bin.stage == Stage::Booting), &mut wants, Need::Waiting);
        self.add_for_claims(bins, &mut wants, Need::Waiting, |held| match held {
            1 => "for 1 waiting claim".to_owned(),
            _ => format!("for {held} waiting claims"),
        });
        // More headroom would not have helped those that no machine can be added for.
        self.memory.demand.note_waiting(without_room - count(&wants));
        self.warn_of_unmet(&wants, "claims wait");
    }

    /// The sandboxes of workers that drain, and of machines that must go, need room like claims.
    fn allot_moves(&mut self, bins: &mut Vec<Bin<'a>>, may_add: bool) {
        let facts = self.facts;
        let draining = facts.moves.draining.iter().filter_map(|&worker| facts.members.get(worker));
        let leaving = self
            .machines
            .iter()
            .filter(|machine| machine.standing == Standing::Leaving && machine.is_cordoned);
        let leaving = leaving
            .filter_map(|machine| machine.worker)
            .filter(|worker| !facts.moves.draining.contains(&worker.uid));
        let sandboxes: Vec<_> = (draining.chain(leaving).filter(|worker| worker.availability.is_heard()))
            .flat_map(|worker| self.yet_to_move(worker).into_iter().map(move |sandbox| (worker, sandbox)))
            .filter(|(_, sandbox)| sandbox.obstacle_to_move().is_none())
            .take(MAX_MOVING)
            .collect();
        let mut wants = moving_sandboxes(sandboxes.iter().map(|(worker, sandbox)| (*worker, &**sandbox)));
        // A move goes to an outdated machine only if no other has room.
        for is_outdated in [false, true] {
            let is_meant = |bin: &&mut Bin<'_>| {
                bin.machine.is_some_and(|machine| self.machines[machine].is_outdated()) == is_outdated
            };
            pack(bins.iter_mut().filter(is_meant), &mut wants, Need::Moves);
        }
        if may_add {
            self.add_for_claims(bins, &mut wants, Need::Moves, |held| match held {
                1 => "for 1 sandbox that must move".to_owned(),
                _ => format!("for {held} sandboxes that must move"),
            });
            self.warn_of_unmet(&wants, "sandboxes must move");
        }
    }

    /// Warm sandboxes cost a machine only where the machines that are needed anyway lack the room.
    fn allot_warm_sandboxes(&mut self, bins: &mut Vec<Bin<'a>>, may_add: bool) {
        let mut wants = warm_sandboxes(&self.facts.warm.wanted);
        let mut rooms: Vec<_> = bins.iter().map(|bin| bin.unoccupied).collect();
        for is_needed in [true, false] {
            for (bin, room) in
                bins.iter_mut().zip(&mut rooms).filter(|(bin, _)| bin.need.is_some() == is_needed)
            {
                if fill(room, &bin.offer, &bin.id, &mut wants) {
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
}
