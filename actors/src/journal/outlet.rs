//! How the actors reach the world, other than by replies.

use sandfleet_events::agent::Order;
use sandfleet_events::frame::Frame;
use sandfleet_model::Addressee;

/// No call may block.
pub trait Outlet: Send + Sync {
    /// The orders of one commit. Delivery may fail: an order is sent again until it is confirmed.
    fn send_orders(&self, orders: Vec<(Addressee, Vec<Order>)>);

    /// For metrics and logs. The view has the frame, and its replies have gone out.
    fn note_committed(&self, _: &Frame) {}

    /// Tells the operator that a message of this kind was dropped.
    fn note_dropped(&self, kind: &'static str, why: &str);
}
