//! The whole system, as users meet it: the `sandfleet` binary, a real nats-server and real sandboxes.

#![allow(clippy::unwrap_used)]

mod access;
mod admission;
mod agent;
mod archive;
mod audit;
mod autopilot;
mod backups;
mod blobs;
mod bus;
mod checkpoints;
mod cli;
mod clocks;
mod commands;
#[path = "../compat/mod.rs"]
mod compat;
mod consumers;
mod dashboard;
mod data_plane;
mod docs;
mod downgrades;
mod drivers;
mod durability;
mod e2b;
mod executor;
mod expander;
mod failover;
mod feed;
mod guest;
mod harness;
mod history;
mod http;
mod init;
mod isolation;
mod monitoring;
mod nats_disks;
mod nats_upgrade;
mod network;
mod outages;
mod pools;
mod regions;
mod rights;
mod secrets;
mod simulate;
mod snapshots;
mod store;
mod templates;
mod three_nodes;
mod tokens;
mod tracing;
mod upgrade;
mod warm;
