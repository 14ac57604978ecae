//! What a run cost, and how long claims waited. Hours are counted from the first arrival to the last.

use std::time::Duration;

use sandfleet_events::{Group, PoolSettings, Resources, Timestamp};
use serde::Serialize;

use crate::Trace;
use crate::cloud::Rental;
use crate::users::Wait;

/// A claim that is placed within this has not waited.
const PROMPT: Duration = Duration::from_secs(1);
const HOUR: f64 = 3600.0;

#[derive(Debug, PartialEq, Serialize)]
pub struct Outcome {
    pub config: String,
    pub machine_hours: f64,
    /// If nothing waited, machines of the largest size booted at once, and sandboxes could be moved freely.
    pub lower_bound_hours: f64,
    /// Set if every group that was used has a price.
    pub cost: Option<f64>,
    /// The claims that waited over a second, or were not served.
    pub waited_share: f64,
    pub wait_p99_seconds: f64,
    pub claims: usize,
    /// Refused, or given up after `max_wait`.
    pub unserved: usize,
    pub peak_machines: usize,
    pub machines_created: usize,
    pub moves: usize,
    /// The most that one sandbox moved within any one hour.
    pub max_moves_per_sandbox_hour: usize,
    #[serde(skip)]
    pub(crate) fleet: Steps,
    /// In machines of the largest size.
    #[serde(skip)]
    pub(crate) demand: Steps,
}

/// A value from each time on, up to the last arrival.
#[derive(Debug, PartialEq)]
pub(crate) struct Steps(pub Vec<(Timestamp, f64)>);

impl Steps {
    /// `level` turns the sum of the `changes` so far into a value.
    fn of<const N: usize>(
        trace: &Trace,
        mut changes: Vec<(Timestamp, [f64; N])>,
        level: impl Fn([f64; N]) -> f64,
    ) -> Self {
        changes.iter_mut().for_each(|(at, _)| *at = trace.start().max(*at));
        changes.retain(|&(at, _)| at <= trace.end());
        changes.push((trace.end(), [0.0; N]));
        changes.sort_by_key(|&(at, _)| at);
        let mut sum = [0.0; N];
        let steps = changes.chunk_by(|a, b| a.0 == b.0).map(|together| {
            for (_, change) in together {
                sum = std::array::from_fn(|part| sum[part] + change[part]);
            }
            (together[0].0, level(sum))
        });
        Self(steps.collect())
    }

    fn hours(&self, height: impl Fn(f64) -> f64) -> f64 {
        self.0
            .windows(2)
            .fold(0.0, |sum, pair| sum + height(pair[0].1) * pair[1].0.since(pair[0].0).as_secs_f64())
            / HOUR
    }

    pub fn peak(&self) -> f64 {
        self.0.iter().map(|&(_, value)| value).fold(0.0, f64::max)
    }
}

impl Outcome {
    pub(crate) fn of(
        config: String,
        trace: &Trace,
        pool: &PoolSettings,
        rentals: &[Rental],
        moves: &[Vec<Timestamp>],
        mut waits: Vec<Wait>,
    ) -> Self {
        let paid = |price: &dyn Fn(&Rental) -> f64| {
            let changes = rentals
                .iter()
                .flat_map(|rental| [(rental.from, [price(rental)]), (rental.until, [-price(rental)])]);
            Steps::of(trace, changes.collect(), |[sum]| sum)
        };
        let price = |rental: &Rental| pool.groups.get(&rental.group)?.price_per_hour;
        let is_priced = rentals.iter().all(|rental| price(rental).is_some());
        let (fleet, demand) = (paid(&|_| 1.0), demand(trace, pool));
        waits.sort_by_key(|wait| wait.duration);
        let waited = waits.iter().filter(|wait| wait.duration > PROMPT || !wait.is_served).count();
        Self {
            config,
            machine_hours: rounded(fleet.hours(|machines| machines)),
            lower_bound_hours: rounded(demand.hours(f64::ceil)),
            cost: is_priced
                .then(|| rounded(paid(&|rental| price(rental).unwrap_or_default()).hours(|price| price))),
            waited_share: waited as f64 / waits.len() as f64,
            wait_p99_seconds: waits[waits.len() * 99 / 100].duration.as_secs_f64(),
            claims: waits.len(),
            unserved: waits.iter().filter(|wait| !wait.is_served).count(),
            peak_machines: fleet.peak() as usize,
            machines_created: rentals.len(),
            moves: moves.iter().map(Vec::len).sum(),
            max_moves_per_sandbox_hour: moves.iter().map(|times| most_in_an_hour(times)).max().unwrap_or(0),
            fleet,
            demand,
        }
    }
}

fn demand(trace: &Trace, pool: &PoolSettings) -> Steps {
    let amounts = |size: Resources| [size.cpu_millis, size.memory_mib, size.slots].map(f64::from);
    let machine =
        amounts(pool.groups.values().map(Group::capacity).fold(Resources::default(), Resources::at_least));
    let changes = trace.rows.iter().flat_map(|row| {
        [
            (row.arrival, amounts(row.size)),
            (row.arrival + row.lifetime, amounts(row.size).map(|amount| -amount)),
        ]
    });
    Steps::of(trace, changes.collect(), |load| {
        load.iter().zip(machine).map(|(load, machine)| load / machine).fold(0.0, f64::max)
    })
}

/// The times are in order.
fn most_in_an_hour(times: &[Timestamp]) -> usize {
    let from = |(first, &start): (usize, &Timestamp)| {
        times[first..].partition_point(|time| time.since(start).as_secs_f64() < HOUR)
    };
    times.iter().enumerate().map(from).max().unwrap_or(0)
}

fn rounded(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}
