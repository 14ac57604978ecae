//! The page of config keys. Meanings are the doc comments of their structs, and defaults are what those structs read.

use sandfleet_events::{AutopilotSettings, TenantLimits};
use sandfleet_executor::{AwsSettings, Programs};
use sandfleet_model::Settings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::markdown::{paragraph, sentences, table};
use super::schema::{allowed_values, description, fields, is_required, resolve};

/// Stands for a name that the user chooses, such as a pool's.
const ANY: &str = "NAME";

pub fn page() -> String {
    let server = json!({
        "pools": {ANY: {"groups": {ANY: {"cpu_millis": 1, "memory_mib": 1}}}},
        "expander": {"grpc": {"url": "", "ca_file": ""}},
        "blobs": {"url": ""},
    });
    [
        "# Settings\n\nWrite a duration in quotes and with a unit, such as `\"90s\"` or `\"15m\"`.\n\n",
        "## Server\n\nThese go in the TOML file of `sandfleet server --config` or `sandfleet dev --config`.\n\n",
        &tables::<Settings>(server),
        "## Autopilot\n\nChange these with `sandfleet operator autopilot set KEY=VALUE`.\n\n",
        &tables::<AutopilotSettings>(json!({})),
        "## Tenants\n\nChange these with `sandfleet tenant set NAME KEY=VALUE`, where `none` removes a limit.\n\n",
        &tables::<TenantLimits>(json!({})),
        "## Executor\n\nThese go in the TOML file of `sandfleet executor --provider command --config`.\n\n",
        &tables::<Programs>(json!({"create": [], "delete": [], "list": []})),
        "## AWS\n\nThese go in the TOML file of `sandfleet executor --provider aws --config`.\n\n",
        &tables::<AwsSettings>(
            json!({"fleet": "", "launch_template": "", "groups": {ANY: {"instance_type": ""}}}),
        ),
    ]
    .concat()
}

/// `least` has every table of `T`, with only its required keys, so reading it fills in all the defaults.
fn tables<T: ToSchema + Serialize + DeserializeOwned>(least: Value) -> String {
    let mut named = Vec::new();
    T::schemas(&mut named);
    let named: Value = named.into_iter().map(|(name, schema)| (name, json!(schema))).collect();
    let defaults = json!(serde_json::from_value::<T>(least).unwrap());
    table_and_subtables("", &json!(T::schema()), &defaults, &named)
}

fn table_and_subtables(prefix: &str, schema: &Value, defaults: &Value, named: &Value) -> String {
    assert_eq!(
        fields(defaults).count(),
        fields(&schema["properties"]).count(),
        "the defaults of `{prefix}` lack keys: add that table to `page`, and serialize all of its keys"
    );
    let mut rows = Vec::new();
    let mut subtables = String::new();
    for (name, default) in fields(defaults) {
        let key = format!("{prefix}{name}");
        let field = &schema["properties"][name];
        let about = description(field, named);
        assert!(!about.is_empty(), "the config key {key} needs a doc comment");

        let mut add_subtable = |key: &str, schema: &Value, defaults: &Value| {
            subtables += &format!("### `[{key}]`\n\n{}", paragraph(&sentences([about])));
            subtables += &table_and_subtables(&format!("{key}."), schema, defaults, named);
        };
        let inner = resolve(field, named);
        let entry = resolve(&inner["additionalProperties"], named);
        if inner["properties"].is_object() {
            add_subtable(&key, inner, default);
        } else if entry["properties"].is_object() {
            add_subtable(&format!("{key}.{ANY}"), entry, &default[ANY]);
        } else {
            let default = if is_required(schema, name) { "required".to_owned() } else { spelled(default) };
            rows.push([format!("`{key}`"), default, sentences([about, &allowed_values(field, named)])]);
        }
    }
    table(["Key", "Default", "Meaning"], &rows) + &subtables
}

fn spelled(default: &Value) -> String {
    match default {
        Value::Null => "none".to_owned(),
        Value::Object(entries) if entries.is_empty() => "none".to_owned(),
        value => format!("`{value}`"),
    }
}
