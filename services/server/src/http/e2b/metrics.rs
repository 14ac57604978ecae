//! Sandboxes' metrics, as E2B's replies show them.

use axum::http::{Method, StatusCode};
use futures::{StreamExt, stream};
use sandfleet_events::{ApiError, MetricsSample, SandboxSpec, SandboxState, SandboxUsage, Timestamp};
use serde_json::{Map, Value, json};

use super::call::{Call, finish};
use super::failure::Outcome;
use crate::http::answer::json;
use crate::http::request::Query;

const MAX_SANDBOXES: usize = 100;
const ASKED_AT_ONCE: usize = 25;

/// The share is of all that the sandbox may use, so that a burst stays within 100%.
fn shown(at: Timestamp, usage: &SandboxUsage, spec: &SandboxSpec) -> Value {
    let cpu_count = spec.cpu_max_millis.unwrap_or(spec.cpu_millis).div_ceil(1000);
    json!({
        "timestamp": at,
        "timestampUnix": at.as_millis() / 1000,
        "cpuCount": cpu_count,
        "cpuUsedPct": (f64::from(usage.cpu_millis) / f64::from(cpu_count) / 10.0).min(100.0),
        "memUsed": usage.memory_bytes,
        "memTotal": usage.memory_limit_bytes,
        "memCache": usage.cache_bytes,
        "diskUsed": usage.disk_bytes,
        "diskTotal": usage.disk_limit_bytes,
    })
}

/// `start` and `end` are whole seconds, and each includes its own.
pub(super) async fn history(call: &Call, id: &str, mut query: Query) -> Outcome {
    let time =
        |seconds: u64, millis| Timestamp::from_millis(seconds.saturating_mul(1000).saturating_add(millis));
    let from = query.number("start")?.map(|seconds| time(seconds, 0));
    let to = query.number("end")?.map(|seconds| time(seconds, 999));
    finish(&query)?;
    let sandbox = call.live(id).await?;
    call.may(Method::GET, &format!("sandboxes/{}/metrics", sandbox.key.id))?;
    let samples = match sandbox.state() {
        SandboxState::Pending | SandboxState::Starting if sandbox.checkpoint().is_none() => Vec::new(),
        _ => call.api().sandbox_metrics(&sandbox.key, from, to).await?.items,
    };
    let show = |sample: &MetricsSample| shown(sample.at, &sample.usage, sandbox.spec());
    Ok(json(StatusCode::OK, &samples.iter().map(show).collect::<Vec<_>>()))
}

/// The present of each. Those that do not run, or do not answer, are left out.
pub(super) async fn latest(call: &Call, mut query: Query) -> Outcome {
    let ids = query.words("sandbox_ids");
    finish(&query)?;
    if !(1..=MAX_SANDBOXES).contains(&ids.len()) {
        let message = format!("sandbox_ids: names {} sandboxes: name 1 to {MAX_SANDBOXES}", ids.len());
        return Err(ApiError::invalid(message).into());
    }
    let mut asking = stream::iter(ids).map(|id| present_of(call, id)).buffered(ASKED_AT_ONCE).boxed();
    let mut sandboxes = Map::new();
    while let Some(found) = asking.next().await {
        sandboxes.extend(found?);
    }
    Ok(json(StatusCode::OK, &json!({"sandboxes": sandboxes})))
}

async fn present_of(call: &Call, id: String) -> Result<Option<(String, Value)>, ApiError> {
    let Some(sandbox) = call.find(&id).await?.filter(|it| it.state() == SandboxState::Running) else {
        return Ok(None);
    };
    call.may(Method::GET, &format!("sandboxes/{}/metrics", sandbox.key.id))?;
    let usage = call.api().usage(&sandbox.key).await.ok();
    Ok(usage.map(|usage| (id, shown(crate::clock::now(), &usage, sandbox.spec()))))
}
