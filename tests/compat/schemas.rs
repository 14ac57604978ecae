//! The interface against its committed copies. `make schemas` writes them anew.

use std::collections::BTreeSet;

use sandfleet_events::agent::{EpochBump, Heartbeat, Orders, Reports};
use sandfleet_events::executor::{Decision, Inventory};
use sandfleet_events::{Event, Join};
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::{interface, read_json, write_json};
use crate::harness::{Cluster, repository};

#[derive(OpenApi)]
#[openapi(components(schemas(Heartbeat, EpochBump, Orders, Reports, Join, Decision, Inventory)))]
struct Messages;

#[derive(OpenApi)]
#[openapi(components(schemas(Event)))]
struct Events;

/// Prose is no promise.
fn without_prose(mut value: Value) -> Value {
    fn strip(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|name, field| {
                    !(field.is_string() && (name == "description" || name == "summary"))
                });
                fields.values_mut().for_each(strip);
            }
            Value::Array(items) => items.iter_mut().for_each(strip),
            _ => {}
        }
    }
    strip(&mut value);
    value
}

/// That of a parameter, of a variant with a tag, or else of its first field.
fn name_of(item: &Value) -> Option<&str> {
    let tagged = item["allOf"].as_array().and_then(|parts| parts.last()).unwrap_or(item);
    [&item["name"], &tagged["properties"]["kind"]["enum"][0], &item["required"][0]]
        .into_iter()
        .find_map(Value::as_str)
}

/// One line for each fact. An item of a list goes by its name, so that a new one moves no other.
fn facts(place: &str, value: &Value, lines: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            fields.iter().for_each(|(name, field)| facts(&format!("{place} {name}"), field, lines));
        }
        Value::Array(items) if !items.is_empty() => {
            for item in items {
                match name_of(item) {
                    Some(name) => facts(&format!("{place} [{name}]"), item, lines),
                    None => facts(place, item, lines),
                }
            }
        }
        _ => drop(lines.insert(format!("{place}: {value}"))),
    }
}

fn differences(copy: &Value, present: &Value) -> Vec<String> {
    let [before, after] = [copy, present].map(|value| {
        let mut lines = BTreeSet::new();
        facts("", &without_prose(value.clone()), &mut lines);
        lines
    });
    let sign = |line| if before.contains(line) { '-' } else { '+' };
    before.symmetric_difference(&after).map(|line| format!("{}{line}", sign(line))).collect()
}

fn compare(files: &[(&str, Value)]) {
    let mut report = String::new();
    for (name, present) in files {
        let path = repository().join(format!("tests/compat/schemas/{name}.json"));
        if std::env::var_os("UPDATE_SCHEMAS").is_some() {
            write_json(&path, present);
        }
        for line in differences(&read_json(path), present) {
            report += &format!("{name}.json {line}\n");
        }
    }
    assert!(
        report.is_empty(),
        "the interface has changed:\n{report}A line with - breaks programs, as does a new required field. \
         If docs/compatibility.md allows the change, run `make schemas`."
    );
}

#[test]
fn messages_events_and_config_keys_match_their_copies() {
    let schemas = |document| without_prose(json!(document)["components"]["schemas"].take());
    compare(&[
        ("messages", schemas(Messages::openapi())),
        ("events", schemas(Events::openapi())),
        ("config", interface::config_keys()),
        ("expander", interface::expander()),
    ]);
}

#[tokio::test]
async fn routes_subjects_and_commands_match_their_copies() {
    let cluster = Cluster::start("").await;
    let mut openapi = cluster.http.get("/openapi.json").await.1;
    openapi["info"]["version"] = "any".into();
    compare(&[
        ("openapi", openapi),
        ("bus", interface::bus(&cluster).await),
        ("cli", interface::commands(&cluster).await),
    ]);
}

#[test]
fn a_difference_names_its_place_and_neither_order_nor_prose_is_one() {
    let variant = |name: &str, kind: &str| json!({"required": [name], "type": kind, "description": kind});
    let copy = json!({"Event": {"oneOf": [variant("A", "object"), variant("B", "object")]}});
    let present = json!({"Event": {"oneOf": [variant("B", "string"), variant("A", "object")]}});
    assert_eq!(
        differences(&copy, &present),
        [r#"- Event oneOf [B] type: "object""#, r#"+ Event oneOf [B] type: "string""#]
    );
}
