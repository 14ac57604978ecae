//! Which workers keep each template's warm sandboxes. Sharing twice changes nothing.

use std::collections::BTreeMap;

use sandfleet_events::{Ability, Resources, Uid, WarmShare};

use super::members::{Member, Members};
use super::warm::WarmPools;

/// Cuts shares down until they fit. The first ones are served first.
pub(crate) fn within_room(mut shares: Vec<WarmShare>, mut room: Resources) -> Vec<WarmShare> {
    shares.retain_mut(|share| {
        share.count = share.count.min(room.count_of(share.size));
        room = room - share.size.times(share.count);
        share.count > 0
    });
    shares
}

/// Claims follow warm sandboxes, so those go first where the pool has to pay anyway.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    InUse,
    Empty,
    Unneeded,
}

struct Sharing<'a> {
    pools: &'a WarmPools,
    members: &'a Members,
    is_scaled: bool,
    shares: BTreeMap<Uid, Vec<WarmShare>>,
}

impl WarmPools {
    /// The new shares of each worker for which they change.
    pub(super) fn share(&self, members: &Members, is_scaled: bool) -> Vec<(Uid, Vec<WarmShare>)> {
        let shares = self.kept.iter().filter_map(|(&uid, kept)| {
            let member = members.get(uid)?;
            let is_wanted = |share: &&WarmShare| {
                let template = self.wanted.binary_search_by_key(&&share.template, |wanted| &wanted.template);
                template.is_ok_and(|position| self.wanted[position].is_like(share)) && can_keep(member, share)
            };
            Some((uid, within_room(kept.shares.iter().filter(is_wanted).cloned().collect(), member.room())))
        });
        let mut sharing = Sharing { pools: self, members, is_scaled, shares: shares.collect() };
        self.wanted.iter().for_each(|wanted| sharing.settle(wanted));
        let present = |uid| self.kept.get(&uid).map_or(&[][..], |kept| &kept.shares);
        sharing.shares.into_iter().filter(|(uid, shares)| shares != present(*uid)).collect()
    }
}

fn can_keep(member: &Member, share: &WarmShare) -> bool {
    member.availability.keeps_warm
        && share.pin.needs().all(|need: Ability| need.is_among(&member.availability.labels))
}

impl Sharing<'_> {
    fn settle(&mut self, wanted: &WarmShare) {
        let holders = self.holders(wanted);
        let placed: u32 = holders.iter().map(|&(_, count, _)| count).sum();
        let movable: u32 =
            holders.iter().filter(|holder| holder.0 == Tier::Unneeded).map(|holder| holder.1).sum();
        let mut missing = wanted.count.saturating_sub(placed - movable);
        for tier in [Tier::InUse, Tier::Empty] {
            missing -= self.give(wanted, tier, missing);
        }
        self.give(wanted, Tier::Unneeded, missing.saturating_sub(movable));
        self.take_surplus(wanted);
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

    fn count(&self, worker: Uid, wanted: &WarmShare) -> u32 {
        let own =
            self.shares.get(&worker).into_iter().flatten().find(|share| share.template == wanted.template);
        own.map_or(0, |share| share.count)
    }

    fn holders(&self, wanted: &WarmShare) -> Vec<(Tier, u32, Uid)> {
        let holder = |&uid: &Uid| Some((self.tier(self.members.get(uid)?), self.count(uid, wanted), uid));
        self.shares.keys().filter_map(holder).filter(|&(_, count, _)| count > 0).collect()
    }

    /// Gives up to `most` more to workers of the tier, and says how many.
    fn give(&mut self, wanted: &WarmShare, tier: Tier, most: u32) -> u32 {
        if most == 0 {
            return 0;
        }
        let opening = |member: &Member| {
            let taken =
                self.shares.get(&member.uid).map(|shares| WarmShare::room(shares)).unwrap_or_default();
            let space = (member.room() - taken).count_of(wanted.size);
            let is_open = space > 0 && self.tier(member) == tier && can_keep(member, wanted);
            // Workers in use take turns, fewest first. Empty ones are filled one by one, so that few are held.
            let rank = || if tier == Tier::InUse { self.count(member.uid, wanted) } else { !taken.slots };
            is_open.then(|| (rank(), member.uid, space))
        };
        let mut openings: Vec<_> = self.members.iter().filter_map(opening).collect();
        openings.sort_unstable();
        let (mut left, at_a_time) = (most, if tier == Tier::InUse { 1 } else { most });
        while left > 0 && !openings.is_empty() {
            for (_, worker, space) in openings.iter_mut().take(left as usize) {
                let given = at_a_time.min(*space).min(left);
                (*space, left) = (*space - given, left - given);
                self.set(*worker, wanted, self.count(*worker, wanted) + given);
            }
            openings.retain(|&(_, _, space)| space > 0);
        }
        most - left
    }

    fn take_surplus(&mut self, wanted: &WarmShare) {
        let mut holders = std::collections::BinaryHeap::from(self.holders(wanted));
        let placed: u32 = holders.iter().map(|&(_, count, _)| count).sum();
        for _ in wanted.count..placed {
            let Some((tier, count, worker)) = holders.pop() else { return };
            self.set(worker, wanted, count - 1);
            holders.extend((count > 1).then_some((tier, count - 1, worker)));
        }
    }

    /// A worker's shares are in the order of their templates.
    fn set(&mut self, worker: Uid, wanted: &WarmShare, count: u32) {
        let shares = self.shares.entry(worker).or_default();
        match shares.binary_search_by_key(&&wanted.template, |share| &share.template) {
            Ok(position) if count == 0 => drop(shares.remove(position)),
            Ok(position) => shares[position].count = count,
            Err(position) if count > 0 => shares.insert(position, WarmShare { count, ..wanted.clone() }),
            Err(_) => {}
        }
    }
}
