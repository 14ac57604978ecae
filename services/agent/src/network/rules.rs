//! Which addresses a sandbox may exchange packets with.

use std::net::{Ipv4Addr, SocketAddrV4};

use sandfleet_events::{AddressRange, Egress};
use serde::{Deserialize, Serialize};

use super::addresses::{GATEWAY, LINK, LINK_PREFIX, RESOLVER};

const DNS_PORT: u16 = 53;

/// Closed whatever the operator allows. slirp gives the link's addresses meanings of its own.
const NEVER: [(Ipv4Addr, u8); 4] = [
    (Ipv4Addr::UNSPECIFIED, 8),
    (Ipv4Addr::new(127, 0, 0, 0), 8),
    (LINK, LINK_PREFIX),
    (Ipv4Addr::new(224, 0, 0, 0), 4),
];

/// Closed unless the operator allows them.
const NOT_PUBLIC: [(Ipv4Addr, u8); 12] = [
    (Ipv4Addr::new(10, 0, 0, 0), 8),
    // GKE's default range for Services.
    (Ipv4Addr::new(34, 118, 224, 0), 20),
    (Ipv4Addr::new(100, 64, 0, 0), 10),
    // Azure's services for the machine itself.
    (Ipv4Addr::new(168, 63, 129, 16), 32),
    (Ipv4Addr::new(169, 254, 0, 0), 16),
    (Ipv4Addr::new(172, 16, 0, 0), 12),
    (Ipv4Addr::new(192, 0, 0, 0), 24),
    // Meant for documentation, but used for the links of virtual machines.
    (Ipv4Addr::new(192, 0, 2, 0), 24),
    (Ipv4Addr::new(192, 88, 99, 0), 24),
    (Ipv4Addr::new(192, 168, 0, 0), 16),
    (Ipv4Addr::new(198, 18, 0, 0), 15),
    (Ipv4Addr::new(240, 0, 0, 0), 4),
];

/// What the operator decides.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    pub is_off: bool,
    pub allow: Vec<AddressRange>,
    pub deny: Vec<AddressRange>,
    /// With none, the host's own name server.
    pub dns: Option<Ipv4Addr>,
}

/// Where the host would send a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    ToItself,
    ToAnother,
    /// No route, or one to many machines.
    Unusable,
}

pub(super) struct Rules {
    pub operator: Options,
    pub own: Egress,
    /// The addresses of the fleet's machines, sorted.
    pub fleet: Vec<Ipv4Addr>,
}

impl Rules {
    pub fn permit(&self, peer: SocketAddrV4, route_to: impl FnOnce(Ipv4Addr) -> Route) -> bool {
        let address = *peer.ip();
        let is_in = |ranges: &[AddressRange]| narrowest(ranges, address).is_some();
        if is_in(&self.own.deny) && !is_in(&self.own.allow) {
            return false;
        }
        let (allowed, denied) =
            (narrowest(&self.operator.allow, address), narrowest(&self.operator.deny, address));
        match address {
            RESOLVER => peer.port() == DNS_PORT,
            GATEWAY => self.operator.opens_loopback(),
            _ if is_within(&NEVER, address) || (denied.is_some() && denied >= allowed) => false,
            _ if is_within(&NOT_PUBLIC, address) && allowed.is_none() => false,
            _ => match route_to(address) {
                Route::ToItself => self.operator.opens_host_at(address),
                Route::ToAnother if self.fleet.binary_search(&address).is_ok() => {
                    self.operator.opens_host_at(address)
                }
                Route::ToAnother => true,
                Route::Unusable => false,
            },
        }
    }
}

impl Options {
    /// If so, the gateway stands for the host's `127.0.0.1`.
    pub(super) fn opens_loopback(&self) -> bool {
        self.opens_host_at(Ipv4Addr::LOCALHOST)
    }

    /// Only an address that is named alone does, since one who allows a subnet seldom means the fleet's machines too.
    fn opens_host_at(&self, address: Ipv4Addr) -> bool {
        let names = |ranges| narrowest(ranges, address) == Some(32);
        names(&self.allow) && !names(&self.deny)
    }
}

/// The longest prefix among the ranges that hold `address`.
fn narrowest(ranges: &[AddressRange], address: Ipv4Addr) -> Option<u8> {
    ranges.iter().filter(|range| range.contains(address.into())).map(|range| range.prefix_length()).max()
}

fn is_within(ranges: &[(Ipv4Addr, u8)], address: Ipv4Addr) -> bool {
    ranges
        .iter()
        .any(|(first, prefix)| (first.to_bits() ^ address.to_bits()).leading_zeros() >= (*prefix).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::RESOLV_CONF;

    const HOST: [&str; 2] = ["203.0.113.1", "10.0.0.1"];
    const FLEET: [&str; 2] = ["10.0.0.7", "203.0.113.7"];
    const BROADCAST: &str = "203.0.113.255";

    /// Each argument is a list, split at spaces.
    fn rules([allow, deny]: [&str; 2], [own_allow, own_deny]: [&str; 2]) -> Rules {
        let ranges =
            |list: &str| list.split_whitespace().map(|range| range.parse().expect("a range")).collect();
        Rules {
            operator: Options { allow: ranges(allow), deny: ranges(deny), ..Options::default() },
            own: Egress::new(ranges(own_allow), ranges(own_deny)),
            fleet: FLEET.map(|address| address.parse().expect("an address")).into(),
        }
    }

    /// Peers are at port 80 unless they say otherwise.
    #[track_caller]
    fn assert_splits(rules: &Rules, open: &str, closed: &str) {
        let route_to = |address: Ipv4Addr| match address.to_string().as_str() {
            BROADCAST => Route::Unusable,
            address if HOST.contains(&address) => Route::ToItself,
            _ => Route::ToAnother,
        };
        for (peers, is_open) in [(open, true), (closed, false)] {
            for text in peers.split_whitespace() {
                let peer = text.parse().or_else(|_| format!("{text}:80").parse()).expect("a peer");
                assert_eq!(rules.permit(peer, route_to), is_open, "{text}");
            }
        }
    }

    #[test]
    fn by_default_only_public_addresses_of_other_machines_and_the_resolver_are_open() {
        assert_splits(
            &rules(["", ""], ["", ""]),
            "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 198.20.0.0 \
             223.255.255.255 203.0.113.2 198.19.0.3:53",
            "0.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.0.0.53:53 168.63.129.16 169.254.7.7 \
             172.16.0.0 172.31.255.255 192.0.0.8 192.168.1.1:53 198.18.0.1 224.0.0.251 255.255.255.255 \
             203.0.113.1 203.0.113.255 198.19.0.2 198.19.0.2:53 198.19.0.3 198.19.0.4",
        );
        assert_eq!(RESOLV_CONF, format!("nameserver {RESOLVER}\n"));
    }

    #[test]
    fn a_range_never_opens_the_host_but_its_own_address_does() {
        let closed = "10.0.0.1 203.0.113.1 198.19.0.2 198.19.0.3 198.19.0.9 127.0.0.1 0.0.0.0 224.0.0.1";
        assert_splits(&rules(["0.0.0.0/0 127.0.0.0/8", ""], ["", ""]), "10.0.0.2 169.254.7.7", closed);
        let named = rules(["10.0.0.1 127.0.0.1", ""], ["", ""]);
        assert_splits(&named, "10.0.0.1 198.19.0.2", "10.0.0.2 203.0.113.1 127.0.0.1");
    }

    #[test]
    fn the_fleets_machines_are_closed_unless_the_operator_names_them_alone() {
        let fleet = FLEET.join(" ");
        assert_splits(&rules(["", ""], [&fleet, ""]), "203.0.113.8", &fleet);
        assert_splits(&rules(["0.0.0.0/0", ""], ["", ""]), "10.0.0.8", &fleet);
        assert_splits(&rules([&fleet, ""], ["", ""]), &fleet, "10.0.0.8");
    }

    #[test]
    fn the_services_of_gke_are_closed_as_a_private_range_is() {
        let services = "34.118.224.0 34.118.239.255";
        assert_splits(&rules(["", ""], ["", ""]), "34.118.223.255 34.118.240.0", services);
        assert_splits(&rules(["34.118.224.0/20", ""], ["", ""]), services, "");
    }

    #[test]
    fn the_operators_narrowest_range_decides_and_deny_wins_a_tie() {
        let rules =
            rules(["10.0.0.0/8 9.9.9.9 127.0.0.1", "0.0.0.0/0 10.1.0.0/16 9.9.9.9 127.0.0.1"], ["", ""]);
        assert_splits(&rules, "10.2.0.1 198.19.0.3:53", "10.1.0.1 9.9.9.9 11.0.0.1 198.19.0.2");
    }

    #[test]
    fn a_sandboxs_own_lists_close_addresses_and_open_none() {
        let narrow = rules(["", "9.9.9.9"], ["9.0.0.0/8 10.0.0.0/8 203.0.113.1", "0.0.0.0/0 9.1.1.1"]);
        assert_splits(&narrow, "9.1.1.1", "9.9.9.9 10.0.0.2 203.0.113.1 11.0.0.1 198.19.0.3:53");
        assert_splits(&rules(["", ""], ["198.19.0.3", "0.0.0.0/0"]), "198.19.0.3:53", "198.19.0.3 9.1.1.1");
        assert_splits(&rules(["", ""], ["", "::/0 9.1.1.1"]), "9.1.1.2 198.19.0.3:53", "9.1.1.1");
    }
}
