//! Passes envd's calls on to a guest. The guest is not trusted, so only known paths and headers cross.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_ORIGIN, AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, SET_COOKIE,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri};
use axum::response::Response;
use sandfleet_events::{ApiError, ErrorCode, TokenId, excerpt};
use sandfleet_guest_protocol::{
    FILES_PATH, HEALTH_PATH, KEEPALIVE_HEADER, METADATA_PREFIX, Rpc, STREAM_TYPE, TIMEOUT_HEADER,
};
use sandfleet_model::SandboxRecord;
use tokio::time::timeout;

use super::failure::Failure;
use super::signed::FileUrl;
use super::stream::{until_it_stops, while_it_runs};
use crate::http::answer::typed;
use crate::state::Api;

/// The SDKs give a health check 5 s.
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
const TO_GUEST: [&str; 8] = [
    "content-type",
    "content-length",
    "content-encoding",
    "accept-encoding",
    "range",
    "connect-content-encoding",
    TIMEOUT_HEADER,
    KEEPALIVE_HEADER,
];
const FROM_DOWNLOAD: [&str; 5] =
    ["content-encoding", "content-range", "content-disposition", "accept-ranges", "last-modified"];

pub(super) enum Route {
    Health,
    Files(FileUrl),
    Rpc { is_stream: bool },
}

pub(super) fn owns(path: &str) -> bool {
    [HEALTH_PATH, FILES_PATH].contains(&path)
        || ["/process.Process/", "/filesystem.Filesystem/"].iter().any(|service| path.starts_with(service))
}

impl Route {
    pub fn of(method: &Method, uri: &Uri) -> Result<Self, Failure> {
        let path = uri.path();
        let is_stream = Rpc::at(path).map(Rpc::is_stream);
        match (method.as_str(), path, is_stream) {
            ("GET", HEALTH_PATH, _) => Ok(Self::Health),
            ("GET" | "POST", FILES_PATH, _) => Ok(Self::Files(FileUrl::of(uri)?)),
            ("POST", _, Some(is_stream)) => Ok(Self::Rpc { is_stream }),
            _ => {
                let route = excerpt(&format!("{method} {path}"));
                let message = format!("{route} is not supported by sandfleet: docs/e2b.md lists what is");
                Err(Failure::new(StatusCode::NOT_IMPLEMENTED, message))
            }
        }
    }
}

fn kept(headers: &HeaderMap, is_kept: impl Fn(&HeaderName, &HeaderValue) -> bool) -> HeaderMap {
    let pairs = headers.iter().filter(|(name, value)| is_kept(name, value));
    pairs.map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn for_guest(route: &Route, request: Request<Body>) -> Result<Request<Body>, ApiError> {
    let (head, body) = request.into_parts();
    let target = match route {
        Route::Files(url) => url.for_guest().at(FILES_PATH),
        _ => head.uri.path().to_owned(),
    };
    let mut request = Request::new(body);
    *request.uri_mut() =
        target.parse().map_err(|_| ApiError::invalid("path: is too long: use a shorter one"))?;
    *request.method_mut() = head.method;
    // `Basic` names a user of the sandbox. Anything else might be a secret.
    *request.headers_mut() = kept(&head.headers, |name, value| {
        TO_GUEST.contains(&name.as_str())
            || name.as_str().starts_with(METADATA_PREFIX)
            || (name == AUTHORIZATION && value.as_bytes().starts_with(b"Basic "))
    });
    Ok(request)
}

pub(super) async fn relay(
    api: &Arc<Api>,
    sandbox: Arc<SandboxRecord>,
    holder: Option<TokenId>,
    route: Route,
    request: Request<Body>,
) -> Result<Response, ApiError> {
    let is_download = request.method() == Method::GET;
    let guest = api.data_plane.guest(Arc::clone(&sandbox), holder);
    let request = for_guest(&route, request)?;
    let asking = async {
        if !matches!(route, Route::Rpc { is_stream: true }) {
            return guest.relay(request).await;
        }
        let stream = guest.open_stream(request).await?;
        Ok(Response::new(guest.charge_unread(while_it_runs(Arc::clone(api), Arc::clone(&sandbox), stream))))
    };
    let (head, body) = tokio::select! {
        biased;
        answer = asking => answer?.into_parts(),
        why = until_it_stops(Arc::clone(api), Arc::clone(&sandbox)) => return Err(ApiError::not_found(why)),
    };
    let mut response = match route {
        _ if head.status.is_informational() => return Err(unreachable(&sandbox)),
        Route::Rpc { is_stream: true } => typed(head.status, STREAM_TYPE, body),
        Route::Files(_) if is_download && head.status.is_success() => {
            let mut response = typed(head.status, "application/octet-stream", body);
            response
                .headers_mut()
                .extend(kept(&head.headers, |name, _| FROM_DOWNLOAD.contains(&name.as_str())));
            response
        }
        _ => typed(head.status, "application/json", body),
    };
    defuse(response.headers_mut());
    if matches!(route, Route::Files(_)) {
        // A signed URL is all the proof there is, so any page that has one may use it.
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    }
    Ok(response)
}

fn unreachable(sandbox: &SandboxRecord) -> ApiError {
    // Newer SDKs know an unreachable sandbox by the last four words.
    let message =
        format!("sandbox {} runs, but its guest does not answer: its port is not open", sandbox.uid);
    ApiError::new(ErrorCode::SandboxUnreachable, message)
}

/// Whether the guest answers.
pub(super) async fn probe(api: &Api, sandbox: &Arc<SandboxRecord>) -> Result<(), ApiError> {
    let request = Request::get(HEALTH_PATH).body(Body::empty()).expect("the path is well-formed");
    match timeout(PROBE_TIMEOUT, api.data_plane.guest(Arc::clone(sandbox), None).relay(request)).await {
        Ok(Ok(answer)) if answer.status().is_success() => Ok(()),
        Ok(Err(error)) if error.code != ErrorCode::SandboxUnreachable => Err(error),
        _ => Err(unreachable(sandbox)),
    }
}

/// A sandbox's content may come from the dashboard's origin. No browser is to run it, and no cache to keep it.
pub(super) fn defuse(headers: &mut HeaderMap) {
    headers.remove(SET_COOKIE);
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ] {
        headers.insert(name, HeaderValue::from_static(value));
    }
}
