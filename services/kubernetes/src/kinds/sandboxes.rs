//! Creating and changing a Sandbox or a SandboxClaim.

use std::time::Duration;

use axum::http::Method;
use sandfleet_events::{
    ApiError, ErrorCode, ManifestClaim, ManifestKind, ManifestWrite, PauseOptions, ResumeOptions, Sandbox,
    SandboxState,
};
use serde_json::Value;

use super::document::{Document, Problem, Record, annotation, name_of, to_keep};
use super::fields::{Faults, first_difference};
use super::lease::{Lease, TTL_ANNOTATION, time_field};
use super::pod::{NETWORK_ANNOTATION, POOL_ANNOTATION};
use super::{claims, manifests, pod, render};
use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::status::Status;

/// Long enough to tell of an image that does not exist. After it the object is created, and waits for its image.
const FIRST_PULL_TIMEOUT: Duration = Duration::from_secs(10);
const PULL_TIMEOUT: Duration = Duration::from_secs(1);
const CONFIRMATION_TIMEOUT: &str = "2s";

fn namespace_of(fleet: &Fleet) -> &str {
    fleet.tenant().map_or("", |tenant| tenant.as_str())
}

/// The claim that the document asks for. For a SandboxClaim, the document also gains its Sandbox.
async fn claim_of(
    fleet: &Fleet,
    name: &str,
    document: &mut Document,
) -> Result<Result<ManifestClaim, Problem>, Status> {
    let mut wanted = match (&document.claim, &document.object) {
        (Some(claim), _) => match claims::resolve(fleet, name, claim).await? {
            Ok(resolved) => {
                document.object = Some(resolved.sandbox);
                resolved.wanted
            }
            Err(problem) => return Ok(Err(problem)),
        },
        (None, sandbox) => pod::claim_for(
            Kind::Sandbox,
            name,
            namespace_of(fleet),
            sandbox.as_ref().unwrap_or(&Value::Null),
        )?,
    };
    let lease = Lease::in_document(document);
    wanted.claim.ttl_seconds = lease.ttl_seconds;
    wanted.claim.shutdown_time = lease.shutdown_time;
    Ok(Ok(wanted))
}

fn with_claim(mut write: ManifestWrite, wanted: ManifestClaim, pull_timeout: Duration) -> ManifestWrite {
    write.claim = Some(Box::new(ManifestClaim { pull_timeout: Some(pull_timeout), ..wanted }));
    write
}

pub async fn create(fleet: &Fleet, kind: Kind, object: Value, is_dry_run: bool) -> Result<Value, Status> {
    let name = name_of(&object).to_owned();
    Lease::of(kind, &object)?.refuse_past(kind)?;
    if kind == Kind::Claim {
        claims::check(&name, &object)?;
    }
    let mut waiting = Document::default();
    waiting.set(kind, to_keep(object, None));
    let mut claimed = waiting.clone();
    let wanted = claim_of(fleet, &name, &mut claimed).await?.ok().filter(|_| !waiting.wants_suspension());
    let mut saved = None;
    if let Some(wanted) = wanted {
        let write = ManifestWrite {
            is_dry_run,
            ..with_claim(claimed.to_write(&name, 0), wanted, FIRST_PULL_TIMEOUT)
        };
        match manifests::save(fleet, ManifestKind::Sandbox, &write).await {
            Err(error) if error.code == ErrorCode::Pulling => {}
            outcome => saved = Some(outcome.map_err(|error| manifests::refusal(kind, &write, error))?),
        }
    }
    // What keeps it from starting is noted later, since a client may watch only for what follows the answer.
    let saved = match saved {
        Some(saved) => saved.map(as_claimed),
        None => {
            let write = ManifestWrite { is_dry_run, ..waiting.to_write(&name, 0) };
            let saved = manifests::save(fleet, ManifestKind::Sandbox, &write).await;
            saved.map_err(|error| manifests::refusal(kind, &write, error))?.map(as_waiting(&waiting))
        }
    };
    let record = saved.unwrap_or_else(|| render::unsaved(fleet, kind, &name, waiting));
    render::object(&record, kind).ok_or_else(|| Status::not_found(kind, &name))
}

/// The Python client waits for a later version than the one that it has created, so none is born ready or finished.
fn as_claimed(mut record: Record) -> Record {
    let manifest = &mut record.manifest;
    let is_further = |state| ![SandboxState::Pending, SandboxState::Starting].contains(&state);
    if let Some(status) = manifest.status.as_mut().filter(|status| is_further(status.state)) {
        status.state = SandboxState::Starting;
        status.reason = None;
        status.message = None;
        status.is_frozen = false;
        // The claim is the event after the manifest.
        manifest.modify_index = manifest.create_index + 1;
    }
    record
}

/// Likewise for one that was saved with no claim.
fn as_waiting(document: &Document) -> impl FnOnce(Record) -> Record {
    move |mut record| {
        record.manifest.modify_index = record.manifest.create_index;
        record.manifest.status = None;
        record.document = document.clone();
        record
    }
}

/// Claims the sandbox of a record that has none, or notes why it cannot. Gives that problem.
pub async fn start(fleet: &Fleet, record: &Record) -> Result<Option<Problem>, ApiError> {
    record.check_is_whole()?;
    let mut document =
        Document { problem: None, must_renew: false, must_switch: false, ..record.document.clone() };
    let problem = match claim_of(fleet, &record.manifest.name, &mut document).await {
        Ok(Ok(wanted)) => {
            let write = with_claim(record.write_of(&document), wanted, PULL_TIMEOUT);
            match manifests::save(fleet, ManifestKind::Sandbox, &write).await {
                Ok(_) => return Ok(None),
                Err(error) if error.code == ErrorCode::Pulling => {
                    Problem::passing(error.message.split(". That goes on").next().unwrap_or_default())
                }
                Err(error) if error.code == ErrorCode::Conflict || error.code.is_transient() => {
                    return Err(error);
                }
                Err(error) => Problem::new("ReconcilerError", error.message),
            }
        }
        Ok(Err(problem)) => problem,
        Err(status) => return Err(ApiError::unavailable(status.message)),
    };
    if record.document.problem.as_ref() != Some(&problem) {
        let noted = Document { problem: Some(problem.clone()), ..record.document.clone() };
        manifests::save(fleet, ManifestKind::Sandbox, &record.write_of(&noted)).await?;
    }
    Ok(Some(problem))
}

pub async fn update(
    fleet: &Fleet,
    kind: Kind,
    record: Record,
    wanted: Value,
    is_dry_run: bool,
) -> Result<Value, Status> {
    let name = record.manifest.name.clone();
    let before = record.document.get(kind).ok_or_else(|| Status::not_found(kind, &name))?;
    let after = to_keep(wanted, Some(before));
    let lease = Lease::of(kind, &after)?;
    if Lease::of(kind, before).ok().and_then(|lease| lease.shutdown_time) != lease.shutdown_time {
        lease.refuse_past(kind)?;
    }
    let has_sandbox = record.manifest.status.is_some();
    if kind == Kind::Claim {
        claims::check(&name, &after)?;
    } else if !has_sandbox {
        pod::claim_for(kind, &name, namespace_of(fleet), &after)?;
    }
    let mut document = record.document.clone();
    document.set(kind, after.clone());
    let renews = Lease::in_document(&document) != Lease::in_document(&record.document);
    let switches = document.wants_suspension() != record.document.wants_suspension();
    let faults = Faults::default();
    if has_sandbox {
        check_fixed(kind, before, &after, &faults);
    }
    let over = "the sandbox has ended, and cannot run again: delete the object, and create it anew";
    if record.is_over() && renews {
        let is_ttl = annotation(before, TTL_ANNOTATION) != annotation(&after, TTL_ANNOTATION);
        faults.add(
            if is_ttl {
                format!("metadata.annotations[{TTL_ANNOTATION}]")
            } else {
                time_field(kind).to_owned()
            },
            over,
        );
    }
    if record.is_over() && switches {
        faults.add("spec.operatingMode", over);
    }
    faults.check(kind, &name)?;
    document.must_renew |= renews && has_sandbox;
    document.must_switch |= switches && has_sandbox;
    document.problem.take_if(|_| before["spec"] != after["spec"] || !has_sandbox && renews);

    let write = ManifestWrite { is_dry_run, ..record.write_of(&document) };
    let saved = manifests::save(fleet, ManifestKind::Sandbox, &write).await;
    let saved = match saved.map_err(|error| manifests::refusal(kind, &write, error))? {
        // The change is logged as due, so if it cannot be applied now it will be later.
        Some(saved) if saved.document.is_due() => apply(fleet, &saved).await.ok().flatten().unwrap_or(saved),
        Some(saved) => saved,
        None => Record { document, ..record },
    };
    render::object(&saved, kind).ok_or_else(|| Status::not_found(kind, &name))
}

/// Refuses changes to what a sandbox got when it was claimed.
fn check_fixed(kind: Kind, before: &Value, after: &Value, faults: &Faults) {
    let why = "cannot be changed once the sandbox is claimed: delete the object, and create it anew";
    let fixed: &[&str] = match kind {
        Kind::Claim => &["warmPoolRef", "env", "additionalPodMetadata"],
        _ => &["podTemplate/spec", "volumeClaimTemplates"],
    };
    for field in fixed {
        let [before, after] = [before, after]
            .map(|object| object["spec"].pointer(&format!("/{field}")).unwrap_or(&Value::Null));
        if let Some(path) = first_difference(&format!("spec.{}", field.replace('/', ".")), before, after) {
            faults.add(path, why);
        }
    }
    if after["spec"]["service"] == true {
        faults.add("spec.service", why);
    }
    for own in [NETWORK_ANNOTATION, POOL_ANNOTATION] {
        if annotation(before, own) != annotation(after, own) {
            faults.add(format!("metadata.annotations[{own}]"), why);
        }
    }
}

/// Brings a new lease or mode to the sandbox, as far as its state allows now. Gives the record as it is then.
pub async fn apply(fleet: &Fleet, record: &Record) -> Result<Option<Record>, ApiError> {
    let document = &record.document;
    let (lease, is_suspended) = (Lease::in_document(document), document.wants_suspension());
    let outcome = act(fleet, record, lease).await;
    if outcome.as_ref().is_err_and(|error| error.code == ErrorCode::Conflict) {
        return outcome.map(|_| None);
    }
    manifests::amend(fleet, record, |present| {
        // Another write may have come between, and even been applied before this one.
        let Done { has_lease, has_mode } = outcome.as_ref().copied().unwrap_or_default();
        if has_lease && document.must_renew {
            present.must_renew = Lease::in_document(present) != lease;
        }
        if has_mode && document.must_switch {
            present.must_switch = present.wants_suspension() != is_suspended;
        }
        present.problem = outcome.as_ref().err().map(|error| Problem::passing(error.message.as_str()));
    })
    .await
}

#[derive(Clone, Copy, Default)]
struct Done {
    has_lease: bool,
    has_mode: bool,
}

async fn act(fleet: &Fleet, record: &Record, lease: Lease) -> Result<Done, ApiError> {
    let document = &record.document;
    let path = |verb: &str| format!("sandboxes/{}/{verb}", record.manifest.key.id);
    let (pause, resume, renew) = (path("pause"), path("resume"), path("renew"));
    let uid = record.sandbox_uid();
    let query = [("timeout", CONFIRMATION_TIMEOUT), ("uid", uid.as_str())];
    let all = Done { has_lease: true, has_mode: true };
    match (record.state(), document.must_switch.then(|| document.wants_suspension())) {
        (Some(SandboxState::Running), Some(true)) => {
            fleet.call::<Sandbox>(Method::POST, &pause, &query, &PauseOptions::default()).await.map(|_| all)
        }
        (Some(SandboxState::Paused), Some(false)) => {
            let mut options = ResumeOptions::default();
            options.ttl_seconds = lease.ttl_seconds;
            options.shutdown_time = lease.shutdown_time;
            let mut resumed = fleet.call::<Sandbox>(Method::POST, &resume, &query, &options).await;
            // Only its files were saved, so it starts afresh from them, as a Pod would.
            if resumed.as_ref().is_err_and(|error| error.code == ErrorCode::Conflict) {
                options.memory = Some(false);
                resumed = fleet.call(Method::POST, &resume, &query, &options).await;
            }
            Ok(Done { has_lease: true, has_mode: resumed?.status.state == SandboxState::Running })
        }
        // The lease is given when it resumes.
        (Some(SandboxState::Paused), Some(true)) => Ok(all),
        (Some(SandboxState::Paused), None) if document.wants_suspension() => Ok(all),
        (Some(state @ (SandboxState::Starting | SandboxState::Running | SandboxState::Paused)), _) => {
            if document.must_renew {
                fleet.call::<Sandbox>(Method::POST, &renew, &query, &lease.renewal()).await?;
            }
            Ok(Done { has_lease: true, has_mode: state == SandboxState::Running })
        }
        _ => Ok(Done::default()),
    }
}
