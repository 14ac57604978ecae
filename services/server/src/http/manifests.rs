//! `/v1/manifests` and `/v1/manifest-changes`. They are for `sandfleet kubernetes`, and no part of the public API.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::routing::{get, put};
use sandfleet_events::{
    ApiError, Encoding, ManifestChange, ManifestKey, ManifestKind, ManifestWrite, Page, Role, SandboxId,
    TenantId, Token, Uid, excerpt,
};
use sandfleet_model::{Keys, ManifestFollower, ManifestUpdate};
use tokio::sync::broadcast::error::TryRecvError;
use tokio::time::{Instant, timeout};

use super::answer::{Answer, Refusal, ok, typed};
use super::request::{Id, Query, State, read_json};
use crate::admission::party_of;
use crate::lane::Lane;
use crate::state::Api;

/// A stream that has nothing to say checks its token this often.
const TOKEN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// An empty line goes out after this much quiet, so that proxies keep the stream open.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const CHUNK_BYTES: usize = 64 << 10;

pub(super) fn router() -> Router<Arc<Api>> {
    Router::new()
        .route("/v1/manifest-changes", get(follow))
        .route("/v1/manifests/{kind}", get(list))
        .route("/v1/manifests/{kind}/{id}", get(read).post(save).put(save).delete(delete))
        .route("/v1/manifests/{kind}/{id}/warm", put(keep_warm))
}

/// The `{kind}` of the path.
struct Kind(ManifestKind);

impl FromRequestParts<Arc<Api>> for Kind {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Api>) -> Result<Self, Refusal> {
        let text = parts.uri.path().split('/').nth(3).unwrap_or_default();
        let unknown = |_| ApiError::not_found(format!("{} is not a kind of manifest", excerpt(text)));
        Ok(Self(text.parse().map_err(unknown)?))
    }
}

fn key_of(query: &Query, kind: ManifestKind, id: SandboxId) -> ManifestKey {
    ManifestKey { tenant: query.acting_tenant(), kind, id }
}

fn uid_in(query: &mut Query) -> Result<Uid, ApiError> {
    query.take("uid")?.ok_or_else(|| ApiError::invalid("uid: is missing: add ?uid="))
}

/// Only who could read the values inside the sandbox gets them here.
fn keys_for(api: &Api, token: &Token) -> Option<Keys> {
    matches!(token.role, Role::Admin | Role::Tenant).then(|| api.keys())
}

async fn read(api: State, Kind(kind): Kind, Id(id): Id<SandboxId>, query: Query) -> Answer {
    let found = api.read(query.finish()?).await?.manifest(&key_of(&query, kind, id));
    ok(&found.map(|found| found.show(keys_for(&api, &query.token).as_ref())))
}

/// With `?bare`, also the live sandboxes that have no manifest.
async fn list(api: State, Kind(kind): Kind, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    let (has_bare, tenant) = (query.flag("bare")? == Some(true), query.tenant.clone());
    let listing = api.scan(query.finish()?, move |view| {
        view.list_manifests(tenant.as_ref(), kind, has_bare, size, token.as_deref())
    });
    let (page, keys) = (listing.await??, keys_for(&api, &query.token));
    let items: Vec<_> = page.items.iter().map(|listed| listed.show(keys.as_ref())).collect();
    ok(&Page::new(items, page.next_page_token, page.index))
}

/// A `POST` is in the lane of claims, and a `PUT` in that of leases, so only the first may create or claim.
async fn save(
    api: State,
    Kind(kind): Kind,
    Id(id): Id<SandboxId>,
    query: Query,
    method: Method,
    body: Body,
) -> Answer {
    let write: ManifestWrite = read_json(body).await?;
    query.finish()?;
    if method == Method::PUT && (write.cas == 0 || write.claim.is_some()) {
        return Err(ApiError::invalid("a PUT neither creates nor claims: send a POST").into());
    }
    let saved = api.save_manifest(&query.caller, key_of(&query, kind, id), write).await?;
    ok(&saved.map(|saved| saved.show(keys_for(&api, &query.token).as_ref())))
}

async fn delete(api: State, Kind(kind): Kind, Id(id): Id<SandboxId>, mut query: Query) -> Answer {
    let uid = uid_in(&mut query)?;
    query.finish()?;
    ok(&api.delete_manifest(&query.caller, key_of(&query, kind, id), uid).await?)
}

async fn keep_warm(
    api: State,
    Kind(kind): Kind,
    Id(id): Id<SandboxId>,
    mut query: Query,
    body: Body,
) -> Answer {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Wanted {
        warm: Option<sandfleet_events::WarmRequest>,
    }
    let Wanted { warm } = read_json(body).await?;
    let uid = uid_in(&mut query)?;
    query.finish()?;
    if kind != ManifestKind::WarmPool {
        return Err(ApiError::invalid("only a warm pool is kept warm").into());
    }
    ok(&Box::pin(api.keep_warm(&query.caller, key_of(&query, kind, id), uid, warm)).await?)
}

/// Lines of JSON, from now on. The first says which index that is. With `?unsettled`, only the manifests that may
/// need somebody to act. The stream ends once it cannot tell of every change, and its reader must then list again.
async fn follow(api: State, mut query: Query) -> Answer {
    let has_all = query.flag("unsettled")? != Some(true);
    let party = party_of(&query.token, || query.tenant.clone());
    let share = api.feeds.open.try_take(&party, 1).ok_or_else(|| {
        api.admission
            .refuse(Lane::History, format!("{party} has too many feeds open: close one, and try again"))
    })?;
    let follower = api.scan(query.finish()?, move |view| view.follow_manifests(has_all)).await?;
    let first = line(&ManifestChange::Reached(follower.index));
    let stream =
        Stream { api: Arc::clone(&api), token: query.token, tenant: query.tenant, has_all, follower };
    let rest = futures::stream::unfold((stream, share), async |(mut stream, share)| {
        Some((stream.next_chunk().await?, (stream, share)))
    });
    let chunks = futures::StreamExt::chain(futures::stream::iter([first]), rest);
    let chunks = futures::StreamExt::map(chunks, Ok::<_, std::convert::Infallible>);
    Ok(typed(StatusCode::OK, "application/x-ndjson", Body::from_stream(chunks)))
}

fn line(change: &ManifestChange) -> Vec<u8> {
    let mut line = Encoding::Json.encode(change);
    line.push(b'\n');
    line
}

struct Stream {
    api: Arc<Api>,
    token: Arc<Token>,
    tenant: Option<TenantId>,
    has_all: bool,
    follower: ManifestFollower,
}

impl Stream {
    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        let keepalive_at = Instant::now() + KEEPALIVE_INTERVAL;
        loop {
            let first = timeout(TOKEN_CHECK_INTERVAL, self.follower.updates.recv()).await;
            self.api.valid_token(&self.token.id).ok()?;
            let chunk = match first {
                Ok(update) => self.chunk_from(update.ok()?)?,
                Err(_) => Vec::new(),
            };
            match chunk.is_empty() {
                false => return Some(chunk),
                true if Instant::now() >= keepalive_at => return Some(b"\n".into()),
                true => {}
            }
        }
    }

    /// This update, and those that wait behind it.
    fn chunk_from(&mut self, mut update: ManifestUpdate) -> Option<Vec<u8>> {
        let keys = keys_for(&self.api, &self.token);
        let mut chunk = Vec::new();
        loop {
            let is_own = |tenant: &TenantId| self.tenant.as_ref().is_none_or(|own| own == tenant);
            let change = match update {
                ManifestUpdate::Saved(listed) => (is_own(listed.tenant())
                    && (self.has_all || !listed.is_settled()))
                .then(|| ManifestChange::Saved(Box::new(listed.show(keys.as_ref())))),
                ManifestUpdate::Removed(gone) => (is_own(&gone.key.tenant)
                    && (self.has_all || gone.key.kind != ManifestKind::Sandbox))
                    .then(|| ManifestChange::Removed {
                        key: gone.key.clone(),
                        name: gone.name.clone(),
                        index: gone.index,
                    }),
                ManifestUpdate::Reached(index) => self.has_all.then_some(ManifestChange::Reached(index)),
                ManifestUpdate::Lost => return None,
            };
            chunk.extend(change.iter().flat_map(line));
            if chunk.len() >= CHUNK_BYTES {
                return Some(chunk);
            }
            update = match self.follower.updates.try_recv() {
                Ok(next) => next,
                Err(TryRecvError::Empty) => return Some(chunk),
                Err(TryRecvError::Lagged(_) | TryRecvError::Closed) => return None,
            };
        }
    }
}
