//! The files of a build's `COPY`. The SDKs upload them with no key, so the URL is signed, for one hash and one key.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, Request, StatusCode, Uri};
use axum::response::IntoResponse;
use sandfleet_events::{ApiError, Digest, ErrorCode, Role, Timestamp, Token, TokenId};
use sandfleet_model::{Caller, Key};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::errors::lacks_key;
use crate::http::answer::json;
use crate::http::e2b::call::Call;
use crate::http::e2b::failure::Outcome;
use crate::http::rewriting::FORWARDED_PROTO;
use crate::state::{Api, Freshness, LinkHosts};

const UPLOAD_PATH: &str = "/templates/upload";
/// For the upload to begin.
const URL_TTL: Duration = Duration::from_hours(1);

/// The URL's query.
#[derive(Serialize, Deserialize)]
struct Grant {
    hash: Digest,
    key: TokenId,
    /// In milliseconds since 1970.
    expires: u64,
    signature: Digest,
}

impl Grant {
    fn signature_under(&self, key: &Key) -> Digest {
        let hash = <[u8; 32]>::from(self.hash);
        key.sign("build files", &[&hash, &self.expires.to_be_bytes(), self.key.as_str().as_bytes()]).into()
    }

    /// Digests are compared, so that the time taken says nothing of the signature.
    fn is_signed_by(&self, key: &Key) -> bool {
        let blind = |signature: Digest| Digest::of(&[&<[u8; 32]>::from(signature)]);
        blind(self.signature_under(key)) == blind(self.signature)
    }
}

/// As the caller has reached this server, or a proxy before it.
fn origin(api: &Api, headers: &HeaderMap) -> Result<String, ApiError> {
    let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = host.ok_or_else(|| ApiError::invalid("Host: is missing: send the server's name"))?;
    let is_secure = api.link_hosts.get().is_some_and(LinkHosts::has_tls)
        || headers.get(FORWARDED_PROTO).is_some_and(|scheme| scheme == "https");
    Ok(format!("{}://{host}", if is_secure { "https" } else { "http" }))
}

pub(super) async fn offer(call: &Call, headers: &HeaderMap, hash: &str) -> Outcome {
    let hash: Digest = hash.parse()?;
    call.may(Method::PUT, &format!("build-files/{hash}"))?;
    let api = call.api();
    let present = api.read(Freshness::Fresh).await?.build_files(&call.tenant, hash).is_ok();
    let expires = (crate::clock::now() + URL_TTL).as_millis();
    let mut grant = Grant { hash, key: call.token.id.clone(), expires, signature: Digest::default() };
    grant.signature = grant.signature_under(api.keys().current().ok_or_else(lacks_key)?);
    let query = serde_urlencoded::to_string(&grant).expect("it has only plain fields");
    let url = format!("{}{UPLOAD_PATH}?{query}", origin(api, headers)?);
    Ok(json(StatusCode::CREATED, &json!({"present": present, "url": url})))
}

pub(in crate::http::e2b) fn is_upload<B>(request: &Request<B>) -> bool {
    request.method() == Method::PUT && request.uri().path() == UPLOAD_PATH
}

/// The key that the URL was made for, and its hash. A URL ends with its key.
pub(in crate::http::e2b) fn uploader(api: &Api, uri: &Uri) -> Option<(Arc<Token>, Digest)> {
    let grant: Grant = serde_urlencoded::from_str(uri.query()?).ok()?;
    let is_in_time = crate::clock::known().is_some_and(|now| now < Timestamp::from_millis(grant.expires));
    // The data key may have been rotated since.
    let is_signed = api.keys().all().rev().take(2).any(|key| grant.is_signed_by(key));
    (is_in_time && is_signed).then_some((api.valid_token(&grant.key).ok()?, grant.hash))
}

pub(in crate::http::e2b) async fn receive(api: &Arc<Api>, request: Request<Body>) -> Outcome {
    let (token, hash) = uploader(api, request.uri()).ok_or_else(|| {
        ApiError::new(
            ErrorCode::Forbidden,
            "the URL has expired, or was changed, or its key is revoked: build again",
        )
    })?;
    let caller = Caller { token: Some(token.id.clone()), is_admin: token.role == Role::Admin };
    api.store_build_files(&caller, &token.tenant.clone().unwrap_or_default(), hash, request.into_body())
        .await?;
    Ok(StatusCode::OK.into_response())
}
