//! A record as the objects that clients see.

use chrono::{DateTime, SecondsFormat, Utc};
use sandfleet_events::{Manifest, ManifestContent, ManifestKey, Reason, SandboxState, Timestamp, Uid};
use serde_json::{Map, Value, json};

use super::document::{
    DEADLINE_ANNOTATION, Document, MESSAGE_ANNOTATION, Record, generation_of, id_for, manifest_kind,
};
use super::lease::{Lease, now};
use crate::fleet::Fleet;
use crate::kind::Kind;

/// In whole seconds, as Kubernetes has its times. A deadline is then never later than the one that was granted.
fn time(time: Timestamp) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// A claim and its Sandbox share a manifest, and must not share a uid.
fn object_uid(uid: Uid, kind: Kind) -> String {
    let digits = uid.to_string();
    format!("{}-{}-8000-800{}-00000000{}", &digits[..8], &digits[8..12], kind as u8, &digits[12..])
}

pub fn manifest_uid(uid: &str) -> Option<Uid> {
    [uid.get(..8)?, uid.get(9..13)?, uid.get(32..)?].concat().parse().ok()
}

/// The record that a dry run would have made of a new document.
pub fn unsaved(fleet: &Fleet, kind: Kind, name: &str, document: Document) -> Record {
    let key = ManifestKey {
        tenant: fleet.tenant().cloned().unwrap_or_default(),
        kind: manifest_kind(kind),
        id: id_for(name),
    };
    let content = ManifestContent::Document { document: String::new(), secrets: None, is_redacted: false };
    let (name, created_at) = (name.to_owned(), now());
    let manifest = Manifest {
        key,
        name,
        uid: Uid(0),
        created_at,
        create_index: 0,
        modify_index: 0,
        content,
        status: None,
    };
    Record { manifest, document }
}

/// None if the record has no object of this kind.
pub fn object(record: &Record, kind: Kind) -> Option<Value> {
    let Record { manifest, document } = record;
    let is_claimed = kind == Kind::Sandbox && document.claim.is_some();
    // Only the claim itself is retained.
    if manifest_kind(kind) != manifest.key.kind || is_claimed && record.has_expired() {
        return None;
    }
    let kept = document.get(kind)?;
    let mut metadata = json!({
        "name": manifest.name,
        "namespace": manifest.key.tenant,
        "uid": object_uid(manifest.uid, kind),
        "resourceVersion": manifest.modify_index.to_string(),
        "creationTimestamp": time(manifest.created_at),
    });
    for (field, value) in kept["metadata"].as_object()? {
        if metadata.get(field).is_none() {
            metadata[field] = value.clone();
        }
    }
    if is_claimed && metadata.get("ownerReferences").is_none() {
        metadata["ownerReferences"] = json!([{
            "apiVersion": Kind::Claim.api_version(), "kind": Kind::Claim.name(), "name": manifest.name,
            "uid": object_uid(manifest.uid, Kind::Claim), "controller": true, "blockOwnerDeletion": true,
        }]);
    }
    if let Some(deadline) = deadline(record) {
        metadata["annotations"][DEADLINE_ANNOTATION] = time(deadline).into();
    }
    if let Some(problem) = document.problem.as_ref().filter(|_| kind == Kind::WarmPool) {
        metadata["annotations"][MESSAGE_ANNOTATION] = problem.message.as_str().into();
    }
    let mut object = json!({"apiVersion": kind.api_version(), "kind": kind.name(), "metadata": metadata, "spec": kept["spec"]});
    let stock = document.stock.unwrap_or_default();
    match kind {
        Kind::Sandbox | Kind::Claim => object["status"] = status(record, kind, generation_of(kept)),
        Kind::WarmPool => {
            let (placed, ready) = (stock.counts.placed, stock.counts.ready);
            object["status"] =
                json!({"replicas": placed, "readyReplicas": ready, "observedGeneration": stock.generation});
        }
        Kind::Template => {}
    }
    Some(object)
}

/// A pause replaces the lease with a long one, but the object's time still counts.
fn deadline(record: &Record) -> Option<Timestamp> {
    let granted = record.manifest.status.as_ref()?.deadline?;
    let is_counted_here = record.state() == Some(SandboxState::Paused) || record.document.has_expired;
    let own = is_counted_here.then(|| Lease::in_document(&record.document).shutdown_time).flatten();
    Some(own.map_or(granted, |own| own.rounded_up_to_second().min(granted)))
}

struct Condition<'a> {
    kind: &'static str,
    is_true: bool,
    reason: &'a str,
    message: String,
}

fn finished(record: &Record) -> Option<Condition<'static>> {
    let status = record.manifest.status.as_ref()?;
    let reason = status.reason.filter(|reason| ![Reason::Expired, Reason::Released].contains(reason))?;
    let mut message = match status.exit_code.filter(|_| reason == Reason::Exited) {
        Some(code) => format!("its command exited with code {code}"),
        None => format!("the sandbox has {} ({reason})", reason.state()),
    };
    message.extend(status.message.iter().map(|more| format!(": {more}")));
    let has_succeeded = reason == Reason::Exited && status.exit_code == Some(0);
    Some(Condition {
        kind: "Finished",
        is_true: true,
        reason: if has_succeeded { "PodSucceeded" } else { "PodFailed" },
        message,
    })
}

fn ready(record: &Record, kind: Kind) -> Condition<'_> {
    let (document, is_claim) = (&record.document, kind == Kind::Claim);
    let problem = document.problem.as_ref();
    let own = record.manifest.status.as_ref().and_then(|status| status.message.clone());
    let why = |usual: &str| {
        problem.map(|problem| problem.message.clone()).or(own.clone()).unwrap_or_else(|| usual.to_owned())
    };
    let waits = problem.and_then(|problem| problem.reason.as_deref()).unwrap_or("DependenciesNotReady");
    let (reason, message) = match (record.state(), finished(record)) {
        _ if record.has_expired() => {
            (if is_claim { "ClaimExpired" } else { "SandboxExpired" }, "its lease has ended".to_owned())
        }
        (_, Some(finished)) => (finished.reason, finished.message),
        _ if record.is_over() => ("DependenciesNotReady", "the sandbox has been released".to_owned()),
        (Some(SandboxState::Running), _) if !(document.must_switch && document.wants_suspension()) => {
            ("DependenciesReady", why("the sandbox is running"))
        }
        (state, _) if state == Some(SandboxState::Paused) || document.wants_suspension() => {
            ("SandboxSuspended", why("the sandbox is suspended"))
        }
        (None, _) if is_claim && problem.is_none_or(|problem| problem.reason.is_none()) => {
            ("SandboxMissing", why("no sandbox has been claimed yet"))
        }
        (Some(SandboxState::Starting), _) => (waits, why("the sandbox is starting")),
        (None, _) => (waits, why("no sandbox has been claimed yet")),
        _ => (waits, why("the sandbox waits for a worker")),
    };
    Condition { kind: "Ready", is_true: reason == "DependenciesReady", reason, message }
}

fn suspended(record: &Record) -> Condition<'static> {
    let (status, is_wanted) = (record.manifest.status.as_ref(), record.document.wants_suspension());
    let (reason, message) = match status {
        None if is_wanted => ("PodTerminated", "it starts once it is set to Running"),
        Some(status) if status.is_frozen => ("PodTerminated", "the sandbox is paused"),
        Some(status) if status.state == SandboxState::Paused || is_wanted && record.document.must_switch => {
            ("PodTerminating", "the sandbox is being paused")
        }
        _ => ("NotSuspended", "the sandbox is not paused"),
    };
    Condition { kind: "Suspended", is_true: reason == "PodTerminated", reason, message: message.to_owned() }
}

fn status(record: &Record, kind: Kind, generation: u64) -> Value {
    let Record { manifest, document } = record;
    let since = time(manifest.status.as_ref().map_or(manifest.created_at, |status| status.since));
    // A change that has not reached the sandbox has not been observed, unless there is a reason to show.
    let is_behind = document.is_due() && document.problem.is_none() && !record.is_over();
    let observed = generation.saturating_sub(is_behind.into()).max(1);
    let suspension = (kind == Kind::Sandbox && !record.is_over()).then(|| suspended(record));
    let conditions = [Some(ready(record, kind)), suspension, finished(record)].into_iter().flatten();
    let conditions = conditions.map(|Condition { kind, is_true, reason, message }| {
        json!({
            "type": kind, "status": if is_true { "True" } else { "False" }, "reason": reason, "message": message,
            "lastTransitionTime": since, "observedGeneration": observed,
        })
    });
    let mut status = Map::from_iter([("conditions".to_owned(), conditions.collect::<Value>())]);
    if kind == Kind::Claim {
        let has_sandbox = document.object.is_some() && !record.has_expired();
        status.insert(
            "sandbox".to_owned(),
            if has_sandbox { json!({"name": manifest.name}) } else { json!({}) },
        );
    } else if let Some(worker) =
        manifest.status.as_ref().filter(|_| !record.is_over()).and_then(|it| it.worker.as_ref())
    {
        status.insert("nodeName".to_owned(), worker.as_str().into());
    }
    status.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_is_a_uuid_that_leads_back_to_its_manifest() {
        let uid = object_uid(Uid(0x0123_4567_89ab_cdef), Kind::Claim);
        assert_eq!(uid, "01234567-89ab-8000-8001-00000000cdef");
        assert_eq!(manifest_uid(&uid), Some(Uid(0x0123_4567_89ab_cdef)));
    }
}
