//! What a server is started with.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
use sandfleet_actors::RemoteExpander;
use sandfleet_bus::internal::NatsUrl;
use sandfleet_events::RegionId;
use sandfleet_model::Settings;
use secrecy::{ExposeSecret, SecretString};

use crate::logins::Issuer;

const SHORTEST_SAFE_TOKEN: usize = 16;

pub struct Options {
    pub nats: NatsUrl,
    /// As a user of the system account.
    pub nats_system: Option<NatsUrl>,
    /// With an issuer, tokens can log in to NATS.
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
    pub(crate) fn check(&self) -> anyhow::Result<()> {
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
        let listen = self.listen;
        let is_trusted = self.nats.security().allow_plaintext;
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
