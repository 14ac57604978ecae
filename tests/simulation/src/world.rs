//! All that the models and the checks know, and the agenda that moves it on.

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::io::Write;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use sandfleet_events::Timestamp;
use sandfleet_model::Settings;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::state::blobs::Blobs;
use crate::state::clocks::Clocks;
use crate::state::history::History;
use crate::state::hosts::{Host, Processes};
use crate::state::plant::Plant;
use crate::state::rules::{Failure, Rule};
use crate::state::servers::{Office, Server};
use crate::state::store::{Disk, Restores, Streams};
use crate::state::wishes::Wishes;
use crate::tally::Tally;
use crate::weather::{Fault, Weather};

const START_MILLIS: u64 = 1_800_000_000_000;

pub enum Trace {
    Off,
    Printed,
    #[cfg(test)]
    Kept(Vec<String>),
}

type Step = Box<dyn FnOnce(&mut World) + Send>;

pub struct World {
    pub random: StdRng,
    pub weather: Weather,
    pub plant: Option<Plant>,
    pub tally: Tally,
    pub trace: Trace,
    pub failure: Option<Failure>,
    pub settings: Arc<Settings>,
    pub clocks: Clocks,
    pub restores: Restores,
    pub disk: Disk,
    pub streams: Streams,
    pub blobs: Blobs,
    /// NATS is down until then.
    pub bus_is_back_at: Instant,
    pub servers: Vec<Server>,
    pub offices: Vec<Office>,
    pub hosts: Vec<Host>,
    pub processes: Processes,
    pub history: History,
    pub wishes: Wishes,
    /// How often actors have read the clock at the latest instant.
    pub clock_reads: (Instant, u32),
    began: Instant,
    /// By time, and then in the order in which they were put there.
    agenda: BTreeMap<(Instant, u64), Step>,
    steps_ever: u64,
    changed: Arc<Notify>,
}

/// Everything runs on one thread. The lock is only there because the product's seams ask for `Send`.
#[derive(Clone)]
pub struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub fn new(seed: u64, plant: Option<Plant>, trace: Trace) -> Self {
        let (mut random, began) = (StdRng::seed_from_u64(seed), Instant::now());
        Self(Arc::new(Mutex::new(World {
            weather: Weather::draw(&mut random),
            random,
            plant,
            tally: Tally::default(),
            trace,
            failure: None,
            settings: Arc::default(),
            clocks: Clocks::default(),
            restores: Restores::default(),
            disk: Disk::default(),
            streams: Streams::default(),
            blobs: Blobs { parts: BTreeMap::new(), is_back_at: began },
            bus_is_back_at: began,
            servers: Vec::new(),
            offices: Vec::new(),
            hosts: Vec::new(),
            processes: Processes::default(),
            history: History::default(),
            wishes: Wishes::default(),
            clock_reads: (began, 0),
            began,
            agenda: BTreeMap::new(),
            steps_ever: 0,
            changed: Arc::default(),
        })))
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut World) -> T) -> T {
        work(&mut self.0.try_lock().expect("no call into the world is made from within another"))
    }

    pub async fn pause(&self, millis: RangeInclusive<u64>) {
        tokio::time::sleep(self.with(|world| world.span(millis))).await;
    }

    /// Takes each step when it is due. It returns at the first failure.
    pub async fn follow_agenda(&self) {
        let changed = self.with(|world| Arc::clone(&world.changed));
        while let Some(next) = self.with(World::take_due_steps) {
            let _ = timeout_at(next, changed.notified()).await;
        }
    }

    /// The steps hold the world, which holds them.
    pub fn clear_agenda(&self) {
        drop(self.with(|world| std::mem::take(&mut world.agenda)));
    }
}

impl World {
    fn take_due_steps(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while self.failure.is_none() {
            let next =
                self.agenda.first_key_value().map_or(now + Duration::from_secs(1), |(place, _)| place.0);
            if now < next {
                return Some(next);
            }
            self.agenda.pop_first().into_iter().for_each(|(_, step)| step(self));
        }
        None
    }

    pub fn after(&mut self, delay: Duration, step: impl FnOnce(&mut Self) + Send + 'static) {
        self.steps_ever += 1;
        let place = (Instant::now() + delay, self.steps_ever);
        if self.agenda.first_key_value().is_none_or(|(first, _)| place < *first) {
            self.changed.notify_one();
        }
        self.agenda.insert(place, Box::new(step));
    }

    /// The true time.
    pub fn now(&self) -> Timestamp {
        Timestamp::from_millis(START_MILLIS) + self.began.elapsed()
    }

    pub fn span(&mut self, millis: RangeInclusive<u64>) -> Duration {
        Duration::from_millis(self.random.random_range(millis))
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> Option<T> {
        options.choose(&mut self.random).cloned()
    }

    pub fn one_of<T: Clone, const N: usize>(&mut self, options: [T; N]) -> T {
        options[self.random.random_range(0..N)].clone()
    }

    /// Whether this fault happens now. Ask only where it can.
    pub fn strikes(&mut self, fault: Fault) -> bool {
        let rate = self.weather.rate(fault);
        let strikes = rate > 0.0 && self.chance(rate);
        if strikes {
            self.tally.count_fault(fault);
            self.note(format_args!("FAULT {fault}"));
        }
        strikes
    }

    pub fn has(&self, plant: Plant) -> bool {
        self.plant == Some(plant)
    }

    pub fn is_bus_up(&self) -> bool {
        self.bus_is_back_at <= Instant::now()
    }

    pub fn note(&mut self, what: Arguments<'_>) {
        let line = |now: Timestamp| format!("{now:?} {what}");
        match self.trace {
            Trace::Off => {}
            Trace::Printed => print(format_args!("{}", line(self.now()))),
            #[cfg(test)]
            Trace::Kept(_) => {
                let line = line(self.now());
                if let Trace::Kept(lines) = &mut self.trace {
                    lines.push(line);
                }
            }
        }
    }

    /// Only the first failure counts, since the rest may follow from it.
    pub fn require(&mut self, holds: bool, rule: Rule, otherwise: Arguments<'_>) {
        if !holds && self.failure.is_none() {
            self.note(format_args!("FAILED {rule}: {otherwise}"));
            self.failure = Some(Failure { rule, why: format!("at {:?}, {otherwise}", self.now()) });
            self.changed.notify_one();
        }
    }
}

pub fn parsed<T: DeserializeOwned>(value: serde_json::Value) -> T {
    serde_json::from_value(value).expect("the simulation's own requests are well formed")
}

/// A closed pipe is no panic, which would be blamed on the seed.
pub fn print(line: Arguments<'_>) {
    if writeln!(std::io::stdout(), "{line}").is_err() {
        std::process::exit(141);
    }
}
