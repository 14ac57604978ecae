//! The server. Private to the project.
//!
//! `leadership` follows the log or leads it. While it leads, `intake` feeds the actors from the bus.
//! `api` is what callers can do, whether they come by `http` or by request and reply.

mod api;
mod config;
mod http;
mod intake;
mod leadership;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use sandfleet_actors::{RemoteExpander, Settings};
use sandfleet_bus::internal::{Bus, NatsUrl};
use sandfleet_events::{Digest, RegionId};
use secrecy::{ExposeSecret, SecretString};
use tokio::net::{TcpListener, TcpSocket};

use api::Api;
pub use config::{read_settings, read_toml};
use leadership::Leadership;

const SHORTEST_SAFE_TOKEN: usize = 16;
const BACKLOG: u32 = 4096;

pub struct Options {
    pub nats: NatsUrl,
    pub region: RegionId,
    pub listen: SocketAddr,
    pub settings: Settings,
    /// What `grpc` stands for among a pool's expanders.
    pub expander: Option<Arc<dyn RemoteExpander>>,
    /// Becomes the first token, if the log has none.
    pub admin_token: Option<SecretString>,
}

/// A server that has its port, and does not serve yet.
pub struct Server {
    options: Options,
    listener: TcpListener,
}

impl Server {
    pub fn bind(options: Options) -> anyhow::Result<Self> {
        if let Some(token) = &options.admin_token {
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
        let listen = || {
            let socket = if options.listen.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            socket.set_reuseaddr(true)?;
            socket.bind(options.listen)?;
            socket.listen(BACKLOG)
        };
        let listener = listen()
            .with_context(|| format!("cannot listen on {}: choose another --listen", options.listen))?;
        Ok(Self { options, listener })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Returns only for a fault that needs an operator.
    pub async fn run(self) -> anyhow::Result<()> {
        let Options { nats, region, listen, settings, expander, admin_token } = self.options;
        if !listen.ip().is_loopback() {
            tracing::warn!("HTTP on {listen} is not encrypted: keep it on a trusted network");
        }
        let api = Arc::new(Api::new(region.clone()));
        tokio::spawn(http::serve(self.listener, Arc::clone(&api)));

        let bus = Bus::connect_patiently(&nats, &region, &format!("sandfleet server {}", api.server)).await?;
        if !bus.nats.server_info().auth_required {
            tracing::warn!("NATS at {nats} needs no password: whoever can reach it controls the fleet");
        }
        let first_token = admin_token.map(|token| token_digest(token.expose_secret()));
        Leadership::new(api, bus, settings, expander, first_token).await?.run().await
    }
}

fn token_digest(token: &str) -> Digest {
    Digest::of(&[token.trim().as_bytes()])
}
