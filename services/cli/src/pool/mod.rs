//! `sandfleet pool`

mod settings;
mod show;

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::Subcommand;
use hyper::Method;
use sandfleet_events::{Plan, Pool, PoolId};

use crate::arguments::Global;
use crate::client::{Call, Client};
use crate::everywhere::{self, in_each_region, show_results};
use crate::output::{self, or_empty};
use settings::{apply_file, path, set};
use show::{show_plan, show_pool};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum PoolCommand {
    /// List pools
    #[command(visible_alias = "ls")]
    List,
    /// Show a pool's settings and groups
    Get {
        #[arg(default_value_t)]
        pool: PoolId,
    },
    /// Change some of a pool's settings, and create it if it is new
    #[command(after_help = "Example: sandfleet pool set default max_machines=5 expanders=price,random \
                            groups.small.cpu_millis=2000 groups.small.memory_mib=4096")]
    Set {
        pool: PoolId,
        /// A key is as in the settings file. With no value, the setting, group or label is removed
        #[arg(required = true, value_name = "KEY=VALUE")]
        changes: Vec<String>,
        /// Act only if this is the pool's modify_index
        #[arg(long, value_name = "INDEX")]
        cas: Option<u64>,
    },
    /// Give each pool in a settings file exactly the settings that it has there. What it omits is reset
    Apply {
        file: PathBuf,
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Show how many machines a pool should have, and why
    Plan {
        #[arg(default_value_t)]
        pool: PoolId,
    },
    /// Replace every machine of a pool, and end no sandbox
    Roll {
        pool: PoolId,
        /// Return only once the last of them is gone
        #[arg(long)]
        wait: bool,
    },
}

pub async fn run(global: &Global, command: PoolCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    match command {
        PoolCommand::List => everywhere::list::<Pool>(global, &client, Call::get("pools")).await?,
        PoolCommand::Get { pool } => show_pool(global, &client.call(&Call::get(path(&pool))).await?)?,
        PoolCommand::Set { pool, changes, cas } if global.is_everywhere() => {
            ensure!(cas.is_none(), "--cas: each region has a modify_index of its own: name one region");
            let change = async |client: &Client| set(client, &pool, &changes, None).await;
            show_results(global, &in_each_region(global, change).await?)?;
        }
        PoolCommand::Set { pool, changes, cas } => {
            show_pool(global, &set(&client, &pool, &changes, cas).await?)?
        }
        PoolCommand::Apply { file, dry_run } => apply_file(global, &client, &file, dry_run).await?,
        PoolCommand::Plan { pool } => show_plan(global, &client.call(&plan_of(&pool)).await?)?,
        PoolCommand::Roll { pool, wait } => {
            let before = client.call(&plan_of(&pool)).await?;
            let plan = client.call(&Call::new(Method::POST, format_args!("pools/{pool}/roll"))).await?;
            show_plan(global, &if wait { wait_until_replaced(&client, before).await? } else { plan })?;
        }
    }
    Ok(())
}

fn plan_of(pool: &PoolId) -> Call {
    Call::get(format_args!("pools/{pool}/plan"))
}

async fn wait_until_replaced(client: &Client, mut plan: Plan) -> anyhow::Result<Plan> {
    let old: HashSet<_> = plan.machines.iter().map(|machine| machine.id.clone()).collect();
    let spinner = output::progress("rolling", None);
    while let left @ 1.. = plan.machines.iter().filter(|machine| old.contains(&machine.id)).count() {
        let warning =
            or_empty(plan.warnings.first().map(|warning| format!("; {}", output::escaped(warning, &[]))));
        spinner.set_message(format!("{left} of {} old machines are left{warning}", old.len()));
        let next = client.poll(&plan_of(&plan.pool), POLL_INTERVAL).await;
        plan = next.map_err(|error| {
            anyhow!("{error:#}. The roll goes on: see `sandfleet pool plan {}`", plan.pool)
        })?;
    }
    spinner.finish_and_clear();
    Ok(plan)
}
