//! What decides where a tenant's webhook may lead.

use std::net::Ipv4Addr;
use std::sync::OnceLock;

use sandfleet_events::AddressRange;
use tokio::sync::watch;
use tokio::time::Instant;

pub(crate) struct FleetAddresses {
    pub list: Vec<Ipv4Addr>,
    /// By then this server has heard every machine that is up.
    pub heard_all_at: Instant,
}

#[derive(Default)]
pub(crate) struct WebhookRules {
    /// The operator's `webhooks.allow`.
    pub allow: OnceLock<Vec<AddressRange>>,
    /// None until this server listens for them.
    pub fleet: watch::Sender<Option<FleetAddresses>>,
}
