//! The fleet's totals over time. A step shows its peak, so that no burst hides between two points.

use std::time::Duration;

use sandfleet_events::{ApiError, Timestamp};
use serde::Serialize;
use utoipa::ToSchema;

use super::totals::Totals;

/// Past this, the older half are merged in pairs.
const MAX_SAMPLES: usize = 65_536;
const SAMPLE_MILLIS: u64 = 1000;
const DEFAULT_POINTS: u64 = 240;
const MAX_POINTS: u64 = 2000;

#[derive(Serialize, ToSchema)]
pub(crate) struct Series {
    /// The earliest moment that the log can answer for.
    begins_at: Timestamp,
    /// Whether there was more before that.
    is_trimmed: bool,
    /// The end of the last step.
    to: Timestamp,
    step_seconds: u64,
    /// Oldest first.
    points: Vec<Point>,
}

/// The highest that each total was within one step.
#[derive(Serialize, ToSchema)]
pub(crate) struct Point {
    /// When the step begins.
    at: Timestamp,
    #[serde(flatten)]
    peak: Totals,
}

/// The earliest moment that the log can answer for.
#[derive(Clone, Copy)]
pub(super) struct Beginning {
    pub at: Timestamp,
    pub is_trimmed: bool,
}

impl Beginning {
    pub fn check_covers(self, at: Timestamp) -> Result<(), ApiError> {
        if at >= self.at {
            return Ok(());
        }
        let why = if self.is_trimmed { "has been trimmed up to" } else { "begins at" };
        Err(ApiError::invalid(format!("at: the log {why} {}: ask for that or later", self.at)))
    }
}

pub(crate) struct Window {
    to: Option<Timestamp>,
    span: Duration,
    points: u64,
}

impl Window {
    pub fn new(to: Option<Timestamp>, span: Option<Duration>, points: Option<u64>) -> Result<Self, ApiError> {
        match points.unwrap_or(DEFAULT_POINTS) {
            points @ 1..=MAX_POINTS => Ok(Self { to, span: span.unwrap_or(Duration::MAX), points }),
            points => {
                Err(ApiError::invalid(format!("points: {points} is out of range: use 1 to {MAX_POINTS}")))
            }
        }
    }
}

/// One for each second in which the totals changed.
#[derive(Default)]
pub(super) struct Samples(Vec<Sample>);

#[derive(Clone, Copy)]
struct Sample {
    /// The time of its first frame.
    at: Timestamp,
    peak: Totals,
    last: Totals,
}

impl Sample {
    fn then(self, next: Self) -> Self {
        Self { at: self.at, peak: self.peak.combine(next.peak, u64::max), last: next.last }
    }
}

impl Samples {
    pub fn note(&mut self, at: Timestamp, totals: Totals) {
        let new = Sample { at, peak: totals, last: totals };
        match self.0.last_mut() {
            Some(sample) if sample.last == totals => {}
            Some(sample) if sample.at.as_millis() / SAMPLE_MILLIS == at.as_millis() / SAMPLE_MILLIS => {
                *sample = sample.then(new);
            }
            _ => self.0.push(new),
        }
        if self.0.len() >= MAX_SAMPLES {
            let pairs = self.0[..MAX_SAMPLES / 2].chunks_exact(2);
            let merged: Vec<_> = pairs.map(|pair| pair[0].then(pair[1])).collect();
            self.0.splice(..MAX_SAMPLES / 2, merged);
        }
    }

    pub fn first_at(&self) -> Timestamp {
        self.0.first().map(|sample| sample.at).unwrap_or_default()
    }

    pub fn series(&self, window: &Window, beginning: Beginning, now: Timestamp) -> Series {
        let to = window.to.map_or(now, |to| to.min(now));
        let from = (to - window.span).max(beginning.at);
        let seconds = from.as_millis() / SAMPLE_MILLIS..to.as_millis() / SAMPLE_MILLIS + 1;
        let step_seconds = seconds.end.saturating_sub(seconds.start).div_ceil(window.points).max(1);
        let starts = seconds.step_by(usize::try_from(step_seconds).unwrap_or(usize::MAX));
        let point = |second: u64| {
            let at = Timestamp::from_millis(second * SAMPLE_MILLIS);
            let end = (at + Duration::from_secs(step_seconds)).min(to + Duration::from_millis(1));
            Point { at, peak: self.peak_within(at, end) }
        };
        let points = starts.filter(|_| from <= to).map(point).collect();
        Series { begins_at: beginning.at, is_trimmed: beginning.is_trimmed, to, step_seconds, points }
    }

    fn peak_within(&self, start: Timestamp, end: Timestamp) -> Totals {
        let (before, rest) = self.0.split_at(self.0.partition_point(|sample| sample.at < start));
        let carried = before.last().map(|sample| sample.last).unwrap_or_default();
        let within = rest.iter().take_while(|sample| sample.at < end);
        within.fold(carried, |peak, sample| peak.combine(sample.peak, u64::max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(waiting: u64) -> Totals {
        Totals { waiting, ..Totals::default() }
    }

    fn waits(samples: &Samples, points: u64, now_millis: u64) -> Vec<u64> {
        let beginning = Beginning { at: samples.first_at(), is_trimmed: false };
        let window = Window::new(None, None, Some(points)).unwrap();
        let series = samples.series(&window, beginning, Timestamp::from_millis(now_millis));
        series.points.iter().map(|point| point.peak.waiting).collect()
    }

    #[test]
    fn a_step_shows_its_peak_and_a_quiet_one_the_last_value() {
        let mut samples = Samples::default();
        for (millis, count) in [(1000, 1), (2100, 9), (2200, 2), (5500, 0)] {
            samples.note(Timestamp::from_millis(millis), waiting(count));
        }
        assert_eq!(waits(&samples, 100, 6000), [1, 9, 2, 2, 2, 0]);
        assert_eq!(waits(&samples, 2, 6000), [9, 2]);
    }

    #[test]
    fn samples_are_bounded_and_merging_keeps_an_old_peak() {
        let mut samples = Samples::default();
        let seconds = 4 * MAX_SAMPLES as u64;
        for second in 0..seconds {
            let count = if second == 7 { 99 } else { second % 2 };
            samples.note(Timestamp::from_millis(second * 1000), waiting(count));
        }
        assert!(samples.0.len() < MAX_SAMPLES);
        assert_eq!(waits(&samples, 2, seconds * 1000), [99, 1]);
    }
}
