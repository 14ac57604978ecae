//! Claims that wait, by priority and then age.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use sandfleet_events::{Labels, Resources, SandboxUid, Timestamp};

use super::fit_tree::{Amounts, End, FitTree};
use super::index::amounts;
use crate::maps::SandboxMap;
use crate::records::sandbox::{Rank, SandboxRecord};
use crate::rules::commands::notices::Availability;
use crate::rules::load::Load;
use crate::rules::quotas::Waiting;

#[derive(Default)]
pub(crate) struct Queue {
    pub in_region: Rc<Waiting>,
    claims: SandboxMap<(Box<SandboxRecord>, Timestamp)>,
    by_selector: HashMap<Labels, FitTree<Rank>>,
    by_give_up_time: BTreeSet<(Timestamp, SandboxUid)>,
    /// The claims whose `env` or checkpoint this leader cannot decrypt. No worker is given one.
    pub locked: BTreeSet<SandboxUid>,
    pub load: Load,
}

/// A tree finds amounts that are large enough, and the queue needs claims that are small enough.
fn inverted((cpu, memory): Amounts) -> Amounts {
    (!cpu, !memory)
}

impl Queue {
    pub fn among(in_region: Rc<Waiting>) -> Self {
        Self { in_region, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.claims.len()
    }

    pub fn get(&self, uid: SandboxUid) -> Option<&SandboxRecord> {
        self.claims.get(&uid).map(|(claim, _)| &**claim)
    }

    pub fn contains(&self, uid: SandboxUid) -> bool {
        self.claims.contains_key(&uid)
    }

    /// The claims that will be given up first come first.
    pub fn claims(&self) -> impl Iterator<Item = &SandboxRecord> {
        self.by_give_up_time.iter().map(|(_, uid)| &*self.claims[uid].0)
    }

    pub fn push(&mut self, claim: Box<SandboxRecord>, give_up_at: Timestamp) {
        let tree = self.by_selector.entry(claim.required_labels().into_owned()).or_default();
        tree.insert(claim.rank(), inverted(amounts(claim.spec.size())));
        self.load = self.load + claim.spec.size().into();
        self.in_region.add(&claim.key.tenant);
        self.by_give_up_time.insert((give_up_at, claim.uid));
        self.claims.insert(claim.uid, (claim, give_up_at));
    }

    pub fn take(&mut self, uid: SandboxUid) -> Option<Box<SandboxRecord>> {
        let (claim, give_up_at) = self.claims.remove(&uid)?;
        self.locked.remove(&uid);
        self.load = self.load - claim.spec.size().into();
        self.in_region.remove(&claim.key.tenant);
        self.by_give_up_time.remove(&(give_up_at, uid));
        let required = claim.required_labels();
        let tree = self.by_selector.get_mut(&*required)?;
        tree.remove(&claim.rank());
        if tree.is_empty() {
            self.by_selector.remove(&*required);
        }
        Some(claim)
    }

    /// Takes the first claim that fits in `room` on `worker`, passing over those that do not.
    pub(crate) fn take_best_for(
        &mut self,
        worker: &Availability,
        room: Amounts,
    ) -> Option<Box<SandboxRecord>> {
        self.take(self.best_for(worker, room)?)
    }

    pub(crate) fn best_for(&self, worker: &Availability, room: Amounts) -> Option<SandboxUid> {
        let is_allowed =
            |rank: &Rank| !self.locked.contains(&rank.2) && worker.may_start(&self.claims[&rank.2].0);
        let matching = self.by_selector.iter().filter(|(selector, _)| worker.labels.satisfy(selector));
        let best =
            matching.filter_map(|(_, tree)| tree.find(&.., End::First, inverted(room), &is_allowed)).min()?;
        Some(best.2)
    }

    pub(crate) fn take_if_it_fits(
        &mut self,
        uid: SandboxUid,
        worker: &Availability,
        room: Resources,
    ) -> Option<Box<SandboxRecord>> {
        let (claim, _) = self.claims.get(&uid)?;
        let fits = !self.locked.contains(&uid)
            && room.holds(claim.spec.size())
            && worker.labels.satisfy(&claim.required_labels())
            && worker.may_start(claim);
        fits.then(|| self.take(uid))?
    }

    pub fn next_give_up_time(&self) -> Option<Timestamp> {
        self.by_give_up_time.first().map(|&(time, _)| time)
    }

    pub fn take_overdue(&mut self, now: Timestamp) -> Option<Box<SandboxRecord>> {
        let &(_, uid) = self.by_give_up_time.first().filter(|&&(time, _)| time <= now)?;
        self.take(uid)
    }
}
