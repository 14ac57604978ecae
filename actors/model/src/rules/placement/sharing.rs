//! Which workers keep each template's warm sandboxes. Sharing twice changes nothing.

use std::collections::{BTreeMap, BinaryHeap};

use sandfleet_events::{Ability, Fields, Resources, WarmShare, WorkerUid};

use super::members::{Member, Members};
use super::warm::WarmPools;
use crate::rules::warm::within_room;

/// A template that is short looks at this many of the workers that could take more.
const MOST_COMPARED: usize = 1024;

/// Claims follow warm sandboxes, so those go first where the pool has to pay anyway.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    InUse,
    Empty,
    Unneeded,
}

/// How many of one template each worker keeps.
type Holders = BTreeMap<WorkerUid, u32>;

/// A worker that has room to spare.
struct Opening {
    worker: WorkerUid,
    tier: Tier,
    room: Resources,
    taken_slots: u32,
    abilities: u32,
}

struct Sharing<'a> {
    pools: &'a WarmPools,
    members: &'a Members,
    is_scaled: bool,
    /// What of their present shares the workers may keep.
    kept: BTreeMap<WorkerUid, Vec<WarmShare>>,
    /// Finding these takes a look at every worker, so it is done only once a template is short.
    openings: Option<Vec<Opening>>,
}

impl WarmPools {
    /// The new shares of each worker for which they change, in the order of their templates.
    pub(super) fn share(&self, members: &Members, is_scaled: bool) -> Vec<(WorkerUid, Vec<WarmShare>)> {
        let kept = self.kept.iter().filter_map(|(&uid, kept)| {
            let member = members.get(uid)?;
            let may_stay = |share: &&WarmShare| self.position_of(share).is_some() && can_keep(member, share);
            Some((uid, within_room(kept.shares.iter().filter(may_stay).cloned().collect(), member.room())))
        });
        let mut sharing = Sharing { pools: self, members, is_scaled, kept: kept.collect(), openings: None };
        let mut all_holders = vec![Holders::new(); self.wanted.len()];
        for (&worker, shares) in &sharing.kept {
            for (position, count) in
                shares.iter().filter_map(|share| Some((self.position_of(share)?, share.count)))
            {
                all_holders[position].insert(worker, count);
            }
        }
        let mut shares: BTreeMap<_, Vec<_>> = self.kept.keys().map(|&worker| (worker, Vec::new())).collect();
        for (wanted, mut holders) in self.wanted.iter().zip(all_holders) {
            sharing.settle(wanted, &mut holders);
            for (worker, count) in holders.into_iter().filter(|&(_, count)| count > 0) {
                shares
                    .entry(worker)
                    .or_default()
                    .push(Fields::<WarmShare> { count, ..wanted.clone().into() }.into());
            }
        }
        let present = |uid| self.kept.get(&uid).map_or(&[][..], |kept| &kept.shares);
        shares.into_iter().filter(|(uid, shares)| shares != present(*uid)).collect()
    }

    fn position_of(&self, share: &WarmShare) -> Option<usize> {
        let found = self.wanted.binary_search_by_key(&&share.template, |wanted| &wanted.template);
        found.ok().filter(|&position| self.wanted[position].is_like(share))
    }
}

fn can_keep(member: &Member, share: &WarmShare) -> bool {
    member.availability.keeps_warm && share.pin.needs().all(|need| need.is_among(&member.availability.labels))
}

/// One bit for each ability that `is_meant` picks.
fn bits(is_meant: impl Fn(Ability) -> bool) -> u32 {
    Ability::ALL.into_iter().fold(0, |bits, ability| bits << 1 | u32::from(is_meant(ability)))
}

impl Sharing<'_> {
    fn settle(&mut self, wanted: &WarmShare, holders: &mut Holders) {
        let unneeded = holders.iter().filter(|(worker, _)| self.pools.unneeded.contains(worker));
        let (placed, movable): (u32, u32) = (holders.values().sum(), unneeded.map(|(_, count)| count).sum());
        let mut missing = wanted.count.saturating_sub(placed - movable);
        for tier in [Tier::InUse, Tier::Empty] {
            missing -= self.give(wanted, holders, tier, missing);
        }
        self.give(wanted, holders, Tier::Unneeded, missing.saturating_sub(movable));
        self.take_surplus(wanted, holders);
    }

    fn tier(&self, member: &Member) -> Tier {
        if self.pools.unneeded.contains(&member.uid) {
            Tier::Unneeded
        } else if self.is_scaled && member.reserved.slots == 0 {
            Tier::Empty
        } else {
            Tier::InUse
        }
    }

    fn find_openings(&self) -> Vec<Opening> {
        let smallest =
            self.pools.wanted.iter().map(|wanted| wanted.size).fold(Resources::MAX, Resources::at_most);
        let opening = |member: &Member| {
            let taken = self.kept.get(&member.uid).map(|shares| WarmShare::room(shares)).unwrap_or_default();
            let room = member.room() - taken;
            (member.availability.keeps_warm && room.holds(smallest)).then(|| Opening {
                worker: member.uid,
                tier: self.tier(member),
                room,
                taken_slots: taken.slots,
                abilities: bits(|ability| ability.is_among(&member.availability.labels)),
            })
        };
        self.members.iter().filter_map(opening).collect()
    }

    /// Gives up to `most` more to workers of the tier, and says how many.
    fn give(&mut self, wanted: &WarmShare, holders: &mut Holders, tier: Tier, most: u32) -> u32 {
        if most == 0 {
            return 0;
        }
        let mut openings = self.openings.take().unwrap_or_else(|| self.find_openings());
        let needs = bits(|ability| wanted.pin.needs().any(|need| need == ability));
        let fitting = openings.iter_mut().filter(|opening| {
            opening.tier == tier && opening.abilities & needs == needs && opening.room.holds(wanted.size)
        });
        let mut fitting: Vec<_> = fitting.take(MOST_COMPARED).collect();
        // Workers in use take turns, fewest first. Empty ones are filled one by one, so that few are held.
        let takes_turns = tier == Tier::InUse;
        fitting.sort_by_cached_key(|opening| match takes_turns {
            true => (holders.get(&opening.worker).copied().unwrap_or(0), opening.taken_slots, opening.worker),
            false => (0, !opening.taken_slots, opening.worker),
        });
        let mut left = most;
        while left > 0 && !fitting.is_empty() {
            for opening in fitting.iter_mut().take(left as usize) {
                let given = opening.room.count_of(wanted.size).min(if takes_turns { 1 } else { left });
                opening.room = opening.room - wanted.size.times(given);
                opening.taken_slots += given;
                *holders.entry(opening.worker).or_default() += given;
                left -= given;
            }
            fitting.retain(|opening| opening.room.holds(wanted.size));
        }
        self.openings = Some(openings);
        most - left
    }

    fn take_surplus(&self, wanted: &WarmShare, holders: &mut Holders) {
        let placed: u32 = holders.values().sum();
        if placed <= wanted.count {
            return;
        }
        let ranked = |(&worker, &count): (&WorkerUid, &u32)| {
            Some((self.tier(self.members.get(worker)?), count, worker))
        };
        let mut worst_first: BinaryHeap<_> =
            holders.iter().filter(|&(_, &count)| count > 0).filter_map(ranked).collect();
        for _ in wanted.count..placed {
            let Some((tier, count, worker)) = worst_first.pop() else { return };
            holders.insert(worker, count - 1);
            worst_first.extend((count > 1).then_some((tier, count - 1, worker)));
        }
    }
}
