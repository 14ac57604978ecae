//! A host as `init` is told of it. Its parts go into configs and scripts, so they hold only plain characters.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Context;
use sandfleet_events::excerpt;
use serde::{Deserialize, Serialize};

const ROUTE_PORT_OFFSET: u16 = 2000;
/// From 4222 to 7442.
const LINK_PORT_OFFSET: u16 = 3220;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Host {
    /// A DNS name, or an address without brackets.
    pub name: String,
    pub port: u16,
    pub zone: Option<String>,
}

impl Host {
    pub fn parse(text: &str, default_port: u16) -> anyhow::Result<Self> {
        let is_plain = |word: &str| {
            !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
        };
        let read = || {
            let lower = text.trim().to_ascii_lowercase();
            let (address, zone) =
                lower.split_once('@').map_or((&lower[..], None), |(address, zone)| (address, Some(zone)));
            let (name, port) = match address
                .rsplit_once(':')
                .filter(|_| address.trim_matches(['[', ']']).parse::<IpAddr>().is_err())
            {
                Some((name, port)) => (name, port.parse().ok().filter(|&port| port > 0)?),
                None => (address, default_port),
            };
            let name = name.trim_matches(['[', ']']);
            let is_host = name.parse::<IpAddr>().map_or(is_plain(name), |address| !address.is_unspecified());
            (is_host && zone.is_none_or(is_plain)).then(|| Self {
                name: name.to_owned(),
                port,
                zone: zone.map(str::to_owned),
            })
        };
        read().with_context(|| format!("{} is not a host that others can reach: write a name or an address, as in 10.0.0.1:4222@zone-a", excerpt(text)))
    }

    /// Where the other NATS nodes reach this one.
    pub fn route(&self) -> anyhow::Result<Self> {
        self.higher_by(ROUTE_PORT_OFFSET)
    }

    /// Where regions reach a node of the hub.
    pub fn link(&self) -> anyhow::Result<Self> {
        self.higher_by(LINK_PORT_OFFSET)
    }

    fn higher_by(&self, offset: u16) -> anyhow::Result<Self> {
        let port = self.port.checked_add(offset);
        let port = port.with_context(|| {
            format!("{self} leaves no room for a port {offset} higher: choose a lower one")
        })?;
        Ok(Self { port, ..self.clone() })
    }

    /// A name may stand for any of the machine's addresses.
    pub fn listen(&self) -> SocketAddr {
        let any = if self.name == "localhost" { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        SocketAddr::new(self.name.parse().unwrap_or(any.into()), self.port)
    }

    /// The host's folder, and its name among the peers.
    pub fn label(&self, kind: &str) -> String {
        format!("{kind}-{}-{}", self.name.replace(['.', ':'], "-"), self.port)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port, .. } = self;
        if name.contains(':') { write!(f, "[{name}]:{port}") } else { write!(f, "{name}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_name_or_an_address_and_nothing_that_a_config_or_a_shell_would_act_on() {
        let read = |text| Host::parse(text, 1).map(|host| (host.to_string(), host.zone)).ok();
        assert_eq!(read(" A.example:2@eu-1 "), Some(("a.example:2".to_owned(), Some("eu-1".to_owned()))));
        assert_eq!(["::1", "[::1]", "[::1]:1"].map(|text| read(text).unwrap().0), ["[::1]:1"; 3]);
        for bad in ["", "a:0", "a:b", "0.0.0.0", "a@", "a b", "$(id)", "a\"", "../a", "tls://a"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
