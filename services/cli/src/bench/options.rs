//! The options of `sandfleet bench`.

use std::path::PathBuf;

use anyhow::ensure;
use clap::{Args, ValueEnum, value_parser};
use sandfleet_agent::{DRIVER_LABEL, DriverKind, MAX_COUNT};
use sandfleet_events::{Claim, Encoding, Labels};
use serde::Serialize;

use crate::arguments::Global;

pub(super) const DEFAULT_CLAIMS: u64 = 50_000;
pub(super) const LONE_CLAIMS: u64 = 200;
/// As many as a server accepts.
const MAX_CONNECTIONS: u32 = 16_384;

#[derive(Args)]
#[command(
    after_help = "It starts a throwaway fleet with fsync on, unless --url or --attach names a running one."
)]
pub struct Options {
    /// What carries the claims
    #[arg(long, value_enum, default_value_t)]
    pub(super) over: Over,
    /// Simulated workers in the throwaway fleet. Each holds 64 sandboxes of the default size
    #[arg(long, default_value_t = 1000, value_name = "N", conflicts_with = "attach", value_parser = value_parser!(u32).range(1..=MAX_COUNT as i64))]
    pub(super) workers: u32,
    /// Claims under way at once
    #[arg(long, default_value_t = 256, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub(super) clients: u32,
    /// Connections to NATS that the clients share [default: 1]. Over HTTP each has its own
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_CONNECTIONS as i64))]
    pub(super) connections: Option<u32>,
    /// Claims in each round [default: 50000, or as many as fit]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    pub(super) sandboxes: Option<u64>,
    /// Rounds. The sandboxes are released after each, and the rate is over all of them
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = value_parser!(u64).range(1..=1000))]
    pub(super) rounds: u64,
    /// Offer this many claims a second, and count refusals. Those that are unsent when time is up are left out
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    pub(super) rate: Option<u64>,
    /// What to ask for, such as '{"cpu_millis": 250, "ttl_seconds": 3600}'. The lease must outlast a round
    #[arg(long, default_value = "{}", value_name = "JSON", value_parser = claim)]
    pub(super) claim: Claim,
    /// Release nothing, and so leave the sandboxes in the running fleet
    #[arg(long)]
    pub(super) keep: bool,
    /// The throwaway server's settings, in TOML
    #[arg(long, value_name = "FILE", conflicts_with = "attach")]
    pub(super) config: Option<PathBuf>,
    /// Measure the running local fleet, on its simulated workers
    #[arg(long)]
    pub(super) attach: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Over {
    /// POST /v1/sandboxes
    #[default]
    Http,
    /// Request and reply on api.TENANT.claim
    Nats,
    /// The same requests, but only stored and answered, with nothing placed. This is the ceiling
    BareBus,
}

fn claim(text: &str) -> anyhow::Result<Claim> {
    let mut claim: Claim = Encoding::Json.decode(text.as_bytes())?;
    ensure!(
        claim.id.is_none() && claim.wait.is_none(),
        "leave out `id` and `wait`, which the benchmark decides"
    );
    // A fleet may have real workers too, and they must not be flooded.
    let simulated = Labels::new([(DRIVER_LABEL, DriverKind::Simulated.to_string())])?;
    claim.selector = Some(claim.selector.unwrap_or_default().overlaid_with(&simulated));
    claim.clone().validate()?;
    Ok(claim)
}

impl Options {
    pub(super) fn connections(&self) -> u32 {
        if self.over == Over::Http { self.clients } else { self.connections.unwrap_or(1) }
    }

    /// Lone claims would be left behind, or hold up a load that must begin on time.
    pub(super) fn has_lone_claims(&self) -> bool {
        !self.keep && self.rate.is_none()
    }

    pub(super) fn check(&self, global: &Global, is_attached: bool) -> anyhow::Result<()> {
        ensure!(
            self.over != Over::Http || self.connections.is_none(),
            "--connections is for NATS: add --over nats, or use --clients"
        );
        ensure!(
            self.connections() <= self.clients,
            "--connections is more than --clients: lower it to {}",
            self.clients
        );
        ensure!(
            self.connections() <= MAX_CONNECTIONS,
            "each HTTP client has a connection: lower --clients to {MAX_CONNECTIONS}"
        );
        ensure!(is_attached || !self.keep, "--keep needs a running fleet: add --attach or --url");
        ensure!(
            !is_attached || self.over != Over::BareBus,
            "--over bare-bus makes streams, and so needs a throwaway NATS: leave out --attach and --url"
        );
        ensure!(
            self.over != Over::Nats || global.url.is_none() || global.nats.is_some(),
            "--over nats needs the NATS of the fleet at --url: add --nats"
        );
        Ok(())
    }
}
