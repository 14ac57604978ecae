//! The pages of HTTP routes and of their types, from the server's OpenAPI document.

use std::collections::BTreeMap;

use serde_json::Value;

use super::markdown::{paragraph, sentences, table};
use super::schema::{
    allowed_values, description, fields, is_required, items, referenced_name, text, without_null,
};

const ROUTES_INTRODUCTION: &str = "# HTTP routes\n\n\
    This page has what `GET /openapi.json` has. [The API](../api.md) gives the rules that all routes share. \
    Any route may refuse a request with an [ErrorBody](types.md#errorbody), \
    and every route that needs a token also takes [`?region`](../regions.md).\n\n";
const TYPES_INTRODUCTION: &str = "# HTTP types\n\n\
    These are the bodies that [the routes](routes.md) take and give. \
    A field may be absent or null unless it is marked as required.\n\n";

pub fn routes_page(openapi: &Value) -> String {
    let named = &openapi["components"]["schemas"];
    let mut by_tag = BTreeMap::<&str, String>::new();
    for (path, methods) in fields(&openapi["paths"]) {
        for (method, operation) in fields(methods) {
            let section = format!("### `{} {path}`\n\n{}", method.to_uppercase(), route(operation, named));
            by_tag.entry(text(&operation["tags"][0])).or_default().push_str(&section);
        }
    }
    let contents: Vec<_> = by_tag.keys().map(|tag| format!("[{tag}](#{tag})")).collect();
    let sections: Vec<_> = by_tag.iter().map(|(tag, routes)| format!("## {tag}\n\n{routes}")).collect();
    format!(
        "{ROUTES_INTRODUCTION}The routes are grouped as {}.\n\n{}",
        contents.join(", "),
        sections.concat()
    )
}

fn route(operation: &Value, named: &Value) -> String {
    let says_nothing = |parameter: &Value| parameter["in"] == "path" && parameter["description"].is_null();
    let parameters = items(&operation["parameters"])
        .filter(|parameter| parameter["name"] != "region" && !says_nothing(parameter));
    let mut inputs: Vec<_> = parameters.map(|parameter| parameter_row(parameter, named)).collect();
    if operation["requestBody"].is_object() {
        inputs.push(body_row("Body", &operation["requestBody"], named));
    }
    let answers = fields(&operation["responses"]).filter(|(status, _)| *status != "default");
    let answers: Vec<_> = answers.map(|(status, answer)| body_row(status, answer, named)).collect();
    paragraph(&sentences([text(&operation["summary"]), text(&operation["description"])]))
        + &table(["Takes", "Type", "Meaning"], &inputs)
        + &table(["Answers", "Type", "Meaning"], &answers)
}

fn parameter_row(parameter: &Value, named: &Value) -> [String; 3] {
    let name = text(&parameter["name"]);
    let name = match text(&parameter["in"]) {
        "query" => format!("`?{name}`"),
        "path" => format!("`{{{name}}}`"),
        _ => format!("Header `{name}`"),
    };
    let required = if parameter["required"] == true { "Required" } else { "" };
    let allowed = allowed_values(&parameter["schema"], named);
    let meaning = sentences([required, text(&parameter["description"]), &allowed]);
    [name, type_name(&parameter["schema"], named), meaning]
}

fn body_row(name: &str, body: &Value, named: &Value) -> [String; 3] {
    let types = fields(&body["content"]).map(|(media_type, content)| match media_type {
        "application/json" => type_name(&content["schema"], named),
        _ => format!("`{media_type}`"),
    });
    [name.to_owned(), types.collect::<Vec<_>>().join(", "), sentences([text(&body["description"])])]
}

fn type_name(schema: &Value, named: &Value) -> String {
    let schema = without_null(schema);
    // utoipa writes the argument of a generic type out in place.
    let same = || fields(named).find(|(_, known)| *known == schema && schema["properties"].is_object());
    if let Some(name) = referenced_name(schema).or_else(|| Some(same()?.0)) {
        return format!("[{name}](types.md#{})", name.to_lowercase());
    }
    match schema["type"].as_str().unwrap_or(text(&schema["type"][0])) {
        "array" => format!("list of {}", type_name(&schema["items"], named)),
        "string" if schema["format"] == "humantime" => "duration".to_owned(),
        "" => "any".to_owned(),
        kind => kind.to_owned(),
    }
}

pub fn types_page(openapi: &Value) -> String {
    let named = &openapi["components"]["schemas"];
    let mut page = TYPES_INTRODUCTION.to_owned();
    for (name, schema) in fields(named) {
        let pattern = schema["pattern"].as_str().map(|pattern| format!("Matches `{pattern}`"));
        let about =
            [text(&schema["description"]), &allowed_values(schema, named), &pattern.unwrap_or_default()];
        page += &format!("## {name}\n\n{}{}", paragraph(&sentences(about)), field_table(schema, named));
        for alternative in items(&schema["oneOf"]) {
            page += &format!("It may have these fields:\n\n{}", field_table(alternative, named));
        }
    }
    page
}

fn field_table(object: &Value, named: &Value) -> String {
    let rows = fields(&object["properties"]).map(|(name, field)| {
        let required = if is_required(object, name) { "Required" } else { "" };
        let meaning = sentences([required, description(field, named), &allowed_values(field, named)]);
        [format!("`{name}`"), type_name(field, named), meaning]
    });
    table(["Field", "Type", "Meaning"], &rows.collect::<Vec<_>>())
}
