//! `sandfleet operator`

mod blobs;
mod held;
mod snapshot;
mod store;

use std::process::ExitCode;

use clap::{ArgGroup, Subcommand};
use hyper::StatusCode;
use sandfleet_events::{Health, Peer, PeerKind, RaftConfiguration};

use crate::arguments::Global;
use crate::changes::{Changes, show};
use crate::client::{Call, Client, accepted, read_json};
use crate::output::{self, Shown, or_empty, relative};
pub use snapshot::show_state;

const SCHEDULER: &str = "operator/scheduler/configuration";
const AUTOPILOT: &str = "operator/autopilot/configuration";

#[derive(Subcommand)]
pub enum OperatorCommand {
    /// The algorithm, oversubscription, preemption, and rejecting or pausing claims
    #[command(subcommand)]
    Scheduler(SchedulerCommand),
    /// The health of NATS's peers and of the servers, and how they are looked after
    #[command(subcommand)]
    Autopilot(AutopilotCommand),
    /// NATS's peers
    #[command(subcommand)]
    Raft(RaftCommand),
    /// Backups
    #[command(subcommand)]
    Snapshot(snapshot::SnapshotCommand),
    /// Tokens and waiting claims that a restore has held back
    #[command(subcommand)]
    Held(held::HeldCommand),
    /// The keys that encrypt env values
    #[command(subcommand)]
    Keys(store::KeysCommand),
    /// NATS's store, and the history in it
    #[command(subcommand)]
    Store(store::StoreCommand),
    /// The layers of templates and snapshots, and the store that has each
    #[command(subcommand)]
    Blobs(blobs::BlobsCommand),
}

#[derive(Subcommand)]
pub enum SchedulerCommand {
    /// Show the configuration
    #[command(alias = "get-config")]
    Get,
    /// Change some of it
    #[command(
        alias = "set-config",
        after_help = "Example: sandfleet operator scheduler set pause_placement=true preemption.service=true"
    )]
    Set(Changes),
}

#[derive(Subcommand)]
pub enum AutopilotCommand {
    /// Show the configuration
    #[command(alias = "get-config")]
    Get,
    /// Change some of it
    #[command(
        alias = "set-config",
        after_help = "Example: sandfleet operator autopilot set min_quorum=3 server_stabilization_time=30s"
    )]
    Set(Changes),
    /// Show every peer and server. The exit status is 1 unless all are healthy
    Health,
}

#[derive(Subcommand)]
pub enum RaftCommand {
    /// List the peers. With no leader, add --stale
    ListPeers,
    /// Remove a peer for good, or forget a dead server
    #[command(group = ArgGroup::new("peer").required(true))]
    RemovePeer {
        /// Its id, or its name
        #[arg(long, group = "peer")]
        id: Option<String>,
        #[arg(long, group = "peer", value_name = "HOST:PORT")]
        address: Option<String>,
    },
}

pub async fn run(global: &Global, command: OperatorCommand) -> anyhow::Result<ExitCode> {
    match command {
        OperatorCommand::Snapshot(command) => snapshot::run(global, command).await?,
        OperatorCommand::Blobs(command) => blobs::run(global, command).await?,
        OperatorCommand::Held(command) => held::run(global, command).await?,
        OperatorCommand::Keys(command) => store::keys(global, command).await?,
        OperatorCommand::Store(command) => store::store(global, command).await?,
        OperatorCommand::Scheduler(SchedulerCommand::Get) => {
            show(global, &global.client()?, Call::get(SCHEDULER)).await?
        }
        OperatorCommand::Scheduler(SchedulerCommand::Set(changes)) => {
            changes.send(global, &global.client()?, SCHEDULER).await?
        }
        OperatorCommand::Autopilot(AutopilotCommand::Get) => {
            show(global, &global.client()?, Call::get(AUTOPILOT)).await?
        }
        OperatorCommand::Autopilot(AutopilotCommand::Set(changes)) => {
            changes.send(global, &global.client()?, AUTOPILOT).await?
        }
        OperatorCommand::Autopilot(AutopilotCommand::Health) => {
            let health = read_health(&global.client()?).await?;
            output::with_rows(global, &health, &health.servers)?;
            return Ok(if health.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        OperatorCommand::Raft(RaftCommand::ListPeers) => {
            let peers: RaftConfiguration =
                global.client()?.call(&Call::get("operator/raft/configuration")).await?;
            if global.json { output::json(&peers) } else { output::rows(&peers.servers) }?;
        }
        OperatorCommand::Raft(RaftCommand::RemovePeer { id, address }) => {
            let peer: Peer = global
                .client()?
                .call(&Call::delete("operator/raft/peer").with("id", id).with("address", address))
                .await?;
            if global.json {
                output::json(&peer)
            } else {
                output::line(output::escaped(&format!("removed {}", peer.name), &[]))
            }?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Its 429 is an answer, and no refusal.
pub async fn read_health(client: &Client) -> anyhow::Result<Health> {
    let answer = client.send(&Call::get("operator/autopilot/health"), |request| request).await?;
    let body = if answer.status() == StatusCode::TOO_MANY_REQUESTS {
        answer.into_body()
    } else {
        accepted(answer).await?
    };
    read_json(body).await
}

impl Shown for Health {
    const COLUMNS: &[&str] = &["healthy", "failure tolerance", "warnings"];

    fn row(&self) -> Vec<String> {
        vec![self.healthy.to_string(), self.failure_tolerance.to_string(), self.warnings.join("; ")]
    }
}

impl Shown for Peer {
    const COLUMNS: &[&str] = &[
        "kind", "id", "name", "address", "version", "zone", "part", "contact", "term", "index", "healthy",
        "since",
    ];

    fn row(&self) -> Vec<String> {
        let part = match self.kind {
            _ if self.leader => "leader",
            _ if self.voter => "voter",
            PeerKind::Nats => "spare",
            _ => "standby",
        };
        vec![
            self.kind.to_string(),
            self.id.clone(),
            self.name.clone(),
            or_empty(self.address.as_ref()),
            or_empty(self.version.as_ref())
                + &or_empty(self.upgrade_version.as_ref().map(|custom| format!(" ({custom})"))),
            or_empty(self.zone.as_ref()),
            part.to_owned(),
            or_empty(self.last_contact.map(|silence| format!("{}ms", silence.as_millis()))),
            or_empty(self.term),
            or_empty(self.index),
            self.healthy.to_string(),
            relative(self.stable_since),
        ]
    }
}
