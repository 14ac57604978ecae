//! `sandfleet simulate`

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use sandfleet_events::{ExpanderKind, PoolId};
use sandfleet_replay::{Outcome, Simulation, Trace, plot};
use sandfleet_server::read_settings;

use crate::arguments::{Global, duration};
use crate::output::{self, Shown, or_empty};

/// Stands for the shipped settings among the files.
const DEFAULTS: &str = "defaults";

#[derive(Args)]
#[command(after_help = "A pool with no groups gets machines of 32 CPUs, 64 GiB and 64 slots.")]
pub struct Options {
    /// CSV with the columns arrival, lifetime_seconds, ttl_seconds, cpu_millis and memory_mib
    trace: PathBuf,
    /// A server's settings, in TOML, or `defaults`. Give it again to compare several
    #[arg(long, value_name = "FILE", default_value = DEFAULTS)]
    config: Vec<PathBuf>,
    /// The pool whose settings are used [default: the file's only one, or else default]
    #[arg(long)]
    pool: Option<PoolId>,
    /// How long a machine takes to boot
    #[arg(long, default_value = "90s", value_parser = duration, value_name = "DURATION")]
    boot: Duration,
    /// Draw demand against fleet size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Write every event, as JSON Lines
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The same seed gives the same run
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let outcomes = tokio::task::spawn_blocking(move || simulate(&options)).await??;
    if global.json {
        return Ok(outcomes.iter().try_for_each(output::json)?);
    }
    output::rows(&outcomes)?;
    for Outcome { config, unserved, claims, .. } in outcomes.iter().filter(|outcome| outcome.unserved > 0) {
        output::note(format_args!(
            "with {config}, {unserved} of {claims} claims were never served: no group holds them, \
             or they passed max_wait or max_waiting. They count as having waited, and cost nothing"
        ));
    }
    Ok(())
}

fn simulate(options: &Options) -> anyhow::Result<Vec<Outcome>> {
    ensure!(
        options.log.is_none() || options.config.len() == 1,
        "--log holds one run: give one --config with it"
    );
    for output in options.plot.iter().chain(&options.log).filter_map(|path| path.canonicalize().ok()) {
        let mut inputs =
            options.config.iter().chain([&options.trace]).filter_map(|path| path.canonicalize().ok());
        ensure!(
            inputs.all(|input| input != output),
            "{} is an input too: write to another file",
            output.display()
        );
    }
    let is_svg =
        |path: &&PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    ensure!(
        options.plot.iter().all(|path| is_svg(&path)),
        "--plot writes SVG: give it a name that ends with .svg"
    );
    let trace = Trace::read(&options.trace)?;
    let simulations: Vec<_> =
        options.config.iter().map(|path| prepare(options, path)).collect::<Result<_, _>>()?;
    let spinner = output::progress("simulating", None);
    let run = |simulation: Simulation| {
        let name = simulation.name.clone();
        simulation.run(&trace).with_context(|| format!("cannot simulate {name}"))
    };
    let outcomes: Vec<_> = simulations.into_iter().map(run).collect::<Result<_, _>>()?;
    spinner.finish_and_clear();
    if let Some(path) = &options.plot {
        std::fs::write(path, plot(&outcomes)).with_context(|| cannot_write(path))?;
    }
    Ok(outcomes)
}

fn prepare(options: &Options, config: &Path) -> anyhow::Result<Simulation> {
    let settings = read_settings(Some(config).filter(|&path| path != DEFAULTS))?;
    if settings.pools.values().any(|pool| pool.expanders.contains(&ExpanderKind::Grpc)) {
        output::note("a simulation does not call the grpc expander, so all options pass it");
    }
    let log = options
        .log
        .as_ref()
        .map(|path| File::create(path).with_context(|| cannot_write(path)))
        .transpose()?;
    Ok(Simulation {
        name: config.display().to_string(),
        settings,
        pool: options.pool.clone(),
        boot: options.boot,
        seed: options.seed,
        log: log.map(|file| Box::new(BufWriter::new(file)) as _),
    })
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

impl Shown for Outcome {
    const COLUMNS: &[&str] = &[
        "config",
        "machine_hours",
        "lower_bound",
        "cost",
        "waited_over_1s",
        "wait_p99",
        "unserved",
        "peak",
        "created",
        "moves",
    ];

    fn row(&self) -> Vec<String> {
        vec![
            self.config.clone(),
            format!("{:.1}", self.machine_hours),
            format!("{:.1}", self.lower_bound_hours),
            or_empty(self.cost.map(|cost| format!("{cost:.2}"))),
            format!("{:.2}%", self.waited_share * 100.0),
            format!("{:.0}s", self.wait_p99_seconds),
            self.unserved.to_string(),
            self.peak_machines.to_string(),
            self.machines_created.to_string(),
            self.moves.to_string(),
        ]
    }
}
