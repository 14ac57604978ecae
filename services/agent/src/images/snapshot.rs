//! Captures a sandbox's files as a layer, on this worker's disk, so that the sandbox never waits for the network.

use anyhow::bail;
use http_body_util::{BodyExt, Limited};
use hyper::Response;
use hyper::body::Incoming;
use sandfleet_events::excerpt;

/// Each takes a core, and room on the disk.
pub(super) const AT_ONCE: usize = 2;
const MAX_REFUSAL_BYTES: usize = 4096;

/// The body of a guest's answer, unless that is a refusal.
pub(super) async fn accepted(answer: Response<Incoming>) -> anyhow::Result<Incoming> {
    let (status, body) = (answer.status(), answer.into_body());
    if status.is_success() {
        return Ok(body);
    }
    let said = Limited::new(body, MAX_REFUSAL_BYTES).collect().await.map(|body| body.to_bytes());
    let said: serde_json::Value = serde_json::from_slice(&said.unwrap_or_default()).unwrap_or_default();
    bail!("its guest answered {status}: {}", excerpt(said["message"].as_str().unwrap_or_default()))
}
