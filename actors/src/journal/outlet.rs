//! How the actors reach the world, other than by replies.

use sandfleet_events::agent::Order;
use sandfleet_events::{Encoding, InstanceId, WorkerId};

/// The agent that orders are for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addressee {
    pub worker: WorkerId,
    pub instance: InstanceId,
    pub encoding: Encoding,
}

/// Neither call may block.
pub trait Outlet: Send + Sync {
    /// The orders of one commit. Delivery may fail: an order is sent again until it is confirmed.
    fn send_orders(&self, orders: Vec<(Addressee, Vec<Order>)>);

    /// Tells the operator that a message of this kind was dropped.
    fn note_dropped(&self, kind: &'static str, why: &str);
}
