//! Sends each webhook its backlog, which the fold fills. Only the leader does.
//!
//! The `dispatcher` gives each webhook a `courier`, and logs how far they have got. A courier decides what to send when,
//! and its `sender` makes one attempt: with a `payload`, a `signature`, and to an address that the `guard` permits.

mod courier;
mod dispatcher;
mod guard;
mod payload;
mod sender;
mod signature;

pub(crate) use dispatcher::dispatch;
pub(crate) use guard::check_url;
pub(crate) use payload::e2b_event;
pub(crate) use signature::{is_standard_secret, new_secret};
