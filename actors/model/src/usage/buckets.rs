//! One tenant's usage over time: by the hour, and by the day once there is too much of it.

use std::collections::BTreeMap;
use std::ops::Range;

use sandfleet_events::Timestamp;
use serde::{Deserialize, Serialize};

use super::span::{Span, Subtotal, Sum};

const HOUR_MILLIS: u64 = 3_600_000;
const DAY_MILLIS: u64 = 24 * HOUR_MILLIS;
/// The tenants share these, each within the next two. Changing any changes what a log replays to.
const MAX_BUCKETS: usize = 300_000;
const FEWEST_BUCKETS_EACH: usize = 256;
const MOST_BUCKETS_EACH: usize = 3000;

pub(super) trait Merge: Clone {
    fn merge(&mut self, more: &Self);
}

/// By the millisecond at which their hour or day begins.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Buckets<B = Bucket>(pub BTreeMap<u64, B>);

impl<B> Default for Buckets<B> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

pub(super) fn hour_of(millis: u64) -> u64 {
    millis / HOUR_MILLIS * HOUR_MILLIS
}

pub(super) fn day_of(millis: u64) -> u64 {
    millis / DAY_MILLIS * DAY_MILLIS
}

/// How many buckets each of so many tenants may have.
pub(super) fn share_of_buckets(tenants: usize) -> usize {
    (MAX_BUCKETS / tenants.max(1)).clamp(FEWEST_BUCKETS_EACH, MOST_BUCKETS_EACH)
}

impl<B: Merge> Buckets<B> {
    fn put(&mut self, key: u64, more: B) {
        self.0.entry(key).and_modify(|bucket| bucket.merge(&more)).or_insert(more);
    }

    pub fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(&key, bucket)| self.put(key, bucket.clone()));
    }

    /// Past `most` buckets, the older half become days, and the oldest days one bucket. No total changes.
    pub fn coarsen(&mut self, most: usize) {
        if self.0.len() <= most {
            return;
        }
        self.merge_all_but(most / 2, day_of);
        self.merge_all_but(most * 7 / 8, |_| 0);
    }

    /// The `newest` buckets stay as they are.
    pub fn merge_all_but(&mut self, newest: usize, key_for: fn(u64) -> u64) {
        let Some(&last) = self.0.keys().nth_back(newest) else { return };
        let moved: Vec<_> = self.0.extract_if(..=last, |&key, _| key_for(key) != key).collect();
        moved.into_iter().for_each(|(key, bucket)| self.put(key_for(key), bucket));
    }
}

/// The room that was held from `first` to `last`. When within that is not known.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Bucket {
    first: Timestamp,
    last: Timestamp,
    /// `sandboxes` counts those that began here.
    sum: Sum,
    ended: u64,
}

impl Merge for Bucket {
    fn merge(&mut self, more: &Self) {
        self.first = self.first.min(more.first);
        self.last = self.last.max(more.last);
        self.sum.add(more.sum);
        self.ended = self.ended.saturating_add(more.ended);
    }
}

impl Buckets {
    pub fn add(&mut self, span: &Span) {
        let mut first = span.from;
        loop {
            let hour = hour_of(first.as_millis());
            let last = span.until.min(Timestamp::from_millis(hour + HOUR_MILLIS));
            let sum = Sum {
                sandboxes: (span.is_first && first == span.from).into(),
                ..span.sum_in(&(first..last))
            };
            self.put(hour, Bucket { first, last, sum, ended: (span.is_last && last == span.until).into() });
            if last == span.until {
                return;
            }
            first = last;
        }
    }

    /// Where the first of its buckets begins that `other` does not have in the same way.
    pub fn first_difference(&self, other: &Self) -> Option<Timestamp> {
        let differing =
            self.0.iter().filter(|&(key, own)| other.0.get(key).is_none_or(|theirs| theirs.sum != own.sum));
        differing.map(|(_, own)| own.first).min()
    }

    /// The error is a stretch that `period` begins or ends within.
    pub fn add_to(&self, subtotal: &mut Subtotal, period: &Range<Timestamp>) -> Result<(), Range<Timestamp>> {
        for bucket in self.0.values().filter(|bucket| bucket.first < period.end) {
            if bucket.first >= period.start && bucket.last <= period.end {
                subtotal.sum.add(bucket.sum);
            } else if bucket.last <= period.start {
                subtotal.sum.add(Sum { sandboxes: bucket.sum.sandboxes, ..Sum::default() });
                subtotal.ended_before = subtotal.ended_before.saturating_add(bucket.ended);
            } else {
                return Err(bucket.first..bucket.last);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minute(minutes: u64) -> Timestamp {
        Timestamp::from_millis(minutes * 60_000)
    }

    fn span(from: u64, until: u64) -> Span {
        let (from, until) = (minute(from), minute(until));
        Span {
            tenant: Default::default(),
            from,
            until,
            cpu_millis: 2000,
            memory_mib: 512,
            frozen: Vec::new(),
            is_first: true,
            is_last: true,
        }
    }

    fn sum(buckets: &Buckets, from: u64, to: u64) -> Result<(u64, f64), Range<Timestamp>> {
        let mut subtotal = Subtotal::default();
        buckets.add_to(&mut subtotal, &(minute(from)..minute(to)))?;
        Ok((subtotal.total().sandboxes, subtotal.sum.sandbox_hours))
    }

    #[test]
    fn a_period_is_summed_exactly_or_not_at_all() {
        let mut buckets = <Buckets>::default();
        [span(30, 150), span(75, 90)].iter().for_each(|span| buckets.add(span));
        assert_eq!(sum(&buckets, 10, 170), Ok((2, 2.25)));
        assert_eq!(sum(&buckets, 60, 120), Ok((2, 1.25)));
        assert_eq!(sum(&buckets, 120, 999), Ok((1, 0.5)));
        assert_eq!(sum(&buckets, 150, 999), Ok((0, 0.0)));
        assert_eq!(sum(&buckets, 70, 999), Err(minute(60)..minute(120)));
    }

    #[test]
    fn a_sandbox_of_several_stays_counts_once_in_each_period_of_its_life() {
        let mut buckets = <Buckets>::default();
        buckets.add(&Span { is_last: false, ..span(0, 30) });
        buckets.add(&Span { is_first: false, is_last: false, ..span(120, 150) });
        buckets.add(&Span { is_first: false, ..span(250, 250) });
        assert_eq!(sum(&buckets, 0, 999), Ok((1, 1.0)));
        assert_eq!(sum(&buckets, 60, 120), Ok((1, 0.0)));
        assert_eq!(sum(&buckets, 120, 999), Ok((1, 0.5)));
        assert_eq!(sum(&buckets, 300, 999), Ok((0, 0.0)));
    }

    #[test]
    fn buckets_are_bounded_and_keep_their_totals() {
        let (mut buckets, hours) = (<Buckets>::default(), 24 * 1000);
        for hour in 0..hours {
            buckets.add(&span(hour * 60, hour * 60 + 30));
            buckets.coarsen(256);
            assert!(buckets.0.len() <= 256);
        }
        assert_eq!(sum(&buckets, 0, hours * 60), Ok((hours, 12_000.0)));
        assert_eq!(sum(&buckets, (hours - 100) * 60, hours * 60), Ok((100, 50.0)));
        assert_eq!(sum(&buckets, (hours - 24 * 62) * 60, (hours - 24 * 31) * 60), Ok((744, 372.0)));
    }
}
