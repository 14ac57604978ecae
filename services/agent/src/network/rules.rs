//! Which addresses and names a sandbox may reach, and by which way.

use std::net::{Ipv4Addr, SocketAddrV4};

use sandfleet_events::closed::{is_not_public, is_unroutable, is_within, narrowest};
use sandfleet_events::{AddressRange, Egress, HostPattern};
use serde::{Deserialize, Serialize};

use super::addresses::{DNS_PORT, GATEWAY, LINK, LINK_PREFIX, NAME_SERVER, RESOLVER};
use super::refusals::Reason;

const QUIC_PORT: u16 = 443;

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

/// How a packet goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Direct,
    /// A name may decide.
    Proxy,
    Refused(Reason),
}

/// What a sandbox's lists say of a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Listing {
    Allowed,
    Denied,
    /// The address decides.
    Absent,
}

#[derive(Clone)]
pub(super) struct Rules {
    pub operator: Options,
    pub own: Egress,
    /// The addresses of the fleet's machines, sorted.
    pub fleet: Vec<Ipv4Addr>,
}

impl Rules {
    pub fn way_to(&self, peer: SocketAddrV4, is_tcp: bool, route_to: impl FnOnce(Ipv4Addr) -> Route) -> Way {
        let Egress { allow_hosts, deny_hosts, headers, .. } = &self.own;
        if peer == NAME_SERVER && self.own.names_hosts() {
            return Way::Proxy;
        }
        if !self.worker_opens(peer, route_to) {
            return Way::Refused(Reason::Closed);
        }
        match (self.lists_open(*peer.ip()), is_tcp) {
            (true, true) if !deny_hosts.is_empty() || !headers.is_empty() => Way::Proxy,
            (true, false) if !deny_hosts.is_empty() && peer.port() == QUIC_PORT => Way::Refused(Reason::Quic),
            (true, _) => Way::Direct,
            (false, true) if !allow_hosts.is_empty() => Way::Proxy,
            (false, _) => Way::Refused(Reason::Unlisted),
        }
    }

    /// Whether the sandbox's own lists leave the address open, whatever its name.
    pub fn lists_open(&self, address: Ipv4Addr) -> bool {
        let is_in = |ranges: &[AddressRange]| narrowest(ranges, address.into()).is_some();
        !is_in(&self.own.deny) || is_in(&self.own.allow)
    }

    pub fn listing_of(&self, name: &str) -> Listing {
        let closest = |patterns: &[HostPattern]| {
            patterns.iter().filter(|pattern| pattern.matches(name)).map(HostPattern::narrowness).max()
        };
        match (closest(&self.own.allow_hosts), closest(&self.own.deny_hosts)) {
            (None, None) => Listing::Absent,
            (allowed, denied) if allowed >= denied => Listing::Allowed,
            _ => Listing::Denied,
        }
    }

    /// Whether the worker's name server may hear of the name.
    pub fn check_lookup(&self, name: &str) -> Result<(), Reason> {
        match self.listing_of(name) {
            Listing::Denied => Err(Reason::Denied),
            Listing::Absent if !self.lists_open(RESOLVER) => Err(Reason::Unlisted),
            Listing::Allowed | Listing::Absent => Ok(()),
        }
    }

    /// How many bytes of an allowed name were the sandbox's to choose. They count only while it has no open name server.
    pub fn chosen_bytes(&self, name: &str) -> usize {
        let matching = self.own.allow_hosts.iter().filter(|pattern| pattern.matches(name));
        let given = matching.map(|pattern| pattern.as_str().trim_start_matches('*').len()).max();
        if self.lists_open(RESOLVER) { 0 } else { name.len().saturating_sub(given.unwrap_or_default()) }
    }

    /// Whether the operator leaves the peer open. No list or name of the sandbox's changes that.
    pub fn worker_opens(&self, peer: SocketAddrV4, route_to: impl FnOnce(Ipv4Addr) -> Route) -> bool {
        let address = *peer.ip();
        let (allowed, denied) =
            (narrowest(&self.operator.allow, address.into()), narrowest(&self.operator.deny, address.into()));
        match address {
            RESOLVER => peer.port() == DNS_PORT,
            GATEWAY => self.operator.opens_loopback(),
            _ if is_always_closed(address) || (denied.is_some() && denied >= allowed) => false,
            _ if is_not_public(address) && allowed.is_none() => false,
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
        let names = |ranges| narrowest(ranges, address.into()) == Some(32);
        names(&self.allow) && !names(&self.deny)
    }
}

/// Whatever the operator allows. slirp gives the link's addresses meanings of its own.
fn is_always_closed(address: Ipv4Addr) -> bool {
    is_unroutable(address) || address.is_loopback() || is_within(&[(LINK, LINK_PREFIX)], address)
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
                assert_eq!(rules.way_to(peer, true, route_to) == Way::Direct, is_open, "{text}");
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

    fn with_names(allow: &str, deny: &str) -> Rules {
        let entries = |list: &str| list.split_whitespace().map(|entry| entry.parse().unwrap()).collect();
        Rules { own: Egress::from_lists(entries(allow), entries(deny)), ..rules(["", ""], ["", ""]) }
    }

    #[test]
    fn only_tcp_that_a_name_could_decide_and_all_questions_go_to_the_proxy() {
        let (narrow, wide) = (with_names("a.test 9.9.9.9", "0.0.0.0/0"), with_names("", "b.test"));
        for (rules, peer, tcp, udp) in [
            (&narrow, "9.9.9.9:443", Way::Direct, Way::Direct),
            (&narrow, "9.1.1.1:53", Way::Proxy, Way::Refused(Reason::Unlisted)),
            (&narrow, "198.19.0.3:53", Way::Proxy, Way::Proxy),
            (&narrow, "10.0.0.2:443", Way::Refused(Reason::Closed), Way::Refused(Reason::Closed)),
            (&wide, "9.1.1.1:443", Way::Proxy, Way::Refused(Reason::Quic)),
            (&wide, "9.1.1.1:123", Way::Proxy, Way::Direct),
        ] {
            let way = |is_tcp| rules.way_to(peer.parse().unwrap(), is_tcp, |_| Route::ToAnother);
            assert_eq!([way(true), way(false)], [tcp, udp], "{peer}");
        }
    }

    #[test]
    fn of_two_names_the_narrower_decides() {
        let rules = with_names("*.a.test x.b.a.test", "api.a.test *.b.a.test");
        let names = ["www.a.test", "api.a.test", "y.b.a.test", "x.b.a.test"];
        assert_eq!(names.map(|name| rules.check_lookup(name).is_ok()), [true, false, false, true]);
    }

    #[test]
    fn only_the_labels_under_a_wildcard_count_as_chosen() {
        let rules = with_names("*.a.test x.a.test *.b.a.test", "0.0.0.0/0");
        assert_eq!(["x.a.test", "four.a.test", "y.b.a.test"].map(|name| rules.chosen_bytes(name)), [0, 4, 1]);
    }

    #[test]
    fn a_sandboxs_own_lists_close_addresses_and_open_none() {
        let narrow = rules(["", "9.9.9.9"], ["9.0.0.0/8 10.0.0.0/8 203.0.113.1", "0.0.0.0/0 9.1.1.1"]);
        assert_splits(&narrow, "9.1.1.1", "9.9.9.9 10.0.0.2 203.0.113.1 11.0.0.1 198.19.0.3:53");
        assert_splits(&rules(["", ""], ["198.19.0.3", "0.0.0.0/0"]), "198.19.0.3:53", "198.19.0.3 9.1.1.1");
        assert_splits(&rules(["", ""], ["", "::/0 9.1.1.1"]), "9.1.1.2 198.19.0.3:53", "9.1.1.1");
    }
}
