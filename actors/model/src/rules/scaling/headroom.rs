//! How much room to keep free, so that claims need not wait for a machine to boot.
//!
//! A machine asked for now serves one lead time later. The headroom covers how far the load may grow by then:
//! the trend of the last lead time, and a base for the bursts that such a trend has lately failed to foretell.

use std::collections::VecDeque;
use std::time::Duration;

use sandfleet_events::{PoolSettings, Resources, Timestamp};

use crate::rules::load::Load;

const SAMPLE_PERIOD: Duration = Duration::from_secs(5);
const MAX_SAMPLES: usize = 4096;
/// Machines that boot faster than this are not worth keeping idle.
const SLOW_BOOT: Duration = Duration::from_secs(10);
const FEWEST_CLAIMS: usize = 10;
/// The growth of the last lead time is expected again, times this.
const TREND: f64 = 1.5;
/// The share of past claims that the base may have been too small for.
const MISSED_SHARE: f64 = 0.005;
/// Few claims show little of the bursts to come, so the base starts at this many times the largest growth
/// seen. That start counts for as much as `PRIOR_CLAIMS` claims.
const PRIOR: f64 = 3.0;
const PRIOR_CLAIMS: f64 = 200.0;
/// Base and trend are at most this many machines, plus a share of the load. One flood then cannot hold a
/// fleet up for hours.
const MOST_BASE: f64 = 2.0;
const MOST_TREND: f64 = 6.0;
const MOST_OF_LOAD: f64 = 0.5;
/// What is kept exceeds what is wanted by this share of the target, up to this part of a machine.
const MARGIN: f64 = 0.1;
const MOST_MARGIN: f64 = 0.5;

/// Room, counted in claims of the mean size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Headroom {
    pub claim: Resources,
    /// With less, machines are added.
    pub wanted: u32,
    /// With more, machines are removed.
    pub kept: u32,
}

impl Headroom {
    pub fn room(&self) -> Resources {
        Load::from(self.claim).times(self.wanted.into()).shared_by(1)
    }
}

#[derive(Default)]
pub(super) struct Demand {
    /// Since the last sample: what has been claimed, and the highest load.
    claimed: Load,
    peak: Load,
    samples: VecDeque<Sample>,
    bursts: VecDeque<Burst>,
    busy_at: Timestamp,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Timestamp,
    load: Load,
    trend: Load,
    /// The load plus the wanted headroom, in the resource that was scarce.
    target: Load,
}

/// The claims of one sample period.
struct Burst {
    at: Timestamp,
    claimed: Load,
    /// Over one lead time, and then the part of that which the trend had not foretold.
    growth: Load,
    surprise: Load,
}

impl Demand {
    pub fn note_claim(&mut self, size: Load, load: Load) {
        self.claimed = self.claimed + size;
        self.peak = self.peak.zip(load, f64::max);
    }

    pub fn size(
        &mut self,
        load: Load,
        boot: Option<Duration>,
        settings: &PoolSettings,
        now: Timestamp,
    ) -> Headroom {
        let lead = boot.unwrap_or_default() + settings.plan_interval;
        let present = Sample { at: now, load, trend: Load::default(), target: load };
        let a_lead_ago = self.samples.iter().rfind(|sample| sample.at + lead <= now).or(self.samples.front());
        let earlier = a_lead_ago.copied().unwrap_or(present);
        let trend = (load - earlier.load).zip(Load::default(), f64::max).times(TREND);
        if load.sandboxes() + self.claimed.sandboxes() > 0 {
            self.busy_at = now;
        }
        let is_due = self.samples.back().is_none_or(|last| last.at + SAMPLE_PERIOD <= now);
        if is_due {
            self.end_period(earlier, now);
        }
        while self.bursts.pop_front_if(|burst| burst.at + settings.headroom_window <= now).is_some() {}

        let is_worthwhile = boot >= Some(SLOW_BOOT) && now.since(self.busy_at) <= settings.empty_grace;
        let headroom =
            self.estimate(load, trend, settings, now).filter(|_| is_worthwhile).unwrap_or_default();
        if is_due {
            self.samples.push_back(Sample { trend, target: load + headroom.room().into(), ..present });
            self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLES));
        }
        headroom
    }

    fn end_period(&mut self, earlier: Sample, now: Timestamp) {
        let (claimed, growth) =
            (std::mem::take(&mut self.claimed), std::mem::take(&mut self.peak) - earlier.load);
        if claimed.sandboxes() > 0 {
            self.bursts.push_back(Burst { at: now, claimed, growth, surprise: growth - earlier.trend });
            self.bursts.drain(..self.bursts.len().saturating_sub(MAX_SAMPLES));
        }
    }

    fn estimate(&self, load: Load, trend: Load, settings: &PoolSettings, now: Timestamp) -> Option<Headroom> {
        let claimed = self.bursts.iter().fold(Load::default(), |sum, burst| sum + burst.claimed);
        let claims = Some(claimed.sandboxes()).filter(|&claims| claims >= FEWEST_CLAIMS)?;
        let claim = claimed.shared_by(claims);
        let largest = settings
            .groups
            .values()
            .map(|group| settings.usable(group.capacity()))
            .reduce(Resources::at_least)?;
        // The resource that a machine runs out of first.
        let Load(shares) = Load::from(claim).zip(largest.into(), |claim, machine| claim / machine);
        let scarce = (0..shares.len()).max_by(|&a, &b| shares[a].total_cmp(&shares[b]))?;
        let [load, trend, machine, size] =
            [load, trend, largest.into(), claim.into()].map(|amounts| amounts.0[scarce]);

        let limit = |machines: f64| machines * machine + MOST_OF_LOAD * load;
        let wanted = self.base(scarce, claims).min(limit(MOST_BASE)) + trend.min(limit(MOST_TREND));
        let lately = self.samples.iter().rev().take_while(|sample| now < sample.at + settings.empty_grace);
        let target = lately.map(|sample| sample.target.0[scarce]).fold(load + wanted, f64::max);
        let kept = target + (MARGIN * target).min(MOST_MARGIN * machine) - load;
        let [wanted, kept] = [wanted, kept].map(|room| (room / size).round() as u32);
        Some(Headroom { claim, wanted, kept })
    }

    fn base(&self, resource: usize, claims: usize) -> f64 {
        let largest_growth = self.bursts.iter().map(|burst| burst.growth.0[resource]).fold(0.0, f64::max);
        let prior = PRIOR * largest_growth * PRIOR_CLAIMS / (PRIOR_CLAIMS + claims as f64);
        let surprises =
            self.bursts.iter().map(|burst| (burst.surprise.0[resource], burst.claimed.sandboxes()));
        let mut surprises: Vec<_> = surprises.filter(|&(surprise, _)| surprise > prior).collect();
        surprises.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        let mut missed = 0;
        let least_to_cover = surprises.into_iter().find(|&(_, count)| {
            missed += count;
            missed as f64 > MISSED_SHARE * claims as f64
        });
        least_to_cover.map_or(prior, |(surprise, _)| surprise)
    }
}
