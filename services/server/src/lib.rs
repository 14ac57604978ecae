//! The server. Private to the project.
//!
//! `leadership` follows the log or leads it. While it leads, `intake` feeds the actors from the bus.
//! `api` is what callers can do, whether they come by `http` or by request and reply,
//! and `admission` which of it is taken on.
//! `history` answers for the past, on a thread of its own.
//! `logins` tells NATS what each token may do, `autopilot` looks after NATS's peers and the other servers,
//! `regions` knows of the other regions, and `templates` stores their images.

mod addresses;
mod admission;
mod api;
mod autopilot;
mod clock;
mod config;
mod history;
mod http;
mod intake;
mod keys;
mod leadership;
mod logins;
mod metrics;
mod regions;
mod revision;
mod snapshots;
mod store;
mod templates;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use sandfleet_actors::{RemoteExpander, Settings};
use sandfleet_bus::internal::{Bus, HUB, NatsUrl, System};
use sandfleet_events::{Digest, RegionId};
use secrecy::{ExposeSecret, SecretString};

use api::Api;
use autopilot::Identity;
pub use config::{read_settings, read_toml};
pub use keys::{OLD_REGION_KEYS_VARIABLE, REGION_KEY_VARIABLE};
use leadership::Leadership;
pub use logins::Issuer;
pub use snapshots::read_base;

const SHORTEST_SAFE_TOKEN: usize = 16;
/// How long a stopping server may take to hand over.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(1);
/// After that it answers for this long, so that requests under way are finished by the next leader.
const LINGER: Duration = Duration::from_millis(500);
/// How long a stopping server lets commands, copies and connections to ports go on. Kubernetes allows 30 s by default.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);

pub struct Options {
    pub nats: NatsUrl,
    /// As a user of the system account.
    pub nats_system: Option<NatsUrl>,
    /// With it, tokens can log in to NATS.
    pub issuer: Option<Issuer>,
    pub region: RegionId,
    pub listen: SocketAddr,
    /// The certificate chain and its key, in PEM.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub name: String,
    pub upgrade_version: Option<String>,
    pub settings: Settings,
    /// What `grpc` stands for among a pool's expanders.
    pub expander: Option<Arc<dyn RemoteExpander>>,
    /// Becomes the first token, if the log has none.
    pub admin_token: Option<SecretString>,
    /// With none, the issuer stands in, or else the admin token.
    pub region_key: Option<SecretString>,
    /// Separated by white space.
    pub old_region_keys: Option<SecretString>,
}

impl Options {
    fn check(&self) -> anyhow::Result<()> {
        if let Some(token) = &self.admin_token {
            let token = token.expose_secret().trim();
            let is_printable = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
            ensure!(
                is_printable,
                "SANDFLEET_ADMIN_TOKEN must be printable ASCII with no space: try `openssl rand -hex 24`"
            );
            if token.len() < SHORTEST_SAFE_TOKEN {
                tracing::warn!(
                    "SANDFLEET_ADMIN_TOKEN is short enough to guess: make one with `openssl rand -hex 24`"
                );
            }
        }
        keys::ServerKeys::of(self)?;
        let (listen, is_trusted) = (self.listen, self.nats.security().allow_plaintext);
        ensure!(
            self.tls.is_some() || listen.ip().is_loopback() || is_trusted,
            "tokens would reach {listen} in the clear: pass --tls-cert and --tls-key, or --allow-plaintext"
        );
        ensure!(
            self.nats.token().is_none(),
            "a server cannot log in to NATS with a token: use the user and password"
        );
        ensure!(
            self.issuer.is_none() || self.nats_system.is_some(),
            "SANDFLEET_NATS_ISSUER needs SANDFLEET_NATS_SYSTEM, or a revoked token would stay connected: set both"
        );
        Ok(())
    }
}

/// A server that has its port, and does not serve yet.
pub struct Server {
    options: Options,
    listener: http::Listener,
}

impl Server {
    pub fn bind(options: Options) -> anyhow::Result<Self> {
        options.check()?;
        let listener = http::Listener::bind(options.listen, options.tls.as_ref())?;
        Ok(Self { options, listener })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.address()
    }

    /// Returns once it has handed over after `stop`, or for a fault that needs an operator.
    pub async fn run(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let (address, api) = (self.address()?, Arc::new(Api::new(self.options.region.clone())));
        let routes = http::Routes::new(Arc::clone(&api)).with_e2b(&self.options.settings);
        tokio::spawn(self.listener.serve(routes.clone()));
        let stopping = async {
            stop.await;
            let give_up_at = tokio::time::Instant::now() + DRAIN_TIMEOUT;
            // With nobody to hand over to, it leads meanwhile, so that leases can be renewed.
            if !api.has_colleagues() {
                api.tunnels.drain(give_up_at).await;
            }
            let _ = tokio::time::timeout(HANDOVER_PATIENCE, api.leave()).await;
            if api.has_colleagues() {
                tokio::time::sleep(LINGER).await;
                api.tunnels.drain(give_up_at).await;
            }
            tokio::time::sleep(LINGER / 10).await;
            let _ = tokio::time::timeout(HANDOVER_PATIENCE, autopilot::say_goodbye(&api)).await;
        };
        tokio::select! {
            outcome = work(self.options, address, &api, routes) => outcome,
            () = stopping => Ok(()),
        }
    }
}

async fn work(
    options: Options,
    address: SocketAddr,
    api: &Arc<Api>,
    routes: http::Routes,
) -> anyhow::Result<()> {
    let keys = keys::ServerKeys::of(&options)?;
    api.server_keys.get_or_init(|| keys);
    api.store.settings.get_or_init(|| options.settings.snapshots.clone());
    let Options { nats, nats_system, issuer, region, name, upgrade_version, settings, expander, .. } =
        options;
    let connection_name = format!("sandfleet server {}", api.server);
    let bus = Bus::connect_patiently(&nats, &region, &connection_name).await?;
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
            Bus::connect_patiently(&url, &region, &connection_name).await.context("SANDFLEET_NATS_SYSTEM")?,
        )),
        None => None,
    };
    let identity = Identity { name, address, upgrade_version };
    let bulk = bus.data_connection("bulk").await?;
    templates::start(api, &bulk, &settings).await?;
    api.tunnels.attach(bus.data_connection("tunnels").await?);
    let forwarding = bus.sibling_patiently("forwarding").await?;
    api.attach(bus.clone(), forwarding.clone(), bulk, system.clone()).await?;
    api.history.start(nats.clone(), region.clone()).context("cannot start the thread for history")?;
    tokio::spawn(http::serve_servers(&forwarding, &api.server, routes).await?);
    tokio::spawn(clock::watch_nats(Arc::clone(api)));
    tokio::spawn(addresses::serve(forwarding.clone(), system.clone(), &nats, api.server.clone()).await?);
    tokio::spawn(store::watch(Arc::clone(api)));
    tokio::spawn(regions::exchange(Arc::clone(api), bus.clone()).await?);
    tokio::spawn(autopilot::run(Arc::clone(api), bus.clone(), identity, settings.cluster.replicas).await?);
    if let Some((issuer, system)) = issuer.zip(system) {
        tokio::spawn(logins::serve(Arc::clone(api), bus.clone(), issuer));
        tokio::spawn(logins::close_revoked(Arc::clone(api), system));
    }
    let first_token = options.admin_token.map(|token| Digest::of_token(token.expose_secret()));
    Leadership::new(Arc::clone(api), bus, settings, expander, first_token).await?.run().await
}
