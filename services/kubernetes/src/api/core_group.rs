//! What kubectl needs of the core group when there is no cluster. It looks a namespace up to explain a 404, and
//! `describe` lists Events.

use axum::Json;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::discovery::{Group, Resource, aggregated};
use super::state::Api;
use crate::access::{Caller, Verb};
use crate::namespaces::is_dns_label;
use crate::status::Status;

fn group() -> Group<'static> {
    let resource = |plural, kind, is_namespaced, verbs, short_names| Resource {
        plural,
        kind,
        is_namespaced,
        verbs,
        short_names,
        has_status: false,
        has_scale: false,
    };
    let resources = vec![
        resource("events", "Event", true, &[Verb::List][..], &["ev"][..]),
        resource("namespaces", "Namespace", false, &[Verb::Get, Verb::List][..], &["ns"][..]),
    ];
    Group { name: "", version: "v1", resources }
}

fn namespace(name: &str) -> Value {
    json!({"kind": "Namespace", "apiVersion": "v1", "metadata": {"name": name}, "status": {"phase": "Active"}})
}

/// `path` is what follows `/api`.
pub async fn answer(
    api: &Api,
    caller: &Caller,
    method: &Method,
    path: &[String],
    accept: &str,
) -> Result<Response, Status> {
    let Caller::Token(token, credential) = caller else { return Err(Status::no_route()) };
    let list = |kind: &str, items: Vec<Value>| json!({"kind": kind, "apiVersion": "v1", "metadata": {}, "items": items});
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    let found = match path[..] {
        ["v1", "namespaces"] | ["v1", "namespaces", _] if method != Method::GET => {
            return Err(Status::method_not_allowed(
                "with no cluster, a namespace is just a tenant's name: use it as it is, or see `sandfleet tenant`",
            ));
        }
        _ if method != Method::GET => return Err(Status::no_route()),
        [] => match aggregated(&[group()], accept) {
            Some(response) => return Ok(response),
            None => json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}),
        },
        ["v1"] => return Ok(group().resource_list()),
        ["v1", "events"] | ["v1", "namespaces", _, "events"] => list("EventList", Vec::new()),
        ["v1", "namespaces"] => {
            let names = api.access.namespaces_of(token, credential).await?;
            list("NamespaceList", names.iter().map(|name| namespace(name)).collect())
        }
        ["v1", "namespaces", name] if is_dns_label(name) => namespace(name),
        _ => return Err(Status::no_route()),
    };
    Ok(Json(found).into_response())
}
