//! The server. Private to the project. Imports run downwards through these layers.
//!
//! - `leadership` follows the log or leads it, and `intake` feeds the actors from the bus.
//! - `http` has the routes, and `api` what callers can do, whether they come by HTTP or by request and reply.
//! - `logins` tells NATS what each token may do, `autopilot` looks after NATS's peers and the other servers, `regions`
//!   keeps in touch with the other regions, `templates` stores images and `checkpoints` chunks, `backup` saves and
//!   restores them with the state, `snapshots` trims the log, `archive` keeps what is trimmed, and `webhooks` sends
//!   events.
//! - `state` holds what all of those share.
//! - `data_plane` carries calls to sandboxes, `admission` decides which requests are taken on, and `history` answers
//!   for the past. None of them knows who leads.

mod addresses;
mod admission;
mod api;
pub mod archive;
mod autopilot;
mod backup;
mod checkpoints;
mod clock;
mod clock_sync;
mod config;
mod data_plane;
mod errors;
mod fold;
mod history;
mod http;
mod intake;
mod keys;
mod lane;
mod leadership;
mod log_end;
mod logins;
mod metrics;
mod options;
mod regions;
mod revision;
mod snapshots;
mod state;
mod store;
mod templates;
mod tokens;
mod volumes;
mod webhooks;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use sandfleet_bus::internal::{Bus, HUB, System};
use sandfleet_events::Digest;
use secrecy::ExposeSecret;

use autopilot::Identity;
pub use backup::{BackupContents, BackupReader};
pub use config::{read_settings, read_toml};
pub use keys::{OLD_REGION_KEYS_VARIABLE, REGION_KEY_VARIABLE};
use leadership::Leadership;
pub use logins::Issuer;
pub use options::Options;
use state::{Api, ServerKeys};
pub use store::read_base;

/// How long a stopping server may take to hand over.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(1);
/// After that it answers for this long, so that requests under way are finished by the next leader.
const LINGER: Duration = Duration::from_millis(500);
/// How long a stopping server lets commands, copies and connections to ports go on. Kubernetes allows 30 s by default.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);

/// A server that has its port, and does not serve yet.
pub struct Server {
    options: Options,
    listener: http::Listener,
}

impl Server {
    pub fn bind(options: Options) -> anyhow::Result<Self> {
        options.check()?;
        ServerKeys::of(&options)?;
        let listener = http::Listener::bind(options.listen, options.tls.as_ref())?;
        Ok(Self { options, listener })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.address()
    }

    /// Returns once the server has handed over after `stop`, or for a fault that needs an operator.
    pub async fn run(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let address = self.address()?;
        let api = Arc::new(Api::new(self.options.region.clone()));
        api.link_hosts.get_or_init(|| {
            state::LinkHosts::new(&self.options.settings, address, self.options.tls.is_some())
        });
        api.webhook_rules.allow.get_or_init(|| self.options.settings.webhooks.allow.clone());
        let gate = http::Gate::new(Arc::clone(&api), &self.options.settings);
        tokio::spawn(self.listener.serve(gate.clone()));
        let stopping = async {
            stop.await;
            let give_up_at = tokio::time::Instant::now() + DRAIN_TIMEOUT;
            // With nobody to hand over to, it leads meanwhile, so that leases can be renewed.
            if !api.has_other_servers() {
                api.data_plane.drain(give_up_at).await;
            }
            let _ = tokio::time::timeout(HANDOVER_TIMEOUT, api.leave()).await;
            if api.has_other_servers() {
                tokio::time::sleep(LINGER).await;
                api.data_plane.drain(give_up_at).await;
            }
            tokio::time::sleep(LINGER / 10).await;
            let _ = tokio::time::timeout(HANDOVER_TIMEOUT, autopilot::say_goodbye(&api)).await;
        };
        tokio::select! {
            outcome = work(self.options, address, &api, gate) => outcome,
            () = stopping => Ok(()),
        }
    }
}

async fn work(options: Options, address: SocketAddr, api: &Arc<Api>, gate: http::Gate) -> anyhow::Result<()> {
    let keys = ServerKeys::of(&options)?;
    api.server_keys.get_or_init(|| keys);
    api.store.settings.get_or_init(|| options.settings.snapshots.clone());
    let Options { nats, nats_system, issuer, region, name, upgrade_version, settings, expander, .. } =
        options;
    api.blobs.configure(&settings, &region, nats.security().allow_plaintext)?;
    let connection_name = state::connection_name(&api.server);
    let bus = Bus::connect_with_retries(&nats, &region, &connection_name).await?;
    if !bus.nats.server_info().auth_required {
        ensure!(
            nats.is_loopback() || nats.security().allow_plaintext,
            "NATS at {nats} needs no password, so whoever can reach it controls the fleet: \
             give it the accounts that `sandfleet init` writes, or pass --allow-plaintext"
        );
        tracing::warn!("NATS at {nats} needs no password: whoever can reach it controls the fleet");
    }
    if let Some(domain) = bus.domain() {
        ensure!(domain != HUB, "NATS at {nats} is a hub, where no server runs: use the region's own NATS");
        ensure!(
            domain == region.as_str(),
            "NATS at {nats} has JetStream domain {domain:?}, so it is not region {region}'s: correct --region or --nats"
        );
    }
    let system = match nats_system {
        Some(url) => Some(System(
            Bus::connect_with_retries(&url, &region, &connection_name)
                .await
                .context("SANDFLEET_NATS_SYSTEM")?,
        )),
        None => None,
    };
    let identity = Identity { name, address, upgrade_version };
    let bulk = bus.data_connection("bulk").await?;
    templates::start(api, &bulk, checkpoints::start(api, &bulk)).await?;
    let forwarding = bus.sibling_with_retries("forwarding").await?;
    api.data_plane.attach(bus.data_connection("tunnels").await?, &forwarding).await?;
    bulk.runtime.spawn(archive::serve(Arc::clone(api), bulk.clone()));
    api.attach(bus.clone(), forwarding.clone(), bulk, system.clone()).await?;
    api.history.start(nats.clone(), region.clone()).context("cannot start the thread for history")?;
    tokio::spawn(http::serve_servers(&forwarding, &api.server, gate).await?);
    tokio::spawn(intake::serve_guest_calls(Arc::clone(api), bus.clone()));
    tokio::spawn(clock_sync::watch_nats(Arc::clone(api)));
    let fleet = api.webhook_rules.fleet.clone();
    tokio::spawn(
        addresses::serve(forwarding.clone(), system.clone(), &nats, api.server.clone(), fleet).await?,
    );
    tokio::spawn(snapshots::watch_store(Arc::clone(api)));
    tokio::spawn(regions::exchange(Arc::clone(api), bus.clone()).await?);
    tokio::spawn(autopilot::run(Arc::clone(api), bus.clone(), identity, settings.cluster.replicas).await?);
    if let Some((issuer, system)) = issuer.zip(system) {
        tokio::spawn(logins::serve(Arc::clone(api), bus.clone(), issuer));
        tokio::spawn(logins::close_revoked(Arc::clone(api), system));
    }
    let first_token = options.admin_token.map(|token| Digest::of_token(token.expose_secret()));
    Leadership::new(Arc::clone(api), bus, settings, expander, first_token).await?.run().await
}
