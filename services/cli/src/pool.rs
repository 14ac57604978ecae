//! `sandfleet pool`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Subcommand;
use hyper::Method;
use sandfleet_events::{
    ApiError, ErrorCode, Group, GroupId, Plan, PlannedMachine, Pool, PoolId, PoolSettings, TemplateKey,
    WarmPool, excerpt,
};
use sandfleet_server::read_settings;
use serde_json::{Map, Value};

use crate::arguments::Global;
use crate::client::{Call, Client, is_passing};
use crate::everywhere::{self, in_each_region, show_results};
use crate::output::{self, Shown, or_empty, relative};

const POLL_PAUSE: Duration = Duration::from_millis(500);
/// A minute of failures in a row.
const MAX_FAILED_POLLS: u32 = 120;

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

fn path(pool: &PoolId) -> String {
    format!("pools/{pool}")
}

fn plan_of(pool: &PoolId) -> Call {
    Call::get(format_args!("pools/{pool}/plan"))
}

/// With no fields if there is no such pool.
async fn read(client: &Client, pool: &PoolId) -> anyhow::Result<Map<String, Value>> {
    match client.call(&Call::get(path(pool))).await {
        Err(error)
            if error.downcast_ref::<ApiError>().is_some_and(|error| error.code == ErrorCode::NotFound) =>
        {
            output::note(format_args!("pool {pool}{} is new", client.region_clause()));
            Ok(Map::new())
        }
        read => read,
    }
}

async fn apply_file(global: &Global, client: &Client, file: &Path, is_dry_run: bool) -> anyhow::Result<()> {
    let pools = read_settings(Some(file))?.pools;
    ensure!(!pools.is_empty(), "{} has no [pools.NAME]: add one", file.display());
    let change = async |client: &Client| apply_pools(client, &pools, is_dry_run).await;
    if global.is_everywhere() {
        return show_results(global, &in_each_region(global, change).await?);
    }
    let applied = change(client).await?;
    Ok(if global.json || is_dry_run {
        applied.iter().try_for_each(output::json)
    } else {
        output::rows(&applied)
    }?)
}

async fn apply_pools(
    client: &Client,
    pools: &BTreeMap<PoolId, Arc<PoolSettings>>,
    is_dry_run: bool,
) -> anyhow::Result<Vec<Pool>> {
    let mut applied = Vec::new();
    for (pool, settings) in pools {
        let wanted = serde_json::to_value(settings)?;
        for (key, before) in read(client, pool).await? {
            if let Some(after) = wanted.get(&key).filter(|&after| *after != before) {
                output::note(format_args!(
                    "pool {pool}{}: {key} changes from {before} to {after}",
                    client.region_clause()
                ));
            }
        }
        if !is_dry_run {
            let call = Call::new(Method::PUT, path(pool)).json(settings);
            applied.push(client.call(&call).await.with_context(|| format!("pool {pool}"))?);
        }
    }
    Ok(applied)
}

async fn set(client: &Client, pool: &PoolId, changes: &[String], cas: Option<u64>) -> anyhow::Result<Pool> {
    let mut fields = read(client, pool).await?;
    let cas = cas.or(fields.get("modify_index").and_then(Value::as_u64)).unwrap_or(0);
    changes.iter().try_for_each(|change| apply(&mut fields, change))?;
    client.call(&Call::new(Method::PUT, path(pool)).with("cas", [cas]).json(&fields)).await
}

/// A label's key may hold dots, so a key has at most four parts.
fn apply(mut fields: &mut Map<String, Value>, change: &str) -> anyhow::Result<()> {
    let (key, text) = change
        .split_once('=')
        .with_context(|| format!("{} has no value: write KEY=VALUE", excerpt(change)))?;
    let mut parts: Vec<_> = key.trim().splitn(4, '.').collect();
    let name = parts.pop().unwrap_or_default();
    for part in &parts {
        let inner = fields.entry(*part).or_insert_with(|| Map::new().into()).as_object_mut();
        fields = inner.with_context(|| format!("{} has no parts: set it as a whole", excerpt(part)))?;
    }
    let value = match (&parts[..], name, text) {
        ([], _, "") => {
            let defaults = serde_json::to_value(PoolSettings::default())?;
            defaults.get(name).cloned().unwrap_or_default()
        }
        (_, _, "") => {
            let removed = fields.remove(name);
            return removed.map(drop).with_context(|| format!("the pool has no {} to remove", excerpt(key)));
        }
        ([], "expanders", _) if !text.starts_with('[') => text.split(',').map(str::trim).collect(),
        ([.., "labels"], ..) => text.into(),
        _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
    };
    fields.insert(name.to_owned(), value);
    Ok(())
}

async fn wait_until_replaced(client: &Client, mut plan: Plan) -> anyhow::Result<Plan> {
    let old: std::collections::HashSet<_> = plan.machines.iter().map(|machine| machine.id.clone()).collect();
    let (spinner, mut failures) = (output::progress("rolling", None), 0);
    while let left @ 1.. = plan.machines.iter().filter(|machine| old.contains(&machine.id)).count() {
        let warning =
            or_empty(plan.warnings.first().map(|warning| format!("; {}", output::escaped(warning, &[]))));
        spinner.set_message(format!("{left} of {} old machines are left{warning}", old.len()));
        tokio::time::sleep(POLL_PAUSE).await;
        match client.call(&plan_of(&plan.pool)).await {
            Ok(next) => (plan, failures) = (next, 0),
            Err(error) if is_passing(&error) && failures < MAX_FAILED_POLLS => failures += 1,
            Err(error) => bail!("{error:#}. The roll goes on: see `sandfleet pool plan {}`", plan.pool),
        }
    }
    spinner.finish_and_clear();
    Ok(plan)
}

fn show_pool(global: &Global, pool: &Pool) -> std::io::Result<()> {
    output::with_rows(global, pool, &Vec::from_iter(pool.settings.groups.clone()))
}

fn show_plan(global: &Global, plan: &Plan) -> std::io::Result<()> {
    output::with_rows(global, plan, &plan.machines)
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

impl Shown for Pool {
    const COLUMNS: &[&str] = &["id", "min_machines", "max_machines", "spare_machines", "expanders", "groups"];

    fn row(&self) -> Vec<String> {
        let settings = &self.settings;
        vec![
            self.id.to_string(),
            settings.min_machines.to_string(),
            settings.max_machines.to_string(),
            settings.spare_machines.to_string(),
            joined(&settings.expanders),
            if settings.groups.is_empty() {
                "none, so it is not scaled".to_owned()
            } else {
                joined(settings.groups.keys())
            },
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let (settings, time) = (&self.settings, |duration| humantime::format_duration(duration).to_string());
        let more = [
            ("max_ttl", or_empty(settings.max_ttl.map(time))),
            ("max_sandboxes_per_machine", or_empty(settings.max_sandboxes_per_machine)),
            ("max_memory_percent", settings.max_memory_percent.to_string()),
            ("plan_interval", time(settings.plan_interval)),
            ("empty_grace", time(settings.empty_grace)),
            ("drain_grace", time(settings.drain_grace)),
            ("boot_timeout", time(settings.boot_timeout)),
            ("max_machine_age", or_empty(settings.max_machine_age.map(time))),
            ("headroom_window", time(settings.headroom_window)),
            ("budget_percent", settings.budget_percent.to_string()),
            ("modify_index", self.modify_index.to_string()),
        ];
        Self::COLUMNS.iter().copied().zip(self.row()).chain(more).collect()
    }
}

impl Shown for (GroupId, Group) {
    const COLUMNS: &[&str] = &[
        "group",
        "cpu_millis",
        "memory_mib",
        "slots",
        "max_machines",
        "price_per_hour",
        "priority",
        "labels",
    ];

    fn row(&self) -> Vec<String> {
        let (name, group) = self;
        vec![
            name.to_string(),
            group.cpu_millis.to_string(),
            group.memory_mib.to_string(),
            group.slots.to_string(),
            or_empty(group.max_machines),
            or_empty(group.price_per_hour),
            group.priority.to_string(),
            group.labels.to_string(),
        ]
    }
}

impl Shown for Plan {
    const COLUMNS: &[&str] =
        &["pool", "desired", "waiting claims", "headroom", "inventory", "to create", "to delete"];

    fn row(&self) -> Vec<String> {
        let count = |count: usize| or_empty((count > 0).then_some(count));
        vec![
            self.pool.to_string(),
            format!("{}: {}", self.desired, self.reason),
            count(self.waiting as usize),
            or_empty((self.headroom.slots > 0).then_some(self.headroom)),
            self.inventory_at.map_or("never reported".to_owned(), relative),
            count(self.create.len()),
            count(self.delete.len()),
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let warnings = self.warnings.iter().map(|warning| ("warning", warning.clone()));
        let warm = self.warm.iter().map(|WarmPool { template, tenant, wanted, placed, ready, .. }| {
            let key = TemplateKey { name: template.clone(), tenant: tenant.clone() };
            ("warm", format!("{key}: {wanted} wanted, {placed} placed, {ready} ready"))
        });
        Self::COLUMNS.iter().copied().zip(self.row()).chain(warm).chain(warnings).collect()
    }
}

impl Shown for PlannedMachine {
    const COLUMNS: &[&str] = &["machine", "group", "standing", "sandboxes", "reason"];

    fn row(&self) -> Vec<String> {
        let Self { id, group, standing, sandboxes, reason } = self;
        vec![id.to_string(), group.to_string(), standing.to_string(), sandboxes.to_string(), reason.clone()]
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_reaches_into_groups_and_an_empty_value_removes_or_resets() {
        let before = json!({"min_machines": 7, "max_ttl": "1h", "groups": {"old": {}}});
        let mut fields = before.as_object().unwrap().clone();
        let changes = "min_machines= max_ttl= empty_grace=5s expanders=price,random groups.old= \
                       groups.new.slots=4 groups.new.labels.a.b/c=1";
        changes.split_whitespace().for_each(|change| apply(&mut fields, change).unwrap());
        let expected = json!({"min_machines": 1, "max_ttl": null, "empty_grace": "5s", "expanders": ["price", "random"],
                              "groups": {"new": {"slots": 4, "labels": {"a.b/c": "1"}}}});
        assert_eq!(Value::from(fields.clone()), expected);
        assert!(
            ["slots", "groups.gone=", "min_machines.x=1"]
                .iter()
                .all(|change| apply(&mut fields, change).is_err())
        );
    }
}
