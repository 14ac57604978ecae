//! Where NATS is, and how to log in. No credential goes in the clear off loopback unless that is allowed.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use async_nats::rustls::crypto::CryptoProvider;
use async_nats::rustls::pki_types::CertificateDer;
use async_nats::rustls::pki_types::pem::PemObject;
use async_nats::rustls::{ClientConfig, RootCertStore};
use async_nats::{ConnectOptions, ReconnectToServer, ServerAddr, ServerInfo};
use percent_encoding::percent_decode_str;
use sandfleet_events::TokenId;
use secrecy::{ExposeSecret, SecretString};
use tokio_rustls::TlsConnector;

use crate::error::BusError;
use crate::subjects::inbox_of;

/// How a connection is protected.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Security {
    /// The authorities to trust, in PEM. With none, the system's.
    pub ca_file: Option<PathBuf>,
    /// Send credentials without TLS, even to another machine.
    pub allow_plaintext: bool,
}

impl Security {
    #[doc(hidden)]
    pub fn tls_connector(&self) -> Result<TlsConnector, BusError> {
        let mut roots = RootCertStore::empty();
        if let Some(path) = &self.ca_file {
            let certificates = CertificateDer::pem_file_iter(path).map_err(|error| {
                BusError::Unusable(format!("cannot read --ca-file {}: {error}", path.display()))
            })?;
            roots.add_parsable_certificates(certificates.map_while(Result::ok));
            if roots.is_empty() {
                let path = path.display();
                return Err(BusError::Unusable(format!("--ca-file {path} holds no certificate in PEM form")));
            }
        } else {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        let builder =
            ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| BusError::Unusable(error.to_string()))?;
        Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
    }
}

/// One node of NATS.
pub(crate) struct NodeAddress {
    pub host: String,
    pub port: u16,
    /// The name that its certificate must have.
    pub certified_as: String,
}

/// The same that the NATS client uses.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, and needs no C toolchain beyond cc")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(async_nats::rustls::crypto::ring::default_provider())
}

/// Whether nothing that is sent to `host` leaves this machine.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    address.map_or(host.eq_ignore_ascii_case("localhost"), |address| address.to_canonical().is_loopback())
}

/// One or more servers' URLs, joined by commas. Neither `Display` nor `Debug` shows the credentials.
#[derive(Clone, Debug)]
pub struct NatsUrl {
    addresses: Vec<String>,
    /// With no password, the user is a token.
    user: Option<SecretString>,
    password: Option<SecretString>,
    security: Security,
}

impl FromStr for NatsUrl {
    type Err = BusError;

    fn from_str(text: &str) -> Result<Self, BusError> {
        // The text is not quoted, since it may hold a password.
        let malformed =
            || BusError::Unusable("the NATS URL is malformed: write nats://[USER:PASSWORD@]HOST:PORT".into());
        let secret =
            |text: &str| SecretString::from(percent_decode_str(text).decode_utf8_lossy().into_owned());
        let mut parsed =
            Self { addresses: Vec::new(), user: None, password: None, security: Security::default() };
        for part in text.split(',').map(str::trim) {
            let full = if part.contains("://") { part.to_owned() } else { format!("nats://{part}") };
            let url = url::Url::parse(&full).ok().filter(|url| ["nats", "tls"].contains(&url.scheme()));
            let url = url.filter(|url| url.path().len() <= 1).ok_or_else(malformed)?;
            let host = url.host_str().ok_or_else(malformed)?;
            parsed.addresses.push(format!("{}://{host}:{}", url.scheme(), url.port().unwrap_or(4222)));
            if !url.username().is_empty() {
                parsed.user = Some(secret(url.username()));
                parsed.password = url.password().map(secret);
            }
        }
        Ok(parsed)
    }
}

impl fmt::Display for NatsUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.addresses.join(","))
    }
}

impl NatsUrl {
    #[must_use]
    pub fn secured_by(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// Logs in with this, in place of what the URL had.
    #[must_use]
    pub fn with_token(&self, token: SecretString) -> Self {
        Self { user: Some(token), password: None, ..self.clone() }
    }

    pub fn has_credentials(&self) -> bool {
        self.user.is_some()
    }

    /// The sandfleet token that it logs in with, as the password or alone.
    pub fn token(&self) -> Option<TokenId> {
        TokenId::in_secret(self.password.as_ref().or(self.user.as_ref())?.expose_secret())
    }

    pub fn is_loopback(&self) -> bool {
        let host = |address: &String| url::Url::parse(address).ok()?.host_str().map(is_loopback);
        self.addresses.iter().all(|address| host(address) == Some(true))
    }

    pub fn security(&self) -> &Security {
        &self.security
    }

    pub(crate) fn addresses(&self) -> &Vec<String> {
        &self.addresses
    }

    fn has_tls_scheme(&self) -> bool {
        self.addresses.iter().any(|address| address.starts_with("tls:"))
    }

    pub(crate) fn asks_for_tls(&self) -> bool {
        self.has_tls_scheme() || self.security.ca_file.is_some()
    }

    /// By their names in NATS's `CONNECT`.
    pub(crate) fn credentials(&self) -> Vec<(&'static str, &str)> {
        match (&self.user, &self.password) {
            (Some(user), Some(password)) => {
                vec![("user", user.expose_secret()), ("pass", password.expose_secret())]
            }
            (Some(token), None) => vec![("auth_token", token.expose_secret())],
            (None, _) => Vec::new(),
        }
    }

    /// The node that `info` is from comes first, then the URL's others, and then those that it has told of.
    pub(crate) fn nodes(&self, info: &ServerInfo) -> Vec<NodeAddress> {
        let parse = |address: &String| {
            let address: ServerAddr = address.parse().ok()?;
            let host = address.host().to_owned();
            Some(NodeAddress { certified_as: host.clone(), host, port: address.port() })
        };
        let is_ip = |node: &NodeAddress| node.host.parse::<IpAddr>().is_ok();
        let mut nodes: Vec<_> = self.addresses.iter().filter_map(parse).collect();
        let given_name = nodes.iter().find(|node| !is_ip(node)).map(|node| node.host.clone());
        let is_secured = self.asks_for_tls() || info.tls_required;
        let must_stay_local =
            self.has_credentials() && !self.has_tls_scheme() && !self.security.allow_plaintext;
        for mut node in info.connect_urls.iter().filter_map(parse) {
            // As in the NATS client, an address that a node tells of is one more for the name that was given.
            if is_secured && is_ip(&node) {
                let Some(name) = &given_name else { continue };
                node.certified_as.clone_from(name);
            }
            let is_known = nodes.iter().any(|known| known.host == node.host && known.port == node.port);
            if !is_known && (!must_stay_local || is_loopback(&node.host)) {
                nodes.push(node);
            }
        }
        nodes.sort_by_key(|node| (node.port != info.port, node.host != info.host));
        nodes
    }

    /// This URL, with its addresses in the order of [`Self::nodes`].
    pub(crate) fn starting_at(&self, info: &ServerInfo) -> Self {
        let scheme = if self.has_tls_scheme() { "tls" } else { "nats" };
        let nodes = self.nodes(info).into_iter().filter(|node| node.certified_as == node.host);
        let address = |NodeAddress { host, port, .. }| match host.contains(':') {
            true => format!("{scheme}://[{host}]:{port}"),
            false => format!("{scheme}://{host}:{port}"),
        };
        Self { addresses: nodes.map(address).collect(), ..self.clone() }
    }

    pub(crate) fn options(&self) -> Result<ConnectOptions, BusError> {
        let expose = |secret: &SecretString| secret.expose_secret().to_owned();
        let mut options = match (&self.user, &self.password) {
            (Some(user), Some(password)) => {
                ConnectOptions::with_user_and_password(expose(user), expose(password))
            }
            (Some(token), None) => ConnectOptions::with_token(expose(token)),
            (None, _) => ConnectOptions::new(),
        };
        if let Some(token) = self.token() {
            options = options.custom_inbox_prefix(inbox_of(&token));
        }
        if let Some(path) = &self.security.ca_file {
            std::fs::File::open(path).map_err(|error| {
                BusError::Unusable(format!("cannot read --ca-file {}: {error}", path.display()))
            })?;
            options = options.add_root_certificates(path.clone());
        }
        if self.has_tls_scheme() {
            return Ok(options.require_tls(true));
        }
        if !self.has_credentials() || self.security.allow_plaintext {
            return Ok(options);
        }
        if !self.is_loopback() {
            return Err(BusError::Unusable(format!(
                "the credentials for {self} would cross the network in the clear: write tls:// in the URL, \
                 or pass --allow-plaintext"
            )));
        }
        // A cluster tells of its other nodes, which may be on other machines.
        Ok(options.reconnect_to_server_callback(|servers, _| {
            // With no choice made here the client tries each in turn, and a first connection gets no second call.
            if servers.iter().all(|server| is_loopback(server.addr.host())) {
                return std::future::ready(None);
            }
            let local = servers.into_iter().filter(|server| is_loopback(server.addr.host()));
            let next = local.min_by_key(|server| server.failed_attempts);
            std::future::ready(next.map(|server| ReconnectToServer { addr: server.addr, delay: None }))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_decoded_and_never_shown() {
        let url: NatsUrl = "nats://me:hunter%402@a:1, b".parse().unwrap();
        assert_eq!(url.password.as_ref().unwrap().expose_secret(), "hunter@2");
        assert_eq!(url.to_string(), "nats://a:1,nats://b:4222");
        assert!(!format!("{url:?}").contains("hunter"));
        for text in ["http://me:hunter2@a", "nats://me:hunter2@a:port", "nats://me:1/hunter2@a", ""] {
            assert!(!text.parse::<NatsUrl>().unwrap_err().to_string().contains("hunter"));
        }
    }

    #[test]
    fn credentials_leave_this_machine_only_under_tls_or_when_that_is_allowed() {
        let is_allowed = |url: &str, allow_plaintext| {
            let security = Security { ca_file: None, allow_plaintext };
            url.parse::<NatsUrl>().unwrap().secured_by(security).options().is_ok()
        };
        for url in ["nats://a:b@127.0.0.9", "a:b@localhost", "nats://a@[::1]", "tls://a:b@far", "nats://far"]
        {
            assert!(is_allowed(url, false), "{url}");
        }
        for url in ["nats://a:b@far", "token@192.0.2.1", "a:b@127.0.0.1,far", "a:b@127.0.0.1.example.com"] {
            assert!(!is_allowed(url, false) && is_allowed(url, true), "{url}");
        }
    }
}
