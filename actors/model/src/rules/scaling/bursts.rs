//! The claims that a pool has seen, and how far they outran the forecast. Amounts are in machines of the largest size.

use std::collections::VecDeque;
use std::time::Duration;

use sandfleet_events::{Resources, Timestamp};

use super::packing::share;

const MAX_BURSTS: usize = 4096;
/// A summary of over this many bursts is made anew only so often.
const FEW_BURSTS: usize = 200;
const SUMMARY_LIFE: Duration = Duration::from_mins(1);
/// The base is the mean surprise of this share of the claims, the worst. One quantile would jump with each burst.
const WORST_SHARE: f64 = 0.02;
/// The share of claims that may wait, less the waits that are held in reserve. For each wait above or below that,
/// the base grows or shrinks by this part of a claim, within bounds. The worst surprises alone say too little of the
/// rarest where claims come in batches, and too much where they come singly.
const WAITING_SHARE: f64 = 0.0045;
const WAITS_IN_RESERVE: f64 = 1.0;
const CLAIMS_PER_WAIT: f64 = 0.45;
const MOST_CLAIMS_ADDED: f64 = 1.5;
const MOST_CLAIMS_REMOVED: f64 = 2.0;
/// The share of bursts whose largest claim may be larger than the size that room is counted in.
const OUTSIZE_SHARE: f64 = 0.01;
/// Rare claims say too little within one window. So older ones are kept, for up to this many windows, until there is
/// a claim for each such part of a window.
const MOST_WINDOWS: u32 = 28;
const WINDOW_PER_CLAIM: Duration = Duration::from_secs(10);
/// Such an old burst counts as this many claims' room at most, so a flood is forgotten with its window.
const MOST_OF_OLD: f64 = 12.0;
/// Few claims show little of the bursts to come, so the base starts at this many times the largest growth seen. It
/// halves by so many claims, and again by so much time.
const PRIOR_GROWTH: f64 = 3.0;
const PRIOR_GROWTH_CLAIMS: f64 = 200.0;
const PRIOR_GROWTH_TIME: Duration = Duration::from_hours(3);
/// Likewise, it starts at room for a batch of this many claims.
const PRIOR_BATCH: f64 = 10.0;
const PRIOR_BATCH_CLAIMS: f64 = 40.0;

/// Sums over some claims.
#[derive(Clone, Copy, Default)]
pub(super) struct Claimed {
    pub count: f64,
    pub machines: f64,
    /// Of each claim's share of a machine.
    pub squares: f64,
    largest: Resources,
    largest_share: f64,
}

impl Claimed {
    pub fn largest(&self) -> Option<Resources> {
        (self.count > 0.0).then_some(self.largest)
    }

    pub fn add(&mut self, size: Resources, machine: Resources) {
        let share = share(size, machine);
        self.count += 1.0;
        self.machines += share;
        self.squares += share * share;
        if share > self.largest_share {
            self.largest = size;
            self.largest_share = share;
        }
    }
}

/// The claims of one sample period.
pub(super) struct Burst {
    pub at: Timestamp,
    pub claimed: Claimed,
    /// How many of them had to wait for a machine.
    pub waited: f64,
    /// How much room was taken within one lead time.
    pub growth: f64,
    /// How far that passed the forecast. None if these claims took no room that counts, and so needed no headroom.
    pub surprise: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub since: Timestamp,
    pub claims: f64,
    pub machines: f64,
    /// The size that room is counted in.
    pub claim: Resources,
    /// The median time from one burst to the next.
    pub usual_gap: Duration,
    /// The room to keep beyond the forecast, which may be negative. None if no claim needed headroom.
    pub cover: Option<f64>,
    /// The least base, while little has been seen.
    pub prior: f64,
}

#[derive(Default)]
pub(super) struct Bursts {
    all: VecDeque<Burst>,
    summary: Option<Summary>,
    summary_lasts_until: Timestamp,
    window: Duration,
}

impl Bursts {
    pub fn push(&mut self, burst: Burst) {
        self.all.push_back(burst);
        self.all.drain(..self.all.len().saturating_sub(MAX_BURSTS));
        if self.all.len() <= FEW_BURSTS {
            self.summary_lasts_until = Timestamp::MIN;
        }
    }

    /// The claims are taken to be of the last burst.
    pub fn note_waits(&mut self, count: u32) {
        if let Some(last) = self.all.back_mut() {
            last.waited += f64::from(count);
        }
    }

    /// That of the last summary.
    pub fn claim(&self) -> Option<Resources> {
        self.summary.map(|summary| summary.claim)
    }

    /// None with no claims to go by.
    pub fn summarize(&mut self, window: Duration, now: Timestamp) -> Option<Summary> {
        if self.summary_lasts_until <= now || self.window != window {
            self.window = window;
            self.forget(now);
            self.summary = self.new_summary(now);
            self.summary_lasts_until = now + SUMMARY_LIFE;
        }
        self.summary
    }

    fn sum(&self, part: impl Fn(&Claimed) -> f64) -> f64 {
        self.all.iter().map(|burst| part(&burst.claimed)).sum()
    }

    fn forget(&mut self, now: Timestamp) {
        let (window, mut claims) = (self.window, self.sum(|claimed| claimed.count));
        let enough = window.div_duration_f64(WINDOW_PER_CLAIM);
        while let Some(burst) = self.all.pop_front_if(|burst| {
            let windows = if claims - burst.claimed.count >= enough { 1 } else { MOST_WINDOWS };
            burst.at + window * windows <= now
        }) {
            claims -= burst.claimed.count;
        }
    }

    fn new_summary(&self, now: Timestamp) -> Option<Summary> {
        let since = self.all.front()?.at;
        let (claims, machines) = (self.sum(|claimed| claimed.count), self.sum(|claimed| claimed.machines));
        let mut by_size: Vec<_> = self.all.iter().map(|burst| &burst.claimed).collect();
        let outsize = (OUTSIZE_SHARE * by_size.len() as f64) as usize;
        let (_, large, _) =
            by_size.select_nth_unstable_by(outsize, |a, b| b.largest_share.total_cmp(&a.largest_share));

        let halved_by = |half: f64, seen: f64| half / (half + seen);
        let largest_growth = self.all.iter().map(|burst| burst.growth).fold(0.0, f64::max);
        let for_growth = PRIOR_GROWTH
            * largest_growth
            * halved_by(PRIOR_GROWTH_CLAIMS, claims)
            * halved_by(PRIOR_GROWTH_TIME.as_secs_f64(), now.since(since).as_secs_f64());
        // Most room goes to the large claims, so each weighs by its size.
        let weighted_size = self.sum(|claimed| claimed.squares) / machines;
        let for_batch = PRIOR_BATCH * weighted_size * halved_by(PRIOR_BATCH_CLAIMS, claims);
        let waited: f64 = self.all.iter().map(|burst| burst.waited).sum();
        let too_many = waited + WAITS_IN_RESERVE - WAITING_SHARE * claims;
        let for_waits =
            weighted_size * (CLAIMS_PER_WAIT * too_many).clamp(-MOST_CLAIMS_REMOVED, MOST_CLAIMS_ADDED);
        let worst = self.mean_of_worst(WORST_SHARE * claims, MOST_OF_OLD * large.largest_share, now);
        Some(Summary {
            since,
            claims,
            machines,
            claim: large.largest,
            usual_gap: self.usual_gap(),
            cover: worst.map(|worst| worst + for_waits),
            prior: for_growth.max(for_batch),
        })
    }

    fn usual_gap(&self) -> Duration {
        let pairs = self.all.iter().zip(self.all.iter().skip(1));
        let mut gaps: Vec<_> = pairs.map(|(burst, next)| next.at.since(burst.at)).collect();
        let middle = gaps.len() / 2;
        if gaps.is_empty() { Duration::ZERO } else { *gaps.select_nth_unstable(middle).1 }
    }

    /// The mean surprise of the `count` claims that had the largest.
    fn mean_of_worst(&self, count: f64, most_of_old: f64, now: Timestamp) -> Option<f64> {
        let surprise = |burst: &Burst| {
            let most = if burst.at + self.window <= now { most_of_old } else { f64::MAX };
            Some((burst.surprise?.min(most), burst.claimed.count))
        };
        let mut surprises: Vec<_> = self.all.iter().filter_map(surprise).collect();
        // Each burst has a claim, so no more than these are needed.
        let largest = count as usize + 1;
        let largest_first = |a: &(f64, f64), b: &(f64, f64)| b.0.total_cmp(&a.0);
        if largest < surprises.len() {
            surprises.select_nth_unstable_by(largest, largest_first);
            surprises.truncate(largest);
        }
        surprises.sort_unstable_by(largest_first);
        let (mut sum, mut counted) = (0.0, 0.0);
        for (surprise, claims) in surprises {
            let weight = claims.min(count - counted);
            sum += weight * surprise;
            counted += weight;
        }
        (counted > 0.0).then(|| sum / counted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_hours(6);
    const MACHINE: Resources = Resources::new(100, 100, 100);

    fn hour(hours: u64) -> Timestamp {
        Timestamp::default() + Duration::from_hours(hours)
    }

    fn burst(at: Timestamp, count: u32, cpu_millis: u32, surprise: f64) -> Burst {
        let mut claimed = Claimed::default();
        (0..count).for_each(|_| claimed.add(Resources::new(cpu_millis, 1, 1), MACHINE));
        Burst { at, claimed, waited: 0.0, growth: surprise, surprise: Some(surprise) }
    }

    /// To two decimals.
    fn cover_at(bursts: &mut Bursts, hours: u64) -> Option<f64> {
        Some((bursts.summarize(WINDOW, hour(hours))?.cover? * 100.0).round() / 100.0)
    }

    /// The cover, had just as many claims waited as may.
    fn surprise_at(bursts: &mut Bursts, hours: u64) -> Option<f64> {
        let summary = bursts.summarize(WINDOW, hour(hours))?;
        let most_of_old = MOST_OF_OLD * share(summary.claim, MACHINE);
        let worst = bursts.mean_of_worst(WORST_SHARE * summary.claims, most_of_old, hour(hours))?;
        Some((worst * 100.0).round() / 100.0)
    }

    #[test]
    fn a_batch_of_large_claims_is_remembered_for_a_week_and_a_flood_for_one_window() {
        let (mut batch, mut flood) = (Bursts::default(), Bursts::default());
        batch.push(burst(hour(0), 5, 100, 5.0));
        flood.push(burst(hour(0), 500, 1, 5.0));
        assert_eq!([5, 7, 169].map(|hours| surprise_at(&mut batch, hours)), [Some(5.0), Some(5.0), None]);
        assert_eq!([5, 7].map(|hours| surprise_at(&mut flood, hours)), [Some(5.0), Some(0.12)]);
    }

    #[test]
    fn a_window_with_enough_claims_is_not_stretched() {
        let mut bursts = Bursts::default();
        bursts.push(burst(hour(0), 100, 100, 5.0));
        bursts.push(burst(hour(2), 3000, 100, 1.0));
        assert_eq!([5, 7].map(|hours| surprise_at(&mut bursts, hours)), [Some(5.0), Some(1.0)]);
    }

    #[test]
    fn the_worst_surprises_are_averaged_and_the_rarest_sizes_are_not_provided_for() {
        let mut bursts = Bursts::default();
        (1..=400).for_each(|number| bursts.push(burst(hour(0), 1, number.max(396) - 395, number.into())));
        assert_eq!(surprise_at(&mut bursts, 1), Some(396.5));
        assert_eq!(bursts.claim().unwrap().cpu_millis, 1);
    }

    #[test]
    fn waits_move_the_cover_either_way_within_bounds() {
        let cover_after = |waits| {
            let mut bursts = Bursts::default();
            bursts.push(burst(hour(0), 2000, 50, 3.0));
            bursts.note_waits(waits);
            cover_at(&mut bursts, 1).unwrap()
        };
        assert_eq!([0, 6, 8, 10, 500].map(cover_after), [2.0, 2.55, 3.0, 3.45, 3.75]);
    }
}
