//! A deterministic fault simulation: the real actors, agents and executor in virtual time, from one seed.
//!
//! `run` plays a seed. `server`, `disk`, `network`, `host`, `driver`, `checkpoints`, `collector`, `clocks` and `cloud`
//! model what surrounds the real code, `clients` and `tenants` use it, `faults` and `restores` disturb it, and
//! `checks` judge it. They all share one `world`.

mod checkpoints;
mod checks;
mod clients;
mod clocks;
mod cloud;
mod collector;
mod disk;
mod driver;
mod faults;
mod flood;
mod host;
mod network;
mod place;
mod plants;
mod progress;
mod requests;
mod restores;
mod run;
mod seat;
mod server;
mod state;
mod tally;
mod tenants;
#[cfg(test)]
mod tests;
mod weather;
mod world;

use std::process::ExitCode;

use clap::{Parser, value_parser};

use run::Run;
use state::plant::Plant;
use tally::Tally;
use weather::Fault;
use world::{Trace, print};

/// It gives up after this many seeds have failed.
const MOST_FAILURES: usize = 20;
const MOST_SEEDS: u64 = 1_000_000_000_000;

#[derive(Parser)]
#[command(about)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u64).range(..=MOST_SEEDS))]
    first: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u64).range(1..=MOST_SEEDS))]
    seeds: u64,
    /// Print every fault, message and event
    #[arg(long)]
    trace: bool,
    /// Plant this bug, to see it caught
    #[arg(long)]
    plant: Option<Plant>,
    /// Let this fault strike often in every seed
    #[arg(long)]
    fault: Option<Fault>,
}

fn main() -> ExitCode {
    let Options { first, seeds, trace, plant, fault } = Options::parse();
    let (mut tally, mut played, mut failures) = (Tally::default(), 0, Vec::new());
    for seed in first..first + seeds {
        let run = Run { seed, plant, fault };
        let outcome = run.play(if trace { Trace::Printed } else { Trace::Off });
        tally.add(&outcome.tally);
        played += 1;
        failures.extend(outcome.failure.map(|failure| run.explain(&failure)));
        if failures.len() == MOST_FAILURES {
            break;
        }
    }
    print(format_args!("{tally}"));
    failures.iter().for_each(|failure| print(format_args!("{failure}")));
    let stopped = if played < seeds { ", so the rest were not run" } else { "" };
    print(format_args!("{} of {played} seeds from {first} failed{stopped}", failures.len()));
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
