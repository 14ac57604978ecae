//! `sandfleet server`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use clap::Args;
use sandfleet_actors::RemoteExpander;
use sandfleet_model::GrpcSettings;
use sandfleet_server::{Issuer, OLD_REGION_KEYS_VARIABLE, REGION_KEY_VARIABLE, Server, read_settings};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::announce::announce;
use crate::arguments::Global;
use crate::signals::Signals;

pub const DEFAULT_LISTEN: &str = "127.0.0.1:7420";
pub const ISSUER_VARIABLE: &str = "SANDFLEET_NATS_ISSUER";
pub const ADMIN_TOKEN_VARIABLE: &str = "SANDFLEET_ADMIN_TOKEN";

#[derive(Args)]
// So that an option given to the `start` of `init` replaces the script's own.
#[command(args_override_self = true)]
#[command(after_help = "SANDFLEET_ADMIN_TOKEN seeds the first token of an empty log.\n\
                        SANDFLEET_NATS_ISSUER is the key with which it lets tokens log in to NATS.\n\
                        SANDFLEET_REGION_KEY protects env values. Without it the issuer does, or else the admin token.\n\
                        SANDFLEET_OLD_REGION_KEYS has earlier values of any of these, with spaces between.")]
pub struct ServerOptions {
    /// The address for HTTP. Port 0 picks a free one
    #[arg(long, default_value = DEFAULT_LISTEN, value_name = "ADDRESS")]
    listen: SocketAddr,
    /// Settings, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// NATS as a user of its system account, for autopilot and for closing revoked connections
    #[arg(long, env = "SANDFLEET_NATS_SYSTEM", hide_env_values = true, value_name = "URL")]
    nats_system: Option<SecretString>,
    /// The server's name in health reports [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// What autopilot compares under enable_custom_upgrades, such as 2.1
    #[arg(long, value_name = "VERSION", value_parser = version)]
    upgrade_version: Option<String>,
}

fn version(text: &str) -> Result<String, &'static str> {
    let is_version = text.split('.').all(|part| part.parse::<u64>().is_ok());
    if is_version { Ok(text.to_owned()) } else { Err("write numbers joined by dots, such as 2.1") }
}

#[derive(Serialize, Deserialize)]
pub struct ServerIsUp {
    pub listen: SocketAddr,
}

pub async fn server(global: &Global, options: ServerOptions) -> anyhow::Result<()> {
    let settings = read_settings(options.config.as_deref())?;
    let (nats, region) = global.bus()?;
    let secret = |name: &str| {
        std::env::var_os(name).map(|text| SecretString::from(text.to_string_lossy().into_owned()))
    };
    let scheme = if options.tls_cert.is_some() { "https" } else { "http" };
    let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let server = Server::bind(sandfleet_server::Options {
        nats,
        region,
        nats_system: options
            .nats_system
            .map(|url| global.nats_url(&url).context("--nats-system"))
            .transpose()?,
        issuer: std::env::var_os(ISSUER_VARIABLE)
            .map(|seed| Issuer::from_seed(&seed.to_string_lossy()))
            .transpose()?,
        listen: options.listen,
        tls: options.tls_cert.zip(options.tls_key),
        name: options.name.unwrap_or_else(host_name),
        upgrade_version: options.upgrade_version,
        expander: settings.expander.grpc.clone().and_then(grpc_expander),
        settings,
        admin_token: secret(ADMIN_TOKEN_VARIABLE),
        region_key: secret(REGION_KEY_VARIABLE),
        old_region_keys: secret(OLD_REGION_KEYS_VARIABLE),
    })?;
    let listen = server.address()?;
    let mut signals = Signals::catch()?;
    announce(global, &ServerIsUp { listen }, format_args!("listening on {scheme}://{listen}"));
    // A task, so that it runs on the same threads as those it starts.
    tokio::spawn(server.run(async move { _ = signals.next().await })).await?
}

#[cfg(feature = "grpc")]
fn grpc_expander(settings: GrpcSettings) -> Option<Arc<dyn RemoteExpander>> {
    let expander = sandfleet_expander::GrpcExpander::new(settings);
    if let Err(error) = expander.check() {
        tracing::warn!("[expander.grpc]: {error:#}. Until that is mended, all options pass on");
    }
    Some(Arc::new(expander))
}

#[cfg(not(feature = "grpc"))]
fn grpc_expander(_: GrpcSettings) -> Option<Arc<dyn RemoteExpander>> {
    tracing::warn!(
        "[expander.grpc] is ignored, and all options pass on: this build lacks the feature `grpc`"
    );
    None
}
