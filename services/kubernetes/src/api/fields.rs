//! Sets of an object's fields, as `managedFields` has them, and the merging and pruning that a schema guides.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};

use super::schema::schema_of_field;

/// A child's key is `f:` and a field's name, or `k:` and the keys of a list's item.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fields {
    is_member: bool,
    children: BTreeMap<String, Fields>,
}

/// Each part with its schema.
type Parts<'a> = BTreeMap<String, (&'a Value, &'a Value)>;

fn key_fields(schema: &Value) -> impl Iterator<Item = &str> {
    schema["x-kubernetes-list-map-keys"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// `schema` is the list's.
fn key_of(item: &Value, schema: &Value) -> String {
    let keys: Map<_, _> = key_fields(schema).map(|field| (field.to_owned(), item[field].clone())).collect();
    format!("k:{}", Value::Object(keys))
}

/// None for a value that is owned and replaced only as a whole.
fn parts_of<'a>(value: &'a Value, schema: &'a Value) -> Option<Parts<'a>> {
    match value {
        Value::Object(fields) if schema["x-kubernetes-map-type"] != "atomic" => Some(
            fields
                .iter()
                .map(|(key, field)| (format!("f:{key}"), (field, schema_of_field(schema, key))))
                .collect(),
        ),
        Value::Array(items) if schema["x-kubernetes-list-type"] == "map" => {
            let parts: Parts<'a> =
                items.iter().map(|item| (key_of(item, schema), (item, &schema["items"]))).collect();
            (parts.len() == items.len()).then_some(parts)
        }
        _ => None,
    }
}

impl Fields {
    pub fn of(value: &Value, schema: &Value) -> Self {
        let parts = parts_of(value, schema).unwrap_or_default();
        let child = |(key, (part, schema))| {
            let mut fields = Self::of(part, schema);
            fields.is_member |= value.is_array();
            (key, fields)
        };
        Self { is_member: parts.is_empty(), children: parts.into_iter().map(child).collect() }
    }

    /// What has been added, removed or given another value.
    pub fn changed(old: &Value, new: &Value, schema: &Value) -> Self {
        if old == new {
            return Self::default();
        }
        let (Some(before), Some(after)) = (parts_of(old, schema), parts_of(new, schema)) else {
            let mut all = Self::of(old, schema);
            all.add(&Self::of(new, schema));
            return all;
        };
        let mut children = BTreeMap::new();
        for (key, &(part, schema)) in before.iter().filter(|(key, _)| !after.contains_key(*key)).chain(&after)
        {
            let child = match before.get(key).filter(|_| after.contains_key(key)) {
                Some(&(earlier, _)) => Self::changed(earlier, part, schema),
                None => {
                    let whole = Self::of(part, schema);
                    Self { is_member: whole.is_member || new.is_array(), ..whole }
                }
            };
            children.extend((!child.is_empty()).then(|| (key.clone(), child)));
        }
        Self { is_member: false, children }
    }

    pub fn is_empty(&self) -> bool {
        !self.is_member && self.children.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        self.is_member |= other.is_member;
        for (key, child) in &other.children {
            self.children.entry(key.clone()).or_default().add(child);
        }
    }

    pub fn remove(&mut self, other: &Self) {
        self.is_member &= !other.is_member;
        self.children.retain(|key, child| {
            other.children.get(key).into_iter().for_each(|removed| child.remove(removed));
            !child.is_empty()
        });
    }

    pub fn common(&self, other: &Self) -> Self {
        let both =
            |(key, child): (&String, &Self)| Some((key.clone(), child.common(other.children.get(key)?)));
        let children = self.children.iter().filter_map(both).filter(|(_, child)| !child.is_empty()).collect();
        Self { is_member: self.is_member && other.is_member, children }
    }

    /// The first few, such as `.spec.replicas`.
    pub fn paths(&self, most: usize) -> Vec<String> {
        let mut paths = Vec::new();
        self.collect_paths("", most, &mut paths);
        paths
    }

    fn collect_paths(&self, path: &str, most: usize, paths: &mut Vec<String>) {
        paths.extend(self.is_member.then(|| path.to_owned()));
        for (key, child) in &self.children {
            if paths.len() >= most {
                return;
            }
            let step = match key.strip_prefix("f:") {
                Some(name) => format!(".{}", name.escape_debug()),
                None => {
                    format!("[{}]", key.trim_start_matches("k:").replace(['{', '}', '"'], "").escape_debug())
                }
            };
            child.collect_paths(&format!("{path}{step}"), most, paths);
        }
    }

    pub fn from_json(value: &Value) -> Self {
        let all = value.as_object().into_iter().flatten();
        let children: BTreeMap<_, _> = all
            .filter(|(key, _)| *key != ".")
            .map(|(key, child)| (key.clone(), Self::from_json(child)))
            .collect();
        Self { is_member: children.is_empty() || value.get(".").is_some(), children }
    }

    pub fn to_json(&self) -> Value {
        let own = (self.is_member && !self.children.is_empty()).then(|| (".".to_owned(), json!({})));
        own.into_iter()
            .chain(self.children.iter().map(|(key, child)| (key.clone(), child.to_json())))
            .collect()
    }

    /// Takes these fields out of `value`, except those in `kept`.
    pub fn prune(&self, value: &mut Value, schema: &Value, kept: &Self) {
        self.prune_within(value, schema, kept, &Value::Null);
    }

    /// `list` is the schema of the list whose item this is, if it is one.
    fn prune_within(&self, value: &mut Value, schema: &Value, kept: &Self, list: &Value) {
        if parts_of(value, schema).is_none() {
            return;
        }
        let nothing = Self::default();
        let stays = |key: String, part: &mut Value, schema: &Value, list: &Value| {
            let Some(dropped) = self.children.get(&key) else { return true };
            let kept = kept.children.get(&key);
            if kept.is_none() && dropped.is_member {
                return false;
            }
            dropped.prune_within(part, schema, kept.unwrap_or(&nothing), list);
            kept.is_some() || parts_of(part, schema).is_none_or(|parts| !parts.is_empty())
        };
        match value {
            Value::Object(fields) => fields.retain(|name, field| {
                key_fields(list).any(|key| key == name)
                    || stays(format!("f:{name}"), field, schema_of_field(schema, name), &Value::Null)
            }),
            Value::Array(items) => {
                items.retain_mut(|item| stays(key_of(item, schema), item, &schema["items"], schema))
            }
            _ => {}
        }
    }
}

/// In a list with keys, the applied items come first, in their order.
pub fn merge(current: &mut Value, applied: &Value, schema: &Value) {
    let have_parts = parts_of(current, schema).is_some() && parts_of(applied, schema).is_some();
    match (current, applied) {
        (Value::Object(fields), Value::Object(applied)) if have_parts => {
            for (key, value) in applied {
                merge(fields.entry(key.clone()).or_insert(Value::Null), value, schema_of_field(schema, key));
            }
        }
        (Value::Array(items), Value::Array(applied)) if have_parts => {
            let places: HashMap<_, _> =
                items.iter().enumerate().map(|(at, item)| (key_of(item, schema), at)).collect();
            let mut others: Vec<_> = std::mem::take(items).into_iter().map(Some).collect();
            for value in applied {
                let mut item =
                    places.get(&key_of(value, schema)).and_then(|&at| others[at].take()).unwrap_or_default();
                merge(&mut item, value, &schema["items"]);
                items.push(item);
            }
            items.extend(others.into_iter().flatten());
        }
        (current, _) => current.clone_from(applied),
    }
}
