//! `/volumes`, and `/volumecontent`, whose callers have a volume's token and no API key.
//!
//! As a sandbox's access token, that is an HMAC of the volume's uid and the API key's id, and ends with the key.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::IntoResponse;
use sandfleet_events::{
    ApiError, EntryKind, ErrorCode, MAX_PAGE_SIZE, NewVolume, TenantId, Token, TokenId, Volume, VolumeEntry,
    VolumeMount, VolumeName, excerpt,
};
use sandfleet_guest_protocol::Empty;
use sandfleet_model::View;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use super::access::{KEY_DELAY, holder_of, is_same};
use super::call::{Call, finish};
use super::failure::{Failure, Outcome};
use crate::data_plane::VolumeFiles;
use crate::errors::lacks_key;
use crate::http::answer::json;
use crate::http::request::{Query, discard, read_json};
use crate::http::volumes::{attributes_in, download, path_in};
use crate::state::{Api, Freshness};

const CONTENT_PREFIX: &str = "/volumecontent/";
/// E2B's list has no pages, so all of it is in memory.
const MAX_LISTED_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Mount {
    name: VolumeName,
    path: String,
}

pub(super) fn for_claim(mounts: Option<Vec<Mount>>) -> Option<Vec<VolumeMount>> {
    let mounts = mounts.filter(|mounts| !mounts.is_empty())?.into_iter();
    Some(mounts.map(|Mount { name, path }| VolumeMount::new(name, path, false)).collect())
}

fn token_for(api: &Api, volume: &Volume, holder: &TokenId) -> Result<String, ApiError> {
    let keys = api.keys();
    let key = keys.as_of(volume.created_at - KEY_DELAY).ok_or_else(lacks_key)?;
    let mac = key.sign("volume", &[&volume.uid.0.to_be_bytes(), holder.as_str().as_bytes()]);
    Ok(hex::encode(mac) + holder.as_str())
}

/// By its uid, which is what E2B calls its id, or by its name.
fn find(view: &View, tenant: &TenantId, id: &str) -> Result<Volume, ApiError> {
    let by_uid = id.parse().ok().and_then(|uid| view.volume_by_uid(tenant, uid));
    let volume = by_uid.or_else(|| view.volume(tenant, &id.parse().ok()?).ok());
    volume.ok_or_else(|| ApiError::not_found(format!("volume {} was not found: check the id", excerpt(id))))
}

fn listed(volume: &Volume) -> Value {
    json!({"volumeID": volume.uid, "name": volume.name})
}

/// A viewer's token is empty.
fn with_token(call: &Call, volume: &Volume) -> Result<Value, ApiError> {
    let mut shown = listed(volume);
    shown["token"] = match call.may(Method::GET, &format!("volumes/{}/files", volume.name)) {
        Ok(()) => token_for(call.api(), volume, &call.token.id)?.into(),
        Err(_) => "".into(),
    };
    Ok(shown)
}

fn all_of(view: &View, tenant: &TenantId) -> Result<Vec<Value>, ApiError> {
    let (mut volumes, mut token) = (Vec::new(), None);
    loop {
        let page = view.list_volumes(Some(tenant), None, token.as_deref())?;
        volumes.extend(page.items.iter().map(listed));
        token = page.next_page_token;
        if token.is_none() {
            return Ok(volumes);
        }
    }
}

/// `rest` is what follows `/volumes`.
pub(super) async fn answer(call: &Call, method: &str, rest: &[&str], query: Query, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Named {
        name: VolumeName,
    }
    finish(&query)?;
    call.may(Method::GET, "volumes")?;
    let api = call.api();
    match (method, rest) {
        ("POST", []) => {
            let Named { name } = read_json(body).await?;
            let volume = call.native(Method::POST, "volumes", &NewVolume::new(name, None)).await?;
            Ok(json(StatusCode::CREATED, &with_token(call, &volume)?))
        }
        ("GET", []) => {
            let tenant = call.tenant.clone();
            Ok(json(StatusCode::OK, &api.scan(Freshness::Fresh, move |view| all_of(view, &tenant)).await??))
        }
        ("GET", [id]) => {
            let volume = find(api.read(Freshness::Fresh).await?, &call.tenant, id)?;
            Ok(json(StatusCode::OK, &with_token(call, &volume)?))
        }
        ("DELETE", [id]) => {
            let volume = find(api.read(Freshness::Fresh).await?, &call.tenant, id)?;
            call.native::<IgnoredAny>(Method::DELETE, &format!("volumes/{}", volume.name), &Empty {}).await?;
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        _ => Err(unsupported()),
    }
}

fn unsupported() -> Failure {
    Failure::new(
        StatusCode::NOT_IMPLEMENTED,
        "this is no route of volumes that sandfleet has: see docs/volumes.md",
    )
}

pub(super) fn is_content(uri: &Uri) -> bool {
    uri.path().starts_with(CONTENT_PREFIX)
}

/// The volume's id, and the word after it.
fn content_route(uri: &Uri) -> (&str, &str) {
    uri.path().strip_prefix(CONTENT_PREFIX).and_then(|rest| rest.split_once('/')).unwrap_or_default()
}

/// The volume, and the API key that got the request's token, by what this server has read so far.
pub(super) fn check_token(
    api: &Api,
    uri: &Uri,
    headers: &HeaderMap,
) -> Result<(Volume, Arc<Token>), ApiError> {
    let refuse = || {
        let message = "the bearer is not this volume's token: connect to the volume again to get one";
        ApiError::new(ErrorCode::Unauthenticated, message)
    };
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = header.map_or("", |(_, given)| given.trim()).as_bytes();
    let holder = holder_of(given).and_then(|holder| api.valid_token(&holder).ok()).ok_or_else(refuse)?;
    // Only by its uid, so that no name can be guessed without a token.
    let uid = content_route(uri).0.parse().map_err(|_| refuse())?;
    let volume = api.view.volume_by_uid(&holder.tenant.clone().unwrap_or_default(), uid);
    let volume =
        volume.ok_or_else(|| ApiError::not_found(format!("volume {uid} was not found: check the id")))?;
    if is_same(&token_for(api, &volume, &holder.id)?, given) { Ok((volume, holder)) } else { Err(refuse()) }
}

pub(super) async fn content(api: &Arc<Api>, head: Parts, mut body: Body) -> Outcome {
    let outcome = serve_content(api, head, &mut body).await;
    discard(body);
    outcome
}

async fn serve_content(api: &Arc<Api>, mut head: Parts, body: &mut Body) -> Outcome {
    api.data_plane.catch_up().await?;
    let (volume, holder) = match check_token(api, &head.uri, &head.headers) {
        Ok(found) => found,
        Err(_) => {
            api.data_plane.confirm_view().await?;
            check_token(api, &head.uri, &head.headers)?
        }
    };
    let files = api.files_of(&volume, holder.id.clone())?;
    head.extensions.insert(holder);
    let mut query = Query::from_request_parts(&mut head, api).await?;
    let (path, attributes) = (path_in(&mut query)?, attributes_in(&mut query)?);
    let (force, depth) = (query.flag("force")?.unwrap_or_default(), query.number("depth")?);
    finish(&query)?;
    let (status, entry) = match (head.method.as_str(), content_route(&head.uri).1) {
        ("GET", "path") => (StatusCode::OK, files.stat(&path).await?),
        ("PATCH", "path") => {
            let attributes = read_json(std::mem::take(body)).await?;
            (StatusCode::OK, files.change(&path, attributes).await?)
        }
        ("DELETE", "path") => {
            files.delete(&path).await?;
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        ("GET", "dir") => return Ok(json(StatusCode::OK, &list(&files, &path, depth).await?)),
        ("POST", "dir") => (StatusCode::CREATED, files.make_folder(&path, attributes, force).await?),
        ("GET", "file") => return Ok(download(files.read(&path).await?)),
        ("PUT", "file") => (StatusCode::CREATED, files.write(&path, attributes, force, body).await?),
        _ => return Err(unsupported()),
    };
    Ok(json(status, &Shown(entry)))
}

async fn list(files: &VolumeFiles, path: &str, depth: Option<u64>) -> Result<Vec<Shown>, ApiError> {
    let (mut entries, mut bytes) = (Vec::<Shown>::new(), 0);
    loop {
        let after = entries.last().map(|Shown(last)| last.path.clone());
        let page = files.list(path, depth, after, MAX_PAGE_SIZE).await?;
        let size = |entry: &VolumeEntry| {
            ENTRY_BYTES + entry.path.len() + entry.target.as_ref().map_or(0, String::len)
        };
        bytes += page.entries.iter().map(size).sum::<usize>();
        let is_last = !page.has_more || page.entries.is_empty();
        entries.extend(page.entries.into_iter().map(Shown));
        if is_last {
            return Ok(entries);
        }
        if bytes > MAX_LISTED_BYTES {
            let message =
                format!("there are over {} entries: list a smaller folder, or fewer levels", entries.len());
            return Err(ApiError::new(ErrorCode::TooLarge, message));
        }
    }
}

/// An entry in E2B's form.
struct Shown(VolumeEntry);

impl Serialize for Shown {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = &self.0;
        let kind = match entry.kind {
            EntryKind::File => "file",
            EntryKind::Folder => "directory",
            EntryKind::Link => "symlink",
            _ => "unknown",
        };
        let mut shown = json!({
            "name": entry.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/"),
            "type": kind,
            "path": entry.path,
            "size": entry.bytes,
            "mode": entry.mode,
            "uid": entry.uid,
            "gid": entry.gid,
            "atime": entry.accessed_at,
            "mtime": entry.modified_at,
            "ctime": entry.changed_at,
        });
        if let Some(target) = &entry.target {
            shown["target"] = target.as_str().into();
        }
        shown.serialize(serializer)
    }
}
