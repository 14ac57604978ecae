//! Carries files, commands, logs and ports between clients and sandboxes. It needs a view and a way to the agents,
//! and knows nothing of who leads.
//!
//! A call passes `catch_up`, finds its sandbox in `lookup`, and reaches the `guest` through one of the `tunnels`.
//! `whereabouts` says whether a call must wait for a move or a resume, which the `waker` may ask for.
//! `budget` bounds the memory of all calls, and `pacer` the speed of those that move bytes in bulk.

mod agent_calls;
mod budget;
mod catch_up;
mod exchange;
mod exec;
mod guest;
mod lookup;
mod meter;
mod pacer;
mod plane;
mod ports;
mod streams;
mod tunnels;
mod unread;
mod volumes;
mod waker;
mod whereabouts;

pub(crate) use agent_calls::Reading;
pub(crate) use catch_up::ViewStatus;
pub(crate) use exchange::{exchange, for_next_hop};
pub(crate) use exec::Finished;
pub(crate) use guest::Guest;
pub(crate) use lookup::FROZEN;
pub(crate) use plane::DataPlane;
pub(crate) use streams::GuestStream;
pub(crate) use tunnels::{END_TIMEOUT, NO_ANSWER, unreachable_sandbox, why_it_broke};
pub(crate) use unread::until_closed;
pub(crate) use volumes::VolumeFiles;
pub(crate) use whereabouts::{destination_of, stays_paused};
