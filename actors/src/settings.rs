//! The settings that decisions follow, with their defaults.

use std::collections::BTreeMap;
use std::time::Duration;

use sandfleet_events::PoolId;
use sandfleet_events::agent::DEFAULT_HEARTBEAT_INTERVAL;
use serde::Deserialize;

const SECOND: Duration = Duration::from_secs(1);
const YEAR: Duration = Duration::from_hours(365 * 24);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const MOST_WAITING: usize = 1_000_000;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub leases: Leases,
    pub heartbeats: Heartbeats,
    pub scheduler: Scheduler,
    pub pools: BTreeMap<PoolId, PoolSettings>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Leases {
    #[serde(with = "humantime_serde")]
    pub default_ttl: Duration,
    #[serde(with = "humantime_serde")]
    pub max_ttl: Duration,
    #[serde(with = "humantime_serde")]
    pub max_wait: Duration,
    #[serde(with = "humantime_serde")]
    pub max_paused: Duration,
    /// How many claims may wait in the region.
    pub max_waiting: usize,
    #[serde(with = "humantime_serde")]
    pub keep_ended: Duration,
}

impl Default for Leases {
    fn default() -> Self {
        Self {
            default_ttl: Duration::from_mins(5),
            max_ttl: Duration::from_hours(24),
            max_wait: Duration::from_mins(15),
            max_paused: Duration::from_hours(24),
            max_waiting: 10_000,
            keep_ended: Duration::from_mins(10),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Heartbeats {
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
    #[serde(with = "humantime_serde")]
    pub not_ready_after: Duration,
    #[serde(with = "humantime_serde")]
    pub lost_after: Duration,
}

impl Default for Heartbeats {
    fn default() -> Self {
        Self {
            interval: DEFAULT_HEARTBEAT_INTERVAL,
            not_ready_after: Duration::from_secs(15),
            lost_after: Duration::from_mins(5),
        }
    }
}

impl Heartbeats {
    /// The interval that agents are asked for: short enough that one lost heartbeat changes nothing.
    pub fn pace(&self) -> Duration {
        self.interval.min(self.not_ready_after / 3)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scheduler {
    pub algorithm: Algorithm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    /// The worker with the least free CPU that holds the claim.
    #[default]
    Binpack,
    /// The worker with the most.
    Spread,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PoolSettings {
    #[serde(with = "humantime_serde")]
    pub max_ttl: Option<Duration>,
}

impl Settings {
    pub(crate) fn max_ttl(&self, pool: &PoolId) -> Duration {
        self.pools.get(pool).and_then(|pool| pool.max_ttl).unwrap_or(self.leases.max_ttl)
    }

    /// Refuses values that could not work, by their key.
    pub fn check(&self) -> Result<(), String> {
        let Self { leases, heartbeats, .. } = self;
        within("leases.default_ttl", leases.default_ttl, SECOND, YEAR)?;
        within("leases.max_ttl", leases.max_ttl, SECOND, YEAR)?;
        within("leases.max_wait", leases.max_wait, Duration::ZERO, YEAR)?;
        within("leases.max_paused", leases.max_paused, SECOND, YEAR)?;
        within("leases.keep_ended", leases.keep_ended, SECOND, YEAR)?;
        within("heartbeats.interval", heartbeats.interval, SHORTEST_INTERVAL, Duration::from_hours(1))?;
        within("heartbeats.lost_after", heartbeats.lost_after, SHORTEST_INTERVAL * 3, YEAR)?;
        within(
            "heartbeats.not_ready_after",
            heartbeats.not_ready_after,
            SHORTEST_INTERVAL * 3,
            heartbeats.lost_after,
        )
        .map_err(|error| format!("{error}, which is heartbeats.lost_after"))?;
        if leases.max_waiting > MOST_WAITING {
            return Err(format!("leases.max_waiting is {}: use at most {MOST_WAITING}", leases.max_waiting));
        }
        self.pools.keys().try_for_each(|pool| {
            within(&format!("pools.{pool}.max_ttl"), self.max_ttl(pool), SECOND, leases.max_ttl)
                .map_err(|error| format!("{error}, which is leases.max_ttl"))
        })
    }
}

/// As a settings file would have it, such as `25h` and not `1day 1h`.
fn in_one_unit(duration: Duration) -> String {
    let millis = duration.as_millis();
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
    let (size, unit) = units
        .into_iter()
        .find(|&(size, _)| millis >= size && millis.is_multiple_of(size))
        .unwrap_or((1, "ms"));
    format!("{}{unit}", millis / size)
}

fn within(key: &str, value: Duration, least: Duration, most: Duration) -> Result<(), String> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    let [value, least, most] = [value, least, most].map(in_one_unit);
    Err(format!("{key} is {value}: use {least} to {most}"))
}
