//! Answers every request to a link's host name, by passing it on to the link's port. The name is all the proof there is.

use std::sync::Arc;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, HOST, RETRY_AFTER};
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderValue, Request, StatusCode};
use axum::response::Response;
use sandfleet_actors::Party;
use sandfleet_events::{ApiError, Digest, ErrorCode, Link};

use super::answer::typed;
use super::e2b::remove_own_tokens;
use super::lanes::{BodyKind, Class};
use super::peer::Peer;
use super::permit::Permit;
use super::rewriting::{Disguise, FORWARDED_PROTO, confine, inner_host};
use crate::lane::Lane;
use crate::state::{Api, LinkHosts, link_digest_in};

fn digest_of<B>(request: &Request<B>) -> Option<Digest> {
    link_digest_in(request.headers().get(HOST)?.as_bytes())
}

pub(super) fn owns<B>(request: &Request<B>) -> bool {
    digest_of(request).is_some()
}

/// A visitor counts against the link's tenant, and a wrong name against the address that it comes from.
pub(super) async fn answer(api: Arc<Api>, peer: Peer, mut request: Request<Body>) -> Response {
    let digest = digest_of(&request).unwrap_or_default();
    let mut permit = Permit::new(&api, &peer, &request, refusal);
    let class = Class::call(BodyKind::Duplex);
    match (api.working_link(&digest), &peer.connection) {
        (Some(record), _) => {
            permit.admit(Party::Tenant(record.link.tenant.clone()), class, peer.origin, &mut request);
        }
        (None, Some(connection)) => {
            let class = Class { lane: Lane::Unverified, ..class };
            permit.admit(connection.address.clone(), class, peer.origin, &mut request);
        }
        (None, None) => {}
    }
    permit.answer(async { visit(&api, digest, request).await.unwrap_or_else(refusal) }).await
}

fn gone() -> ApiError {
    ApiError::not_found("there is no such link")
}

async fn visit(api: &Arc<Api>, digest: Digest, request: Request<Body>) -> Result<Response, ApiError> {
    api.data_plane.catch_up().await?;
    let record = api.working_link(&digest).ok_or_else(gone)?;
    tokio::select! {
        biased;
        () = Arc::clone(api).until_link_ends(digest) => Err(gone()),
        answer = relay(api, &record.link, digest, request) => answer,
    }
}

async fn relay(
    api: &Arc<Api>,
    link: &Link,
    digest: Digest,
    mut request: Request<Body>,
) -> Result<Response, ApiError> {
    // A later sandbox of the same id must not even be woken.
    api.view.sandbox_by_uid(link.uid.into()).filter(|sandbox| sandbox.state().is_live()).ok_or_else(gone)?;
    let sandbox = api.data_plane.awake(&link.sandbox_key()).await?;
    if sandbox.uid.plain() != link.uid {
        return Err(gone());
    }
    let path = request.uri().path_and_query().cloned();
    *request.uri_mut() = path.unwrap_or_else(|| PathAndQuery::from_static("/")).into();
    let scheme = api.link_hosts.get().map_or("http", LinkHosts::scheme);
    let headers = request.headers_mut();
    remove_own_tokens(api, headers);
    let disguise = match link.keep_host {
        true => {
            headers.insert(FORWARDED_PROTO, HeaderValue::from_static(scheme));
            None
        }
        false => Some(Disguise::put_on(headers, scheme, inner_host(sandbox.spec(), link.port), link.port)),
    };
    let guest = api.data_plane.guest(sandbox, None);
    let mut response =
        guest.relay_to_port_until(link.port, request, Arc::clone(api).until_link_ends(digest)).await?;
    if let Some(disguise) = disguise {
        disguise.take_off(response.headers_mut());
    }
    confine(response.headers_mut());
    Ok(response)
}

/// For a person in a browser, who is told no name of the tenant's or the fleet's.
fn refusal(error: ApiError) -> Response {
    let (status, text) = match error.code {
        ErrorCode::NotFound => (
            StatusCode::NOT_FOUND,
            "This link has expired, was revoked, or is mistyped. Ask for a new one.\n",
        ),
        ErrorCode::SandboxUnreachable => (
            StatusCode::BAD_GATEWAY,
            "Nothing answers on this link's port. Start the program in the sandbox, and load the page again.\n",
        ),
        ErrorCode::Conflict => (
            StatusCode::CONFLICT,
            "This link's sandbox is not running. Resume it, and load the page again.\n",
        ),
        ErrorCode::Overloaded | ErrorCode::Quota => {
            (StatusCode::TOO_MANY_REQUESTS, "This link's owner is at a limit. Try again in a moment.\n")
        }
        ErrorCode::Invalid | ErrorCode::TooLarge => {
            (StatusCode::BAD_REQUEST, "The request is malformed, or broke off. Send it again.\n")
        }
        _ => (
            StatusCode::SERVICE_UNAVAILABLE,
            "This link's sandbox cannot be reached. Try again in a moment.\n",
        ),
    };
    tracing::debug!("a visitor of a link was refused: {error}");
    let mut response = typed(status, "text/plain; charset=utf-8", text.into());
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&status) {
        headers.insert(RETRY_AFTER, HeaderValue::from(1));
    }
    response
}
