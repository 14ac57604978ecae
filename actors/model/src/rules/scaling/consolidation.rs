//! Empties machines by moves, when the pool can do without their room.
//!
//! Such a machine is cordoned, and its sandboxes count against the room of the others. It rests like an empty one, so
//! whatever would add a machine takes it back first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use sandfleet_events::{Resources, Standing, Timestamp};

use super::bins::{Bin, Stage};
use super::machine::Need;
use super::packing::{fill, moving_sandboxes, warm_sandboxes};
use super::payoff::Payoff;
use super::round::Round;
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::notices::Directive;
use crate::rules::expansion::Want;
use crate::rules::placement::members::Member;

/// Each of these costs a plan some passes over all workers.
const MOST_EMPTYING: usize = 16;
const MOST_EXAMINED: usize = 16;
/// A machine is left alone for this long once it has been taken back, or has had its turn among too many.
const MACHINE_REST: Duration = Duration::from_mins(2);
/// A machine is taken back if its moves take this many times what was expected, and this much more.
const TIMEOUT_FACTOR: u32 = 3;
const TIMEOUT_MARGIN: Duration = Duration::from_mins(5);
const REST_AFTER_TIMEOUT: Duration = Duration::from_mins(30);

impl<'a> Round<'a> {
    /// Marks the machines that are still to be emptied. Any other is needed for its sandboxes again.
    pub(super) fn follow_consolidations(&mut self) {
        let (now, is_on) = (self.facts.now, self.facts.settings.consolidate);
        self.memory.left_alone_until.retain(|_, &mut until| now < until);
        let mut before: HashMap<_, _> = std::mem::take(&mut self.memory.emptying_until);
        for machine in self.machines.iter_mut().filter(|machine| machine.sandboxes() > 0) {
            let Some((id, until)) = before.remove_entry(&machine.id) else { continue };
            machine.is_emptying =
                is_on && machine.may_go && machine.standing == Standing::Resting && now < until;
            if machine.is_emptying {
                self.memory.emptying_until.insert(id, until);
            } else {
                let rest = if now < until { MACHINE_REST } else { REST_AFTER_TIMEOUT };
                self.memory.left_alone_until.insert(id, now + rest);
            }
        }
    }

    /// Gives the sandboxes of the machines that are being emptied their room on the others, if it is still there.
    pub(super) fn allot_consolidations(&self, bins: &mut [Bin<'a>]) {
        for source in 0..bins.len() {
            let machine = bins[source].machine.map(|machine| &self.machines[machine]);
            let machine = machine.filter(|machine| machine.is_emptying && bins[source].need.is_none());
            let Some(worker) = machine.and_then(|machine| machine.worker) else { continue };
            let sandboxes = self.yet_to_move(worker);
            let mut rooms: Vec<_> = bins.iter().map(|bin| bin.room).collect();
            if sandboxes.iter().all(|sandbox| sandbox.is_movable())
                && self.find_room(worker, &sandboxes, bins, &mut rooms)
            {
                bins.iter_mut().zip(rooms).for_each(|(bin, room)| bin.room = room);
                let freed = sandboxes.iter().map(|sandbox| sandbox.spec.size());
                bins[source].room = freed.fold(bins[source].room, |room, size| room + size);
            } else {
                bins[source].need = Some(Need::Sandboxes);
            }
        }
    }

    /// Begins to empty the machines that are cheapest to empty, while everything else still fits without them.
    pub(super) fn consolidate(&mut self, bins: &mut [Bin<'a>]) {
        let is_growing = bins.iter().any(|bin| match bin.stage {
            Stage::Booting | Stage::Resting => bin.need.is_some(),
            Stage::Occupied | Stage::Empty | Stage::Silent => false,
        });
        if is_growing || !self.facts.settings.consolidate {
            return;
        }
        let mut budget = self
            .budget(|machine| machine.is_emptying)
            .min(MOST_EMPTYING.saturating_sub(self.memory.emptying_until.len()));
        let candidates = self.candidates(bins);
        let are_too_many = candidates.len() > MOST_EXAMINED;
        for source in candidates.into_iter().take(MOST_EXAMINED) {
            if budget == 0 {
                return;
            }
            if self.try_to_empty(source, bins).is_some() {
                budget -= 1;
            } else if are_too_many {
                self.memory.left_alone_until.insert(bins[source].id.clone(), self.facts.now + MACHINE_REST);
            }
        }
    }

    /// Their positions among the bins, by the memory that would have to move.
    fn candidates(&self, bins: &[Bin<'a>]) -> Vec<usize> {
        let memory_to_move = |bin: &Bin<'_>| {
            let machine = &self.machines[bin.machine?];
            let worker = machine.worker?;
            let may_be_emptied = bin.stage == Stage::Occupied
                && machine.may_go
                && machine.flaw.is_none()
                && machine.need != Some(Need::Successor)
                && worker.horizon() == Timestamp::MIN
                && !self.memory.left_alone_until.contains_key(&machine.id);
            may_be_emptied.then(|| (worker.reserved - worker.saved).memory_mib)
        };
        let mut candidates: Vec<_> = bins
            .iter()
            .enumerate()
            .filter_map(|(source, bin)| Some((memory_to_move(bin)?, source)))
            .collect();
        candidates.sort_unstable();
        candidates.into_iter().map(|(_, source)| source).collect()
    }

    /// None if the machine stays.
    fn try_to_empty(&mut self, source: usize, bins: &mut [Bin<'a>]) -> Option<()> {
        let (machine, now) = (bins[source].machine?, self.facts.now);
        let is_awaiting_none =
            |worker: &&Member| worker.incoming.slots == 0 && bins[source].unoccupied == worker.room();
        let worker = self.machines[machine].worker.filter(is_awaiting_none)?;
        let sandboxes = self.yet_to_move(worker);
        let payoff =
            Payoff::of(sandboxes.iter().map(|sandbox| &**sandbox), now).filter(Payoff::is_worthwhile)?;
        let mut rooms: Vec<_> = bins.iter().map(|bin| bin.unoccupied).collect();
        if !self.find_room(worker, &sandboxes, bins, &mut rooms) || !self.can_do_without(source, bins, &rooms)
        {
            return None;
        }
        bins.iter_mut().zip(rooms).for_each(|(bin, room)| bin.unoccupied = room);
        bins[source].stage = Stage::Resting;
        bins[source].need = None;
        self.machines[machine].need = None;
        self.machines[machine].is_emptying = true;
        let until = now + payoff.duration() * TIMEOUT_FACTOR + TIMEOUT_MARGIN;
        self.memory.emptying_until.insert(bins[source].id.clone(), until);
        self.direct(machine, Directive::Cordon(reason(&payoff)));
        Some(())
    }

    /// Those that hold the worker's room, and are neither saved nor on their way.
    pub(super) fn yet_to_move(&self, worker: &Member) -> Vec<Arc<SandboxRecord>> {
        let facts = self.facts;
        let staying = worker.sandboxes().filter(|&uid| {
            !facts.moves.by_sandbox.contains_key(&uid) && !facts.members.saved.contains(&(worker.uid, uid))
        });
        staying.filter_map(|uid| facts.view.sandbox_by_uid(uid)).collect()
    }

    /// Puts each sandbox, largest first, on the fullest other worker that stays anyway. `rooms` are those of the bins.
    fn find_room(
        &self,
        source: &Member,
        sandboxes: &[Arc<SandboxRecord>],
        bins: &[Bin<'a>],
        rooms: &mut [Resources],
    ) -> bool {
        let stays = |bin: &Bin<'_>| {
            bin.stage == Stage::Occupied
                && bin.id != source.availability.id
                && bin.machine.is_none_or(|machine| !self.machines[machine].is_outdated())
        };
        let mut wants = moving_sandboxes(sandboxes.iter().map(|sandbox| (source, &**sandbox)));
        wants.iter_mut().all(|want| {
            let suits = |&target: &usize| {
                rooms[target].holds(want.size) && stays(&bins[target]) && bins[target].offer.suits(want)
            };
            let mut targets: Vec<_> = (0..bins.len()).filter(suits).collect();
            targets.sort_by_key(|&target| (rooms[target].cpu_millis, rooms[target].memory_mib));
            targets.into_iter().for_each(|target| _ = want.move_into(&mut rooms[target]));
            want.count == 0
        })
    }

    /// Whether the other machines that are needed have the minimum, the headroom and the warm sandboxes' room.
    fn can_do_without(&self, source: usize, bins: &[Bin<'a>], rooms: &[Resources]) -> bool {
        let others = || {
            let all = bins.iter().zip(rooms).enumerate();
            all.filter(|&(position, (bin, _))| position != source && bin.need.is_some())
                .map(|(_, other)| other)
        };
        let machines = others().filter(|(bin, _)| bin.counts_as_machine).count();
        let for_headroom = others().filter(|(bin, _)| bin.need != Some(Need::Spare));
        let claims =
            for_headroom.map(|(bin, &room)| u64::from((room + bin.saved_room).count_of(self.headroom.claim)));
        let mut warm: Vec<Want> = warm_sandboxes(&self.facts.warm.wanted);
        others().for_each(|(bin, &(mut room))| _ = fill(&mut room, &bin.offer, &bin.id, &mut warm));
        machines >= self.facts.settings.min_machines as usize
            && claims.sum::<u64>() >= self.headroom.kept.into()
            && warm.iter().all(|want| want.count == 0)
    }
}

fn reason(payoff: &Payoff) -> String {
    let what = match payoff.moves {
        1 => "its 1 sandbox fits".to_owned(),
        count => format!("its {count} sandboxes fit"),
    };
    let time = format_duration(Duration::from_secs(payoff.duration().as_secs().max(1)));
    let stay = format_duration(Duration::from_mins(payoff.stay.as_secs() / 60));
    format!("{what} on other machines: the moves take about {time}, and save about {stay} of this one")
}
