//! Server-side apply: which manager owns which fields. An object that was never applied has no such record, which
//! keeps a create small.

use axum::http::StatusCode;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::fields::{Fields, merge};
use super::object::to_bytes;
use crate::status::Status;

const APPLY: &str = "Apply";
const UPDATE: &str = "Update";
/// Past this, the oldest that did not apply is forgotten.
const MAX_MANAGERS: usize = 16;
const MAX_CONFLICTS_SHOWN: usize = 16;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Their fields pass to kubectl's first server-side apply with no conflict.
const CLIENT_SIDE_MANAGER: &str = "kubectl-client-side-apply";

/// One writer of objects that have this schema. Every object that it is given has a map as its `metadata`.
pub struct Manager<'a> {
    pub name: &'a str,
    pub schema: &'a Value,
}

#[derive(Clone)]
struct Entry {
    manager: String,
    operation: &'static str,
    time: Value,
    fields: Fields,
}

fn entries_of(object: &Value) -> Vec<Entry> {
    let entry = |entry: &Value| Entry {
        manager: entry["manager"].as_str().unwrap_or_default().to_owned(),
        operation: if entry["operation"] == APPLY { APPLY } else { UPDATE },
        time: entry["time"].clone(),
        fields: Fields::from_json(&entry["fieldsV1"]),
    };
    let all = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    all.filter(|entry| entry["fieldsV1"].as_object().is_some_and(|fields| !fields.is_empty()))
        .map(entry)
        .collect()
}

fn set_entries(object: &mut Value, mut entries: Vec<Entry>) -> Result<(), Status> {
    entries.retain(|entry| !entry.fields.is_empty());
    if entries.len() > MAX_MANAGERS
        && let Some(oldest) = entries.iter().position(|entry| entry.operation == UPDATE)
    {
        entries.remove(oldest);
    }
    if entries.len() > MAX_MANAGERS {
        return Err(Status::bad_request(format!(
            "an object may have {MAX_MANAGERS} managers: reuse a fieldManager"
        )));
    }
    let api_version = object["apiVersion"].clone();
    let entry = |Entry { manager, operation, time, fields }| {
        json!({"manager": manager, "operation": operation, "apiVersion": api_version, "time": time,
               "fieldsType": "FieldsV1", "fieldsV1": fields.to_json()})
    };
    object["metadata"]["managedFields"] = entries.into_iter().map(entry).collect();
    Ok(())
}

/// What a manager can own of an object.
fn ownable(object: &Value) -> Value {
    let pick = |from: &Value, keys: &[&str]| -> Map<String, Value> {
        keys.iter().filter_map(|key| Some(((*key).to_owned(), from.get(*key)?.clone()))).collect()
    };
    let mut part = pick(object, &["spec"]);
    let metadata = pick(&object["metadata"], &["labels", "annotations", "ownerReferences"]);
    part.extend((!metadata.is_empty()).then(|| ("metadata".to_owned(), metadata.into())));
    part.into()
}

fn now() -> Value {
    Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string().into()
}

impl Manager<'_> {
    /// `current` is null for a new object.
    pub fn apply(&self, current: &Value, applied: &Value, is_forced: bool) -> Result<Value, Status> {
        let mut entries = entries_of(current);
        let own = self.own_entry(&mut entries, APPLY);
        let fields = Fields::of(&ownable(applied), self.schema);
        let earlier = std::mem::replace(&mut entries[own].fields, fields);

        let mut wanted = current.clone();
        merge(&mut wanted, applied, self.schema);
        // Nobody owns a name, so it would go with the last label.
        let mut kept = Fields::of(&json!({"metadata": {"name": ""}}), self.schema);
        entries.iter().for_each(|entry| kept.add(&entry.fields));
        earlier.prune(&mut wanted, self.schema, &kept);

        let changed = Fields::changed(&ownable(current), &ownable(&wanted), self.schema);
        let mut conflicts = Vec::new();
        for (_, other) in entries.iter_mut().enumerate().filter(|(index, _)| *index != own) {
            if !is_forced && (self.name != "kubectl" || other.manager != CLIENT_SIDE_MANAGER) {
                let paths = other.fields.common(&changed).paths(MAX_CONFLICTS_SHOWN);
                conflicts.extend(paths.into_iter().map(|path| (other.manager.clone(), path)));
            }
            other.fields.remove(&changed);
        }
        if !conflicts.is_empty() {
            return Err(refusal(&conflicts));
        }
        if !changed.is_empty() || entries[own].fields != earlier {
            entries[own].time = now();
        }
        // So that a later `kubectl apply` without `--server-side` starts from this one.
        if self.name == "kubectl"
            && applied["metadata"]["annotations"].get(LAST_APPLIED).is_none()
            && let Some(last) =
                wanted["metadata"].get_mut("annotations").and_then(|all| all.get_mut(LAST_APPLIED))
        {
            *last = String::from_utf8_lossy(&to_bytes(applied)).into_owned().into();
        }
        set_entries(&mut wanted, entries)?;
        Ok(wanted)
    }

    /// Any other write takes over the fields that it changes. It may also rewrite the record, or clear it with `[{}]`.
    pub fn note_update(&self, current: &Value, wanted: &mut Value) -> Result<(), Status> {
        let is_given = wanted["metadata"]["managedFields"].get(0).is_some();
        let mut entries = entries_of(if is_given { &*wanted } else { current });
        if !entries.is_empty() {
            let present = ownable(wanted);
            let changed = Fields::changed(&ownable(current), &present, self.schema);
            entries.iter_mut().for_each(|entry| entry.fields.remove(&changed));
            let taken = changed.common(&Fields::of(&present, self.schema));
            if !taken.is_empty() {
                let own = self.own_entry(&mut entries, UPDATE);
                entries[own].fields.add(&taken);
                entries[own].time = now();
            }
        }
        set_entries(wanted, entries)
    }

    fn own_entry(&self, entries: &mut Vec<Entry>, operation: &'static str) -> usize {
        let found =
            entries.iter().position(|entry| entry.manager == self.name && entry.operation == operation);
        found.unwrap_or_else(|| {
            entries.push(Entry {
                manager: self.name.to_owned(),
                operation,
                time: now(),
                fields: Fields::default(),
            });
            entries.len() - 1
        })
    }
}

/// Each conflict is a manager and a path.
fn refusal(conflicts: &[(String, String)]) -> Status {
    let with = |manager: &str| format!("conflict with {manager:?}");
    let lines: Vec<_> =
        conflicts.iter().map(|(manager, path)| format!("{}: {path}", with(manager))).collect();
    let cause = |(manager, path): &(String, String)| json!({"reason": "FieldManagerConflict", "message": with(manager), "field": path});
    let plural = if conflicts.len() == 1 { "" } else { "s" };
    let message = format!("Apply failed with {} conflict{plural}: {}", conflicts.len(), lines.join("\n"));
    Status::new(StatusCode::CONFLICT, "Conflict", message)
        .with_details(json!({"causes": conflicts.iter().map(cause).collect::<Vec<_>>()}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply(name: &str, current: &Value, spec: Value) -> Result<Value, Status> {
        let list = json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]});
        let schema = json!({"properties": {"spec": {"properties": {"env": list}}}});
        Manager { name, schema: &schema }.apply(
            current,
            &json!({"metadata": {"name": "n"}, "spec": spec}),
            false,
        )
    }

    #[test]
    fn a_manager_drops_only_what_no_other_owns_and_cannot_change_anothers_field() {
        let env = json!([{"name": "a", "value": "1"}, {"name": "b", "value": "2"}]);
        let first = apply("one", &Value::Null, json!({"env": env, "args": [1], "deep": {"x": 1}})).unwrap();
        let shared =
            apply("two", &first, json!({"env": [{"name": "b", "more": true}], "args": [1]})).unwrap();
        assert_eq!(
            apply("two", &shared, json!({"env": [{"name": "b", "more": true}], "args": [1]})).unwrap(),
            shared
        );

        let refused = apply("two", &shared, json!({"env": [{"name": "a", "value": "9"}]})).unwrap_err();
        assert_eq!(
            refused.message,
            r#"Apply failed with 1 conflict: conflict with "one": .spec.env[name:a].value"#
        );

        let left = apply("one", &shared, json!({"other": 1})).unwrap();
        assert_eq!(left["spec"], json!({"env": [{"name": "b", "more": true}], "args": [1], "other": 1}));
    }
}
