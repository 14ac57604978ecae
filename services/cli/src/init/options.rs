//! The options of `sandfleet init`.

use std::path::PathBuf;

use clap::Args;

#[derive(Args)]
#[command(after_help = "With no --node, all of it runs on this machine, to rehearse on.\n\
                        Run it again on the same folder to add or replace hosts, or to renew certificates: the rest stays, and so do your edits.\n\
                        Example: sandfleet init --node 10.0.0.1@a --node 10.0.0.2@b --node 10.0.0.3@c")]
pub struct Options {
    /// Where to write
    #[arg(default_value = "sandfleet-cluster", value_name = "DIR")]
    pub(super) folder: PathBuf,
    /// A NATS node. Give one, or three or more. Its routes use the port 2,000 higher [default port: 4222]
    #[arg(long, value_name = "HOST[:PORT][@ZONE]", value_delimiter = ',')]
    pub(super) node: Vec<String>,
    /// A sandfleet server [default: one on each of the first two nodes, on port 7420]
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    pub(super) server: Vec<String>,
    /// Write the hub of several regions, which has NATS nodes alone. Regions connect 3,220 ports higher
    #[arg(long, conflicts_with_all = ["server", "hub"])]
    pub(super) as_hub: bool,
    /// Join this region to a hub: its folder, or the link.json in that. It needs --region
    #[arg(long, value_name = "PATH")]
    pub(super) hub: Option<PathBuf>,
}
