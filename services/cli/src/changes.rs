//! Settings that are read as a whole, and changed by `KEY=VALUE`.

use anyhow::Context;
use clap::Args;
use hyper::Method;
use sandfleet_events::{RegionResults, excerpt};
use serde_json::{Map, Value};

use crate::arguments::Global;
use crate::client::{Call, Client};
use crate::everywhere::show_results;
use crate::output;

#[derive(Args)]
pub struct Changes {
    /// A key is as `get` shows it. A value of `none` removes a limit
    #[arg(required = true, value_name = "KEY=VALUE")]
    changes: Vec<String>,
    /// Act only if this is the present modify_index
    #[arg(long, value_name = "INDEX")]
    cas: Option<u64>,
}

impl Changes {
    pub async fn send(self, global: &Global, client: &Client, path: &str) -> anyhow::Result<()> {
        let mut fields = Value::Object(Map::new());
        for change in &self.changes {
            let (key, text) = key_and_value(change)?;
            let slot = key.trim().split('.').try_fold(&mut fields, |outer, name| {
                (outer.is_null() || outer.is_object()).then(|| &mut outer[name])
            });
            *slot.with_context(|| format!("{} is set twice", excerpt(key)))? = match (key.trim(), text.trim())
            {
                (_, "" | "none") => Value::Null,
                ("pools", text) if !text.starts_with('[') && text != "null" => {
                    text.split(',').map(str::trim).collect()
                }
                (_, text) => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
            };
        }
        show(global, client, Call::new(Method::PUT, path).with("cas", self.cas).json(&fields)).await
    }
}

pub fn key_and_value(change: &str) -> anyhow::Result<(&str, &str)> {
    change.split_once('=').with_context(|| format!("{} has no value: write KEY=VALUE", excerpt(change)))
}

/// Each key is shown as `set` takes it.
pub async fn show(global: &Global, client: &Client, call: Call) -> anyhow::Result<()> {
    if global.is_everywhere() {
        return show_side_by_side(global, &client.call(&call).await?);
    }
    let fields: Map<String, Value> = client.call(&call).await?;
    Ok(if global.json { output::json(&fields) } else { output::table(rows("", &fields)) }?)
}

/// A column for each region.
fn show_side_by_side(global: &Global, results: &RegionResults) -> anyhow::Result<()> {
    let answered =
        results.items.iter().filter_map(|item| Some((&item.region, item.result.as_ref()?.as_object()?)));
    let columns: Vec<_> = answered.map(|(region, fields)| (region, rows("", fields))).collect();
    let Some((_, first)) = columns.first().filter(|_| !global.json) else {
        return show_results(global, results);
    };
    let header =
        [String::new()].into_iter().chain(columns.iter().map(|(region, _)| region.to_string())).collect();
    let line = |row: &Vec<String>| {
        let value = |(_, own): &(_, Vec<Vec<String>>)| {
            own.iter().find(|own| own[0] == row[0]).map(|own| own[1].clone())
        };
        [row[0].clone()]
            .into_iter()
            .chain(columns.iter().map(|column| value(column).unwrap_or_default()))
            .collect()
    };
    output::table([header].into_iter().chain(first.iter().map(line)))?;
    output::line("")?;
    show_results(global, results)
}

pub fn rows(prefix: &str, fields: &Map<String, Value>) -> Vec<Vec<String>> {
    let row = |(name, value): (&String, &Value)| match value {
        Value::Object(inner) => rows(&format!("{prefix}{name}."), inner),
        Value::String(text) => vec![vec![format!("{prefix}{name}"), text.clone()]],
        Value::Null => vec![vec![format!("{prefix}{name}"), "none".to_owned()]],
        value => vec![vec![format!("{prefix}{name}"), value.to_string()]],
    };
    fields.iter().flat_map(row).collect()
}
