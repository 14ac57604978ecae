//! Whom a request to E2B's routes counts against.

use axum::http::{HeaderMap, Request};
use axum::response::{IntoResponse, Response};
use sandfleet_actors::Party;
use sandfleet_events::{ApiError, TenantId};
use sandfleet_guest_protocol::FILES_PATH;

use super::access::Access;
use super::adapter::Adapter;
use super::address::Address;
use super::call::known_key;
use super::failure::Failure;
use super::traffic::{self, ACCESS_HEADER, TRAFFIC_HEADER};
use crate::admission::party_of;
use crate::http::lanes::{BodyKind, Class};
use crate::http::peer::Peer;
use crate::lane::Lane;

pub(in crate::http) fn refusal(error: ApiError) -> Response {
    Failure::from(error).into_response()
}

/// None for a call with no key that this server knows. Its route refuses it.
pub(in crate::http) async fn classify(
    adapter: &Adapter,
    peer: &Peer,
    request: &Request<()>,
) -> Option<(Party, Class)> {
    if !traffic::owns(request) && super::templates::is_upload(request) {
        let (token, _) = super::templates::uploader(&adapter.routes.api, request.uri())?;
        return Some((party_of(&token, || None), Class::call(BodyKind::Upload)));
    }
    if !traffic::owns(request) {
        let api = &adapter.routes.api;
        let token = match super::volumes::is_content(request.uri()) {
            true => super::volumes::check_token(api, request.uri(), request.headers()).ok()?.1,
            false => known_key(api, request.headers())?,
        };
        return Some((party_of(&token, || None), Class::of(request.method(), request.uri(), true)));
    }
    let headers = request.headers();
    let address = Address::in_host(headers).or_else(|| Address::in_headers(headers).ok()?);
    let is_file = request.uri().path() == FILES_PATH && address.is_none_or(|address| address.port.is_none());
    let class = Class::call(if is_file { BodyKind::Upload } else { BodyKind::Duplex });
    match tenant_with_access(adapter, address, headers).await {
        Some(tenant) => Some((Party::Tenant(tenant), class)),
        // Whose a signed URL is takes a search to find out.
        None => Some((peer.connection.as_ref()?.address.clone(), Class { lane: Lane::Unverified, ..class })),
    }
}

async fn tenant_with_access(
    adapter: &Adapter,
    address: Option<Address>,
    headers: &HeaderMap,
) -> Option<TenantId> {
    if let Some(public) = traffic::public_sandbox(&adapter.routes.api, address?) {
        return Some(public.key.tenant.clone());
    }
    let sandbox = adapter.routes.api.view.sandbox_by_uid(address?.sandbox)?;
    let signer = adapter.signer().await.ok()?;
    let has_access = signer.accepts(Access::Envd, sandbox.uid, headers.get(ACCESS_HEADER))
        || signer.accepts(Access::Traffic, sandbox.uid, headers.get(TRAFFIC_HEADER));
    has_access.then(|| sandbox.key.tenant.clone())
}
