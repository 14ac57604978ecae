//! The rules for `metadata`, which are the same for every kind.

use chrono::{DateTime, FixedOffset};
use k8s_openapi::jiff::Timestamp;
use sandfleet_events::excerpt;
use serde_json::{Value, json};

use crate::namespaces::is_dns_subdomain;

const MAX_ANNOTATION_BYTES: usize = 256 << 10;
/// Kubernetes' own, which spells no words.
const NAME_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const RANDOM_CHARACTERS: usize = 5;
const MAX_PREFIX_CHARACTERS: usize = 63 - RANDOM_CHARACTERS;
const KEY_RULE: &str = "use up to 63 letters, digits, '-', '_' or '.', after an optional domain and '/'";
const VALUE_RULE: &str = "use up to 63 letters, digits, '-', '_' or '.', with a letter or digit at each end";
const NAME_RULE: &str =
    "use up to 253 lower-case letters, digits, '-' or '.', with a letter or digit at each end";

/// No client writes these.
pub const SERVER_FIELDS: [&str; 7] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "selfLink",
];

pub fn schema() -> Value {
    let text = |description: &str| json!({"type": "string", "description": description});
    let number =
        |description: &str| json!({"type": "integer", "format": "int64", "description": description});
    let map = |description: &str| json!({"type": "object", "additionalProperties": {"type": "string"}, "description": description});
    json!({"type": "object", "description": "What every object has.", "properties": {
        "name": text("Unique within the namespace."),
        "generateName": text("If there is no name, one is made from this and five random characters."),
        "namespace": text("The tenant."),
        "labels": map("For selectors."),
        "annotations": map("Any text, up to 256 KiB in all."),
        "ownerReferences": {
            "type": "array", "description": "A cluster deletes the object once all of these are gone.",
            "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["uid"],
            "items": {
                "type": "object", "required": ["apiVersion", "kind", "name", "uid"], "x-kubernetes-map-type": "atomic",
                "properties": {
                    "apiVersion": {"type": "string"}, "kind": {"type": "string"}, "name": {"type": "string"},
                    "uid": {"type": "string"}, "controller": {"type": "boolean"},
                    "blockOwnerDeletion": {"type": "boolean"},
                },
            },
        },
        "managedFields": {
            "type": "array", "description": "Who has set which fields, from the first server-side apply on.",
            "items": {"type": "object", "properties": {
                "manager": {"type": "string"}, "operation": {"type": "string"}, "apiVersion": {"type": "string"},
                "time": {"type": "string"}, "subresource": {"type": "string"}, "fieldsType": {"type": "string"},
                "fieldsV1": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
            }},
        },
        "finalizers": {"type": "array", "items": {"type": "string"}, "description": "Refused."},
        "uid": text("Tells apart objects that have had the same name."),
        "resourceVersion": text("A write that has one fails if the object has changed since."),
        "generation": number("Rises when the spec changes."),
        "creationTimestamp": text("When it was created."),
        "deletionTimestamp": text("Never set, since a deletion takes effect at once."),
        "deletionGracePeriodSeconds": number("Never set."),
        "selfLink": text("Never set."),
    }})
}

pub fn is_label_value(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let ends = [text.bytes().next(), text.bytes().last()];
    text.len() <= 63 && text.bytes().all(is_plain) && ends.iter().flatten().all(u8::is_ascii_alphanumeric)
}

pub fn is_label_key(text: &str) -> bool {
    let (domain, name) = text.split_once('/').map_or((None, text), |(domain, name)| (Some(domain), name));
    domain.is_none_or(is_dns_subdomain) && !name.is_empty() && is_label_value(name)
}

/// Go's clients are stricter than RFC 3339, and one time that they cannot read fails a list of all namespaces.
fn is_time(text: &str) -> bool {
    let is_leap_second = |time: DateTime<FixedOffset>| time.timestamp_subsec_nanos() >= 1_000_000_000;
    text.bytes().all(|byte| byte.is_ascii_digit() || b"-+:.TZ".contains(&byte))
        && DateTime::parse_from_rfc3339(text).is_ok_and(|time| !is_leap_second(time))
        && text.parse::<Timestamp>().is_ok()
}

pub fn generated_name(prefix: &str) -> String {
    let random = |_| char::from(NAME_ALPHABET[rand::random_range(..NAME_ALPHABET.len())]);
    prefix.chars().take(MAX_PREFIX_CHARACTERS).chain((0..RANDOM_CHARACTERS).map(random)).collect()
}

/// The first field that is wrong, and why. What `current` has already passes, since a sandbox that was claimed in
/// another way has a name and labels by the fleet's rules.
pub fn fault_in(metadata: &Value, current: &Value) -> Option<(&'static str, String)> {
    let invalid =
        |field, text: &str, rule: &str| Some((field, format!("Invalid value: {}: {rule}", excerpt(text))));
    let pairs = |field: &'static str| {
        let all = metadata[field].as_object().into_iter().flatten();
        all.map(move |(key, value)| (key, value.as_str().unwrap_or_default(), current[field][key] != *value))
    };
    let name = metadata["name"].as_str().unwrap_or_default();
    if name.is_empty() {
        return Some(("metadata.name", "Required value: name or generateName is required".to_owned()));
    }
    if current["name"] != name && !is_dns_subdomain(name) {
        return invalid("metadata.name", name, NAME_RULE);
    }
    for (key, value, _) in pairs("labels").filter(|(.., is_new)| *is_new) {
        if !is_label_key(key) {
            return invalid("metadata.labels", key, KEY_RULE);
        }
        if !is_label_value(value) {
            return invalid("metadata.labels", value, VALUE_RULE);
        }
    }
    if let Some((key, ..)) =
        pairs("annotations").find(|(key, _, is_new)| *is_new && !is_label_key(&key.to_lowercase()))
    {
        return invalid("metadata.annotations", key, KEY_RULE);
    }
    if pairs("annotations").map(|(key, value, _)| key.len() + value.len()).sum::<usize>()
        > MAX_ANNOTATION_BYTES
    {
        return Some((
            "metadata.annotations",
            format!("Too long: may not be more than {MAX_ANNOTATION_BYTES} bytes"),
        ));
    }
    let entries = metadata["managedFields"].as_array().into_iter().flatten();
    if let Some(time) = entries.filter_map(|entry| entry["time"].as_str()).find(|time| !is_time(time)) {
        return invalid("metadata.managedFields", time, "write a time such as 2030-01-31T12:00:00Z");
    }
    let why = "Forbidden: nothing can hold a sandbox past its lease or its deletion: leave them out";
    metadata["finalizers"].get(0).map(|_| ("metadata.finalizers", why.to_owned()))
}

/// An empty map or list is the same as none, so a write that differs only in that changes nothing.
pub fn drop_empty_fields(object: &mut Value) {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|_, value| match value {
            Value::Object(map) => !map.is_empty(),
            Value::Array(list) => !list.is_empty(),
            other => other.as_str() != Some(""),
        });
    }
}
