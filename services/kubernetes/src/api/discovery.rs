//! Tells clients which groups, versions and resources there are.

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::format::json_choices;
use super::object::to_bytes;
use super::route::{SCALE, STATUS};
use crate::access::Verb;
use crate::kind::{GROUPS, Kind, VERSION};
use crate::status::Status;

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
/// The release whose conventions this server keeps to, and is tested with.
const KUBERNETES_MINOR: &str = "34";

pub struct Resource {
    pub plural: &'static str,
    pub kind: &'static str,
    pub is_namespaced: bool,
    pub verbs: &'static [Verb],
    pub short_names: &'static [&'static str],
    pub has_status: bool,
    pub has_scale: bool,
}

pub struct Group<'a> {
    /// Empty for the core group.
    pub name: &'a str,
    pub version: &'static str,
    pub resources: Vec<Resource>,
}

struct Subresource {
    name: &'static str,
    /// Its group, version and kind.
    answers_with: Value,
    verbs: &'static [&'static str],
}

impl<'a> Group<'a> {
    fn served(name: &'a str) -> Result<Self, Status> {
        let resource = |kind: Kind| Resource {
            plural: kind.plural(),
            kind: kind.name(),
            is_namespaced: true,
            verbs: &Verb::ALL,
            short_names: match kind {
                Kind::Sandbox => &["sandbox"],
                Kind::Claim => &["sandboxclaim"],
                Kind::Template => &["sandboxtemplate"],
                Kind::WarmPool => &["swp"],
            },
            has_status: kind.has_status(),
            has_scale: kind.has_scale(),
        };
        let resources: Vec<_> = Kind::in_group(name).map(resource).collect();
        if resources.is_empty() {
            Err(Status::no_route())
        } else {
            Ok(Self { name, version: VERSION, resources })
        }
    }

    fn group_version(&self) -> String {
        if self.name.is_empty() { self.version.to_owned() } else { format!("{}/{}", self.name, self.version) }
    }

    fn kind_of(&self, resource: &Resource) -> Value {
        json!({"group": self.name, "version": self.version, "kind": resource.kind})
    }

    fn subresources(&self, resource: &Resource) -> impl Iterator<Item = Subresource> + use<> {
        let status = Subresource { name: STATUS, answers_with: self.kind_of(resource), verbs: &["get"] };
        let scale = Subresource {
            name: SCALE,
            answers_with: json!({"group": "autoscaling", "version": "v1", "kind": "Scale"}),
            verbs: &["get", "patch", "update"],
        };
        [resource.has_status.then_some(status), resource.has_scale.then_some(scale)].into_iter().flatten()
    }

    fn summary(&self) -> Value {
        let version = json!({"groupVersion": self.group_version(), "version": self.version});
        json!({"kind": "APIGroup", "apiVersion": "v1", "name": self.name, "versions": [version], "preferredVersion": version})
    }

    pub fn resource_list(&self) -> Response {
        let mut resources = Vec::new();
        for resource in &self.resources {
            let Resource { plural, kind, is_namespaced, short_names, .. } = resource;
            resources.push(json!({
                "name": plural, "singularName": kind.to_lowercase(), "kind": kind, "namespaced": is_namespaced,
                "verbs": resource.words(), "shortNames": short_names,
            }));
            for Subresource { name, answers_with, verbs } in self.subresources(resource) {
                resources.push(json!({
                    "name": format!("{plural}/{name}"), "singularName": "", "namespaced": is_namespaced, "verbs": verbs,
                    "group": answers_with["group"], "version": answers_with["version"], "kind": answers_with["kind"],
                }));
            }
        }
        let group_version = self.group_version();
        Json(json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": group_version, "resources": resources}))
            .into_response()
    }

    fn in_full(&self) -> Value {
        let describe = |resource: &Resource| {
            let subresource = |Subresource { name, answers_with, verbs }| json!({"subresource": name, "responseKind": answers_with, "verbs": verbs});
            let scope = if resource.is_namespaced { "Namespaced" } else { "Cluster" };
            json!({
                "resource": resource.plural, "singularResource": resource.kind.to_lowercase(), "scope": scope,
                "responseKind": self.kind_of(resource), "verbs": resource.words(), "shortNames": resource.short_names,
                "subresources": self.subresources(resource).map(subresource).collect::<Vec<_>>(),
            })
        };
        let resources: Vec<_> = self.resources.iter().map(describe).collect();
        let version = json!({"version": self.version, "freshness": "Current", "resources": resources});
        json!({"metadata": {"name": self.name}, "versions": [version]})
    }
}

impl Resource {
    fn words(&self) -> Vec<&'static str> {
        self.verbs.iter().map(|verb| verb.word()).collect()
    }
}

/// All that there is to know of the groups, if the client can take that in one answer.
pub fn aggregated(groups: &[Group<'_>], accept: &str) -> Option<Response> {
    json_choices(accept).any(|choice| choice == ("APIGroupDiscoveryList", "v2")).then(|| {
        let items: Vec<_> = groups.iter().map(Group::in_full).collect();
        let list =
            json!({"kind": "APIGroupDiscoveryList", "apiVersion": "apidiscovery.k8s.io/v2", "metadata": {}, "items": items});
        ([(CONTENT_TYPE, AGGREGATED)], to_bytes(&list)).into_response()
    })
}

/// `path` is what follows `/apis`.
pub fn answer(path: &[String], accept: &str) -> Result<Response, Status> {
    match path {
        [] => {
            let groups = GROUPS.into_iter().map(Group::served).collect::<Result<Vec<_>, _>>()?;
            Ok(aggregated(&groups, accept).unwrap_or_else(|| {
                let summaries: Vec<_> = groups.iter().map(Group::summary).collect();
                Json(json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": summaries})).into_response()
            }))
        }
        [group] => Ok(Json(Group::served(group)?.summary()).into_response()),
        [group, version] if version == VERSION => Ok(Group::served(group)?.resource_list()),
        _ => Err(Status::no_route()),
    }
}

pub fn version() -> Response {
    let git_version = format!("v1.{KUBERNETES_MINOR}.0+sandfleet-{}", env!("CARGO_PKG_VERSION"));
    let platform = format!("linux/{}", std::env::consts::ARCH);
    // Python's client insists on every field.
    Json(json!({
        "major": "1", "minor": KUBERNETES_MINOR, "gitVersion": git_version, "platform": platform, "compiler": "rustc",
        "gitCommit": "", "gitTreeState": "", "buildDate": "", "goVersion": "",
    }))
    .into_response()
}
