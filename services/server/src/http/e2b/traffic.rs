//! Calls to a sandbox: finds the sandbox, checks the token, and passes the request on to its guest or a port.

use std::num::NonZeroU16;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::HOST;
use axum::http::{Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use sandfleet_events::{ApiError, ErrorCode, SandboxState, SandboxUid, TokenId};
use sandfleet_model::SandboxRecord;
use serde_json::json;

use super::access::{Access, Signer, holder_of};
use super::adapter::Adapter;
use super::address::{Address, ID_HEADER, PORT_HEADER};
use super::call::remove_own_tokens;
use super::envd::{self, Route, defuse};
use super::failure::{Failure, Outcome};
use super::stream::why_not_running;
use crate::http::answer::json;
use crate::http::rewriting::{confine, inner_host, mask_host};
use crate::state::Api;

pub(super) const ACCESS_HEADER: &str = "x-access-token";
pub(super) const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";
/// The code interpreter runs whatever it is sent, so the visitors of a sandbox's pages must not reach it.
const INTERPRETER_PORT: u16 = 49999;
const NOT_FOUND: &str = "The sandbox was not found";

/// The sandbox, if this port of it needs no token.
pub(super) fn public_sandbox(api: &Api, address: Address) -> Option<Arc<SandboxRecord>> {
    address.port.filter(|port| port.get() != INTERPRETER_PORT)?;
    api.view.sandbox_by_uid(address.sandbox).filter(|sandbox| sandbox.spec().has_public_ports())
}

pub(super) fn owns<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    headers.contains_key(ID_HEADER) || Address::in_host(headers).is_some() || envd::owns(request.uri().path())
}

/// To the SDKs 404 is a missing file or process, and 502 a sandbox that is not there.
fn bad_gateway(error: ApiError) -> Failure {
    match error.code {
        ErrorCode::NotFound | ErrorCode::Conflict | ErrorCode::SandboxUnreachable => {
            Failure::new(StatusCode::BAD_GATEWAY, error.message)
        }
        _ => error.into(),
    }
}

pub(super) async fn answer(adapter: &Adapter, request: Request<Body>) -> Outcome {
    let (head, body) = request.into_parts();
    let api = &adapter.routes.api;
    let headers = &head.headers;
    let in_host = Address::in_host(headers);
    let address =
        in_host.map_or_else(|| Address::in_headers(headers), |own| Ok(Some(own))).map_err(bad_gateway)?;
    api.data_plane.catch_up().await?;
    let signer = adapter.signer().await?;
    let holder = |name: &str| holder_of(headers.get(name)?.as_bytes());
    let has_token = |uid| signer.accepts(Access::Envd, uid, headers.get(ACCESS_HEADER));

    if let Some(address @ Address { sandbox, port: Some(port) }) = address {
        if !has_token(sandbox) && !signer.accepts(Access::Traffic, sandbox, headers.get(TRAFFIC_HEADER)) {
            return visit(api, address, port, in_host.is_some(), Request::from_parts(head, body)).await;
        }
        let holder = holder(if has_token(sandbox) { ACCESS_HEADER } else { TRAFFIC_HEADER });
        let request = Request::from_parts(head, body);
        return to_port(api, sandbox, port, holder, in_host.is_some(), request).await.map_err(bad_gateway);
    }

    let route = Route::of(&head.method, &head.uri)?;
    let named = address.map(|address| address.sandbox);
    let uid = match (named, &route) {
        (Some(uid), Route::Health) => return health(api, uid, has_token(uid)).await.map_err(bad_gateway),
        (Some(uid), _) if has_token(uid) => uid,
        _ => signed_for(api, &signer, named, &route, &head.method).await?,
    };
    let sandbox = awake(api, uid).await.map_err(bad_gateway)?;
    let holder = holder(ACCESS_HEADER).filter(|_| has_token(uid));
    envd::relay(api, sandbox, holder, route, Request::from_parts(head, body)).await.map_err(bad_gateway)
}

/// A call to a port with no token. Its caller is told what E2B would say, and nothing of the tenant or the fleet.
async fn visit(
    api: &Api,
    address: Address,
    port: NonZeroU16,
    has_own_origin: bool,
    request: Request<Body>,
) -> Outcome {
    let uid = address.sandbox;
    let not_served = |message: &str| {
        let status = StatusCode::BAD_GATEWAY;
        Ok(json(
            status,
            &json!({"code": status.as_u16(), "message": message, "sandboxId": uid, "port": port}),
        ))
    };
    if !api.view.sandbox_by_uid(uid).is_some_and(|sandbox| sandbox.state().is_live()) {
        return not_served(NOT_FOUND);
    }
    if public_sandbox(api, address).is_none() {
        let message =
            format!("this port is not public: send the sandbox's traffic access token in {TRAFFIC_HEADER}");
        return Err(Failure::new(StatusCode::FORBIDDEN, message));
    }
    to_port(api, uid, port, None, has_own_origin, request).await.or_else(|error| match error.code {
        ErrorCode::NotFound | ErrorCode::Conflict => not_served(NOT_FOUND),
        ErrorCode::SandboxUnreachable => not_served("The sandbox is running, but its port is not open"),
        code => Err(ApiError::new(code, "the sandbox cannot take the request: try again in a moment").into()),
    })
}

/// The sandbox that a request without a token may use.
async fn signed_for(
    api: &Api,
    signer: &Signer,
    named: Option<SandboxUid>,
    route: &Route,
    method: &Method,
) -> Result<SandboxUid, ApiError> {
    let signature = match route {
        Route::Files(url) => url.signature(method)?,
        _ => None,
    };
    let refusal = match (signature, named) {
        (Some(signature), _) => return signature.find_sandbox(api, signer.clone(), named).await,
        (None, Some(_)) => {
            "X-Access-Token is missing or wrong, or its API key was revoked: connect to the sandbox to get it"
        }
        (None, None) => "no sandbox is named: send E2b-Sandbox-Id and X-Access-Token",
    };
    Err(ApiError::new(ErrorCode::Unauthenticated, refusal))
}

async fn awake(api: &Api, uid: SandboxUid) -> Result<Arc<SandboxRecord>, ApiError> {
    let known = match api.view.sandbox_by_uid(uid) {
        Some(known) => Some(known),
        None => {
            api.data_plane.confirm_view().await?;
            api.view.sandbox_by_uid(uid)
        }
    };
    let gone = |sandbox: Option<&SandboxRecord>| ApiError::not_found(why_not_running(uid, sandbox));
    let known = match known {
        Some(known) if known.state().is_live() => known,
        other => return Err(gone(other.as_deref())),
    };
    match api.data_plane.awake(&known.key).await {
        // The token is for this sandbox, and not for a later one of the same name.
        Ok(sandbox) => Some(sandbox).filter(|sandbox| sandbox.uid == uid).ok_or_else(|| gone(None)),
        Err(error) if error.code == ErrorCode::Conflict => match api.view.sandbox_by_uid(uid) {
            Some(frozen) if frozen.state() == SandboxState::Running => Err(error),
            latest => Err(gone(latest.as_deref())),
        },
        Err(error) => Err(error),
    }
}

/// Never resumes a sandbox. Without the token, the answer says only whether the log has the sandbox running.
async fn health(api: &Api, uid: SandboxUid, has_token: bool) -> Result<Response, ApiError> {
    api.data_plane.confirm_unless_running(api.view.sandbox_by_uid(uid).map(|known| known.state())).await?;
    match api.view.sandbox_by_uid(uid) {
        Some(sandbox) if sandbox.state() == SandboxState::Running => {
            // A move is hidden, and may take longer than the SDKs wait for this.
            if has_token && !sandbox.is_moving() {
                envd::probe(api, &sandbox).await?;
            }
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        other => Err(ApiError::not_found(why_not_running(uid, other.as_deref().filter(|_| has_token)))),
    }
}

async fn to_port(
    api: &Api,
    uid: SandboxUid,
    port: NonZeroU16,
    holder: Option<TokenId>,
    has_own_origin: bool,
    mut request: Request<Body>,
) -> Result<Response, ApiError> {
    let sandbox = awake(api, uid).await?;
    let is_public = sandbox.spec().has_public_ports();
    let headers = request.headers_mut();
    for name in [ACCESS_HEADER, TRAFFIC_HEADER, ID_HEADER, PORT_HEADER] {
        headers.remove(name);
    }
    remove_own_tokens(api, headers);
    if !has_own_origin {
        headers.insert(HOST, inner_host(sandbox.spec(), port));
    } else if sandbox.spec().host_for(port).is_some() {
        mask_host(headers, inner_host(sandbox.spec(), port));
    }
    let mut response = api.data_plane.guest(sandbox, holder).relay_to_port(port, request).await?;
    if !has_own_origin {
        defuse(response.headers_mut());
    } else if is_public {
        confine(response.headers_mut());
    }
    Ok(response)
}
