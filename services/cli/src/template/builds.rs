//! `sandfleet template builds`

use clap::Subcommand;
use indicatif::HumanBytes;
use sandfleet_events::{Build, BuildCache, BuildId, TemplateId};

use super::build::{check_is_ready, follow};
use crate::arguments::Global;
use crate::client::{Call, Client};
use crate::output::{self, Shown, or_empty, relative};

#[derive(Subcommand)]
pub enum BuildsCommand {
    /// List builds, newest first. This is the default
    #[command(visible_alias = "ls")]
    List {
        /// Only this template's
        name: Option<TemplateId>,
    },
    /// Show a build
    Get { id: BuildId },
    /// Print a build's log until the build ends. It fails if the build does
    Logs { id: BuildId },
    /// Cancel a build. The template stays as it was
    Cancel { id: BuildId },
    /// Show what the tenant's cache of steps and files holds
    Cache {
        /// Empty it
        #[arg(long)]
        clear: bool,
    },
}

pub async fn run(global: &Global, client: &Client, command: Option<BuildsCommand>) -> anyhow::Result<()> {
    match command.unwrap_or(BuildsCommand::List { name: None }) {
        BuildsCommand::List { name } => {
            output::list(global, &client.all::<Build>(&Call::get("builds").with("name", name)).await?)?;
        }
        BuildsCommand::Get { id } => {
            output::one(global, &client.call::<Build>(&Call::get(format!("builds/{id}"))).await?)?
        }
        BuildsCommand::Logs { id } => {
            check_is_ready(&follow(client, id, std::io::stdout(), global.json).await?)?
        }
        BuildsCommand::Cancel { id } => {
            output::one(
                global,
                &client.call::<Build>(&Call::delete(format!("builds/{id}")).repeatable()).await?,
            )?;
        }
        BuildsCommand::Cache { clear } => {
            let call =
                if clear { Call::delete("build-cache").repeatable() } else { Call::get("build-cache") };
            output::one(global, &client.call::<BuildCache>(&call).await?)?;
        }
    }
    Ok(())
}

impl Shown for Build {
    const COLUMNS: &[&str] =
        &["id", "name", "tags", "tenant", "state", "created", "ran", "cached", "failure"];

    fn row(&self) -> Vec<String> {
        let count = |steps: u32| or_empty(self.state.has_ended().then_some(steps));
        vec![
            self.id.to_string(),
            self.name.to_string(),
            self.tags.join(","),
            if self.shared { "(shared)".to_owned() } else { self.tenant.to_string() },
            self.state.to_string(),
            relative(self.created_at),
            count(self.totals.steps_run),
            count(self.totals.steps_cached),
            or_empty(self.failure.as_ref()),
        ]
    }
}

impl Shown for BuildCache {
    const COLUMNS: &[&str] = &["entries", "size"];

    fn row(&self) -> Vec<String> {
        vec![self.entries.to_string(), HumanBytes(self.bytes).to_string()]
    }
}
