//! Passes a request of the router's on to a port that the sandbox itself serves.
//!
//! It travels inside a plain connection to that port, so nothing of its path or query can reach a route of the fleet.

use std::fmt::Display;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, Version};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use sandfleet_events::SandboxId;
use sandfleet_guest_protocol::PORT_UPGRADE;

use crate::fleet::Fleet;
use crate::status::Status;

/// These were for the router, or for the API server before it.
const OWN_HEADERS: [&str; 3] = ["x-sandbox-", "x-remote-", "impersonate-"];

fn broken(port: u16, why: impl Display) -> Status {
    Status::new(
        StatusCode::BAD_GATEWAY,
        "ServiceUnavailable",
        format!("port {port} of the sandbox gave no answer: {why}"),
    )
}

pub async fn forward(
    fleet: &Fleet,
    id: &SandboxId,
    port: u16,
    mut request: Request,
) -> Result<Response, Status> {
    let upgrade = [(CONNECTION, "upgrade"), (UPGRADE, PORT_UPGRADE)];
    let upgrade = HeaderMap::from_iter(upgrade.map(|(name, value)| (name, HeaderValue::from_static(value))));
    let path = format!("sandboxes/{id}/ports/{port}");
    let opened = fleet.send(Method::GET, &path, &[], upgrade, Vec::new().into()).await?;
    let connection = opened.upgrade().await.map_err(|error| broken(port, error.without_url()))?;
    let handshake = hyper::client::conn::http1::handshake::<_, Body>(TokioIo::new(connection)).await;
    let (mut sender, connection) = handshake.map_err(|error| broken(port, error))?;
    tokio::spawn(connection.with_upgrades());

    let near = hyper::upgrade::on(&mut request);
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    let own = headers.keys().filter(|name| OWN_HEADERS.iter().any(|start| name.as_str().starts_with(start)));
    for name in own.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    headers.insert(HOST, format!("localhost:{port}").parse().expect("it is plain text"));
    let mut response = sender.send_request(request).await.map_err(|error| broken(port, error))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let far = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let (Ok(near), Ok(far)) = (near.await, far.await) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(near), &mut TokioIo::new(far)).await;
            }
        });
    }
    Ok(response.map(Body::new))
}
