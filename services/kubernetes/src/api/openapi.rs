//! The OpenAPI documents, from which kubectl explains a kind, and learns that the server checks its fields.

use std::collections::HashMap;

use axum::Json;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use sandfleet_events::Digest;
use serde_json::{Map, Value, json};

use super::body::{APPLY_PATCH, JSON, JSON_PATCH, MERGE_PATCH, YAML};
use super::metadata;
use super::object::to_bytes;
use crate::kind::{GROUPS, Kind, VERSION};
use crate::status::Status;

const V2_PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf";
/// A document whose first field, `swagger`, is `2.0`. kubectl asks for version 2 before it sends a `List`, and leaves a
/// kind that it does not find there to the server.
const EMPTY_V2: &[u8] = b"\x0a\x032.0";
const LIST_PARAMETERS: [(&str, &str); 9] = [
    ("labelSelector", "string"),
    ("fieldSelector", "string"),
    ("limit", "integer"),
    ("continue", "string"),
    ("resourceVersion", "string"),
    ("watch", "boolean"),
    ("allowWatchBookmarks", "boolean"),
    ("sendInitialEvents", "boolean"),
    ("timeoutSeconds", "integer"),
];
const WRITE_PARAMETERS: [(&str, &str); 4] =
    [("dryRun", "string"), ("fieldManager", "string"), ("fieldValidation", "string"), ("force", "boolean")];

/// Of version 3, by their paths under `/openapi/`.
pub struct Documents(HashMap<String, Bytes>);

fn group_version_kind(kind: Kind, suffix: &str) -> Value {
    json!({"group": kind.group(), "version": VERSION, "kind": format!("{}{suffix}", kind.name())})
}

/// Adds what every kind has.
pub fn whole_schema(kind: Kind, mut schema: Value) -> Value {
    schema["type"] = "object".into();
    schema["properties"]["apiVersion"] = json!({"type": "string", "description": kind.api_version()});
    schema["properties"]["kind"] = json!({"type": "string", "description": kind.name()});
    schema["properties"]["metadata"] = metadata::schema();
    schema["x-kubernetes-group-version-kind"] = json!([group_version_kind(kind, "")]);
    schema
}

/// Such as `io.x-k8s.agents.v1beta1.Sandbox`.
fn schema_name(kind: Kind) -> String {
    format!("{}.{VERSION}.{}", kind.group().rsplit('.').collect::<Vec<_>>().join("."), kind.name())
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn parameters(place: &str, all: &[(&str, &str)]) -> Vec<Value> {
    let describe = |(name, kind): &(&str, &str)| json!({"name": name, "in": place, "required": place == "path", "schema": {"type": kind}});
    all.iter().map(describe).collect()
}

fn paths_of(kind: Kind) -> [(String, Value); 3] {
    let one = reference(&schema_name(kind));
    let list = reference(&format!("{}List", schema_name(kind)));
    let any = json!({"type": "object"});
    let content = |media_types: &[&str], schema: &Value| -> Value {
        media_types.iter().map(|media_type| (*media_type, json!({"schema": schema}))).collect()
    };
    let operation = |action: &str, scope: &str, query: &[(&str, &str)], answer: &Value| {
        let code = if action == "post" { "201" } else { "200" };
        let mut operation = json!({
            "operationId": format!("{action}{}{scope}", kind.name()),
            "parameters": parameters("query", query),
            "responses": {code: {"description": "OK", "content": content(&[JSON], answer)}},
            "x-kubernetes-action": action,
            "x-kubernetes-group-version-kind": group_version_kind(kind, ""),
        });
        let body = match action {
            "post" | "put" => content(&[JSON, YAML], &one),
            "patch" => content(&[APPLY_PATCH, JSON_PATCH, MERGE_PATCH], &any),
            _ => return operation,
        };
        operation["requestBody"] = json!({"required": true, "content": body});
        operation
    };
    let base = format!("/apis/{}", kind.api_version());
    let collection = format!("{base}/namespaces/{{namespace}}/{}", kind.plural());
    let in_path = [("namespace", "string"), ("name", "string")];
    let everywhere = json!({"get": operation("list", "ForAllNamespaces", &LIST_PARAMETERS[..], &list)});
    let of_collection = json!({
        "parameters": parameters("path", &in_path[..1]),
        "get": operation("list", "", &LIST_PARAMETERS[..], &list),
        "post": operation("post", "", &WRITE_PARAMETERS[..3], &one),
        "delete": operation("deletecollection", "", &LIST_PARAMETERS[..2], &any),
    });
    let of_object = json!({
        "parameters": parameters("path", &in_path),
        "get": operation("get", "", &[], &one),
        "put": operation("put", "", &WRITE_PARAMETERS[..3], &one),
        "patch": operation("patch", "", &WRITE_PARAMETERS[..], &one),
        "delete": operation("delete", "", &WRITE_PARAMETERS[..1], &any),
    });
    [
        (format!("{base}/{}", kind.plural()), everywhere),
        (format!("{collection}/{{name}}"), of_object),
        (collection, of_collection),
    ]
}

fn info() -> Value {
    json!({"title": "sandfleet", "version": env!("CARGO_PKG_VERSION")})
}

impl Documents {
    /// The schemas are in the order of [`Kind::ALL`].
    pub fn new(schemas: &[Value; 4]) -> Self {
        let mut documents = HashMap::<String, Bytes>::new();
        let mut index = Map::new();
        for group in GROUPS {
            let mut components = Map::new();
            for kind in Kind::in_group(group) {
                let name = schema_name(kind);
                let list = json!({
                    "type": "object", "required": ["items"],
                    "x-kubernetes-group-version-kind": [group_version_kind(kind, "List")],
                    "properties": {
                        "apiVersion": {"type": "string"}, "kind": {"type": "string"},
                        "metadata": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
                        "items": {"type": "array", "items": reference(&name)},
                    },
                });
                components.insert(format!("{name}List"), list);
                components.insert(name, schemas[kind as usize].clone());
            }
            let paths: Map<_, _> = Kind::in_group(group).flat_map(paths_of).collect();
            let document = to_bytes(
                &json!({"openapi": "3.0.0", "info": info(), "paths": paths, "components": {"schemas": components}}),
            );
            let path = format!("apis/{group}/{VERSION}");
            // Clients keep a document for as long as its URL stays the same.
            let url = format!("/openapi/v3/{path}?hash={}", Digest::of(&[&document]));
            documents.insert(format!("v3/{path}"), document.into());
            index.insert(path, json!({"serverRelativeURL": url}));
        }
        documents.insert("v3".to_owned(), to_bytes(&json!({"paths": index})).into());
        Self(documents)
    }

    pub fn answer(&self, path: &[String], accept: &str) -> Result<Response, Status> {
        Ok(match path.join("/").as_str() {
            "v2" if accept.contains("protobuf") => ([(CONTENT_TYPE, V2_PROTOBUF)], EMPTY_V2).into_response(),
            "v2" => Json(json!({"swagger": "2.0", "info": info(), "paths": {}})).into_response(),
            path => ([(CONTENT_TYPE, JSON)], self.0.get(path).ok_or_else(Status::no_route)?.clone())
                .into_response(),
        })
    }
}
