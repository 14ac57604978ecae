//! `sandfleet template`

use clap::Subcommand;

use crate::arguments::Global;

#[derive(Subcommand)]
pub enum TemplateCommand {}

pub async fn run(_: &Global, command: TemplateCommand) -> anyhow::Result<()> {
    match command {}
}
