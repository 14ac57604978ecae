//! Where a request comes from.

use std::sync::Arc;

use super::connections::Connection;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Client,
    /// Another region, whose requests may go on to this region's leader, and to no other region.
    Region,
    /// A standby of this region, whose requests are never forwarded again.
    Standby,
}

/// The connection that requests come on.
#[derive(Clone)]
pub(super) struct Peer {
    pub origin: Origin,
    /// None for a tunnel from another server.
    pub connection: Option<Arc<Connection>>,
}
