//! A deterministic fault simulation: the real actors, agents and executor in virtual time, from one seed.
//!
//! `run` plays a seed. `server`, `disk`, `network`, `host`, `driver` and `cloud` model what surrounds the real
//! code, `clients` use it, `faults` disturb it, and `checks` judge it. They all share one `world`.

mod checks;
mod clients;
mod cloud;
mod disk;
mod driver;
mod faults;
mod host;
mod network;
mod plants;
mod requests;
mod run;
mod server;
mod tally;
#[cfg(test)]
mod tests;
mod weather;
mod world;

use std::process::ExitCode;

use clap::Parser;

use plants::Plant;
use run::Run;
use tally::Tally;
use world::Trace;

/// It gives up after this many seeds have failed.
const MOST_FAILURES: u64 = 20;

#[derive(Parser)]
#[command(about)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// Print every fault, message and event
    #[arg(long)]
    trace: bool,
    /// Plant this bug, to see it caught
    #[arg(long)]
    plant: Option<Plant>,
}

fn main() -> ExitCode {
    let Options { first, seeds, trace, plant } = Options::parse();
    let (mut tally, mut played, mut failed) = (Tally::default(), 0, 0);
    for seed in first..first.saturating_add(seeds) {
        let run = Run { seed, plant };
        let outcome = run.play(if trace { Trace::Printed } else { Trace::Off });
        tally.add(&outcome.tally);
        played += 1;
        if let Some(failure) = outcome.failure {
            println!("{}", run.explain(&failure));
            failed += 1;
        }
        if failed == MOST_FAILURES {
            break;
        }
    }
    println!("{tally}\n{played} seeds from {first}: {failed} failed");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
