//! The ids of claims that went on to another region.
//!
//! A caller whose answer was lost sends its claim again. If this region had room by then, the claim would run
//! twice. So it remembers that it passed the id on, and passes it on again.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use sandfleet_events::{ApiError, ErrorCode, RegionChange, SandboxKey, Timestamp};

use crate::journal::Batch;

const KEEP: Duration = Duration::from_hours(24);
/// Past this many, the oldest is forgotten early. Changing it changes what a log replays to.
const MAX_SPILLS: usize = 500_000;
/// None is forgotten sooner than this: claims that might spill are refused first.
const KEEP_AT_LEAST: Duration = Duration::from_mins(10);

#[derive(Default)]
pub(crate) struct Spills {
    until: HashMap<SandboxKey, Timestamp>,
    oldest_first: VecDeque<(Timestamp, SandboxKey)>,
}

impl Spills {
    pub fn add(&mut self, until: Timestamp, key: SandboxKey) {
        self.until.insert(key.clone(), until);
        self.oldest_first.push_back((until, key));
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        while let Some((until, key)) = self.oldest_first.front()
            && (*until <= now || self.oldest_first.len() > MAX_SPILLS)
        {
            // It may have been added again since.
            if self.until.get(key) == Some(until) {
                self.until.remove(key);
            }
            self.oldest_first.pop_front();
        }
    }

    /// The answer to a claim that may spill, if there must be no new decision.
    pub fn refusal(&self, key: &SandboxKey, now: Timestamp) -> Option<ApiError> {
        if self.until.get(key).is_some_and(|&until| now < until) {
            return Some(ApiError::new(
                ErrorCode::Spilled,
                format!("claim {key} has spilled from here before"),
            ));
        }
        // Claims that are not committed yet will each push out one more.
        let first_to_go = (self.oldest_first.len() + crate::fleet::MAX_REQUESTS).checked_sub(MAX_SPILLS)?;
        let (until, _) = self.oldest_first.get(first_to_go)?;
        (now + KEEP < *until + KEEP_AT_LEAST).then(|| {
            ApiError::overloaded(format!(
                "{MAX_SPILLS} claims with an id have spilled in {KEEP_AT_LEAST:?}: try again later, or leave the id out"
            ))
        })
    }

    pub fn oldest_first(&self) -> Vec<(Timestamp, SandboxKey)> {
        self.oldest_first.iter().cloned().collect()
    }
}

impl FromIterator<(Timestamp, SandboxKey)> for Spills {
    fn from_iter<I: IntoIterator<Item = (Timestamp, SandboxKey)>>(all: I) -> Self {
        let mut spills = Self::default();
        all.into_iter().for_each(|(until, key)| spills.add(until, key));
        spills
    }
}

/// Turns a refusal into a spill. A claim without an id cannot be repeated, so nothing is recorded of it.
pub(crate) fn spill(key: Option<SandboxKey>, why: ApiError, now: Timestamp, batch: &mut Batch) -> ApiError {
    if let Some(SandboxKey { tenant, id }) = key {
        let message = why.message.clone();
        batch.record(RegionChange::ClaimSpilled { tenant, sandbox: id, until: now + KEEP, message });
    }
    ApiError::new(ErrorCode::Spilled, why.message)
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Uid;

    use super::*;
    use crate::testing::at;

    fn key(number: u64) -> SandboxKey {
        SandboxKey { tenant: Default::default(), id: Uid(number).into() }
    }

    #[test]
    fn a_flood_is_refused_before_it_could_push_out_a_recent_id() {
        let spills: Spills = (0..MAX_SPILLS as u64).map(|number| (at(0) + KEEP, key(number))).collect();
        let code = |number, now| spills.refusal(&key(number), now).map(|error| error.code);
        assert_eq!(code(0, at(1)), Some(ErrorCode::Spilled));
        assert_eq!(code(u64::MAX, at(1)), Some(ErrorCode::Overloaded));
        assert_eq!(code(u64::MAX, at(0) + KEEP_AT_LEAST), None);
        assert_eq!(code(0, at(0) + KEEP), None);
    }

    #[test]
    fn an_id_that_spilled_again_outlasts_its_first_entry() {
        let mut spills: Spills = [(at(1), key(1)), (at(9), key(1))].into_iter().collect();
        spills.forget_old(at(5));
        assert!(spills.refusal(&key(1), at(5)).is_some());
        spills.forget_old(at(9));
        assert!(spills.until.is_empty());
    }
}
