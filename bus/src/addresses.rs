//! How the fleet's machines learn each other's IPv4 addresses, which workers close to their sandboxes.
//!
//! Nothing of it is in the log. Each agent reports what it knows, every server listens, and one answers with the list.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::time::Duration;

use sandfleet_events::{Encoding, Uid, WorkerId};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use crate::connection::Bus;
use crate::subjects::Subjects;
use crate::system::System;
use crate::url::NatsUrl;

/// How often each agent and server reports.
pub const ADDRESS_INTERVAL: Duration = Duration::from_secs(5);
/// In one report of an agent's.
pub const MAX_REPORTED_ADDRESSES: usize = 64;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const RESOLVE_INTERVAL: Duration = Duration::from_mins(1);
/// Unlike netlink, this is open to a process that may use only IP sockets.
const ROUTING_TABLES: &str = "/proc/self/net/fib_trie";

#[derive(Serialize, Deserialize)]
pub struct AddressReport {
    pub addresses: Vec<Ipv4Addr>,
    /// The digest of the list that the agent has.
    pub known: Option<Uid>,
}

#[derive(Serialize, Deserialize)]
pub struct AddressList {
    /// None if the agent has this list already.
    pub addresses: Option<Vec<Ipv4Addr>>,
    pub digest: Uid,
    /// Whether the server has listened for long enough to have heard every machine.
    pub is_whole: bool,
}

impl Subjects {
    /// This subject is among those of tunnels, which the NATS configuration of every release lets an agent publish on.
    pub fn worker_addresses(&self, worker: impl std::fmt::Display) -> String {
        self.tunnel_to_server(worker, "addresses")
    }

    /// Servers tell each other here. This subject is among those of forwarding, which every hub passes between regions.
    pub fn server_addresses(region: impl std::fmt::Display) -> String {
        format!("sandfleet.{region}.forwarding.addresses")
    }
}

impl Bus {
    /// None if no server answers.
    pub async fn report_addresses(&self, worker: &WorkerId, report: &AddressReport) -> Option<AddressList> {
        if !*self.is_connected.borrow() {
            return None;
        }
        let body = Encoding::MessagePack.encode(report).into();
        let answer =
            timeout(ANSWER_TIMEOUT, self.nats.request(self.subjects.worker_addresses(worker), body)).await;
        Encoding::MessagePack.decode(&answer.ok()?.ok()?.payload).ok()
    }
}

/// Finds the addresses of this machine, and those of NATS's nodes as this machine knows them.
pub struct AddressFinder {
    /// Each as `host:port`.
    configured: Vec<String>,
    resolved: BTreeSet<Ipv4Addr>,
    /// What `resolved` was made from.
    names: Vec<String>,
    next_resolve: Instant,
}

impl AddressFinder {
    pub fn new(nats: &NatsUrl) -> Self {
        let configured = nats.addresses().iter().filter_map(|url| Some(url.split_once("://")?.1.to_owned()));
        Self {
            configured: configured.collect(),
            resolved: BTreeSet::new(),
            names: Vec::new(),
            next_resolve: Instant::now(),
        }
    }

    /// Public addresses come first, since only so many are reported.
    pub async fn find(&mut self, bus: &Bus) -> Vec<Ipv4Addr> {
        let info = bus.nats.server_info();
        let mut names = [self.configured.clone(), info.connect_urls].concat();
        names.sort_unstable();
        if names != self.names || self.next_resolve <= Instant::now() {
            self.resolve(names).await;
        }
        let tables = spawn_blocking(|| std::fs::read_to_string(ROUTING_TABLES)).await;
        let mut found = local_addresses(&tables.ok().and_then(Result::ok).unwrap_or_default());
        // NATS sees the address that a cloud or a router gives this machine, which is on none of its devices.
        found.extend([info.client_ip, info.host].iter().filter_map(|text| parse(text)));
        found.extend(&self.resolved);
        let mut found: Vec<_> = found.into_iter().filter(is_a_machines).collect();
        found.sort_by_key(Ipv4Addr::is_private);
        found.truncate(MAX_REPORTED_ADDRESSES);
        found
    }

    /// A name server that is slow or down takes no address away.
    async fn resolve(&mut self, names: Vec<String>) {
        self.names.clone_from(&names);
        self.next_resolve = Instant::now() + RESOLVE_INTERVAL;
        let resolving =
            spawn_blocking(move || names.iter().map(ToSocketAddrs::to_socket_addrs).collect::<Vec<_>>());
        let Ok(Ok(answers)) = timeout(ADDRESS_INTERVAL, resolving).await else { return };
        if answers.iter().all(Result::is_ok) {
            self.resolved.clear();
        }
        self.resolved.extend(answers.into_iter().flatten().flatten().filter_map(|peer| as_v4(peer.ip())));
    }
}

impl System {
    /// The other nodes and the hub, as the node that this connection is to sees them.
    pub async fn node_addresses(&self) -> Vec<Ipv4Addr> {
        let node = self.0.nats.server_info().server_id;
        let mut found = Vec::new();
        for (kind, field) in [("ROUTEZ", "routes"), ("LEAFZ", "leafs")] {
            let asking = self.0.nats.request(format!("$SYS.REQ.SERVER.{node}.{kind}"), Default::default());
            let Ok(Ok(answer)) = timeout(ANSWER_TIMEOUT, asking).await else { continue };
            let answer: Value = serde_json::from_slice(&answer.payload).unwrap_or_default();
            let peers = answer["data"][field].as_array().into_iter().flatten();
            found.extend(peers.filter_map(|peer| parse(peer["ip"].as_str()?)).filter(is_a_machines));
        }
        found
    }
}

fn is_a_machines(address: &Ipv4Addr) -> bool {
    !(address.is_loopback() || address.is_unspecified() || address.is_link_local())
}

fn parse(text: &str) -> Option<Ipv4Addr> {
    as_v4(text.parse().ok()?)
}

fn as_v4(address: IpAddr) -> Option<Ipv4Addr> {
    match address.to_canonical() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    }
}

/// In the kernel's listing each address is followed by its routes.
fn local_addresses(tables: &str) -> BTreeSet<Ipv4Addr> {
    let mut found = BTreeSet::new();
    let mut address = None;
    for line in tables.lines().map(str::trim) {
        match line.strip_prefix("|-- ") {
            Some(text) => address = parse(text),
            None if line == "/32 host LOCAL" => found.extend(address),
            None => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_machines_own_addresses_are_read_from_its_routes() {
        let tables = "Main:\n  +-- 0.0.0.0/0 3 0 5\n     |-- 0.0.0.0\n        /0 universe UNICAST\n\
                      |-- 203.0.113.0\n /24 link UNICAST\n |-- 203.0.113.1\n /32 link UNICAST\n /32 host LOCAL\n\
                      |-- 203.0.113.255\n /32 link BROADCAST\n";
        assert_eq!(local_addresses(tables), [Ipv4Addr::new(203, 0, 113, 1)].into());
    }
}
