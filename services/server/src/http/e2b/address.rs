//! Which sandbox and port a request is for.

use std::net::IpAddr;
use std::num::NonZeroU16;

use axum::http::HeaderMap;
use axum::http::header::HOST;
use axum::http::uri::Authority;
use sandfleet_events::{ApiError, SandboxUid, excerpt};

pub(super) const ID_HEADER: &str = "e2b-sandbox-id";
pub(super) const PORT_HEADER: &str = "e2b-sandbox-port";
const ENVD_PORT: u16 = 49983;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Address {
    pub sandbox: SandboxUid,
    /// With none, it is for the guest.
    pub port: Option<NonZeroU16>,
}

impl Address {
    fn new(sandbox: SandboxUid, port: Option<NonZeroU16>) -> Self {
        Self { sandbox, port: port.filter(|port| port.get() != ENVD_PORT) }
    }

    /// `PORT-ID.` and any domain. Nothing of sandfleet's own is served under such a name.
    pub fn in_host(headers: &HeaderMap) -> Option<Self> {
        let (port, id) = headers.get(HOST)?.to_str().ok()?.split_once('.')?.0.split_once('-')?;
        Some(Self::new(id.parse().ok()?, Some(port.parse().ok()?)))
    }

    /// An id that no sandbox could have is `not_found`.
    pub fn in_headers(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let Some(id) = text(ID_HEADER) else { return Ok(None) };
        let port = text(PORT_HEADER).map(|port| {
            let refusal = format!("E2b-Sandbox-Port: {} is not a port: use 1 to 65535", excerpt(&port));
            port.parse().map_err(|_| ApiError::invalid(refusal))
        });
        let unknown =
            |_| ApiError::not_found(format!("sandbox {} was not found: check the id", excerpt(&id)));
        Ok(Some(Self::new(id.parse().map_err(unknown)?, port.transpose()?)))
    }
}

/// Given no domain, the SDKs would send a port's token to E2B's. An address has no names under it, and
/// `localhost` has.
pub(super) fn default_domain(headers: &HeaderMap) -> String {
    let authority = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let Some(authority) = authority else { return "localhost".to_owned() };
    let is_address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let host = if is_address { "localhost" } else { authority.host() };
    authority.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_host(host: &str) -> HeaderMap {
        [(HOST, host.parse().unwrap())].into_iter().collect()
    }

    #[test]
    fn only_a_port_and_a_whole_uid_make_a_host_a_sandboxs() {
        let port = |host| Address::in_host(&with_host(host)).map(|address| address.port.map(u16::from));
        assert_eq!(port("80-00000000000000ab.example.com:7420"), Some(Some(80)));
        assert_eq!(port("49983-00000000000000ab.localhost"), Some(None));
        for host in ["10-0-0-1.example.com", "0-00000000000000ab.x", "api-00000000000000ab.x", "localhost"] {
            assert_eq!(port(host), None, "{host}");
        }
    }

    #[test]
    fn the_default_domain_is_never_an_address() {
        let domains =
            ["127.0.0.1:7420", "[::1]:1", "fleet.example.com"].map(|host| default_domain(&with_host(host)));
        assert_eq!(domains, ["localhost:7420", "localhost:1", "fleet.example.com"]);
    }
}
