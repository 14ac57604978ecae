//! What the reference reads from the JSON schemas of an OpenAPI document.

use serde_json::Value;

use super::markdown::code_list;

/// The fields of a JSON object. Any other value has none.
pub fn fields(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    object.as_object().into_iter().flatten().map(|(name, field)| (name.as_str(), field))
}

/// The items of a JSON array. Any other value has none.
pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// utoipa writes an optional named type as "that type, or null".
pub fn without_null(schema: &Value) -> &Value {
    let kinds: Vec<_> = items(&schema["oneOf"]).filter(|kind| kind["type"] != "null").collect();
    if let [only] = kinds[..] { only } else { schema }
}

pub fn referenced_name(schema: &Value) -> Option<&str> {
    without_null(schema)["$ref"].as_str()?.rsplit('/').next()
}

/// The schema itself, or the one of `named` that it refers to.
pub fn resolve<'a>(schema: &'a Value, named: &'a Value) -> &'a Value {
    referenced_name(schema).map_or(without_null(schema), |name| &named[name])
}

/// A field's own doc comment, or else that of its type.
pub fn description<'a>(field: &'a Value, named: &'a Value) -> &'a str {
    let candidates = [field, without_null(field), resolve(field, named)];
    candidates.into_iter().find_map(|schema| schema["description"].as_str()).unwrap_or_default()
}

pub fn is_required(object: &Value, field: &str) -> bool {
    items(&object["required"]).any(|name| name == field)
}

/// The words or numbers that a schema allows, as a sentence. It is empty if only the type bounds them.
pub fn allowed_values(schema: &Value, named: &Value) -> String {
    let schema = resolve(schema, named);
    let words = |schema: &Value| code_list(items(&schema["enum"]).map(text));
    let item = resolve(&schema["items"], named);
    let maximum = schema["maximum"].as_f64().filter(|&maximum| maximum < f64::from(u32::MAX));
    match maximum {
        Some(maximum) => format!("From {} to {maximum}", schema["minimum"].as_f64().unwrap_or_default()),
        None if schema["enum"].is_array() => format!("One of {}", words(schema)),
        None if item["enum"].is_array() => format!("Any of {}", words(item)),
        None => schema["maxItems"].as_u64().map(|most| format!("At most {most} items")).unwrap_or_default(),
    }
}
