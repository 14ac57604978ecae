//! `sandfleet pool set` and `apply`

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use hyper::Method;
use sandfleet_events::{ErrorCode, Pool, PoolId, PoolSettings, excerpt};
use sandfleet_server::read_settings;
use serde_json::{Map, Value};

use crate::arguments::Global;
use crate::changes::key_and_value;
use crate::client::{Call, Client, has_code};
use crate::everywhere::{in_each_region, show_results};
use crate::output;

pub fn path(pool: &PoolId) -> String {
    format!("pools/{pool}")
}

/// With no fields if there is no such pool.
async fn read(client: &Client, pool: &PoolId) -> anyhow::Result<Map<String, Value>> {
    match client.call(&Call::get(path(pool))).await {
        Err(error) if has_code(&error, ErrorCode::NotFound) => {
            output::note(format_args!("pool {pool}{} is new", client.region_clause()));
            Ok(Map::new())
        }
        read => read,
    }
}

pub async fn apply_file(
    global: &Global,
    client: &Client,
    file: &Path,
    is_dry_run: bool,
) -> anyhow::Result<()> {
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

pub async fn set(
    client: &Client,
    pool: &PoolId,
    changes: &[String],
    cas: Option<u64>,
) -> anyhow::Result<Pool> {
    let mut fields = read(client, pool).await?;
    let cas = cas.or(fields.get("modify_index").and_then(Value::as_u64)).unwrap_or(0);
    changes.iter().try_for_each(|change| apply(&mut fields, change))?;
    client.call(&Call::new(Method::PUT, path(pool)).with("cas", [cas]).json(&fields)).await
}

/// A label's key may hold dots, so a key has at most four parts.
fn apply(mut fields: &mut Map<String, Value>, change: &str) -> anyhow::Result<()> {
    let (key, text) = key_and_value(change)?;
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
