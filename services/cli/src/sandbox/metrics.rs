//! `sandfleet sandbox metrics`

use std::time::Duration;

use clap::Args;
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_events::{Metrics, MetricsSample, SandboxId, Timestamp};

use crate::arguments::{Global, duration};
use crate::client::{Call, Client};
use crate::output::{self, Shown};

#[derive(Args)]
#[group(id = "metrics")]
pub struct Options {
    id: SandboxId,
    /// Only this much of the recent past, such as 10m
    #[arg(long, value_parser = duration, value_name = "DURATION", conflicts_with = "from")]
    since: Option<Duration>,
    /// In RFC 3339 [default: the sandbox's start]
    #[arg(long, value_name = "TIME")]
    from: Option<Timestamp>,
    /// In RFC 3339 [default: now]
    #[arg(long, value_name = "TIME")]
    to: Option<Timestamp>,
}

pub async fn run(global: &Global, client: &Client, options: Options) -> anyhow::Result<()> {
    let from = options.from.or(options.since.map(|since| SystemClock.now() - since));
    let call = Call::get(format_args!("sandboxes/{}/metrics", options.id));
    let metrics: Metrics = client.call(&call.with("from", from).with("to", options.to)).await?;
    Ok(if global.json { output::json(&metrics) } else { output::rows(&metrics.items) }?)
}

impl Shown for MetricsSample {
    const COLUMNS: &[&str] = &["time", "cpu", "memory", "disk", "tasks"];

    fn row(&self) -> Vec<String> {
        [self.at.to_string()].into_iter().chain(self.usage.row()).collect()
    }
}
