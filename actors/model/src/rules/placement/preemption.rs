//! Which sandboxes give way to a claim that finds no room: those of the lowest priority, and then the fewest.

use std::cmp::Reverse;
use std::ops::Bound::{Excluded, Unbounded};

use sandfleet_events::{Resources, SandboxUid, WorkerUid};

use super::members::{Member, Members};
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::notices::Reservation;

/// A victim's priority is lower than the claim's by this much, or more.
const PRIORITY_GAP: u32 = 10;
/// The search ends once this many workers would do. They come by their lowest priority.
const MOST_COMPARED: usize = 32;
/// The search also ends after this many workers, so that a claim which fits nowhere does not cost a look at every sandbox.
const MOST_EXAMINED: usize = 256;

type Victim = (SandboxUid, Reservation);

impl Members {
    /// The worker, and who must leave it.
    pub(super) fn find_victims(&self, claim: &SandboxRecord) -> Option<(WorkerUid, Vec<SandboxUid>)> {
        let ceiling = claim.spec.priority.checked_sub(PRIORITY_GAP)?;
        let required = claim.required_labels();
        let may_take = |member: &&Member| {
            member.usable.holds(claim.spec.size()) && member.availability.may_be_offered(claim, &required)
        };
        let workers = self.by_lowest_priority.range(..=(ceiling, WorkerUid::MAX));
        let workers = workers.filter_map(|&(_, uid)| self.get(uid)).filter(may_take).take(MOST_EXAMINED);
        let options = workers.filter_map(|member| {
            let staying = member.sandboxes().map(|uid| (uid, self.reservations[&uid]));
            let staying = staying.filter(|(_, held)| held.preempted_by.is_none()).collect();
            Some((
                member.uid,
                choose_victims(staying, member.usable - member.incoming, claim.spec.size(), ceiling)?,
            ))
        });
        let (worker, victims) = options.take(MOST_COMPARED).min_by_key(|(_, victims)| {
            let priorities = victims.iter().map(|(_, held)| held.priority);
            (priorities.clone().max(), victims.len(), priorities.sum::<u32>())
        })?;
        Some((worker, victims.into_iter().map(|(uid, _)| uid).collect()))
    }

    /// A worker on which saved sandboxes can make the room, by hibernating early. The worker `first` is preferred.
    pub(super) fn find_saved_room(
        &self,
        claim: &SandboxRecord,
        first: Option<WorkerUid>,
    ) -> Option<(WorkerUid, Vec<SandboxUid>)> {
        let &(lowest, _) = self.saved.first()?;
        let next = |&worker: &WorkerUid| {
            self.saved
                .range((Excluded((worker, SandboxUid::MAX)), Unbounded))
                .next()
                .map(|&(worker, _)| worker)
        };
        let required = claim.required_labels();
        let workers = first.into_iter().chain(std::iter::successors(Some(lowest), next)).take(MOST_EXAMINED);
        let able = workers.filter_map(|uid| self.get(uid));
        able.filter(|member| member.availability.may_be_offered(claim, &required)).find_map(|member| {
            let staying = member.sandboxes().map(|uid| (uid, self.reservations[&uid]));
            let staying = staying.filter(|(_, held)| held.preempted_by.is_none());
            // Being saved takes the place of having a low priority.
            let ranked =
                staying.map(|(uid, held)| (uid, Reservation { priority: (!held.is_saved).into(), ..held }));
            let victims =
                choose_victims(ranked.collect(), member.usable - member.incoming, claim.spec.size(), 0)?;
            Some((member.uid, victims.into_iter().map(|(uid, _)| uid).collect()))
        })
    }

    pub(super) fn mark_victims(&mut self, victims: &[SandboxUid], claim: SandboxUid) {
        for victim in victims {
            self.reservations.entry(*victim).and_modify(|held| held.preempted_by = Some(claim));
        }
    }

    /// The worker has handed `claim` back, and may have ended none of its victims.
    pub(super) fn unmark_victims(&mut self, worker: WorkerUid, claim: SandboxUid) {
        for sandbox in self.get(worker).into_iter().flat_map(Member::sandboxes).collect::<Vec<_>>() {
            self.reservations
                .entry(sandbox)
                .and_modify(|held| _ = held.preempted_by.take_if(|by| *by == claim));
        }
    }
}

/// None if `need` would not fit even with all up to `ceiling` gone.
fn choose_victims(
    mut held: Vec<Victim>,
    usable: Resources,
    need: Resources,
    ceiling: u32,
) -> Option<Vec<Victim>> {
    held.sort_by_key(|&(uid, held)| (held.priority, uid));
    let mut wanted = held.iter().fold(need, |sum, (_, held)| sum + held.size);
    let (mut left, mut lowest_enough) = (wanted, 0);
    for (_, held) in held.iter().take_while(|(_, held)| held.priority <= ceiling) {
        if !usable.holds(left) {
            left = left - held.size;
            lowest_enough = held.priority;
        }
    }
    if !usable.holds(left) {
        return None;
    }
    held.retain(|(_, held)| held.priority <= lowest_enough);
    let mut victims = Vec::new();
    while !usable.holds(wanted) {
        let short = wanted - usable;
        let merit = |(_, held): &Victim| {
            (Reverse(share_covered(held.size, short)), held.priority, held.size.memory_mib)
        };
        let best = (0..held.len()).min_by_key(|&position| merit(&held[position]))?;
        let victim = held.remove(best);
        wanted = wanted - victim.1.size;
        victims.push(victim);
    }
    // A later victim can make an earlier one needless.
    victims.sort_by_key(|(_, held)| Reverse(held.priority));
    victims.retain(|(_, held)| {
        let may_stay = usable.holds(wanted + held.size);
        if may_stay {
            wanted = wanted + held.size;
        }
        !may_stay
    });
    Some(victims)
}

/// In millionths, summed over the resources that are short.
fn share_covered(size: Resources, short: Resources) -> u64 {
    let pairs =
        [(size.cpu_millis, short.cpu_millis), (size.memory_mib, short.memory_mib), (size.slots, short.slots)];
    let share =
        |(size, short): (u32, u32)| (u64::from(size.min(short)) * 1_000_000).checked_div(short.into());
    pairs.into_iter().filter_map(share).sum()
}
