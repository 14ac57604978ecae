//! What a benchmark reports.

use std::time::Duration;

use hdrhistogram::Histogram;
use sandfleet_agent::DriverKind;
use serde::Serialize;

use super::options::{Options, Over};
use super::round::Tally;
use crate::output::{self, Shown};

/// Over the bare bus, a claim counts as placed once it is stored and answered.
#[derive(Serialize)]
pub struct Figures {
    over: Over,
    driver: String,
    workers: u64,
    clients: u32,
    connections: u32,
    sandboxes: u64,
    rounds: u64,
    placed: u64,
    placed_per_s: u64,
    slowest_round_per_s: u64,
    serial_p50_ms: Option<f64>,
    loaded_p50_ms: f64,
    loaded_p99_ms: f64,
    loaded_max_ms: f64,
    /// With `--rate`.
    offered: Option<Offered>,
}

#[derive(Serialize)]
struct Offered {
    sent: u64,
    /// Time was up while every client waited for an answer.
    unsent: u64,
    sent_per_s: u64,
    refused: u64,
    refused_p50_ms: f64,
    refused_p99_ms: f64,
    failed: u64,
    unanswered: u64,
}

fn per_second(count: u64, time: Duration) -> u64 {
    if time.is_zero() { 0 } else { (count as f64 / time.as_secs_f64()) as u64 }
}

fn millis(latencies: &Histogram<u64>, quantile: f64) -> f64 {
    (latencies.value_at_quantile(quantile) as f64 / 10.0).round() / 100.0
}

impl Figures {
    pub(super) fn new(
        options: &Options,
        workers: u64,
        sandboxes: u64,
        lone: Option<&Tally>,
        rounds: &[Tally],
    ) -> anyhow::Result<Self> {
        let mut placed = Histogram::new(3)?;
        let mut refused = Histogram::new(3)?;
        for round in rounds {
            placed.add(&round.placed)?;
            refused.add(&round.refused)?;
        }
        let total = |count: fn(&Tally) -> u64| rounds.iter().map(count).sum();
        let sent = total(|round| round.sent);
        let offered = options.rate.map(|rate| Offered {
            sent,
            unsent: sandboxes * options.rounds - sent,
            // The first claim takes no time, which would overstate a short round.
            sent_per_s: per_second(sent, rounds.iter().map(|round| round.sending).sum()).min(rate),
            refused: refused.len(),
            refused_p50_ms: millis(&refused, 0.5),
            refused_p99_ms: millis(&refused, 0.99),
            failed: total(|round| round.failed),
            unanswered: sent - total(Tally::answered),
        });
        let rates = rounds.iter().map(|round| per_second(round.placed.len(), round.took));
        Ok(Self {
            over: options.over,
            driver: DriverKind::Simulated.to_string(),
            workers,
            clients: options.clients,
            connections: options.connections(),
            sandboxes,
            rounds: options.rounds,
            placed: placed.len(),
            placed_per_s: per_second(placed.len(), rounds.iter().map(|round| round.took).sum()),
            slowest_round_per_s: rates.min().unwrap_or_default(),
            serial_p50_ms: lone.map(|lone| millis(&lone.placed, 0.5)),
            loaded_p50_ms: millis(&placed, 0.5),
            loaded_p99_ms: millis(&placed, 0.99),
            loaded_max_ms: millis(&placed, 1.0),
            offered,
        })
    }
}

impl Shown for Figures {
    const COLUMNS: &[&str] = &["fleet", "load", "answered", "lone claim", "under load", "offered", "refused"];

    fn row(&self) -> Vec<String> {
        let (fleet, answered) = match self.over {
            Over::BareBus => ("none: NATS alone".to_owned(), "stored"),
            _ => (format!("{} {} workers", self.workers, self.driver), "placed"),
        };
        let clients = match (self.over, self.connections) {
            (Over::Http, _) => "HTTP clients".to_owned(),
            (_, 1) => "NATS clients on one connection".to_owned(),
            (_, connections) => format!("NATS clients on {connections} connections"),
        };
        let offered = |show: fn(&Offered) -> String| output::or_empty(self.offered.as_ref().map(show));
        vec![
            fleet,
            format!("{} × {} claims, from {} {clients}", self.rounds, self.sandboxes, self.clients),
            format!(
                "{} {answered} a second ({} in the slowest round)",
                self.placed_per_s, self.slowest_round_per_s
            ),
            output::or_empty(self.serial_p50_ms.map(|p50| format!("p50 {p50} ms"))),
            format!("p50 {} ms, p99 {} ms", self.loaded_p50_ms, self.loaded_p99_ms),
            offered(|of| {
                format!(
                    "{} were sent, at {} a second: {} failed and {} had no answer. {} were not, for lack of a free client",
                    of.sent, of.sent_per_s, of.failed, of.unanswered, of.unsent
                )
            }),
            offered(|of| {
                format!("{}, with p50 {} ms, p99 {} ms", of.refused, of.refused_p50_ms, of.refused_p99_ms)
            }),
        ]
    }
}
