//! The whole system, as users meet it: the `sandfleet` binary, a real nats-server and real sandboxes.

#![allow(clippy::unwrap_used)]

mod agent;
mod bus;
mod cli;
mod durability;
mod executor;
mod expander;
mod feed;
mod harness;
mod http;
mod isolation;
mod pools;
mod simulate;
