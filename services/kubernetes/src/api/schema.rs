//! Checks an object against its OpenAPI schema, and takes out what that lacks.

use std::fmt;

use sandfleet_events::excerpt;
use serde_json::{Map, Value};

/// Of each sort. More would only make the answer long.
const MAX_FINDINGS: usize = 16;
const MAX_KEY_CHARACTERS: usize = 64;

#[derive(Default)]
pub struct Findings {
    /// The fields that were taken out.
    pub unknown: Vec<String>,
    /// What is of the wrong type, in words.
    pub mistyped: Vec<String>,
    pub missing: Vec<String>,
    /// Each with why.
    pub invalid: Vec<(String, String)>,
}

enum Path<'a> {
    Root,
    Field(&'a Path<'a>, &'a str),
    Item(&'a Path<'a>, usize),
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => Ok(()),
            Self::Item(parent, index) => write!(f, "{parent}[{index}]"),
            Self::Field(parent, key) => {
                let dot = if matches!(parent, Path::Root) { "" } else { "." };
                let key: String = key.chars().take(MAX_KEY_CHARACTERS).collect();
                write!(f, "{parent}{dot}{}", key.escape_default())
            }
        }
    }
}

fn note<T>(findings: &mut Vec<T>, finding: impl FnOnce() -> T) {
    if findings.len() < MAX_FINDINGS {
        findings.push(finding());
    }
}

/// Null if the schema does not describe that field.
pub fn schema_of_field<'a>(schema: &'a Value, key: &str) -> &'a Value {
    schema["properties"].get(key).unwrap_or_else(|| &schema["additionalProperties"])
}

pub fn check(object: &mut Value, schema: &Value) -> Findings {
    let mut findings = Findings::default();
    findings.visit(object, schema, &Path::Root);
    findings
}

impl Findings {
    fn visit(&mut self, value: &mut Value, schema: &Value, path: &Path<'_>) {
        let Some(expected) = schema["type"].as_str() else { return };
        let found = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_i64() && expected != "number" => "integer",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        if found != expected {
            return note(&mut self.mistyped, || format!("{path} must be of type {expected}, and is {found}"));
        }
        if let Some(allowed) = schema["enum"].as_array().filter(|allowed| !allowed.contains(value)) {
            let allowed: Vec<_> = allowed.iter().map(Value::to_string).collect();
            let given = excerpt(value.as_str().unwrap_or_default());
            let why = format!("Unsupported value: {given}: supported values: {}", allowed.join(", "));
            note(&mut self.invalid, || (path.to_string(), why));
        }
        match value {
            Value::Object(fields) => self.visit_fields(fields, schema, path),
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.visit(item, &schema["items"], &Path::Item(path, index));
                }
            }
            _ => {}
        }
    }

    fn visit_fields(&mut self, fields: &mut Map<String, Value>, schema: &Value, path: &Path<'_>) {
        fields.retain(|key, value| {
            let own = schema_of_field(schema, key);
            let path = Path::Field(path, key);
            if own.is_null() && schema["x-kubernetes-preserve-unknown-fields"] != true {
                note(&mut self.unknown, || path.to_string());
                return false;
            }
            // Go's clients write null for what is not set.
            let is_set = !value.is_null();
            if is_set {
                self.visit(value, own, &path);
            }
            is_set
        });
        let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        for key in required.filter(|key| !fields.contains_key(*key)) {
            note(&mut self.missing, || Path::Field(path, key).to_string());
        }
    }
}
