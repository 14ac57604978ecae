//! Usage over time, kept as the steps up and down of what is in use. A segment is two steps however long it lasts.
//!
//! A step begins in a bucket of its own millisecond. Past a bound, the older ones are merged by the hour and the day.

use std::ops::Range;

use sandfleet_events::Timestamp;
use serde::{Deserialize, Serialize};

use super::buckets::{Buckets, Merge, hour_of};
use super::segment::{Amounts, Rates, Segment};

pub(super) type Series = Buckets<Box<Steps>>;

/// The steps from the millisecond `first` to `last`. Their effect is known exactly for any time but one between those.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Steps {
    first: u64,
    last: u64,
    rise: Rates,
    /// The sum of each step multiplied by its time.
    moment: Amounts,
}

impl Steps {
    fn stretch(&self) -> Range<Timestamp> {
        Timestamp::from_millis(self.first)..Timestamp::from_millis(self.last)
    }

    /// What these steps add to all that was used before `time`.
    fn effect_at(&self, time: Timestamp) -> Result<Amounts, Range<Timestamp>> {
        match time.as_millis() {
            time if time <= self.first => Ok(Amounts::default()),
            time if time < self.last => Err(self.stretch()),
            time => {
                let mut effect = Amounts::of(&self.rise, time);
                effect -= self.moment;
                Ok(effect)
            }
        }
    }

    fn add(&mut self, more: &Self) {
        self.first = self.first.min(more.first);
        self.last = self.last.max(more.last);
        self.rise.iter_mut().zip(more.rise).for_each(|(rise, more)| *rise += more);
        self.moment += more.moment;
    }
}

impl Merge for Box<Steps> {
    fn merge(&mut self, more: &Self) {
        self.add(more);
    }
}

impl Series {
    pub fn add_segment(&mut self, segment: &Segment<'_>, most_buckets: usize) {
        let Segment { time, rates, .. } = segment;
        for (time, rise) in [(time.start, *rates), (time.end, rates.map(|rate| -rate))] {
            let at = time.as_millis();
            let step = Steps { first: at, last: at, rise, moment: Amounts::of(&rise, at) };
            self.0.entry(at).and_modify(|steps| steps.add(&step)).or_insert_with(|| Box::new(step));
        }
        self.keep_within(most_buckets);
    }

    /// The newest eighth stay exact.
    pub fn keep_within(&mut self, most_buckets: usize) {
        if self.0.len() > most_buckets {
            self.merge_all_but(most_buckets / 8, hour_of);
            self.coarsen(most_buckets * 3 / 4);
        }
    }

    /// The error is a stretch that `period` begins or ends within.
    pub fn amounts_in(&self, period: &Range<Timestamp>) -> Result<Amounts, Range<Timestamp>> {
        let mut amounts = Amounts::default();
        for steps in self.0.values() {
            amounts += steps.effect_at(period.end)?;
            amounts -= steps.effect_at(period.start)?;
        }
        Ok(amounts)
    }

    pub fn lifetime(&self) -> i128 {
        self.amounts_in(&(Timestamp::MIN..Timestamp::MAX)).unwrap_or_default().lifetime()
    }

    /// One for each bucket.
    pub fn stretches(&self) -> impl Iterator<Item = Range<Timestamp>> {
        self.0.values().map(|steps| steps.stretch())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sandfleet_events::TenantId;

    use super::*;

    fn minutes(range: &Range<u64>) -> Range<Timestamp> {
        Timestamp::from_millis(range.start * 60_000)..Timestamp::from_millis(range.end * 60_000)
    }

    fn any_minutes() -> impl Strategy<Value = Range<u64>> {
        (0..20_000u64, 1..3000u64).prop_map(|(from, length)| from..from + length)
    }

    proptest! {
        #[test]
        fn a_period_is_summed_exactly_or_not_at_all(
            times in prop::collection::vec(any_minutes(), 0..200),
            period in any_minutes(),
        ) {
            let (tenant, mut series) = (TenantId::default(), Series::default());
            let segments: Vec<_> = times.iter().map(|time| Segment::of_storage(&tenant, 1 << 50, minutes(time))).collect();
            segments.iter().for_each(|segment| series.add_segment(segment, 64));
            prop_assert!(series.0.len() <= 64);
            let days = period.start / 1440 * 1440..period.end.next_multiple_of(1440);
            for (period, is_sure) in [(minutes(&period), times.len() <= 32), (minutes(&days), true)] {
                let mut expected = Amounts::default();
                segments.iter().for_each(|segment| expected += segment.amounts_in(&period));
                match series.amounts_in(&period) {
                    Ok(amounts) => prop_assert_eq!(amounts, expected),
                    Err(stretch) => prop_assert!(!is_sure, "{:?}", stretch),
                }
            }
        }
    }
}
