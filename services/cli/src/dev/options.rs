//! The options of `sandfleet dev`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use clap::Args;
use sandfleet_agent::{DriverKind, MAX_COUNT};
use sandfleet_events::RegionId;

use crate::arguments::word;
use crate::daemons::DEFAULT_LISTEN;

#[derive(Args)]
pub struct Options {
    /// Where the log, the secrets and dev.json are kept [default: ~/.local/state/sandfleet/dev]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// The address for HTTP. Port 0 picks a free one
    #[arg(long, default_value = DEFAULT_LISTEN, value_name = "ADDRESS")]
    pub listen: SocketAddr,
    /// The address for NATS. Port 0 picks a free one
    #[arg(long, default_value = "127.0.0.1:7422", value_name = "ADDRESS")]
    pub nats_listen: SocketAddr,
    /// The address for the Kubernetes API [default: a free port beside --listen]
    #[arg(long, value_name = "ADDRESS")]
    pub kubernetes_listen: Option<SocketAddr>,
    /// The server's settings, in TOML
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How many workers to start. Each real one offers the whole machine
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(..=MAX_COUNT as i64))]
    pub workers: u32,
    /// Let each worker hold only this many sandboxes, to see paused ones give up their room
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub slots: Option<u32>,
    /// What makes the sandboxes, by preference. runc, runsc and qemu keep memory through a pause or a move. qemu needs KVM, or SANDFLEET_QEMU_ACCEL=tcg. The simulated driver runs nothing [default: bubblewrap, and whichever of runc and runsc work here]
    #[arg(long, value_delimiter = ',', value_name = "DRIVER,…", value_parser = word::<DriverKind>())]
    pub driver: Vec<DriverKind>,
    /// Run these regions, each with its own NATS, server and workers, and a hub. Each listens 10 ports higher than the last
    #[arg(long, value_delimiter = ',', value_name = "REGION,…")]
    pub regions: Vec<RegionId>,
}

impl Options {
    pub(super) fn is_simulated(&self) -> bool {
        self.driver.contains(&DriverKind::Simulated)
    }
}

/// An address to connect to, for one that may stand for all interfaces.
pub(super) fn reachable(listen: SocketAddr) -> SocketAddr {
    match listen.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, listen.port()).into(),
        _ => listen,
    }
}
