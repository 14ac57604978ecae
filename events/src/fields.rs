//! A struct as a map of its fields.

use serde::Serialize;
use serde_json::{Map, Value};

pub(crate) fn object(value: &impl Serialize) -> Map<String, Value> {
    match serde_json::to_value(value) {
        Ok(Value::Object(fields)) => fields,
        _ => unreachable!("a struct is written as an object"),
    }
}
