//! The forms in which `Accept` can ask for objects: whole, as their metadata, or as the rows that kubectl prints.

use axum::http::StatusCode;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::object::{text, to_bytes};
use crate::kind::Kind;
use crate::status::Status;

const META_VERSION: &str = "meta.k8s.io/v1";

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Whole,
    Metadata,
    Table(RowObject),
}

/// What each row carries of its object.
#[derive(Clone, Copy, PartialEq)]
pub enum RowObject {
    None,
    Metadata,
    Whole,
}

struct Column {
    name: &'static str,
    kind: &'static str,
    /// Only `-o wide` shows it.
    is_wide: bool,
    cell: fn(&Value) -> Value,
}

const fn column(name: &'static str, kind: &'static str, cell: fn(&Value) -> Value) -> Column {
    Column { name, kind, is_wide: false, cell }
}

const NAME: Column = column("Name", "string", |object| object["metadata"]["name"].clone());
const AGE: Column = column("Age", "date", age);
const READY: Column = column("Ready", "string", |object| readiness(object, "status"));
const REASON: Column = column("Reason", "string", |object| readiness(object, "reason"));
const SANDBOX: Column = column("Sandbox", "string", |object| object["status"]["sandbox"]["name"].clone());
const READY_REPLICAS: Column =
    column("Ready", "integer", |object| number(&object["status"]["readyReplicas"]));
const DESIRED: Column = column("Desired", "integer", |object| number(&object["spec"]["replicas"]));
const NODE: Column =
    Column { is_wide: true, ..column("Node", "string", |object| object["status"]["nodeName"].clone()) };
const DEADLINE: Column = Column { is_wide: true, ..column("Deadline", "string", deadline) };

fn columns(kind: Kind) -> &'static [Column] {
    match kind {
        Kind::Sandbox => &[NAME, READY, REASON, AGE, NODE, DEADLINE],
        Kind::Claim => &[NAME, READY, SANDBOX, REASON, AGE, DEADLINE],
        Kind::Template => &[NAME, AGE],
        Kind::WarmPool => &[NAME, READY_REPLICAS, DESIRED, AGE],
    }
}

fn readiness(object: &Value, field: &str) -> Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .find(|condition| condition["type"] == "Ready")
        .map(|ready| ready[field].clone())
        .unwrap_or_default()
}

fn number(value: &Value) -> Value {
    value.as_i64().unwrap_or(0).into()
}

fn deadline(object: &Value) -> Value {
    object["metadata"]["annotations"]["sandbox.cocoonstack.io/deadline"].clone()
}

fn age(object: &Value) -> Value {
    let Ok(created) = text(object, "creationTimestamp").parse::<Timestamp>() else {
        return "<unknown>".into();
    };
    let seconds = (Timestamp::now().as_second() - created.as_second()).max(0);
    let minutes = seconds / 60;
    let hours = minutes / 60;
    let both = |large: i64, unit: &str, small: i64, small_unit: &str| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit}{small}{small_unit}"),
    };
    Value::String(match minutes {
        ..2 => format!("{seconds}s"),
        2..10 => both(minutes, "m", seconds % 60, "s"),
        10..180 => format!("{minutes}m"),
        _ if hours < 8 => both(hours, "h", minutes % 60, "m"),
        _ if hours < 48 => format!("{hours}h"),
        _ if hours < 8 * 24 => both(hours / 24, "d", hours % 24, "h"),
        _ => format!("{}d", hours / 24),
    })
}

/// Each of a header's choices that is JSON, as its values for the parameters `as` and `v`.
pub fn json_choices(accept: &str) -> impl Iterator<Item = (&str, &str)> {
    accept.split(',').filter_map(|choice| {
        let media_type = choice.split(';').next()?.trim();
        let parameter = |name: &str| {
            let mut pairs = choice.split(';').filter_map(|pair| pair.trim().split_once('='));
            pairs.find(|(own, _)| *own == name).map_or("", |(_, value)| value)
        };
        let is_json = ["", "*/*", "application/*", "application/json"]
            .iter()
            .any(|own| own.eq_ignore_ascii_case(media_type));
        is_json.then(|| (parameter("as"), parameter("v")))
    })
}

impl Format {
    pub fn new(accept: &str, include_object: Option<&str>) -> Result<Self, Status> {
        let row_object = match include_object {
            None | Some("Metadata") => RowObject::Metadata,
            Some("None") => RowObject::None,
            Some("Object") => RowObject::Whole,
            Some(_) => return Err(Status::bad_request("includeObject: write None, Metadata or Object")),
        };
        let format = json_choices(accept).find_map(|choice| match choice {
            ("", _) => Some(Self::Whole),
            ("Table", "v1") => Some(Self::Table(row_object)),
            ("PartialObjectMetadata" | "PartialObjectMetadataList", "v1") => Some(Self::Metadata),
            _ => None,
        });
        format.ok_or_else(|| {
            Status::new(StatusCode::NOT_ACCEPTABLE, "NotAcceptable", "only application/json is served")
        })
    }

    /// One of a list's items.
    pub fn item(self, kind: Kind, object: Value) -> Value {
        match self {
            Self::Whole => object,
            Self::Metadata => {
                json!({"kind": "PartialObjectMetadata", "apiVersion": META_VERSION, "metadata": object["metadata"]})
            }
            Self::Table(row_object) => {
                let cells: Vec<_> = columns(kind).iter().map(|column| (column.cell)(&object)).collect();
                let object = match row_object {
                    RowObject::None => Value::Null,
                    RowObject::Metadata => Self::Metadata.item(kind, object),
                    RowObject::Whole => object,
                };
                json!({"cells": cells, "object": object})
            }
        }
    }

    /// `items` are in JSON already.
    pub fn list<'a>(self, kind: Kind, metadata: &Value, items: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
        let (mut head, key) = match self {
            Self::Whole => {
                (json!({"kind": format!("{}List", kind.name()), "apiVersion": kind.api_version()}), "items")
            }
            Self::Metadata => {
                (json!({"kind": "PartialObjectMetadataList", "apiVersion": META_VERSION}), "items")
            }
            Self::Table(_) => {
                let define = |column: &Column| {
                    let format = if column.name == NAME.name { "name" } else { "" };
                    json!({"name": column.name, "type": column.kind, "format": format, "description": "",
                           "priority": u8::from(column.is_wide)})
                };
                let definitions: Vec<_> = columns(kind).iter().map(define).collect();
                (
                    json!({"kind": "Table", "apiVersion": META_VERSION, "columnDefinitions": definitions}),
                    "rows",
                )
            }
        };
        head["metadata"] = metadata.clone();
        let mut bytes = to_bytes(&head);
        bytes.pop();
        bytes.extend(format!(",\"{key}\":[").bytes());
        for (index, item) in items.enumerate() {
            bytes.extend((index > 0).then_some(b','));
            bytes.extend_from_slice(item);
        }
        bytes.extend(b"]}\n");
        bytes
    }

    /// An object by itself, with no line break.
    pub fn one(self, kind: Kind, object: Value) -> Vec<u8> {
        if !matches!(self, Self::Table(_)) {
            return to_bytes(&self.item(kind, object));
        }
        let metadata = json!({"resourceVersion": text(&object, "resourceVersion")});
        let row = to_bytes(&self.item(kind, object));
        self.list(kind, &metadata, std::iter::once(&row[..])).trim_ascii_end().to_vec()
    }

    /// It has no object, and so no row.
    pub fn bookmark(self, kind: Kind, metadata: Value) -> Vec<u8> {
        match self {
            Self::Table(_) => self.list(kind, &metadata, std::iter::empty()).trim_ascii_end().to_vec(),
            _ => self.one(
                kind,
                json!({"kind": kind.name(), "apiVersion": kind.api_version(), "metadata": metadata}),
            ),
        }
    }
}
