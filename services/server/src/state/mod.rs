//! What a server knows and holds, in [`Api`], and the few things that every part asks of it: who leads, a fresh
//! read, and a token's holder. The tasks that keep this state up to date are above it.

mod api;
mod blobs;
mod builds;
mod feeds;
mod leadership;
mod link;
mod link_hosts;
mod neighbour;
mod older_servers;
mod peer_clocks;
mod pins;
mod prefetches;
mod pulls;
mod reads;
mod regions;
mod role;
mod server_keys;
mod summaries;
mod survey;
mod tokens;
mod webhooks;

pub(crate) use api::{Api, MAX_TRANSFERS, Replica, Replicas};
pub(crate) use blobs::{
    Catalog, EarlierLogs, Hold, NamedPart, NamedParts, Reservation, Running, STANDBY_TIMEOUT, Standby,
};
pub(crate) use link::{GUEST_CALLS, Link, connection_name};
pub(crate) use link_hosts::{Approach, LinkHosts, link_digest_in};
pub(crate) use neighbour::{Copied, PRESENCE_INTERVAL, Presence};
pub(crate) use pins::{Pin, Pinned, Pins};
pub(crate) use prefetches::Prefetches;
pub(crate) use pulls::{Pull, PullKey, PullOwner, PullProgress, Pulled};
pub(crate) use reads::Freshness;
pub(crate) use regions::{HUB_IS_SILENT, Hub};
pub(crate) use role::{Interruption, ServerRole};
pub(crate) use server_keys::ServerKeys;
pub(crate) use survey::Survey;
pub(crate) use webhooks::{FleetAddresses, WebhookRules};
