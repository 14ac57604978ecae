//! Reads the fields of an object that can be honoured, and refuses every other by its path.

use std::cell::RefCell;
use std::fmt::Display;

use serde_json::{Map, Value};

use crate::kind::Kind;
use crate::status::Status;

const MAX_FAULTS: usize = 32;
const MAX_NAME_CHARS: usize = 100;

#[derive(Default)]
pub struct Faults(RefCell<Vec<(String, String)>>);

impl Faults {
    pub fn add(&self, path: impl Into<String>, why: impl Display) {
        let mut faults = self.0.borrow_mut();
        if faults.len() < MAX_FAULTS {
            faults.push((path.into(), why.to_string()));
        }
    }

    pub fn check(self, kind: Kind, name: &str) -> Result<(), Status> {
        let faults = self.0.into_inner();
        if faults.is_empty() { Ok(()) } else { Err(Status::invalid_fields(kind, name, &faults)) }
    }
}

/// A field that nobody has asked for by the time this is dropped is refused, so none can be ignored by mistake.
/// No refusal quotes a value, which may be a secret.
pub struct Fields<'a> {
    pub path: String,
    fields: Option<&'a Map<String, Value>>,
    asked: RefCell<Vec<&'static str>>,
    faults: &'a Faults,
}

/// Clients write these for what is not set.
fn is_unset(value: &Value) -> bool {
    value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

impl<'a> Fields<'a> {
    pub fn new(path: String, value: &'a Value, faults: &'a Faults) -> Self {
        if !value.is_object() && !value.is_null() {
            faults.add(path.clone(), "must be an object");
        }
        Self { path, fields: value.as_object(), asked: RefCell::default(), faults }
    }

    pub fn refuse(&self, name: &str, why: impl Display) {
        self.faults.add(format!("{}.{name}", self.path), why);
    }

    pub fn value(&self, name: &'static str) -> Option<&'a Value> {
        self.asked.borrow_mut().push(name);
        self.fields?.get(name).filter(|value| !value.is_null())
    }

    fn read<T>(
        &self,
        name: &'static str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Option<T> {
        let read = read(self.value(name)?);
        if read.is_none() {
            self.refuse(name, format_args!("must be {expected}"));
        }
        read
    }

    /// An empty text counts as none.
    pub fn text(&self, name: &'static str) -> Option<&'a str> {
        self.read(name, "a string", Value::as_str).filter(|text| !text.is_empty())
    }

    pub fn required_text(&self, name: &'static str) -> &'a str {
        let text = self.text(name);
        if text.is_none() {
            self.refuse(name, "is required");
        }
        text.unwrap_or_default()
    }

    pub fn flag(&self, name: &'static str) -> Option<bool> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn number(&self, name: &'static str, most: u32) -> Option<u32> {
        let read = |value: &Value| u32::try_from(value.as_u64()?).ok().filter(|&number| number <= most);
        self.read(name, &format!("a whole number from 0 to {most}"), read)
    }

    pub fn texts(&self, name: &'static str) -> Vec<&'a str> {
        let read = |value: &'a Value| value.as_array()?.iter().map(Value::as_str).collect::<Option<Vec<_>>>();
        self.read(name, "a list of strings", read).unwrap_or_default()
    }

    pub fn pairs(&self, name: &'static str) -> Vec<(&'a str, &'a str)> {
        let read = |value: &'a Value| {
            value
                .as_object()?
                .iter()
                .map(|(key, value)| Some((key.as_str(), value.as_str()?)))
                .collect::<Option<Vec<_>>>()
        };
        self.read(name, "a map of strings", read).unwrap_or_default()
    }

    pub fn object(&self, name: &'static str) -> Self {
        Self::new(format!("{}.{name}", self.path), self.value(name).unwrap_or(&Value::Null), self.faults)
    }

    pub fn objects(&self, name: &'static str) -> Vec<Self> {
        let items = self.read(name, "a list", Value::as_array).into_iter().flatten();
        let read = |(index, item)| Self::new(format!("{}.{name}[{index}]", self.path), item, self.faults);
        items.enumerate().map(read).collect()
    }

    pub fn is_present(&self) -> bool {
        self.fields.is_some()
    }

    /// For a field that holds only with this value, or if it is left out.
    pub fn only(&self, name: &'static str, holds: impl Into<Value>, why: &str) {
        let holds = holds.into();
        if self.value(name).is_some_and(|value| *value != holds) {
            self.refuse(name, format_args!("{why}: set it to {holds}, or leave it out"));
        }
    }

    /// For a field that never holds, where there is more to say than that.
    pub fn never(&self, name: &'static str, why: &str) {
        if self.value(name).is_some_and(|value| !is_unset(value)) {
            self.refuse(name, why);
        }
    }

    /// For fields that are read elsewhere, or that hold whatever they say.
    pub fn accept(&self, names: &[&'static str]) {
        self.asked.borrow_mut().extend(names);
    }

    /// For an object that has been refused as a whole.
    pub fn abandon(mut self) {
        self.fields = None;
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        let asked = self.asked.take();
        for (name, value) in self.fields.into_iter().flatten() {
            if !asked.contains(&name.as_str()) && !is_unset(value) {
                let name: String = name.chars().take(MAX_NAME_CHARS).flat_map(char::escape_debug).collect();
                self.refuse(&name, "is not supported by sandfleet: leave it out");
            }
        }
    }
}

/// The path of the first field in which the two differ.
pub fn first_difference(path: &str, before: &Value, after: &Value) -> Option<String> {
    match (before, after) {
        _ if before == after || is_unset(before) && is_unset(after) => None,
        (Value::Object(one), Value::Object(other)) => one.keys().chain(other.keys()).find_map(|name| {
            let shown: String = name.chars().take(MAX_NAME_CHARS).flat_map(char::escape_debug).collect();
            first_difference(&format!("{path}.{shown}"), &before[name], &after[name])
        }),
        (Value::Array(one), Value::Array(other)) if one.len() == other.len() => (0..one.len())
            .find_map(|index| first_difference(&format!("{path}[{index}]"), &one[index], &other[index])),
        _ => Some(path.to_owned()),
    }
}
