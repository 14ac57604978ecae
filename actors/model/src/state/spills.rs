//! The ids of claims that went on to another region.
//!
//! A caller whose answer was lost sends its claim again. If this region had room by then, the claim would run
//! twice. So it remembers that it passed the id on, and passes it on again.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use sandfleet_events::{ApiError, ErrorCode, SandboxId, SandboxKey, TenantId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::limits::MAX_REQUESTS;

pub(crate) const KEEP_SPILLS: Duration = Duration::from_hours(24);
/// Past this many, a tenant's oldest is forgotten early. Changing it changes what a log replays to.
const MAX_OF_TENANT: usize = 100_000;
/// None is forgotten sooner than this: the claim that would push it out is refused.
const KEEP_AT_LEAST: Duration = Duration::from_mins(10);
/// Likewise past this many, so that no tenant pushes out another's.
const MAX_IN_ALL: usize = 1_000_000;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Spill {
    pub until: Timestamp,
    pub key: SandboxKey,
    /// The claim lacked only room, and so could have waited here.
    pub may_wait: bool,
}

#[derive(Default)]
pub(crate) struct Spills {
    by_tenant: BTreeMap<TenantId, OfTenant>,
    count: usize,
}

#[derive(Default)]
struct OfTenant {
    latest: HashMap<SandboxId, (Timestamp, bool)>,
    oldest_first: VecDeque<Spill>,
}

impl OfTenant {
    /// Gives how many.
    fn forget_old(&mut self, now: Timestamp) -> usize {
        let before = self.oldest_first.len();
        while let Some(Spill { until, key, .. }) = self.oldest_first.front()
            && (*until <= now || self.oldest_first.len() > MAX_OF_TENANT)
        {
            // The id may have been added again since.
            if self.latest.get(&key.id).is_some_and(|(latest, _)| latest == until) {
                self.latest.remove(&key.id);
            }
            self.oldest_first.pop_front();
        }
        before - self.oldest_first.len()
    }
}

pub(crate) fn spill_code(may_wait: bool) -> ErrorCode {
    if may_wait { ErrorCode::Spilled } else { ErrorCode::Declined }
}

impl Spills {
    pub fn add(&mut self, spill: Spill, now: Timestamp) {
        let own = self.by_tenant.entry(spill.key.tenant.clone()).or_default();
        own.latest.insert(spill.key.id.clone(), (spill.until, spill.may_wait));
        own.oldest_first.push_back(spill);
        self.count = self.count + 1 - own.forget_old(now);
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        self.count -= self.by_tenant.values_mut().map(|own| own.forget_old(now)).sum::<usize>();
        self.by_tenant.retain(|_, own| !own.oldest_first.is_empty());
    }

    pub fn forget_tenant(&mut self, tenant: &TenantId) {
        self.count -= self.by_tenant.remove(tenant).map_or(0, |own| own.oldest_first.len());
    }

    /// The answer that this id has had before.
    pub fn repeat(&self, key: &SandboxKey, now: Timestamp) -> Option<ApiError> {
        let &(until, may_wait) = self.by_tenant.get(&key.tenant)?.latest.get(&key.id)?;
        (now < until)
            .then(|| ApiError::new(spill_code(may_wait), format!("claim {key} has gone on from here before")))
    }

    pub fn has_room(&self, tenant: &TenantId, now: Timestamp) -> bool {
        // Claims that are not committed yet will each push out one more.
        let first_to_go = self.by_tenant.get(tenant).and_then(|own| {
            own.oldest_first.get((own.oldest_first.len() + MAX_REQUESTS).checked_sub(MAX_OF_TENANT)?)
        });
        match first_to_go {
            Some(oldest) => oldest.until + KEEP_AT_LEAST <= now + KEEP_SPILLS,
            None => self.count < MAX_IN_ALL,
        }
    }

    pub fn all(&self) -> Vec<Spill> {
        self.by_tenant.values().flat_map(|own| own.oldest_first.iter().cloned()).collect()
    }
}

impl FromIterator<Spill> for Spills {
    fn from_iter<I: IntoIterator<Item = Spill>>(all: I) -> Self {
        let mut spills = Self::default();
        all.into_iter().for_each(|spill| spills.add(spill, Timestamp::MIN));
        spills
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Uid;

    use super::*;
    use crate::testing::at;

    fn spilled(tenant: &str, number: u64, until: Timestamp) -> Spill {
        Spill {
            until,
            key: SandboxKey { tenant: tenant.parse().unwrap(), id: Uid(number).into() },
            may_wait: true,
        }
    }

    #[test]
    fn a_flood_is_refused_before_it_could_push_out_a_recent_id_and_costs_other_tenants_nothing() {
        let (quiet, until) = (spilled("quiet", 0, at(0) + KEEP_SPILLS), at(0) + KEEP_SPILLS);
        let flood = (0..=MAX_OF_TENANT as u64).map(|number| spilled("loud", number, until));
        let spills: Spills = [quiet.clone()].into_iter().chain(flood).collect();
        let has_room = |tenant: &str, now| spills.has_room(&tenant.parse().unwrap(), now);
        assert_eq!(
            [has_room("loud", at(1)), has_room("quiet", at(1)), has_room("loud", at(0) + KEEP_AT_LEAST)],
            [false, true, true]
        );
        assert_eq!(spills.repeat(&quiet.key, at(1)).map(|error| error.code), Some(ErrorCode::Spilled));
        assert_eq!((spills.repeat(&quiet.key, until), spills.count), (None, MAX_OF_TENANT + 1));
    }

    #[test]
    fn an_id_that_spilled_again_outlasts_its_first_entry() {
        let mut spills: Spills = [spilled("a", 1, at(1)), spilled("a", 1, at(9))].into_iter().collect();
        spills.forget_old(at(5));
        assert!(spills.repeat(&spilled("a", 1, at(0)).key, at(5)).is_some());
        spills.forget_old(at(9));
        assert_eq!((spills.by_tenant.len(), spills.count), (0, 0));
    }
}
