//! The whole system, as users meet it: the `sandfleet` binary, a real nats-server and real sandboxes.

#![allow(clippy::unwrap_used)]

mod agent;
mod audit;
mod autopilot;
mod backups;
mod bus;
mod cli;
mod dashboard;
mod durability;
mod executor;
mod expander;
mod failover;
mod feed;
mod harness;
mod history;
mod http;
mod init;
mod isolation;
mod monitoring;
mod pools;
mod regions;
mod rights;
mod simulate;
mod snapshots;
mod tokens;
