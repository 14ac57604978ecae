//! `/v1/sandboxes/{id}/ports/{port}`

use std::num::NonZeroU16;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CONNECTION, UPGRADE};
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::any;
use axum::{Extension, Router};
use sandfleet_events::{ApiError, SandboxId, SandboxKey, Token};
use sandfleet_guest_protocol::PORT_UPGRADE;

use super::answer::Answer;
use super::parameters::{AsTenant, InPath};
use super::request::{Id, Query, State, pairs};
use super::rewriting::{inner_host, mask_host};
use super::rights;
use crate::api::port_in;
use crate::state::Api;

/// Every other parameter is the sandbox's.
const OWN_PARAMETERS: [&str; 2] = ["tenant", "region"];

/// OpenAPI cannot describe a route that takes any method and path.
pub(super) fn router() -> Router<Arc<Api>> {
    Router::new()
        .route("/v1/sandboxes/{id}/ports/{port}/", any(proxy))
        .route("/v1/sandboxes/{id}/ports/{port}/{*path}", any(proxy))
        // Links take one method of each of these, and the sandbox gets the others.
        .route("/v1/sandboxes/{id}/ports/{port}/links", any(proxy))
        .route("/v1/sandboxes/{id}/ports/{port}/links/{link}", any(proxy))
}

/// The port, and the path after it as it was sent.
pub(super) fn port_and_path(uri: &Uri) -> Result<(NonZeroU16, &str), ApiError> {
    let mut segments = uri.path().splitn(7, '/').skip(5);
    let port = port_in(segments.next().unwrap_or_default())?;
    Ok((port, segments.next().unwrap_or_default()))
}

/// Open a TCP connection to a port of a sandbox
///
/// With a further `/` and any path, it passes on an HTTP request of any method instead, or a WebSocket.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/ports/{port}", operation_id = "connect_to_port", tag = "sandboxes",
    params(InPath, AsTenant, ("port" = u16, Path, minimum = 1, maximum = 65535), ("Upgrade" = String, Header, pattern = "^tcp$")),
    responses((status = 101, description = "From here on the connection is joined to the port")))]
pub(super) async fn connect(api: State, Id(id): Id<SandboxId>, query: Query, request: Request) -> Answer {
    query.finish()?;
    let (port, _) = port_and_path(request.uri())?;
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != PORT_UPGRADE) {
        let fix =
            "end the path with / for HTTP, or send `Connection: upgrade` and `Upgrade: tcp` for plain TCP";
        return Err(ApiError::invalid(format!("nothing says how to speak to port {port}: {fix}")).into());
    }
    query.guest(api.data_plane.awake(&query.key(id)).await?).open_port(port, request.map(drop)).await?;
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, PORT_UPGRADE)]).into_response())
}

async fn proxy(
    api: State,
    Id(id): Id<SandboxId>,
    Extension(token): Extension<Arc<Token>>,
    mut request: Request<Body>,
) -> Answer {
    let uri = request.uri().clone();
    let named = pairs(&uri)?.into_iter().find(|(name, _)| name == "tenant").map(|(_, tenant)| tenant.parse());
    let key = SandboxKey { tenant: rights::tenant_of(&token, named.transpose()?)?.unwrap_or_default(), id };
    let (port, path) = port_and_path(&uri)?;
    let is_its_own = |pair: &&str| !OWN_PARAMETERS.contains(&pair.split('=').next().unwrap_or_default());
    let query = uri.query().unwrap_or_default().split('&').filter(is_its_own).collect::<Vec<_>>().join("&");
    let inner = if query.is_empty() { format!("/{path}") } else { format!("/{path}?{query}") };
    *request.uri_mut() = inner.parse().map_err(|_| ApiError::invalid("the path is malformed"))?;

    let sandbox = api.data_plane.awake(&key).await?;
    request.headers_mut().remove(AUTHORIZATION);
    mask_host(request.headers_mut(), inner_host(sandbox.spec(), port));
    let guest = api.data_plane.guest(sandbox, Some(token.id.clone()));
    Ok(guest.relay_to_port(port, request).await?)
}
