//! Calls to the fleet's routes for manifests.

use std::time::Duration;

use axum::http::{HeaderMap, Method};
use sandfleet_events::{
    ApiError, ErrorCode, Manifest, ManifestChange, ManifestKind, ManifestWrite, Page, SandboxId, Uid,
    WarmCounts, WarmRequest,
};
use serde_json::json;

use super::document::{Document, Record, id_for};
use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::status::Status;

/// A quiet stream has an empty line every 15 s.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(40);
const MAX_AMENDMENTS: usize = 8;
const CONTAINER: &str = "spec.podTemplate.spec.containers[0]";

fn path(kind: ManifestKind, id: &SandboxId) -> String {
    format!("manifests/{kind}/{id}")
}

pub async fn get(fleet: &Fleet, kind: ManifestKind, id: &SandboxId) -> Result<Option<Record>, ApiError> {
    Ok(fleet.get::<Option<Manifest>>(&path(kind, id), &[]).await?.map(Record::new))
}

pub async fn find(fleet: &Fleet, kind: ManifestKind, name: &str) -> Result<Option<Record>, ApiError> {
    Ok(get(fleet, kind, &id_for(name)).await?.filter(|record| record.manifest.name == name))
}

/// With `has_bare`, also the sandboxes that were claimed by other means.
pub async fn list(
    fleet: &Fleet,
    kind: ManifestKind,
    has_bare: bool,
    size: usize,
    token: Option<&str>,
) -> Result<Page<Record>, ApiError> {
    let (has_bare, size) = (has_bare.to_string(), size.to_string());
    let query = [("bare", &*has_bare), ("page_size", &*size), ("page_token", token.unwrap_or_default())];
    let page: Page<Manifest> = fleet.get(&format!("manifests/{kind}"), &query).await?;
    let shown = page.items.into_iter().filter(|manifest| fleet.shows(&manifest.key.tenant));
    Ok(Page::new(shown.map(Record::new).collect(), page.next_page_token, page.index))
}

/// A dry run gives none.
pub async fn save(
    fleet: &Fleet,
    kind: ManifestKind,
    write: &ManifestWrite,
) -> Result<Option<Record>, ApiError> {
    let method = if write.cas == 0 || write.claim.is_some() { Method::POST } else { Method::PUT };
    let saved: Option<Manifest> = fleet.call(method, &path(kind, &id_for(&write.name)), &[], write).await?;
    Ok(saved.map(Record::new))
}

/// Changes the notes of the record as it is now, whatever else is written meanwhile. None if it is gone.
pub async fn amend(
    fleet: &Fleet,
    of: &Record,
    change: impl Fn(&mut Document),
) -> Result<Option<Record>, ApiError> {
    let Manifest { key, uid, .. } = &of.manifest;
    for _ in 0..MAX_AMENDMENTS {
        let present = get(fleet, key.kind, &key.id).await?.filter(|present| present.manifest.uid == *uid);
        let Some(present) = present else { return Ok(None) };
        let mut document = present.document.clone();
        change(&mut document);
        if document == present.document {
            return Ok(Some(present));
        }
        present.check_is_whole()?;
        match save(fleet, key.kind, &present.write_of(&document)).await {
            Err(error) if error.code == ErrorCode::Conflict => {}
            outcome => return outcome,
        }
    }
    Err(ApiError::conflict(format!("{} keeps changing: try again", of.manifest.name)))
}

pub async fn delete(fleet: &Fleet, kind: ManifestKind, id: &SandboxId, uid: Uid) -> Result<(), ApiError> {
    fleet.call(Method::DELETE, &path(kind, id), &[("uid", &uid.to_string())], &()).await
}

/// With no request, the pool keeps none.
pub async fn keep_warm(
    fleet: &Fleet,
    pool: &Manifest,
    warm: Option<&WarmRequest>,
) -> Result<WarmCounts, ApiError> {
    let path = format!("{}/warm", path(pool.key.kind, &pool.key.id));
    fleet.call(Method::PUT, &path, &[("uid", &pool.uid.to_string())], &json!({"warm": warm})).await
}

pub fn outdated(kind: Kind, name: &str) -> Status {
    Status::conflict(
        kind,
        name,
        "the object has been modified; please apply your changes to the latest version and try again",
    )
}

/// The fleet's refusal of a write, with the field of the object in place of the claim's.
pub fn refusal(kind: Kind, write: &ManifestWrite, error: ApiError) -> Status {
    let (cause, why) = error.message.split_once(": ").unwrap_or_default();
    let field = match (error.code, cause) {
        (ErrorCode::AlreadyExists, _) => return Status::already_exists(kind, &write.name),
        (ErrorCode::Conflict, _) if write.cas > 0 => return outdated(kind, &write.name),
        (ErrorCode::Invalid, "image" | "template") => format!("{CONTAINER}.image"),
        (ErrorCode::Invalid, "command" | "env") => format!("{CONTAINER}.{cause}"),
        (ErrorCode::Invalid, "cpu_millis" | "cpu_max_millis" | "memory_mib" | "disk") => {
            format!("{CONTAINER}.resources")
        }
        (ErrorCode::Invalid, "process") => CONTAINER.to_owned(),
        (ErrorCode::Invalid, "driver") => "spec.podTemplate.spec.runtimeClassName".to_owned(),
        (ErrorCode::Invalid, "volumes") => "spec.podTemplate.spec.volumes".to_owned(),
        _ => return error.into(),
    };
    match kind {
        Kind::Claim => {
            Status::invalid(kind, &write.name, "spec.warmPoolRef", format!("its template's {field}: {why}"))
        }
        _ => Status::invalid(kind, &write.name, &field, why),
    }
}

/// The changes from now on. The first says which index that is.
pub struct Changes {
    answer: reqwest::Response,
    unread: Vec<u8>,
}

impl Changes {
    /// With `only_unsettled`, no sandbox that goes its way by itself, and no later index.
    pub async fn open(fleet: &Fleet, only_unsettled: bool) -> Result<Self, ApiError> {
        let only_unsettled = only_unsettled.to_string();
        let query = [("unsettled", &*only_unsettled)];
        let answer =
            fleet.send(Method::GET, "manifest-changes", &query, HeaderMap::new(), Vec::new().into()).await?;
        Ok(Self { answer, unread: Vec::new() })
    }

    /// At least one. Nothing is lost if this is dropped while it waits.
    pub async fn next(&mut self) -> Result<Vec<ManifestChange>, ApiError> {
        loop {
            let chunk = tokio::time::timeout(SILENCE_TIMEOUT, self.answer.chunk()).await;
            let chunk = chunk.ok().and_then(|chunk| chunk.ok()?);
            let chunk =
                chunk.ok_or_else(|| ApiError::unavailable("the fleet's stream of changes has ended"))?;
            let end = chunk.iter().rposition(|&byte| byte == b'\n').map(|last| self.unread.len() + last + 1);
            self.unread.extend_from_slice(&chunk);
            let Some(end) = end else { continue };
            let changes: Result<Vec<ManifestChange>, _> =
                serde_json::Deserializer::from_slice(&self.unread[..end]).into_iter().collect();
            self.unread.drain(..end);
            let changes = changes
                .map_err(|error| ApiError::unavailable(format!("a change cannot be read: {error}")))?;
            if !changes.is_empty() {
                return Ok(changes);
            }
        }
    }
}
