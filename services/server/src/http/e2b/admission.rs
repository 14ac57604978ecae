//! Whom a request to E2B's routes counts against.

use axum::http::{HeaderMap, Request};
use axum::response::{IntoResponse, Response};
use sandfleet_actors::Party;
use sandfleet_events::{ApiError, TenantId};
use sandfleet_guest::protocol::FILES_PATH;

use super::access::Access;
use super::address::Address;
use super::call::known_key;
use super::failure::Failure;
use super::traffic::{self, ACCESS_HEADER, TRAFFIC_HEADER};
use crate::admission::{Lane, party_of};
use crate::http::gate::Routes;
use crate::http::lanes::{BodyKind, Class};
use crate::http::ticket::Peer;

pub(in crate::http) fn refusal(error: ApiError) -> Response {
    Failure::from(error).into_response()
}

/// None for a call with no key that this server knows. Its route refuses it.
pub(in crate::http) async fn classify(
    routes: &Routes,
    peer: &Peer,
    request: &Request<()>,
) -> Option<(Party, Class)> {
    if !traffic::owns(request) {
        let token = known_key(&routes.api, request.headers())?;
        return Some((party_of(&token, || None), Class::of(request.method(), request.uri(), true)));
    }
    let headers = request.headers();
    let address = Address::in_host(headers).or_else(|| Address::in_headers(headers).ok()?);
    let is_file = request.uri().path() == FILES_PATH && address.is_none_or(|address| address.port.is_none());
    let class = Class::call(if is_file { BodyKind::Upload } else { BodyKind::Duplex });
    match tenant_with_access(routes, address, headers).await {
        Some(tenant) => Some((Party::Tenant(tenant), class)),
        // Whose a signed URL is takes a search to find out.
        None => Some((peer.connection.as_ref()?.address.clone(), Class { lane: Lane::Unverified, ..class })),
    }
}

async fn tenant_with_access(
    routes: &Routes,
    address: Option<Address>,
    headers: &HeaderMap,
) -> Option<TenantId> {
    let sandbox = routes.api.view.sandbox_by_uid(address?.sandbox)?;
    let signer = routes.e2b.key.signer(&routes.api).await.ok()?;
    let has_access = signer.accepts(Access::Envd, sandbox.uid, headers.get(ACCESS_HEADER))
        || signer.accepts(Access::Traffic, sandbox.uid, headers.get(TRAFFIC_HEADER));
    has_access.then(|| sandbox.key.tenant.clone())
}
