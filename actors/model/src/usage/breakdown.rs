//! One tenant's usage for each of its templates, or for each value of one label.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use sandfleet_events::Timestamp;
use serde::{Deserialize, Serialize};

use super::buckets::{day_of, hour_of};
use super::segment::Segment;
use super::series::Series;

/// About what each takes in memory. Changing either changes what a log replays to.
const SERIES_BYTES: usize = 320;
const BUCKET_BYTES: usize = 176;
/// A value keeps this many days before any value is given up.
const FEWEST_DAYS: usize = 72;

/// From the first to the last moment of the usage that was given up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Dropped(pub Option<Range<Timestamp>>);

impl Dropped {
    pub fn extend(&mut self, times: impl IntoIterator<Item = Range<Timestamp>>) {
        let all = self.0.take().into_iter().chain(times);
        self.0 = all.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end));
    }

    /// When it ends, if it touches `period`.
    pub fn end_if_within(&self, period: &Range<Timestamp>) -> Option<Timestamp> {
        self.0.as_ref().filter(|time| time.start < period.end && period.start < time.end).map(|time| time.end)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Breakdown {
    pub values: BTreeMap<Box<str>, Arc<Series>>,
    pub bytes: usize,
    pub dropped: Dropped,
}

impl Breakdown {
    pub fn add(&mut self, value: &str, segment: &Segment<'_>, most_buckets: usize) {
        let Some(series) = self.values.get_mut(value).map(Arc::make_mut) else {
            self.values.insert(value.into(), Arc::default());
            self.bytes = self.bytes.saturating_add(SERIES_BYTES + value.len());
            return self.add(value, segment, most_buckets);
        };
        let others = self.bytes.saturating_sub(series.0.len() * BUCKET_BYTES);
        series.add_segment(segment, most_buckets);
        self.bytes = others.saturating_add(series.0.len() * BUCKET_BYTES);
    }

    pub fn absorb(&mut self, other: &Self) {
        for (value, series) in &other.values {
            Arc::make_mut(self.values.entry(value.clone()).or_default()).absorb(series);
        }
        self.dropped.extend(other.dropped.0.clone());
        self.measure();
    }

    fn measure(&mut self) {
        let sizes = self.values.iter().map(|(value, series)| value.len() + series.0.len() * BUCKET_BYTES);
        self.bytes = sizes.sum::<usize>() + self.values.len() * SERIES_BYTES;
    }

    /// Frees a quarter if it can, and else one value. It gives up precision in time before it gives up any value.
    pub fn shrink(&mut self) {
        let steps: [fn(&mut Series); 3] = [
            |series| series.merge_all_but(0, hour_of),
            |series| series.merge_all_but(0, day_of),
            |series| series.coarsen((series.0.len() / 2).max(FEWEST_DAYS)),
        ];
        let enough = self.bytes / 4 * 3;
        for step in steps {
            let busy = self.values.values_mut().filter(|series| series.0.len() > 1);
            busy.for_each(|series| step(Arc::make_mut(series)));
            self.measure();
            if self.bytes <= enough {
                return;
            }
        }
        for series in take_lesser_half(&mut self.values, |series| series.lifetime()) {
            self.dropped.extend(series.stretches());
        }
        self.measure();
    }

    pub fn lifetime(&self) -> i128 {
        self.values.values().fold(0, |sum, series| sum.saturating_add(series.lifetime()))
    }

    pub fn stretches(&self) -> impl Iterator<Item = Range<Timestamp>> {
        self.values.values().flat_map(|series| series.stretches())
    }
}

/// Of an odd number, the one in the middle is taken too.
pub(super) fn take_lesser_half<T>(map: &mut BTreeMap<Box<str>, T>, size: impl Fn(&T) -> i128) -> Vec<T> {
    let mut kept: Vec<_> = std::mem::take(map).into_iter().collect();
    kept.sort_by_cached_key(|(_, item)| std::cmp::Reverse(size(item)));
    let taken = kept.split_off(kept.len() / 2);
    *map = kept.into_iter().collect();
    taken.into_iter().map(|(_, item)| item).collect()
}
