//! `sandfleet mcp`: a Model Context Protocol server on standard input and output.

mod command;
mod files;
mod sandboxes;
mod tools;

use anyhow::{Context, ensure};
use clap::Args;
use rmcp::ServiceExt;

use crate::arguments::Global;
use crate::claiming::ClaimOptions;
use tools::Tools;

#[derive(Args)]
#[command(
    after_help = "The options apply to each sandbox that the model creates. It may choose another template, size \
                        or ttl, and add variables, but it cannot change the network.\n\
                        Example: sandfleet mcp --template base --network outbound"
)]
pub struct Options {
    #[command(flatten)]
    claim: ClaimOptions,
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let defaults = options.claim.into_claim()?;
    ensure!(defaults.id.is_none(), "--id: the model creates many sandboxes: leave it out, or use --label");
    ensure!(defaults.regions.is_none(), "--regions: a session has one region: name it with --region");
    let tools = Tools { client: global.client()?, defaults, leases: sandboxes::Leases::default() };
    let session = tools.serve(rmcp::transport::stdio()).await;
    session.context("no session began: have an MCP client start this command")?.waiting().await?;
    Ok(())
}
