//! Rounds against a fleet. A placement counts only if the server lists its sandbox afterwards.

use std::time::Duration;

use anyhow::ensure;
use sandfleet_events::{Claim, Labels, ReleasedCount, Resources, SandboxState, Uid, Worker, WorkerState};
use serde::de::IgnoredAny;

use super::figures::Figures;
use super::options::{DEFAULT_CLAIMS, LONE_CLAIMS, Options};
use super::round::{Load, Tally};
use super::{http, nats};
use crate::client::{Call, Client};
use crate::output;

const LABEL: &str = "bench";
/// Lets the stops of one round finish before the next is timed.
const ROUND_GAP: Duration = Duration::from_secs(1);

pub enum Carrier {
    Http,
    Nats(nats::Clients),
}

/// `claim` with a label that no other has, and that label.
pub fn labelled(claim: &Claim) -> anyhow::Result<(Claim, String)> {
    let mut claim = claim.clone();
    let label = format!("{LABEL}={}", Uid(rand::random()));
    claim.labels = Some(claim.labels.unwrap_or_default().overlaid_with(&Labels::from_pairs(&[&label])?));
    Ok((claim, label))
}

pub async fn measure(client: &Client, carrier: &Carrier, options: &Options) -> anyhow::Result<Figures> {
    let (workers, room) = count_room(client, &options.claim).await?;
    ensure!(
        workers > 0,
        "no simulated worker is ready in the claim's pool, with its selector: check --claim. A running fleet \
         needs workers such as those of `sandfleet dev --driver simulated --workers 1000`"
    );
    ensure!(
        room > 0,
        "no worker has room for the claim: make --claim smaller, or free some in a running fleet"
    );
    let room = if options.keep { room / options.rounds } else { room };
    let claims = options.sandboxes.unwrap_or(room.min(DEFAULT_CLAIMS));
    let too_high = if options.keep { "--sandboxes or --rounds" } else { "--sandboxes" };
    // At a given rate, most may be refused.
    ensure!(
        room > 0 && (claims <= room || options.rate.is_some()),
        "the workers have room for {room} sandboxes a round: lower {too_high}, or add workers"
    );
    let mut lone = None;
    let mut rounds = Vec::new();
    if options.has_lone_claims() {
        lone = Some(round(client, carrier, options, Load::lone(LONE_CLAIMS.min(room))).await?);
    }
    for load in Load::rounds(options, claims) {
        rounds.push(round(client, carrier, options, load).await?);
    }
    if rounds.iter().any(|round| round.sent > room && round.placed.len() >= room) {
        output::note(format_args!(
            "the workers' room for {room} sandboxes ran out, so later claims waited: lower {too_high}, or add workers"
        ));
    }
    Figures::new(options, workers, claims, lone.as_ref(), &rounds)
}

async fn round(client: &Client, carrier: &Carrier, options: &Options, load: Load) -> anyhow::Result<Tally> {
    let (claim, label) = labelled(&options.claim)?;
    let checking = async {
        let tally = match carrier {
            Carrier::Http => http::run(client, &claim, load).await,
            Carrier::Nats(clients) => clients.run(&claim, load).await,
        }?;
        let listing = Call::get("sandboxes").with("label", [&label]);
        let listing = listing.with("state", [SandboxState::Starting, SandboxState::Running]);
        let held = client.all::<IgnoredAny>(&listing).await?.items.len() as u64;
        // A claim that failed or had no answer may have been placed. One that was refused must not be.
        let placed = tally.placed.len();
        let not_refused = tally.sent - tally.refused.len();
        ensure!(
            (placed..=not_refused).contains(&held),
            "{placed} claims were answered as placed, but the workers hold {held} of the round's sandboxes: \
             if their leases have ended, raise ttl_seconds in --claim"
        );
        Ok(tally)
    };
    let tally = checking.await;
    if options.keep && tally.is_ok() {
        return tally;
    }
    let releasing = client.call::<ReleasedCount>(&Call::delete("sandboxes").with("label", [&label])).await;
    tokio::time::sleep(ROUND_GAP).await;
    tally.and_then(|tally| releasing.map(|_| tally))
}

/// How many workers could take `claim`, and how many times in all.
async fn count_room(client: &Client, claim: &Claim) -> anyhow::Result<(u64, u64)> {
    let spec = claim.clone().validate()?.spec;
    let workers = client.all::<Worker>(&Call::get("workers").with("pool", [&spec.pool])).await?.items;
    let open = workers.into_iter().map(|worker| worker.status);
    let open = open.filter(|status| {
        status.ready && status.state == WorkerState::Active && status.labels.satisfy(&spec.selector)
    });
    let fitting = |free: Resources| {
        (free.cpu_millis / spec.cpu_millis).min(free.memory_mib / spec.memory_mib).min(free.slots)
    };
    Ok(open.fold((0, 0), |(count, room), status| {
        (count + 1, room + u64::from(fitting(status.capacity - status.allocated)))
    }))
}
