//! An event is nested in the log, and flat in an export. No field is lost or reordered either way, so a frame's
//! bytes, and with them its hash, can be made again from its lines.

use sandfleet_events::{OperatorChange, PoolChange, RegionChange, SandboxChange, WorkerChange};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use strum::VariantNames;

pub(super) type Fields = Map<String, Value>;

/// The `type` of the lines that stand for the part of a log that was trimmed.
pub(super) const SNAPSHOT: &str = "Snapshot";

/// A frame as the log has it.
#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    pub format: u32,
    pub hash: String,
    #[serde(with = "serde_bytes")]
    pub body: Vec<u8>,
    #[serde(skip_deserializing)]
    pub env: [(); 0],
}

struct Domain {
    name: &'static str,
    prefix: &'static str,
    kinds: &'static [&'static str],
    /// The fields that stand beside `change`. None if there is no `change`.
    outer: Option<&'static [&'static str]>,
}

const DOMAINS: [Domain; 5] = [
    Domain {
        name: "sandbox",
        prefix: "Sandbox",
        kinds: SandboxChange::VARIANTS,
        outer: Some(&["sandbox", "tenant", "uid", "pool", "worker", "version", "asked_by"]),
    },
    Domain {
        name: "worker",
        prefix: "Worker",
        kinds: WorkerChange::VARIANTS,
        outer: Some(&["worker", "uid", "pool", "asked_by"]),
    },
    Domain { name: "pool", prefix: "Pool", kinds: PoolChange::VARIANTS, outer: Some(&["pool", "asked_by"]) },
    Domain { name: "operator", prefix: "", kinds: OperatorChange::VARIANTS, outer: Some(&["asked_by"]) },
    Domain { name: "region", prefix: "", kinds: RegionChange::VARIANTS, outer: None },
];

fn only_field(value: Value) -> Option<(String, Value)> {
    let Value::Object(fields) = value else { return None };
    fields.into_iter().next()
}

fn object_of(name: &str, value: Value) -> Value {
    Fields::from_iter([(name.to_owned(), value)]).into()
}

pub(super) fn flatten(event: Value) -> Option<Fields> {
    let (_, Value::Object(mut fields)) = only_field(event)? else { return None };
    let change = fields.shift_remove("change").unwrap_or_else(|| std::mem::take(&mut fields).into());
    let (_, Value::Object(inner)) = only_field(change)? else { return None };
    fields.extend(inner);
    Some(fields)
}

/// None for a kind that this release does not know.
pub(super) fn nest(kind: &str, fields: Fields) -> Option<Value> {
    let domain = DOMAINS.iter().find(|domain| domain.kinds.contains(&kind))?;
    let is_outer =
        |(name, _): &(String, Value)| domain.outer.is_some_and(|outer| outer.contains(&name.as_str()));
    let (mut outer, inner): (Fields, Fields) = fields.into_iter().partition(is_outer);
    let change = object_of(kind.strip_prefix(domain.prefix)?, inner.into());
    if domain.outer.is_none() {
        return Some(object_of(domain.name, change));
    }
    outer.insert("change".to_owned(), change);
    Some(object_of(domain.name, outer.into()))
}
