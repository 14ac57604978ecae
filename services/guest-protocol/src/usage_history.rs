//! What a sandbox has used over time, as its agent keeps it and its checkpoint carries it. It is a list of spans, so an
//! idle sandbox needs one however long it lives. Times are the log's, in milliseconds.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub const SAMPLE_MILLIS: u64 = 5000;
/// Half an hour of samples that all differ. Beyond it, a span grows to a few hundredths of its age.
const MAX_SPANS: usize = 360;
/// A longer range is answered with longer steps.
const MAX_STEPS: u64 = 720;
/// A span is at most this part of its age. Many pauses can leave none to join, and then the oldest goes.
const COARSEST_PART: f64 = 0.25;
/// Smaller changes begin no new span.
const CPU_NOISE_MILLIS: u64 = 2;
const NOISE_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub disk_bytes: u64,
    pub tasks: u64,
}

impl Figures {
    fn is_like(&self, other: &Self) -> bool {
        self.cpu_millis.abs_diff(other.cpu_millis) <= CPU_NOISE_MILLIS
            && self.memory_bytes.abs_diff(other.memory_bytes) <= NOISE_BYTES
            && self.cache_bytes.abs_diff(other.cache_bytes) <= NOISE_BYTES
            && self.disk_bytes.abs_diff(other.disk_bytes) <= NOISE_BYTES
            && self.tasks == other.tasks
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u64; 7]", into = "[u64; 7]")]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub figures: Figures,
}

impl From<[u64; 7]> for Span {
    fn from([start, length, cpu_millis, memory_bytes, cache_bytes, disk_bytes, tasks]: [u64; 7]) -> Self {
        let figures = Figures { cpu_millis, memory_bytes, cache_bytes, disk_bytes, tasks };
        Self { start, end: start.saturating_add(length), figures }
    }
}

impl From<Span> for [u64; 7] {
    fn from(span: Span) -> Self {
        let Figures { cpu_millis, memory_bytes, cache_bytes, disk_bytes, tasks } = span.figures;
        [span.start, span.length(), cpu_millis, memory_bytes, cache_bytes, disk_bytes, tasks]
    }
}

impl Span {
    fn length(&self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    /// The mean of the CPU, and the peak of the rest.
    fn joined_with(self, next: Self) -> Self {
        let [mine, theirs] = [self.figures, next.figures];
        let work = |span: Self| span.figures.cpu_millis as f64 * span.length() as f64;
        let length = self.length() as f64 + next.length() as f64;
        let figures = Figures {
            cpu_millis: ((work(self) + work(next)) / length).round() as u64,
            memory_bytes: mine.memory_bytes.max(theirs.memory_bytes),
            cache_bytes: mine.cache_bytes.max(theirs.cache_bytes),
            disk_bytes: mine.disk_bytes.max(theirs.disk_bytes),
            tasks: mine.tasks.max(theirs.tasks),
        };
        Self { start: self.start, end: next.end, figures }
    }

    /// One time for each whole step from its start, or else its end.
    fn times_in(&self, range: &RangeInclusive<u64>, step: u64) -> impl Iterator<Item = u64> + use<> {
        let Self { start, end, .. } = *self;
        let (from, to) = (*range.start(), *range.end());
        let first = from.saturating_sub(start).div_ceil(step).max(1);
        let last = (self.length() / step).max(1);
        let times =
            (first..=last).map(move |number| start.saturating_add(number.saturating_mul(step)).min(end));
        times.take_while(move |&time| time <= to).filter(move |&time| from <= time)
    }
}

/// Oldest first. A gap between two spans is a time when the sandbox was frozen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct UsageHistory(Vec<Span>);

impl UsageHistory {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn last(&self) -> Option<&Span> {
        self.0.last()
    }

    /// False if it only made the last span longer.
    pub fn add(&mut self, span: Span) -> bool {
        match self.0.last_mut() {
            Some(last) if last.end == span.start && last.figures.is_like(&span.figures) => {
                last.end = span.end;
                false
            }
            _ => {
                if self.0.len() >= MAX_SPANS {
                    self.make_room(span.end);
                }
                self.0.push(span);
                true
            }
        }
    }

    /// Joins the two neighbours that are shortest for their age.
    fn make_room(&mut self, now: u64) {
        let part_of_age = |pair: &[Span]| {
            pair[1].end.saturating_sub(pair[0].start) as f64 / now.saturating_sub(pair[0].start).max(1) as f64
        };
        let neighbours = self.0.windows(2).enumerate().filter(|(_, pair)| pair[0].end == pair[1].start);
        let finest =
            neighbours.map(|(place, pair)| (place, part_of_age(pair))).min_by(|a, b| a.1.total_cmp(&b.1));
        match finest.filter(|&(_, part)| part <= COARSEST_PART) {
            Some((place, _)) => {
                let next = self.0.remove(place + 1);
                self.0[place] = self.0[place].joined_with(next);
            }
            None => drop(self.0.remove(0)),
        }
    }

    /// Times within `range`, each with the figures of its span. However the spans were written, they are few.
    pub fn samples(&self, range: RangeInclusive<u64>) -> impl Iterator<Item = (u64, Figures)> {
        let overlap = |span: &Span| span.end.min(*range.end()).saturating_sub(span.start.max(*range.start()));
        let covered = self.0.iter().map(overlap).fold(0, u64::saturating_add);
        let step = covered.div_ceil(SAMPLE_MILLIS * MAX_STEPS).max(1) * SAMPLE_MILLIS;
        let samples =
            self.0.iter().flat_map(move |span| span.times_in(&range, step).map(|time| (time, span.figures)));
        samples.take(MAX_STEPS as usize + MAX_SPANS)
    }
}

/// An agent's answer about the present, to which an agent of release 0.1.0 adds nothing.
#[derive(Serialize, Deserialize)]
pub struct WithHistory<T> {
    #[serde(flatten)]
    pub present: T,
    #[serde(default, skip_serializing_if = "UsageHistory::is_empty")]
    pub history: UsageHistory,
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 86_400_000 / SAMPLE_MILLIS;

    /// The sample with this number is left out if `figures` gives none.
    fn history_of(count: u64, figures: impl Fn(u64) -> Option<[u64; 2]>) -> UsageHistory {
        let mut history = UsageHistory::default();
        for number in 0..count {
            if let Some([cpu_millis, memory_bytes]) = figures(number) {
                history
                    .add([number * SAMPLE_MILLIS, SAMPLE_MILLIS, cpu_millis, memory_bytes, 0, 0, 1].into());
            }
        }
        history
    }

    fn times(history: &UsageHistory, range: RangeInclusive<u64>) -> Vec<u64> {
        history.samples(range).map(|(time, _)| time).collect()
    }

    #[test]
    fn an_idle_day_takes_one_span_and_any_part_of_it_has_its_samples() {
        let history = history_of(DAY, |number| Some([number % 2, 1 << 20]));
        assert_eq!(history.0.len(), 1);
        assert_eq!(times(&history, 9_000..=20_000), [10_000, 15_000, 20_000]);
        assert_eq!(times(&history, 0..=u64::MAX).len(), 720);
    }

    #[test]
    fn a_busy_day_is_kept_whole_with_its_peak_its_mean_and_its_last_minutes_in_detail() {
        let history = history_of(DAY, |number| Some([number % 2 * 1000, u64::from(number == 7) << 30]));
        let first = history.0[0];
        assert_eq!((history.0.len(), first.start, first.figures.memory_bytes), (MAX_SPANS, 0, 1 << 30));
        assert!(first.figures.cpu_millis.abs_diff(500) < 20 && first.length() < 2 * 3_600_000, "{first:?}");
        assert!(history.0.iter().rev().take(24).all(|span| span.length() == SAMPLE_MILLIS));
    }

    #[test]
    fn a_pause_has_no_samples_however_many_there_are() {
        let history = history_of(2000, |number| (number % 2 == 0).then_some([0, 0]));
        let times = times(&history, 0..=u64::MAX);
        assert_eq!((times.len(), times.last()), (MAX_SPANS, Some(&(1999 * SAMPLE_MILLIS))));
        assert!(times.iter().all(|time| time / SAMPLE_MILLIS % 2 == 1));
    }

    #[test]
    fn nonsense_from_an_agent_gives_few_samples() {
        let history = UsageHistory(vec![[0, u64::MAX, u64::MAX, 0, 0, 0, 0].into(); 5000]);
        assert!(times(&history, 1..=u64::MAX).len() <= 1080);
    }
}
