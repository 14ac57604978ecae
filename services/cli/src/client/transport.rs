//! The way to the servers: one pool of connections. A token goes in the clear off loopback only if that is allowed.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, anyhow, ensure};
use reqwest::Url;
use reqwest::redirect::Policy;
use rustls::{ClientConfig, RootCertStore};
use sandfleet_bus::Security;
use sandfleet_bus::internal::{crypto_provider, is_loopback};

/// For TCP and TLS together.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Well under the server's own, so that the server seldom closes a connection just as a request is sent on it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// For each server. Idle connections count against a tenant's `max_connections`.
const MAX_IDLE_CONNECTIONS: usize = 4;

/// No connection was made, so the server has seen nothing of the request.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the server at {server} ({cause}): check that it runs, or start `sandfleet dev`")]
pub struct ConnectFailed {
    server: String,
    cause: String,
}

/// The TLS handshake was refused, which no retry can change.
#[derive(Debug, thiserror::Error)]
#[error("cannot use TLS with the server at {server} ({cause}): check its certificate, and --ca-file")]
pub struct Untrusted {
    server: String,
    cause: String,
}

pub struct Endpoint {
    /// An IPv6 address has its brackets.
    pub host: String,
    pub port: u16,
    pub base_path: String,
    pub is_tls: bool,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl Endpoint {
    pub fn new(url: &str, security: &Security) -> anyhow::Result<Self> {
        const UNUSABLE: &str = "the server's URL is not usable: write https://HOST:PORT, or http://HOST:PORT";
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context(UNUSABLE)?;
        let host = url.host_str().context(UNUSABLE)?;
        let is_tls = url.scheme() == "https";
        ensure!(
            is_tls || is_loopback(host) || security.allow_plaintext,
            "the token would cross the network to {host} in the clear: write https://, or pass --allow-plaintext"
        );
        Ok(Self {
            host: host.to_owned(),
            port: url.port_or_known_default().context(UNUSABLE)?,
            base_path: url.path().trim_end_matches('/').to_owned(),
            is_tls,
        })
    }

    /// `target` is a path from `/v1/` on, with its query.
    pub fn url(&self, target: impl fmt::Display) -> anyhow::Result<Url> {
        let scheme = if self.is_tls { "https" } else { "http" };
        Ok(format!("{scheme}://{self}{}{target}", self.base_path).parse()?)
    }

    /// The library's own message names only the URL, whose query may be long or private.
    pub fn explain(&self, error: reqwest::Error) -> anyhow::Error {
        let server = self.to_string();
        let is_connect = error.is_connect();
        let error = anyhow::Error::from(error.without_url());
        let cause = error.root_cause().to_string();
        if !is_connect {
            let fix = if self.is_tls { "" } else { ". If it uses TLS, write https://" };
            anyhow!("the server at {server} hung up ({cause}){fix}")
        } else if error.chain().any(is_from_rustls) {
            Untrusted { server, cause }.into()
        } else {
            ConnectFailed { server, cause }.into()
        }
    }
}

/// The `source` of an `io::Error` skips the error that it wraps.
fn is_from_rustls(error: &(dyn Error + 'static)) -> bool {
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    error.is::<rustls::Error>() || wrapped.is_some_and(|wrapped| is_from_rustls(wrapped))
}

/// Reading the system's authorities takes longer than most commands do, so plain HTTP does without them.
pub fn tls_config(security: &Security, is_used: bool) -> anyhow::Result<Arc<ClientConfig>> {
    if is_used {
        return Ok(Arc::clone(security.tls_connector()?.config()));
    }
    let builder =
        ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth()))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reuse {
    IdleConnections,
    Nothing,
}

/// Every request has the token, so none follows a redirect or goes to a proxy that the environment names.
pub fn connection_pool(tls: &ClientConfig, reuse: Reuse) -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder()
        .tls_backend_preconfigured(tls.clone())
        .redirect(Policy::none())
        .no_proxy()
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(if reuse == Reuse::Nothing { 0 } else { MAX_IDLE_CONNECTIONS })
        // The library's default would cut a stream whose reader, such as a paused sandbox, takes nothing for 30 s.
        .tcp_user_timeout(None)
        .build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_path_and_is_plain_only_on_loopback() {
        let url =
            |text| Some(Endpoint::new(text, &Security::default()).ok()?.url("/v1/a?b").ok()?.to_string());
        assert_eq!(url(" https://me:pw@far/fleet/ ").unwrap(), "https://far/fleet/v1/a?b");
        assert_eq!(url("http://[::1]:7420").unwrap(), "http://[::1]:7420/v1/a?b");
        assert_eq!(["http://far", "localhost:7420", "nats://localhost", ""].map(url), [const { None }; 4]);
    }
}
