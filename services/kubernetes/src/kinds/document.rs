//! What a manifest's text holds: the objects as they were written, and notes on what is still to be done.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sandfleet_events::{
    ApiError, BASE_IMAGE, Digest, ErrorCode, Manifest, ManifestContent, ManifestKind, ManifestStatus,
    ManifestWrite, Reason, SandboxId, SandboxSpec, SandboxState, WarmCounts,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::kind::Kind;

pub const DEADLINE_ANNOTATION: &str = "sandbox.cocoonstack.io/deadline";
/// Says why a warm pool keeps fewer sandboxes than it should, since its status has no conditions.
pub const MESSAGE_ANNOTATION: &str = "sandfleet/message";
const LAST_APPLIED_ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";
const REDACTED: &str = "<redacted>";
/// What a server sets, and the manifest has by itself.
const GIVEN_METADATA: [&str; 5] = ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"];

/// Each object has only its `metadata` and `spec`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Document {
    /// The Sandbox, SandboxTemplate or SandboxWarmPool. A claim has none until it has a sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<Value>,
    /// Why the last attempt to act on it has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<Problem>,
    /// The lease has changed, and the sandbox has yet to get it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub must_renew: bool,
    /// Likewise the `operatingMode`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub must_switch: bool,
    /// Its time has come while no lease was counting it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_expired: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stock: Option<Stock>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    /// For the condition `Ready`. With none, the usual one for a sandbox that is not ready.
    pub reason: Option<String>,
    pub message: String,
}

impl Problem {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: Some(reason.to_owned()), message: message.into() }
    }

    pub fn passing(message: impl Into<String>) -> Self {
        Self { reason: None, message: message.into() }
    }
}

/// What a warm pool had when it was last looked at.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Stock {
    pub generation: u64,
    pub counts: WarmCounts,
}

#[derive(Clone)]
pub struct Record {
    pub manifest: Manifest,
    pub document: Document,
}

pub fn manifest_kind(kind: Kind) -> ManifestKind {
    match kind {
        Kind::Sandbox | Kind::Claim => ManifestKind::Sandbox,
        Kind::Template => ManifestKind::Template,
        Kind::WarmPool => ManifestKind::WarmPool,
    }
}

/// The name itself where that is an id. No name of Kubernetes has a `_`, so no two of them share one.
pub fn id_for(name: &str) -> SandboxId {
    name.replace('.', "_").parse().unwrap_or_else(|_| {
        let start: String = name.chars().filter(char::is_ascii_alphanumeric).take(64).collect();
        let id = format!("0{start}__{:.32}", Digest::of(&[name.as_bytes()]).to_string());
        id.parse().expect("it is short and plain")
    })
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn annotation<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][name].as_str()
}

pub fn generation_of(object: &Value) -> u64 {
    object["metadata"]["generation"].as_u64().unwrap_or(1)
}

/// What is kept of a written object. `before` is what it replaces.
pub fn to_keep(mut written: Value, before: Option<&Value>) -> Value {
    let mut take = |field| written.get_mut(field).map(Value::take).unwrap_or_default();
    let (mut metadata, spec) =
        (take("metadata").as_object_mut().map(std::mem::take).unwrap_or_default(), take("spec"));
    metadata.retain(|field, _| !GIVEN_METADATA.contains(&field.as_str()));
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.retain(|name, _| ![DEADLINE_ANNOTATION, MESSAGE_ANNOTATION].contains(&name.as_str()));
        if annotations.is_empty() {
            metadata.shift_remove("annotations");
        }
    }
    let generation =
        before.map_or(1, |before| generation_of(before).saturating_add((before["spec"] != spec).into()));
    metadata.insert("generation".to_owned(), generation.into());
    json!({"metadata": metadata, "spec": spec})
}

/// Other tools than kubectl keep a copy of the object too, each under a name of its own. It holds as well for what
/// takes such a text's place.
fn may_hold_values(annotation: &str, text: &str) -> bool {
    annotation == LAST_APPLIED_ANNOTATION || text == REDACTED || text.contains("\"env\"")
}

/// Visits each text that may be an `env` value or hold some, always in the same order.
fn visit_secrets(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                match (name.as_str(), field) {
                    ("annotations", Value::Object(annotations)) => {
                        for (name, annotation) in annotations {
                            match annotation {
                                Value::String(text) if may_hold_values(name, text) => visit(text),
                                _ => {}
                            }
                        }
                    }
                    ("env", Value::Array(variables)) => {
                        for variable in variables {
                            if let Some(Value::String(text)) = variable.get_mut("value") {
                                visit(text);
                            }
                        }
                    }
                    (_, field) => visit_secrets(field, visit),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| visit_secrets(item, visit)),
        _ => {}
    }
}

impl Document {
    pub fn get(&self, kind: Kind) -> Option<&Value> {
        if kind == Kind::Claim { self.claim.as_ref() } else { self.object.as_ref() }
    }

    pub fn set(&mut self, kind: Kind, object: Value) {
        *(if kind == Kind::Claim { &mut self.claim } else { &mut self.object }) = Some(object);
    }

    pub fn is_due(&self) -> bool {
        self.must_renew || self.must_switch
    }

    pub fn wants_suspension(&self) -> bool {
        self.object.as_ref().is_some_and(|sandbox| sandbox["spec"]["operatingMode"] == "Suspended")
    }

    fn visit_secrets(&mut self, mut visit: impl FnMut(&mut String)) {
        self.object.iter_mut().chain(&mut self.claim).for_each(|object| visit_secrets(object, &mut visit));
    }

    /// The secrets travel apart, and only they are encrypted. So the object outlives the loss of a key.
    pub fn to_write(&self, name: &str, cas: u64) -> ManifestWrite {
        let (mut public, mut secrets) = (self.clone(), Vec::new());
        public.visit_secrets(|text| secrets.push(std::mem::replace(text, REDACTED.to_owned())));
        ManifestWrite {
            name: name.to_owned(),
            document: serde_json::to_string(&public).expect("a document is JSON"),
            secrets: (!secrets.is_empty()).then(|| json!(secrets).to_string().into()),
            is_due: self.is_due() || self.has_expired,
            cas,
            claim: None,
            warm: None,
            is_dry_run: false,
        }
    }
}

/// Whether Kubernetes would take it as a label's value, or as its key's last part.
fn is_label_word(text: &str) -> bool {
    let is_edge = |letter: char| letter.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|letter| is_edge(letter) || "-_.".contains(letter))
}

/// A Sandbox for a sandbox that was claimed by other means.
fn described(spec: &SandboxSpec, status: Option<&ManifestStatus>) -> Value {
    let is_prefix = |text: &str| {
        text.split('.').all(is_label_word)
            && !text.contains(|letter: char| letter.is_uppercase() || letter == '_')
    };
    let is_key = |key: &str| {
        key.split_once('/')
            .map_or(is_label_word(key), |(prefix, word)| is_prefix(prefix) && is_label_word(word))
    };
    let labels =
        spec.labels.iter().filter(|(key, value)| is_key(key) && (value.is_empty() || is_label_word(value)));
    let labels: Map<_, _> = labels.map(|(key, value)| (key.to_owned(), value.into())).collect();
    let image =
        spec.template.as_ref().map(|name| name.as_str()).or(spec.image.as_deref()).unwrap_or(BASE_IMAGE);
    let size = json!({"cpu": format!("{}m", spec.cpu_millis), "memory": format!("{}Mi", spec.memory_mib)});
    let mut container = json!({"name": "sandbox", "image": image, "resources": {"requests": size}});
    if !spec.command.is_empty() {
        container["command"] = json!(spec.command);
    }
    if !spec.env.is_empty() {
        container["env"] =
            spec.env.expose().keys().map(|name| json!({"name": name, "value": REDACTED})).collect();
    }
    let is_paused = status.is_some_and(|status| status.state == SandboxState::Paused);
    let mut metadata = json!({"generation": 1});
    if !labels.is_empty() {
        metadata["labels"] = labels.into();
    }
    json!({"metadata": metadata, "spec": {
        "podTemplate": {"spec": {"containers": [container]}},
        "operatingMode": if is_paused { "Suspended" } else { "Running" },
        "shutdownPolicy": "Delete",
    }})
}

impl Record {
    /// A tenant can store any text as a manifest. What is no document shows as no object.
    pub fn new(manifest: Manifest) -> Self {
        let document = match &manifest.content {
            ManifestContent::Spec(spec) => {
                Document { object: Some(described(spec, manifest.status.as_ref())), ..Document::default() }
            }
            ManifestContent::Document { document, secrets, .. } => {
                let is_sound = |document: &Document| {
                    // One that a client cannot read would fail its lists of all namespaces.
                    let is_object = |object: &Value| {
                        object["metadata"].is_object() && ObjectMeta::deserialize(&object["metadata"]).is_ok()
                    };
                    id_for(&manifest.name) == manifest.key.id
                        && document.object.iter().chain(&document.claim).all(is_object)
                };
                let mut document: Document =
                    serde_json::from_str(document).ok().filter(is_sound).unwrap_or_default();
                let secrets = secrets
                    .as_ref()
                    .and_then(|secrets| serde_json::from_str::<Vec<String>>(secrets.expose()).ok());
                let mut secrets = secrets.unwrap_or_default().into_iter();
                document.visit_secrets(|text| *text = secrets.next().unwrap_or_else(|| REDACTED.to_owned()));
                document
            }
        };
        Self { manifest, document }
    }

    /// Call it before the record's values are used or written back.
    pub fn check_is_whole(&self) -> Result<(), ApiError> {
        match self.manifest.content {
            ManifestContent::Document { is_redacted: true, .. } => Err(ApiError::new(
                ErrorCode::Forbidden,
                format!(
                    "the env values of {} are hidden from this token, or the server lacks their key: use a token that \
                     may write, or delete the object and create it again",
                    self.manifest.name
                ),
            )),
            _ => Ok(()),
        }
    }

    pub fn state(&self) -> Option<SandboxState> {
        self.manifest.status.as_ref().map(|status| status.state)
    }

    /// A call about its sandbox names this, since by then the object may be gone and its id another's.
    pub fn sandbox_uid(&self) -> String {
        self.manifest.status.as_ref().map(|status| status.uid.to_string()).unwrap_or_default()
    }

    pub fn reason(&self) -> Option<Reason> {
        self.manifest.status.as_ref()?.reason
    }

    pub fn has_expired(&self) -> bool {
        self.document.has_expired || self.reason() == Some(Reason::Expired)
    }

    pub fn is_over(&self) -> bool {
        self.has_expired() || self.reason().is_some()
    }

    /// Replaces the record, unless that has changed meanwhile.
    pub fn write_of(&self, document: &Document) -> ManifestWrite {
        document.to_write(&self.manifest.name, self.manifest.modify_index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_has_an_id_of_its_own() {
        let long = "a".repeat(252);
        let names = ["a-b", "a.b", &format!("{long}b"), &format!("{long}c"), "", "é/.."];
        let ids: std::collections::BTreeSet<_> = names.map(id_for).into();
        assert_eq!((ids.len(), id_for("a-b").as_str()), (names.len(), "a-b"));
    }

    #[test]
    fn no_env_value_is_in_the_text_that_is_logged_in_the_clear() {
        let env = json!([{"name": "KEY", "value": "hunter2"}]);
        let written = json!({
            "metadata": {"name": "a", "annotations": {LAST_APPLIED_ANNOTATION: env.to_string()}},
            "spec": {"env": env, "podTemplate": {"spec": {"containers": [{"env": env}]}}},
        });
        let write = Document { claim: Some(to_keep(written, None)), ..Document::default() }.to_write("a", 0);
        assert!(!write.document.contains("hunter2"));
        assert_eq!(write.secrets.unwrap().expose().matches("hunter2").count(), 3);
    }
}
