//! What a Planner knows of its pool's warm sandboxes, and which of them a claim should take.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use sandfleet_events::{Algorithm, Fields, Timestamp, WarmPool, WarmShare, WarmStock, WorkerUid};

use super::index::amounts;
use super::members::Members;
use crate::records::sandbox::SandboxRecord;
use crate::rules::warm::{Kind, kind_for, kind_of};

/// The shares are gone over this often, which bounds how often they are logged as they follow the load.
const SHARING_PERIOD: Duration = Duration::from_secs(1);
/// After a change of templates or workers, further changes are gathered for this long.
const GATHER: Duration = Duration::from_millis(50);
/// A claim looks at this many of the workers that have one ready, and compares this many that would do.
const MOST_EXAMINED: usize = 256;
const MOST_COMPARED: usize = 16;

#[derive(Default)]
pub(crate) struct WarmPools {
    /// What the templates ask for.
    pub wanted: Vec<WarmShare>,
    /// Only workers that have a share.
    pub(crate) kept: BTreeMap<WorkerUid, Kept>,
    /// Workers that the pool could do without. Their shares move to any others that have room.
    pub(crate) unneeded: BTreeSet<WorkerUid>,
    ready_on: HashMap<Kind, BTreeSet<WorkerUid>>,
    pub(crate) share_at: Option<Timestamp>,
}

/// What one worker keeps.
pub(crate) struct Kept {
    pub shares: Vec<WarmShare>,
    /// For each share: what the last heartbeat said, less the claims that were sent there since.
    ready: Vec<u32>,
    trouble: Option<String>,
}

impl Kept {
    fn counts(&self) -> impl Iterator<Item = (&WarmShare, u32)> {
        self.shares.iter().zip(&self.ready).map(|(share, &ready)| (share, ready.min(share.count)))
    }

    fn ready_like(&self, share: &WarmShare) -> u32 {
        self.counts().find(|(own, _)| own.is_like(share)).map_or(0, |(_, ready)| ready)
    }
}

impl WarmPools {
    pub(crate) fn share_soon(&mut self, now: Timestamp) {
        self.share_by(now + GATHER);
    }

    pub(crate) fn share_later(&mut self, now: Timestamp) {
        self.share_by(now + SHARING_PERIOD);
    }

    fn share_by(&mut self, time: Timestamp) {
        if !self.wanted.is_empty() || !self.kept.is_empty() {
            self.share_at = Some(self.share_at.map_or(time, |due| due.min(time)));
        }
    }

    pub(crate) fn set_shares(&mut self, worker: WorkerUid, shares: Vec<WarmShare>) {
        let before = self.take(worker);
        let ready =
            shares.iter().map(|share| before.as_ref().map_or(0, |kept| kept.ready_like(share))).collect();
        if !shares.is_empty() {
            self.put(worker, Kept { shares, ready, trouble: before.and_then(|kept| kept.trouble) });
        }
    }

    pub(crate) fn set_ready(&mut self, worker: WorkerUid, stock: WarmStock) {
        if let Some(Kept { shares, .. }) = self.take(worker) {
            let ready = (0..shares.len()).map(|share| stock.ready.get(share).copied().unwrap_or(0)).collect();
            self.put(worker, Kept { shares, ready, trouble: stock.quoted_trouble() });
        }
    }

    fn take(&mut self, worker: WorkerUid) -> Option<Kept> {
        let kept = self.kept.remove(&worker)?;
        kept.shares.iter().for_each(|share| self.unlist(worker, kind_of(share)));
        Some(kept)
    }

    fn put(&mut self, worker: WorkerUid, kept: Kept) {
        for (share, _) in kept.counts().filter(|&(_, ready)| ready > 0) {
            self.ready_on.entry(kind_of(share)).or_default().insert(worker);
        }
        self.kept.insert(worker, kept);
    }

    fn unlist(&mut self, worker: WorkerUid, kind: Kind) {
        if self.ready_on.get_mut(&kind).is_some_and(|workers| workers.remove(&worker) && workers.is_empty()) {
            self.ready_on.remove(&kind);
        }
    }

    /// A worker that has one ready for the claim. Taking the fullest lets the others empty.
    pub(crate) fn choose(
        &self,
        claim: &SandboxRecord,
        members: &Members,
        algorithm: Algorithm,
    ) -> Option<WorkerUid> {
        let holders = self.ready_on.get(&kind_for(&claim.spec).filter(|_| claim.saved.is_none())?)?;
        let required = claim.required_labels();
        let holders = holders.iter().take(MOST_EXAMINED).filter_map(|&uid| members.get(uid));
        let fitting = holders.filter(|member| {
            member.room().holds(claim.spec.size()) && member.availability.may_be_offered(claim, &required)
        });
        let options = fitting.take(MOST_COMPARED).map(|member| (amounts(member.room()), member.uid));
        if algorithm == Algorithm::Spread { options.max() } else { options.min() }.map(|(_, uid)| uid)
    }

    pub(crate) fn note_offer(&mut self, worker: WorkerUid, claim: &SandboxRecord) {
        let Some(kind) = kind_for(&claim.spec).filter(|_| claim.saved.is_none()) else { return };
        let Some(kept) = self.kept.get_mut(&worker) else { return };
        let mut stocks = kept
            .shares
            .iter()
            .zip(&mut kept.ready)
            .filter(|(share, ready)| kind_of(share) == kind && **ready > 0);
        let Some((_, ready)) = stocks.next() else { return };
        *ready -= 1;
        if *ready == 0 && stocks.next().is_none() {
            self.unlist(worker, kind);
        }
    }

    /// How many the worker is to keep.
    pub fn count_on(&self, worker: WorkerUid) -> u32 {
        self.kept.get(&worker).map_or(0, |kept| WarmShare::room(&kept.shares).slots)
    }

    pub fn troubles(&self) -> impl Iterator<Item = (WorkerUid, &str)> {
        self.kept.iter().filter_map(|(&worker, kept)| Some((worker, kept.trouble.as_deref()?)))
    }

    pub fn show(&self) -> Vec<WarmPool> {
        let mut sums: HashMap<_, (u32, u32)> = HashMap::new();
        for (share, ready) in self.kept.values().flat_map(Kept::counts) {
            let sum = sums.entry((&share.template, share.pin, share.size)).or_default();
            *sum = (sum.0 + share.count, sum.1 + ready);
        }
        let show = |wanted: &WarmShare| {
            let (placed, ready) =
                sums.get(&(&wanted.template, wanted.pin, wanted.size)).copied().unwrap_or_default();
            let (template, tenant) = (wanted.template.name.clone(), wanted.template.tenant.clone());
            Fields::<WarmPool> { template, tenant, wanted: wanted.count, placed, ready }.into()
        };
        self.wanted.iter().map(show).collect()
    }
}
