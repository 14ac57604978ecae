//! The wall clocks of servers, NATS's nodes and workers, as last heard. Workers' are only checked, and have no vote.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_actors::{Clock, SystemClock};
use sandfleet_events::{Timestamp, WorkerId};
use sandfleet_model::{CLOCK_TOLERANCE, agreed_time};
use tokio::time::Instant;

use crate::clock::{known, now};

const VOTERS_TTL: Duration = Duration::from_secs(6);
const WORKERS_TTL: Duration = Duration::from_secs(30);
/// A heartbeat can wait a while before it is read.
const WORKERS_TOLERANCE: Duration = Duration::from_secs(5);
const MAX_VOTERS: usize = 256;
const MAX_WRONG_WORKERS: usize = 32;

struct Reading {
    time: Timestamp,
    heard_at: Instant,
}

/// By the name of each machine.
#[derive(Default)]
struct Readings(Mutex<BTreeMap<String, Reading>>);

impl Readings {
    fn all(&self) -> MutexGuard<'_, BTreeMap<String, Reading>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    fn note(&self, name: String, reading: Reading, most: usize) {
        let mut all = self.all();
        if all.len() < most || all.contains_key(&name) {
            all.insert(name, reading);
        }
    }

    /// What each shows now.
    fn younger_than(&self, ttl: Duration) -> Vec<(String, Timestamp)> {
        let mut all = self.all();
        all.retain(|_, reading| reading.heard_at.elapsed() < ttl);
        all.iter().map(|(name, reading)| (name.clone(), reading.time + reading.heard_at.elapsed())).collect()
    }
}

#[derive(Default)]
pub(crate) struct PeerClocks {
    /// The other servers, and NATS's nodes.
    voters: Readings,
    wrong_workers: Readings,
}

impl PeerClocks {
    pub fn hear_voter(&self, name: String, time: Timestamp, heard_at: Instant) {
        self.voters.note(name, Reading { time, heard_at }, MAX_VOTERS);
    }

    pub fn hear_worker(&self, worker: &WorkerId, time: Timestamp) {
        if time.distance(now()) > WORKERS_TOLERANCE {
            self.wrong_workers.note(
                worker.to_string(),
                Reading { time, heard_at: Instant::now() },
                MAX_WRONG_WORKERS,
            );
        } else {
            self.wrong_workers.all().remove(worker.as_str());
        }
    }

    /// For the standbys, which hear no heartbeats.
    pub fn wrong_workers(&self) -> Vec<(String, Timestamp)> {
        self.wrong_workers.younger_than(WORKERS_TTL)
    }

    pub fn take_wrong_workers(&self, from_leader: Vec<(String, Timestamp)>) {
        let readings =
            from_leader.into_iter().map(|(name, time)| (name, Reading { time, heard_at: Instant::now() }));
        *self.wrong_workers.all() = readings.take(MAX_WRONG_WORKERS).collect();
    }

    /// Every clock that has a vote, this machine's among them.
    pub fn clocks(&self) -> Vec<Timestamp> {
        let others = self.voters.younger_than(VOTERS_TTL).into_iter().map(|(_, time)| time);
        others.chain([SystemClock.now()]).collect()
    }

    /// One for each machine whose clock is wrong. `own_name` is this server's.
    pub fn warnings(&self, own_name: &str) -> Vec<String> {
        let Some(log_time) = known() else { return Vec::new() };
        let agreed = agreed_time(&self.clocks()).filter(|agreed| agreed.distance(log_time) > CLOCK_TOLERANCE);
        let workers = self.wrong_workers().into_iter().map(|(name, time)| (format!("worker {name}"), time));
        let own = (own_name.to_owned(), SystemClock.now());
        let clocks = self.voters.younger_than(VOTERS_TTL).into_iter().chain([own]).chain(workers);
        let wrong =
            clocks.filter(|(_, time)| time.distance(log_time) > CLOCK_TOLERANCE).map(|(name, time)| {
                let gap = humantime::format_duration(Duration::from_secs(
                    time.distance(log_time).as_secs_f64().round() as u64,
                ));
                let side = if time > log_time { "ahead of" } else { "behind" };
                format!("the clock of {name} is {gap} {side} the log's time: check its NTP")
            });
        let outvoted = agreed.map(|_| {
            "most clocks disagree with the log's time. Leases keep their lengths, and it is set once no sandbox lives"
        });
        wrong.chain(outvoted.map(str::to_owned)).collect()
    }
}
