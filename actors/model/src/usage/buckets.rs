//! One tenant's usage over time: by the hour, and by the day once there is too much of it.

use std::collections::BTreeMap;
use std::ops::Range;

use sandfleet_events::Timestamp;
use serde::{Deserialize, Serialize};

use super::span::{Span, Subtotal, Sum};

const HOUR_MILLIS: u64 = 3_600_000;
const DAY_MILLIS: u64 = 24 * HOUR_MILLIS;

/// What was used from `first` to `last`. When within that is not known.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Bucket {
    first: Timestamp,
    last: Timestamp,
    /// `sandboxes` counts those that began here.
    sum: Sum,
    ended: u64,
}

/// By the millisecond at which their hour or day begins.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Buckets(BTreeMap<u64, Bucket>);

impl Buckets {
    pub fn add(&mut self, span: &Span) {
        let mut first = span.from;
        loop {
            let hour = first.as_millis() / HOUR_MILLIS * HOUR_MILLIS;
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

    fn put(&mut self, key: u64, more: Bucket) {
        let merge = |bucket: &mut Bucket| {
            bucket.first = bucket.first.min(more.first);
            bucket.last = bucket.last.max(more.last);
            bucket.sum.add(more.sum);
            bucket.ended = bucket.ended.saturating_add(more.ended);
        };
        self.0.entry(key).and_modify(merge).or_insert(more);
    }

    pub fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(&key, &bucket)| self.put(key, bucket));
    }

    /// Where the first of its buckets begins that `other` does not have in the same way.
    pub fn first_difference(&self, other: &Self) -> Option<Timestamp> {
        let differing =
            self.0.iter().filter(|&(key, own)| other.0.get(key).is_none_or(|theirs| theirs.sum != own.sum));
        differing.map(|(_, own)| own.first).min()
    }

    /// Past `most` buckets, the older half become days, and the oldest days one bucket. No total changes.
    pub fn coarsen(&mut self, most: usize) {
        if self.0.len() <= most {
            return;
        }
        self.merge_oldest(self.0.len() - most / 2, |key| key / DAY_MILLIS * DAY_MILLIS);
        self.merge_oldest(self.0.len().saturating_sub(most * 7 / 8), |_| 0);
    }

    fn merge_oldest(&mut self, count: usize, key_for: fn(u64) -> u64) {
        let oldest: Vec<_> = std::iter::from_fn(|| self.0.pop_first()).take(count).collect();
        oldest.into_iter().for_each(|(key, bucket)| self.put(key_for(key), bucket));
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
        let mut buckets = Buckets::default();
        [span(30, 150), span(75, 90)].iter().for_each(|span| buckets.add(span));
        assert_eq!(sum(&buckets, 10, 170), Ok((2, 2.25)));
        assert_eq!(sum(&buckets, 60, 120), Ok((2, 1.25)));
        assert_eq!(sum(&buckets, 120, 999), Ok((1, 0.5)));
        assert_eq!(sum(&buckets, 150, 999), Ok((0, 0.0)));
        assert_eq!(sum(&buckets, 70, 999), Err(minute(60)..minute(120)));
    }

    #[test]
    fn a_sandbox_of_several_stays_counts_once_in_each_period_of_its_life() {
        let mut buckets = Buckets::default();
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
        let (mut buckets, hours) = (Buckets::default(), 24 * 1000);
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
