//! The host names of links. A link's secret is its name's first label, so each link is an origin of its own, and
//! needs no cookie, redirect or prefix.

use std::net::SocketAddr;

use hyper::http::uri::Authority;
use sandfleet_bus::internal::is_loopback;
use sandfleet_events::{ApiError, Digest};
use sandfleet_model::Settings;

/// Under any domain, nothing of sandfleet's own is served at a name that starts so.
const PREFIX: &str = "sflink-";

/// What the log would have of the link at `host`. None if the name is not one of a link.
pub(crate) fn link_digest_in(host: &[u8]) -> Option<Digest> {
    host.get(..PREFIX.len()).filter(|start| start.eq_ignore_ascii_case(PREFIX.as_bytes()))?;
    let label = host.split(|byte| b".:".contains(byte)).next()?;
    Some(Digest::of(&[&label.to_ascii_lowercase()]))
}

/// How the caller who asks for a link has reached a server.
#[derive(Default)]
pub(crate) struct Approach {
    /// None on the bus.
    pub host: Option<Authority>,
    /// The server at `host` may be another region's.
    pub names_region: bool,
}

pub(crate) struct LinkHosts {
    pattern: Option<String>,
    listen: SocketAddr,
    has_tls: bool,
}

impl LinkHosts {
    pub fn new(settings: &Settings, listen: SocketAddr, has_tls: bool) -> Self {
        Self { pattern: settings.previews.pattern(), listen, has_tls }
    }

    /// Whether this server itself speaks HTTPS.
    pub fn has_tls(&self) -> bool {
        self.has_tls
    }

    pub fn scheme(&self) -> &'static str {
        let is_secure = self.pattern.as_ref().map_or(self.has_tls, |pattern| pattern.starts_with("https:"));
        if is_secure { "https" } else { "http" }
    }

    /// A URL with a new secret, and what the log keeps of it.
    pub fn new_url(&self, approach: &Approach) -> Result<(String, Digest), ApiError> {
        let pattern = self.pattern.clone().or_else(|| self.local_pattern(approach)).ok_or_else(|| {
            ApiError::conflict(
                "links need host names of their own, and this region has none: have the operator set previews.url, \
                 or use `sandfleet sandbox forward`",
            )
        })?;
        let label = format!("{PREFIX}{}", hex::encode(rand::random::<[u8; 16]>()));
        Ok((format!("{}/", pattern.replacen('*', &label, 1)), Digest::of(&[label.as_bytes()])))
    }

    /// Browsers take every name under `localhost` for their own machine.
    fn local_pattern(&self, approach: &Approach) -> Option<String> {
        let port = match &approach.host {
            Some(host) if !is_loopback(host.host()) => return None,
            Some(host) if !approach.names_region => host.port_u16(),
            _ if self.listen.ip().is_loopback() => Some(self.listen.port()),
            _ => return None,
        };
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        Some(format!("{}://*.localhost{port}", self.scheme()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn domain(listen: &str, host: Option<&'static str>) -> Option<String> {
        let hosts = LinkHosts::new(&Settings::default(), listen.parse().unwrap(), false);
        let approach = Approach { host: host.map(Authority::from_static), names_region: false };
        let (url, digest) = hosts.new_url(&approach).ok()?;
        let host = url.strip_prefix("http://").unwrap();
        assert_eq!(link_digest_in(host.to_uppercase().as_bytes()), Some(digest));
        Some(host.split_once('.').unwrap().1.to_owned())
    }

    #[test]
    fn with_no_setting_only_a_caller_whose_browser_could_open_it_gets_a_link() {
        assert_eq!(domain("0.0.0.0:7420", Some("127.0.0.1:8000")).unwrap(), "localhost:8000/");
        assert_eq!(domain("127.0.0.1:7420", None).unwrap(), "localhost:7420/");
        assert_eq!(domain("127.0.0.1:7420", Some("fleet.example.com")), None);
        assert_eq!(domain("10.0.0.1:7420", None), None);
    }
}
