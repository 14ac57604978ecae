//! Connecting, timeouts, pausing and killing, which are changes to a lease.

use std::time::Duration;

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use sandfleet_events::{ApiError, ErrorCode, OnDeadline, Renewal, Sandbox, SandboxState};
use sandfleet_guest_protocol::Empty;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::call::Call;
use super::failure::{Outcome, refuse_if};
use super::starting::once_started;
use super::timeouts::{check_granted, ttl_of};
use super::{envd, shapes};
use crate::http::answer::json;
use crate::http::request::read_json;

pub(super) const DISK_ONLY_ADVICE: &str = "a pause always keeps memory. To keep only files, take a snapshot";
pub(super) const RETENTION_ADVICE: &str = "the operator sets leases.max_paused for every sandbox";

fn done<T>(_: T) -> Outcome {
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn kill(call: &Call, id: &str) -> Outcome {
    let path = format!("sandboxes/{}", call.live(id).await?.key.id);
    done(call.native::<IgnoredAny>(Method::DELETE, &path, &Empty {}).await?)
}

pub(super) async fn connect(call: &Call, id: &str, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct Connect {
        timeout: Option<u64>,
        memory: Option<bool>,
        cpu_count: Option<u32>,
        #[serde(rename = "memoryMB")]
        memory_mb: Option<u32>,
    }
    // Connecting may need no write, and yet it gives out the tokens.
    call.may(Method::POST, "sandboxes")?;
    let Connect { timeout, memory, cpu_count, memory_mb } = read_json(body).await?;
    let sandbox = once_started(call, call.live(id).await?.show()).await?;
    let is_paused = sandbox.status.state == SandboxState::Paused;
    let is_resize = cpu_count.is_some_and(|count| count != shapes::cpu_count(&sandbox))
        || memory_mb.is_some_and(|mib| mib != sandbox.spec.memory_mib);
    refuse_if(is_resize, "changing cpuCount or memoryMB", "take a snapshot, and create a sandbox from it")?;
    refuse_if(is_paused && memory == Some(false), "memory: false", DISK_ONLY_ADVICE)?;

    let ttl = ttl_of(call, &sandbox.spec.pool, timeout)?;
    let renewal = Renewal::new(Some(ttl), None);
    let end = crate::clock::now() + Duration::from_secs(ttl);
    if is_paused || sandbox.status.deadline < Some(end) {
        let outcome = call.act_on::<Sandbox>(&sandbox, if is_paused { "resume" } else { "renew" }, &renewal);
        let renewed = match outcome.await {
            // The sandbox's timeout has paused it meanwhile.
            Err(error) if error.code == ErrorCode::Conflict => {
                call.act_on(&sandbox, "resume", &renewal).await?
            }
            outcome => outcome?,
        };
        check_granted(call, &renewed, ttl)?;
    }
    let status = if is_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok(json(status, &shapes::handle(&sandbox, &call.signer().await?, &call.domain)))
}

pub(super) async fn set_timeout(call: &Call, id: &str, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Timeout {
        timeout: u64,
    }
    let Timeout { timeout } = read_json(body).await?;
    let sandbox = call.live(id).await?.show();
    match (timeout, sandbox.status.state, sandbox.spec.on_deadline) {
        (0, SandboxState::Running, OnDeadline::Pause) => freeze(call, &sandbox).await,
        (0, SandboxState::Running, _) => kill(call, id).await,
        _ => {
            let ttl = ttl_of(call, &sandbox.spec.pool, Some(timeout))?;
            let renewed = call.act_on(&sandbox, "renew", &Renewal::new(Some(ttl), None)).await?;
            done(check_granted(call, &renewed, ttl)?)
        }
    }
}

async fn freeze(call: &Call, sandbox: &Sandbox) -> Outcome {
    done(call.act_on::<IgnoredAny>(sandbox, "pause", &Empty {}).await?)
}

pub(super) async fn pause(call: &Call, id: &str, body: Body) -> Outcome {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields, rename_all = "camelCase")]
    struct Pause {
        memory: Option<bool>,
        require_healthy_guest: bool,
    }
    call.may(Method::POST, "sandboxes")?;
    let Pause { memory, require_healthy_guest } = read_json(body).await?;
    refuse_if(memory == Some(false), "memory: false", DISK_ONLY_ADVICE)?;
    let sandbox = call.live(id).await?;
    if sandbox.state() == SandboxState::Paused {
        return Err(ApiError::conflict(format!("sandbox {} is paused already", sandbox.uid)).into());
    }
    if require_healthy_guest {
        envd::probe(call.api(), &sandbox).await?;
    }
    freeze(call, &sandbox.show()).await
}
