//! The page of the feed's events, from the doc comments of their enums.

use sandfleet_events::Event;
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::markdown::{code_list, sentences, table};
use super::schema::{description, fields, items, resolve};

const INTRODUCTION: &str = "# Events\n\n\
    Every event of [the feed](../api.md#follow-events) has `index`, `at` and `type`, and the fields below. \
    The feed leaves out the fields `digest` and `data`, which only [an export](../audit.md) has.\n\n";

#[derive(OpenApi)]
#[openapi(components(schemas(Event)))]
struct Events;

pub fn page() -> String {
    let named = &json!(Events::openapi())["components"]["schemas"];
    let mut page = INTRODUCTION.to_owned();
    for subject in ["Sandbox", "Worker", "Pool", "Operator", "Region"] {
        page += &format!("## {subject} events\n\n");
        let shared = fields(&named[format!("{subject}Event")]["properties"]).map(|(name, _)| name);
        let shared = code_list(shared.filter(|name| *name != "change"));
        if !shared.is_empty() {
            page += &format!("Each may also have {shared}.\n\n");
        }
        let prefix = if matches!(subject, "Operator" | "Region") { "" } else { subject };
        let variants = items(&named[format!("{subject}Change")]["oneOf"]);
        let rows: Vec<_> = variants.map(|variant| row(prefix, variant, named)).collect();
        assert!(!rows.is_empty(), "the schema of events has no {subject}Change");
        page += &table(["Type", "Fields", "Meaning"], &rows);
    }
    page
}

/// A variant's schema is an object whose one field has the variant's name.
fn row(prefix: &str, variant: &Value, named: &Value) -> [String; 3] {
    let (name, content) = fields(&variant["properties"]).next().unwrap();
    let names = fields(&resolve(content, named)["properties"]).map(|(name, _)| name);
    let meaning = variant["description"].as_str().unwrap_or_else(|| description(content, named));
    [format!("`{prefix}{name}`"), code_list(names), sentences([meaning])]
}
