//! Where what utoipa derives is not what the server does. `make check-api` compares the two.

use std::time::Duration;

use serde_json::{Map, Value, json};

/// What a reply adds to each of these. A request may have it too, so that a reply can be sent back.
const IGNORED_FIELDS: [(&str, &[&str]); 6] = [
    ("AutopilotSettings", &["create_index", "modify_index"]),
    ("SchedulerSettings", &["create_index", "modify_index"]),
    ("TenantLimits", &["create_index", "modify_index"]),
    ("PoolSettings", &["id", "create_index", "modify_index"]),
    ("NewWorker", &["status"]),
    ("WorkerUpdate", &["status"]),
];

pub(super) fn correct(document: &mut Value) {
    let derived = document.clone();
    visit(document, &|object| {
        flatten(object, &derived);
        widen_unsigned(object);
        spell_default_duration(object);
        allow_empty_body(object, &derived);
    });
    let schemas = &mut document["components"]["schemas"];
    for (name, fields) in IGNORED_FIELDS {
        for field in fields {
            schemas[name]["properties"][field] = json!({"description": "Ignored."});
        }
    }
    schemas["Labels"]["propertyNames"]["pattern"] = r"^[^=\x00-\x1f\x7f-\x9f]{1,128}$".into();
    schemas["Env"]["propertyNames"]["pattern"] = r"^[^=\x00]+$".into();
    for name in ["NewBuild", "NewTags"] {
        schemas[name]["properties"]["tags"]["items"]["pattern"] = "^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$".into();
    }
    schemas["EgressHeader"]["additionalProperties"] = false.into();
    // A reply may gain settings, and a request is told of an unknown one.
    let mut settings = schemas["TemplateSettings"].clone();
    settings["additionalProperties"] = false.into();
    schemas["TemplateChanges"]["properties"]["settings"] = settings;
}

fn visit(value: &mut Value, change: &impl Fn(&mut Map<String, Value>)) {
    match value {
        Value::Object(object) => {
            change(object);
            object.values_mut().for_each(|value| visit(value, change));
        }
        Value::Array(items) => items.iter_mut().for_each(|value| visit(value, change)),
        _ => {}
    }
}

fn resolved<'a>(schema: &'a Value, document: &'a Value) -> &'a Value {
    schema["$ref"].as_str().and_then(|target| document.pointer(target.strip_prefix('#')?)).unwrap_or(schema)
}

/// `serde(flatten)` is derived as `allOf`, which nothing satisfies if one part forbids the fields of the others.
fn flatten(schema: &mut Map<String, Value>, document: &Value) {
    let Some(Value::Array(parts)) = schema.shift_remove("allOf") else { return };
    let mut properties = Map::new();
    let mut required = Vec::new();
    for part in &parts {
        let mut part = resolved(part, document).as_object().cloned().unwrap_or_default();
        flatten(&mut part, document);
        properties.extend(part.get("properties").and_then(Value::as_object).cloned().unwrap_or_default());
        required.extend(part.get("required").and_then(Value::as_array).cloned().unwrap_or_default());
    }
    schema.insert("type".to_owned(), "object".into());
    schema.insert("required".to_owned(), required.into());
    schema.insert("properties".to_owned(), properties.into());
}

/// An unsigned number is derived as a signed one that is not negative, which leaves out half of its range.
fn widen_unsigned(schema: &mut Map<String, Value>) {
    let (format, most) = match schema.get("format").and_then(Value::as_str) {
        Some("int32") => ("uint32", u32::MAX.into()),
        Some("int64") => ("uint64", u64::MAX),
        _ => return,
    };
    if schema.contains_key("minimum") && !schema.contains_key("maximum") {
        schema.insert("format".to_owned(), format.into());
        schema.insert("maximum".to_owned(), most.into());
    }
}

fn spell_default_duration(schema: &mut Map<String, Value>) {
    if let Some(default) = schema.get_mut("default").filter(|default| default.get("nanos").is_some())
        && let Ok(duration) = serde_json::from_value::<Duration>(default.clone())
    {
        *default = humantime::format_duration(duration).to_string().into();
    }
}

/// An empty body counts as `{}`.
fn allow_empty_body(operation: &mut Map<String, Value>, document: &Value) {
    if let Some(body) = operation.get_mut("requestBody")
        && let Some(schema) = body.pointer("/content/application~1json/schema")
    {
        body["required"] = resolved(schema, document).get("required").is_some().into();
    }
}
