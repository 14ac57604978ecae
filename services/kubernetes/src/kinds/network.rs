//! A template's `networkPolicy`, as a sandbox's network and egress lists.

use sandfleet_events::{AddressRange, Claim, Egress, Network};

use super::fields::Fields;

/// The label by which upstream's policies let its router in.
const ROUTER_LABEL: (&str, &str) = ("app", "sandbox-router");

pub fn apply_policy(spec: &Fields<'_>, claim: &mut Claim) {
    let policy = spec.object("networkPolicy");
    // The kind's own definition says that an unmanaged policy is ignored.
    if spec.text("networkPolicyManagement") == Some("Unmanaged") || !policy.is_present() {
        return policy.abandon();
    }
    policy.objects("ingress").iter().for_each(check_ingress);
    let rules = policy.objects("egress");
    let (mut allow, mut exceptions) = (Vec::new(), Vec::new());
    let mut open_rules = 0;
    for rule in &rules {
        rule.never("ports", "sandfleet filters by address, and not by port: leave it out");
        let peers = rule.objects("to");
        open_rules += usize::from(peers.is_empty());
        for peer in &peers {
            let block = peer.object("ipBlock");
            if !block.is_present() {
                peer.refuse("ipBlock", "is required, since a sandbox can reach no Pod");
                continue;
            }
            let range = |field: &str, text: &str| {
                text.parse::<AddressRange>().map_err(|error| block.refuse(field, error)).ok()
            };
            let cidr = range("cidr", block.required_text("cidr"));
            let except: Vec<_> =
                block.texts("except").iter().filter_map(|text| range("except", text)).collect();
            match cidr {
                // A sandbox has no IPv6.
                Some(cidr) if cidr.first().is_ipv6() => {}
                Some(cidr) if cidr.prefix_length() == 0 && except.is_empty() => open_rules += 1,
                Some(cidr) if cidr.prefix_length() == 0 && exceptions.is_empty() => exceptions = except,
                Some(cidr) if except.is_empty() => allow.push(cidr),
                Some(_) => block
                    .refuse("except", "goes only with one 0.0.0.0/0: list the ranges that are open instead"),
                None => {}
            }
        }
    }
    let is_closed = open_rules == 0 && allow.is_empty() && exceptions.is_empty();
    if is_closed || claim.network == Some(Network::None) {
        claim.network = Some(Network::None);
        return;
    }
    claim.network = Some(Network::Outbound);
    if open_rules == 0 {
        let everything = || vec!["0.0.0.0/0".parse().expect("it is a range")];
        claim.egress =
            Some(Egress::new(allow, if exceptions.is_empty() { everything() } else { exceptions }));
    }
}

/// Only the router reaches a sandbox, so only a rule for the router holds.
fn check_ingress(rule: &Fields<'_>) {
    rule.never("ports", "whoever may use the router reaches every port: leave it out");
    let peers = rule.objects("from");
    let is_router = |peer: &Fields<'_>| {
        peer.accept(&["namespaceSelector"]);
        peer.object("podSelector").pairs("matchLabels").contains(&ROUTER_LABEL)
    };
    if peers.is_empty() || peers.iter().filter(|peer| is_router(peer)).count() < peers.len() {
        rule.refuse("from", "nothing but the router can connect to a sandbox: leave the rule out");
    }
}
