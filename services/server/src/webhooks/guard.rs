//! Where a tenant's webhook may lead: to public IPv4 addresses outside the fleet, and to what the operator allows.
//!
//! IPv6 is closed unless it is allowed, because the fleet's machines tell each other only their IPv4 addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use reqwest::Url;
use sandfleet_events::closed::{is_not_public, is_unroutable, narrowest};
use sandfleet_events::{AddressRange, ApiError};
use tokio::time::sleep_until;

use crate::state::WebhookRules;

pub(super) const CLOSED: &str = "leads to a private, loopback or fleet address, which is closed to tenants: \
                                 use a public IPv4 address, or have an operator add it to webhooks.allow";

#[derive(Debug, PartialEq)]
enum Verdict {
    Open,
    Closed,
    OpenUnlessInFleet(Ipv4Addr),
}

/// A range opens loopback, link-local or IPv6's local addresses only if it lies within them, since one who allows
/// `0.0.0.0/0` seldom means the metadata service too. A machine of the fleet is opened only by its own address.
fn judge(allow: &[AddressRange], address: IpAddr) -> Verdict {
    let address = address.to_canonical();
    let is_allowed_by = |shortest_prefix| narrowest(allow, address) >= Some(shortest_prefix);
    let open_if = |is_open| if is_open { Verdict::Open } else { Verdict::Closed };
    match address {
        IpAddr::V4(address) if is_unroutable(address) => Verdict::Closed,
        IpAddr::V4(_) if is_allowed_by(32) => Verdict::Open,
        IpAddr::V4(address) if address.is_loopback() => open_if(is_allowed_by(8)),
        IpAddr::V4(address) if address.is_link_local() => open_if(is_allowed_by(16)),
        IpAddr::V4(address) if is_not_public(address) && !is_allowed_by(0) => Verdict::Closed,
        IpAddr::V4(address) => Verdict::OpenUnlessInFleet(address),
        IpAddr::V6(address) if address.is_unspecified() || address.is_multicast() => Verdict::Closed,
        IpAddr::V6(_) if is_allowed_by(128) => Verdict::Open,
        IpAddr::V6(_) if !is_allowed_by(0) => Verdict::Closed,
        IpAddr::V6(address) => match carried_by(address) {
            Some(carried) => judge(allow, carried.into()),
            None => open_if(address.segments()[0] >> 13 == 1 || is_allowed_by(7)),
        },
    }
}

/// The IPv4 address that a gateway would translate this one to: by NAT64, by 6to4, or as in the old compatible form.
fn carried_by(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0x64, 0xff9b, ..] => Some(Ipv4Addr::from_bits(address.to_bits() as u32)),
        [0x2002, ..] => Some(Ipv4Addr::from_bits((address.to_bits() >> 80) as u32)),
        _ => address.to_ipv4(),
    }
}

/// The parser has rewritten every other spelling of an address, such as `0x7f.1`.
pub(super) fn address_in(url: &Url) -> Option<IpAddr> {
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}

fn judge_by(rules: &WebhookRules, address: IpAddr) -> Verdict {
    judge(rules.allow.get().map_or(&[][..], Vec::as_slice), address)
}

fn is_in_fleet(rules: &WebhookRules, address: Ipv4Addr) -> bool {
    rules.fleet.borrow().as_ref().is_some_and(|fleet| fleet.list.contains(&address))
}

/// For each connection. A server that has only just started waits until it has heard the fleet's machines.
pub(super) async fn permits(rules: &WebhookRules, address: IpAddr) -> bool {
    let address = match judge_by(rules, address) {
        Verdict::OpenUnlessInFleet(address) => address,
        verdict => return verdict == Verdict::Open,
    };
    let mut fleet = rules.fleet.subscribe();
    let heard_all_at =
        fleet.wait_for(Option::is_some).await.ok().and_then(|fleet| Some(fleet.as_ref()?.heard_all_at));
    let Some(heard_all_at) = heard_all_at else { return false };
    sleep_until(heard_all_at).await;
    !is_in_fleet(rules, address)
}

/// Refuses at once what could never be delivered to. A name is resolved only for a connection.
pub(crate) fn check_url(rules: &WebhookRules, text: &str, is_trusted: bool) -> Result<String, ApiError> {
    let refusal = |why: &str| ApiError::invalid(format!("url: {why}"));
    let url = Url::parse(text).map_err(|error| refusal(&format!("{error}: write https://HOST/PATH")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(refusal("has another scheme than https or http: write https://HOST/PATH"));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(refusal("has a login, which the log would show: leave it out, and check the signature"));
    }
    let is_localhost =
        url.host_str().is_some_and(|host| host.trim_end_matches('.').rsplit('.').next() == Some("localhost"));
    let address = address_in(&url).or(is_localhost.then_some(Ipv4Addr::LOCALHOST.into()));
    let is_closed = address.is_some_and(|address| match judge_by(rules, address) {
        Verdict::OpenUnlessInFleet(address) => is_in_fleet(rules, address),
        verdict => verdict == Verdict::Closed,
    });
    if is_closed && !is_trusted { Err(refusal(CLOSED)) } else { Ok(text.trim().to_owned()) }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{Instant, timeout};

    use super::*;
    use crate::state::FleetAddresses;

    const FLEET: [Ipv4Addr; 2] = [Ipv4Addr::new(203, 0, 113, 7), Ipv4Addr::new(10, 0, 0, 7)];

    fn rules(allow: &str) -> WebhookRules {
        let rules = WebhookRules::default();
        rules.allow.get_or_init(|| allow.split_whitespace().map(|range| range.parse().unwrap()).collect());
        rules.fleet.send_replace(Some(FleetAddresses { list: FLEET.into(), heard_all_at: Instant::now() }));
        rules
    }

    /// Nothing is sent to any of these hosts.
    async fn assert_splits(allow: &str, open: &str, closed: &str) {
        let rules = rules(allow);
        for (hosts, is_open) in [(open, true), (closed, false)] {
            for host in hosts.split_whitespace() {
                let url = format!("http://{host}/");
                let address = address_in(&url.parse().unwrap()).unwrap();
                assert_eq!(permits(&rules, address).await, is_open, "{host}");
                assert_eq!(check_url(&rules, &url, false).is_ok(), is_open, "{host}");
                assert!(check_url(&rules, &url, true).is_ok(), "{host}");
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn by_default_only_public_ipv4_addresses_outside_the_fleet_are_open_however_they_are_spelt() {
        assert_splits(
            "",
            "203.0.113.8 [::ffff:203.0.113.8] 172.32.0.0",
            "127.0.0.1 127.1 0x7f.1 2130706433 017700000001 0 10.1.2.3 169.254.7.7 100.64.0.1 192.168.1.1 224.0.0.1 \
             255.255.255.255 203.0.113.7 [::] [::1] [::ffff:127.0.0.1] [::ffff:a00:1] [::ffff:203.0.113.7] [::10.0.0.1] \
             [64:ff9b::a00:1] [2002:a00:1::] [fd00::1] [fe80::1] [2001:db8::1]",
        )
        .await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_wide_range_opens_neither_this_machine_nor_the_fleet_nor_link_local_addresses() {
        let closed = "127.0.0.1 169.254.7.7 10.0.0.7 0.0.0.0 [::1] [fd00::1] [fe80::1] [64:ff9b::7f00:1] [2002:a00:7::]";
        assert_splits("0.0.0.0/0 ::/0", "10.0.0.8 [2001:db8::1] [64:ff9b::a00:8]", closed).await;
        assert_splits("2000::/3", "[2001:db8::1]", "[2002:a00:1::] 10.0.0.8").await;
        let open = "10.0.0.7 127.0.0.9 [::1] [fd00::1]";
        assert_splits("10.0.0.7 127.0.0.0/8 ::1 fd00::/8", open, "10.0.0.8 203.0.113.7").await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_has_not_heard_the_fleet_lets_no_public_address_through() {
        let rules = WebhookRules::default();
        assert!(timeout(Duration::from_mins(1), permits(&rules, FLEET[0].into())).await.is_err());
    }

    #[test]
    fn a_url_is_http_with_no_login() {
        let rules = rules("");
        assert!(check_url(&rules, " https://example.com/a?b ", false).is_ok());
        for url in ["", "example.com", "file:///etc", "https://me:pw@example.com", "http://a.LOCALHOST./"] {
            assert!(check_url(&rules, url, false).is_err(), "{url}");
        }
    }
}
