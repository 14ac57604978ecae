//! A server's way into the world, for one term.

use std::sync::Arc;

use sandfleet_model::View;

use crate::world::Shared;

/// What the tasks of one office share.
#[derive(Clone)]
pub struct Seat {
    pub shared: Shared,
    pub office: usize,
    pub view: Arc<View>,
}
