//! Reads, creates, changes and deletes single objects.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, USER_AGENT};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::DeleteOptions;
use sandfleet_events::{MAX_PAGE_SIZE, excerpt};
use serde_json::{Value, json};

use super::apply::Manager;
use super::body::{APPLY_PATCH, JSON, JSON_PATCH, MERGE_PATCH, YAML, decode};
use super::call::Call;
use super::list::fetch;
use super::metadata::{SERVER_FIELDS, drop_empty_fields, fault_in, generated_name};
use super::object::{text, to_bytes};
use super::patch::apply_json_patch;
use super::query::UnknownFields;
use super::route::SCALE;
use super::schema;
use crate::access::{Action, Verb};
use crate::kind::Kind;
use crate::status::Status;

const MAX_NAMES_TRIED: usize = 8;
/// A write is tried again only if another has succeeded meanwhile.
const MAX_ATTEMPTS: usize = 64;
const CONCURRENT_DELETES: usize = 64;
const MODIFIED: &str =
    "the object has been modified; please apply your changes to the latest version and try again";

enum Edit {
    Replace(Value),
    MergePatch(Value),
    JsonPatch(Value),
    Apply(Value),
}

pub async fn get(call: Call<'_>) -> Result<Response, Status> {
    let turn = call.party.turn_to_call().await;
    let object = call.find().await?.ok_or_else(|| call.not_found())?;
    drop(turn);
    Ok(answer_with(call, StatusCode::OK, object))
}

fn answer_with(call: Call<'_>, code: StatusCode, object: Value) -> Response {
    let bytes = match call.target.subresource {
        Some(SCALE) => to_bytes(&scale_of(&object)),
        _ => call.format.one(call.target.kind, object),
    };
    call.answer(code, bytes)
}

fn media_type(call: &Call<'_>) -> String {
    let header = call.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    header.unwrap_or(JSON).trim().to_ascii_lowercase()
}

fn unsupported(media_type: &str, accepted: &[&str]) -> Status {
    let message = format!(
        "the body cannot be {}: accepted media types include: {}",
        excerpt(media_type),
        accepted.join(", ")
    );
    Status::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "UnsupportedMediaType", message)
}

fn object_in(call: &Call<'_>, body: &[u8]) -> Result<Value, Status> {
    match media_type(call).as_str() {
        JSON => decode(body, false),
        YAML => decode(body, true),
        other => Err(unsupported(other, &[JSON, YAML])),
    }
}

/// Gives the object its kind, namespace and name, and no `status`. One that `is_partial` may lack required fields.
fn conform(call: &mut Call<'_>, mut object: Value, is_partial: bool) -> Result<Value, Status> {
    let kind = call.target.kind;
    let unusable =
        |why: String| Status::bad_request(format!("the body cannot be handled as a {}: {why}", kind.name()));
    object.as_object_mut().ok_or_else(|| unusable("it is not an object".to_owned()))?.shift_remove("status");
    for (field, expected) in [("apiVersion", kind.api_version()), ("kind", kind.name().to_owned())] {
        if object[field].as_str().is_some_and(|given| !given.is_empty() && given != expected) {
            return Err(unusable(format!("its {field} must be {expected}")));
        }
        object[field] = expected.into();
    }
    let findings = schema::check(&mut object, call.api.schema(kind));
    if !findings.mistyped.is_empty() {
        return Err(unusable(findings.mistyped.join(", ")));
    }
    let unknown: Vec<_> = findings.unknown.iter().map(|path| format!("unknown field \"{path}\"")).collect();
    match call.query.unknown_fields {
        _ if unknown.is_empty() => {}
        UnknownFields::Refuse => {
            return Err(unusable(format!("strict decoding error: {}", unknown.join(", "))));
        }
        UnknownFields::Warn => call.warnings = unknown,
        UnknownFields::Ignore => {}
    }
    let missing =
        findings.missing.into_iter().filter(|_| !is_partial).map(|path| (path, "Required value".to_owned()));
    let causes: Vec<_> = findings.invalid.into_iter().chain(missing).collect();
    if !causes.is_empty() {
        return Err(Status::invalid_fields(kind, text(&object, "name"), &causes));
    }
    for (field, expected) in [("namespace", call.namespace()), ("name", call.name())] {
        let given = text(&object, field);
        if expected.is_empty() {
            continue;
        }
        if !given.is_empty() && given != expected {
            let given = excerpt(given);
            return Err(Status::bad_request(format!(
                "the object's {field} {given} does not match the URL's"
            )));
        }
        object["metadata"][field] = expected.into();
    }
    drop_empty_fields(&mut object);
    Ok(object)
}

fn check_metadata(kind: Kind, object: &Value, current: &Value) -> Result<(), Status> {
    let fault = fault_in(&object["metadata"], &current["metadata"]);
    fault.map_or(Ok(()), |(field, why)| Err(Status::invalid(kind, text(object, "name"), field, why)))
}

/// What only the server writes is as in `current`, which is null for a new object.
fn keep_server_fields(object: &mut Value, current: &Value) {
    if let Some(metadata) = object["metadata"].as_object_mut() {
        for field in SERVER_FIELDS {
            match current["metadata"].get(field) {
                Some(value) => metadata.insert(field.to_owned(), value.clone()),
                None => metadata.shift_remove(field),
            };
        }
    }
    if let Some(status) = current.get("status") {
        object["status"] = status.clone();
    }
}

pub async fn create(mut call: Call<'_>, body: &[u8]) -> Result<Response, Status> {
    let object = object_in(&call, body)?;
    let object = conform(&mut call, object, false)?;
    let turn = call.party.turn_to_call().await;
    let created = insert(&call, object).await?;
    drop(turn);
    Ok(answer_with(call, StatusCode::CREATED, created))
}

async fn insert(call: &Call<'_>, mut object: Value) -> Result<Value, Status> {
    let Call { api, fleet, .. } = call;
    let kind = call.target.kind;
    let is_dry_run = call.query.is_dry_run;
    keep_server_fields(&mut object, &Value::Null);
    let prefix = text(&object, "generateName").to_owned();
    let is_generated = text(&object, "name").is_empty() && !prefix.is_empty();
    let mut tried = 0;
    loop {
        tried += 1;
        if is_generated {
            object["metadata"]["name"] = generated_name(&prefix).into();
        }
        check_metadata(kind, &object, &Value::Null)?;
        api.access.prepare_to_create(call.caller, fleet, is_dry_run).await?;
        match api.store.create(fleet, kind, object.clone(), is_dry_run).await {
            Err(status) if status.reason == "AlreadyExists" && is_generated && tried < MAX_NAMES_TRIED => {}
            outcome => return outcome,
        }
    }
}

impl Edit {
    fn new(call: &mut Call<'_>, verb: Verb, body: &[u8]) -> Result<Self, Status> {
        let is_scale = call.target.subresource == Some(SCALE);
        Ok(match media_type(call).as_str() {
            _ if verb == Verb::Update => Self::Replace(object_in(call, body)?),
            MERGE_PATCH => Self::MergePatch(decode(body, false)?),
            JSON_PATCH => Self::JsonPatch(decode(body, false)?),
            // A Scale has one field and no list, so every way of merging gives the same.
            APPLY_PATCH | "application/strategic-merge-patch+json" if is_scale => {
                Self::MergePatch(decode(body, true)?)
            }
            APPLY_PATCH if call.query.manager.is_none() => {
                return Err(Status::bad_request("fieldManager is required for an apply patch"));
            }
            APPLY_PATCH => {
                let applied = conform(call, decode(body, true)?, true)?;
                if applied["metadata"].get("managedFields").is_some() {
                    return Err(Status::bad_request(
                        "metadata.managedFields cannot be applied: leave it out",
                    ));
                }
                Self::Apply(applied)
            }
            other => return Err(unsupported(other, &[JSON_PATCH, MERGE_PATCH, APPLY_PATCH])),
        })
    }

    /// The whole object as it is to be. `current` is null if an apply is to create it.
    fn wanted(&self, call: &mut Call<'_>, current: &Value) -> Result<Value, Status> {
        let agent = call.headers.get(USER_AGENT).and_then(|value| value.to_str().ok()?.split('/').next());
        let name = call
            .query
            .manager
            .clone()
            .unwrap_or_else(|| agent.unwrap_or("unknown").chars().take(128).collect());
        let api = call.api;
        let manager = Manager { name: &name, schema: api.schema(call.target.kind) };
        let is_scale = call.target.subresource == Some(SCALE);
        let mut shown = if is_scale { scale_of(current) } else { current.clone() };
        let edited = match self {
            Self::Apply(applied) => {
                let applied = manager.apply(current, applied, call.query.is_forced)?;
                return conform(call, applied, false);
            }
            Self::Replace(object) => object.clone(),
            Self::JsonPatch(patch) => apply_json_patch(shown, patch)?,
            Self::MergePatch(patch) => {
                json_patch::merge(&mut shown, patch);
                shown
            }
        };
        let mut wanted = conform(call, if is_scale { scaled(current, &edited)? } else { edited }, false)?;
        manager.note_update(current, &mut wanted)?;
        drop_empty_fields(&mut wanted);
        Ok(wanted)
    }
}

/// A `PUT` or a `PATCH`.
pub async fn change(mut call: Call<'_>, verb: Verb, body: &[u8]) -> Result<Response, Status> {
    let edit = Edit::new(&mut call, verb, body)?;
    let party = call.party.clone();
    let _turn = party.turn_to_call().await;
    let mut current = call.find().await?;
    let mut attempts = 0;
    loop {
        attempts += 1;
        let outcome = match &current {
            Some(current) => update(&mut call, &edit, current).await.map(|object| (StatusCode::OK, object)),
            None => create_by_apply(&mut call, &edit).await.map(|object| (StatusCode::CREATED, object)),
        };
        let refusal = match outcome {
            Ok((code, object)) => return Ok(answer_with(call, code, object)),
            Err(refusal) if refusal.code == StatusCode::CONFLICT && attempts < MAX_ATTEMPTS => refusal,
            Err(refusal) => return Err(refusal),
        };
        let newer = call.find().await?;
        if newer == current {
            return Err(refusal);
        }
        current = newer;
    }
}

async fn create_by_apply(call: &mut Call<'_>, edit: &Edit) -> Result<Value, Status> {
    if !matches!(edit, Edit::Apply(_)) {
        return Err(call.not_found());
    }
    let kind = call.target.kind;
    let object = edit.wanted(call, &Value::Null)?;
    if !text(&object, "uid").is_empty() {
        return Err(Status::conflict(kind, call.name(), "the object with that uid has been deleted"));
    }
    // The caller's right to patch is not enough.
    let action = Action {
        verb: Verb::Create,
        kind,
        subresource: None,
        namespace: Some(call.namespace()),
        name: Some(call.name()),
    };
    call.api.access.authorize(call.caller, action).await?;
    insert(call, object).await
}

async fn update(call: &mut Call<'_>, edit: &Edit, current: &Value) -> Result<Value, Status> {
    let kind = call.target.kind;
    let mut wanted = edit.wanted(call, current)?;
    let given = |field: &str| Some(text(&wanted, field)).filter(|given| !given.is_empty());
    check_preconditions(kind, current, given("uid"), given("resourceVersion"))?;
    check_metadata(kind, &wanted, current)?;
    keep_server_fields(&mut wanted, current);
    if wanted == *current {
        return Ok(wanted);
    }
    call.api.store.update(&call.fleet, kind, current, wanted, call.query.is_dry_run).await
}

fn check_preconditions(
    kind: Kind,
    current: &Value,
    uid: Option<&str>,
    version: Option<&str>,
) -> Result<(), Status> {
    let name = text(current, "name");
    let own_uid = text(current, "uid");
    if let Some(uid) = uid.filter(|uid| *uid != own_uid) {
        let why = format!("Precondition failed: the uid is {own_uid}, and not {}", excerpt(uid));
        return Err(Status::conflict(kind, name, why));
    }
    match version.is_some_and(|version| version != text(current, "resourceVersion")) {
        true => Err(Status::conflict(kind, name, MODIFIED)),
        false => Ok(()),
    }
}

fn scale_of(pool: &Value) -> Value {
    let fields = ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"];
    let metadata: Value = fields.into_iter().map(|field| (field, text(pool, field))).collect();
    let replicas = |part: &str| pool[part]["replicas"].as_i64().unwrap_or(0);
    json!({"kind": "Scale", "apiVersion": "autoscaling/v1", "metadata": metadata,
           "spec": {"replicas": replicas("spec")}, "status": {"replicas": replicas("status")}})
}

fn scaled(pool: &Value, scale: &Value) -> Result<Value, Status> {
    if !scale["spec"].as_object().is_some_and(|spec| spec.keys().all(|key| key == "replicas")) {
        return Err(Status::bad_request(
            "the body cannot be handled as a Scale: its spec may have only `replicas`",
        ));
    }
    let mut pool = pool.clone();
    // Go's clients leave out a 0.
    pool["spec"]["replicas"] = scale["spec"].get("replicas").cloned().unwrap_or_else(|| 0.into());
    for field in ["name", "uid", "resourceVersion"] {
        pool["metadata"][field] = scale["metadata"][field].clone();
    }
    Ok(pool)
}

/// With those of the query.
fn delete_options(call: &Call<'_>, body: &[u8]) -> Result<DeleteOptions, Status> {
    let given = if body.trim_ascii().is_empty() { json!({}) } else { object_in(call, body)? };
    let mut options: DeleteOptions = serde_json::from_value(given)
        .map_err(|error| Status::bad_request(format!("the body is not DeleteOptions: {error}")))?;
    let orphans =
        options.orphan_dependents == Some(true) || options.propagation_policy.as_deref() == Some("Orphan");
    if orphans || call.query.orphans {
        return Err(Status::bad_request(
            "propagationPolicy Orphan needs a finalizer, and there are none: use Background",
        ));
    }
    options.dry_run.take_if(|modes| modes.is_empty());
    if call.query.is_dry_run {
        options.dry_run.get_or_insert_default();
    }
    Ok(options)
}

async fn remove(call: &Call<'_>, current: &Value, options: &DeleteOptions) -> Result<(), Status> {
    let kind = call.target.kind;
    if let Some(wanted) = &options.preconditions {
        check_preconditions(kind, current, wanted.uid.as_deref(), wanted.resource_version.as_deref())?;
    }
    if options.dry_run.is_some() {
        return Ok(());
    }
    call.api.store.delete(&call.fleet, kind, current).await
}

pub async fn delete(call: Call<'_>, body: &[u8]) -> Result<Response, Status> {
    let options = delete_options(&call, body)?;
    let _turn = call.party.turn_to_call().await;
    let current = call.find().await?.ok_or_else(|| call.not_found())?;
    remove(&call, &current, &options).await?;
    Ok(success(call.target.kind, Some(&current)))
}

pub async fn delete_all(call: Call<'_>, body: &[u8]) -> Result<Response, Status> {
    let options = delete_options(&call, body)?;
    let _turn = call.party.turn_to_list().await;
    let mut token = None;
    loop {
        let listing = fetch(&call, MAX_PAGE_SIZE, token.as_deref()).await?;
        let removals: Vec<_> =
            listing.objects.iter().map(|object| remove_if_there(&call, object, &options)).collect();
        stream::iter(removals).buffer_unordered(CONCURRENT_DELETES).try_collect::<Vec<()>>().await?;
        token = listing.next_token;
        if token.is_none() {
            return Ok(success(call.target.kind, None));
        }
    }
}

async fn remove_if_there(call: &Call<'_>, object: &Value, options: &DeleteOptions) -> Result<(), Status> {
    match remove(call, object, options).await {
        Err(refusal) if refusal.code == StatusCode::NOT_FOUND => Ok(()),
        outcome => outcome,
    }
}

/// The answer to a deletion. kubectl waits until the object of that uid is gone.
pub fn success(kind: Kind, deleted: Option<&Value>) -> Response {
    let mut details = json!({"group": kind.group(), "kind": kind.plural()});
    if let Some(deleted) = deleted {
        details["name"] = text(deleted, "name").into();
        details["uid"] = text(deleted, "uid").into();
    }
    Json(json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "details": details}))
        .into_response()
}
