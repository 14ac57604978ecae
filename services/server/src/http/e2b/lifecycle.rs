//! Connecting, timeouts, pausing and killing, which are changes to a lease.

use std::time::Duration;

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use sandfleet_events::{
    ApiError, ErrorCode, OnDeadline, PauseOptions, Renewal, ResumeOptions, Sandbox, SandboxState, Saved,
};
use sandfleet_guest_protocol::Empty;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::call::Call;
use super::failure::{Outcome, refuse_if};
use super::starting::{BRIEFLY, once_started};
use super::timeouts::{check_granted, ttl_of};
use super::{envd, shapes};
use crate::http::answer::json;
use crate::http::request::read_json;

pub(super) const RETENTION_ADVICE: &str = "the operator sets leases.max_paused for every sandbox";
/// Within the 60 s that the SDKs wait.
const SAVE_TIMEOUT: &str = "timeout=50s";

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
    let found = call.live(id).await?.show();
    let was_paused = shapes::is_paused(&found);
    let sandbox = once_started(call, found).await?;
    let is_paused = sandbox.status.state == SandboxState::Paused;
    let is_resize = cpu_count.is_some_and(|count| count != shapes::cpu_count(&sandbox))
        || memory_mb.is_some_and(|mib| mib != sandbox.spec.memory_mib);
    refuse_if(is_resize, "changing cpuCount or memoryMB", "take a snapshot, and create a sandbox from it")?;

    let ttl = ttl_of(call, &sandbox.spec.pool, timeout)?;
    let end = crate::clock::now() + Duration::from_secs(ttl);
    if is_paused {
        check_granted(call, &resume(call, id, ttl, memory).await?, ttl)?;
    } else if sandbox.status.deadline < Some(end) {
        let renewed = match call.act_on(&sandbox, "renew", &Renewal::new(Some(ttl), None)).await {
            // The sandbox's timeout has paused it meanwhile.
            Err(error) if error.code == ErrorCode::Conflict => resume(call, id, ttl, None).await?,
            outcome => outcome?,
        };
        check_granted(call, &renewed, ttl)?;
    }
    let status = if was_paused || is_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok(json(status, &shapes::handle(&sandbox, &call.signer().await?, &call.domain)))
}

/// A sandbox that was paused without its memory starts afresh. One that has lost it does so only if asked.
async fn resume(call: &Call, id: &str, ttl: u64, memory: Option<bool>) -> Result<Sandbox, ApiError> {
    let paused = call.live(id).await?;
    let keeps = match paused.pause() {
        Some(pause) => Some(pause.keeps),
        None => {
            paused.checkpoint().filter(|_| !paused.has_lost_memory()).map(|checkpoint| checkpoint.keeps())
        }
    };
    let mut options = ResumeOptions::default();
    options.ttl_seconds = Some(ttl);
    options.memory = (memory == Some(false) || keeps == Some(Saved::Files)).then_some(false);
    let action = if paused.is_hibernated() { format!("resume?{BRIEFLY}") } else { "resume".to_owned() };
    let resumed = once_started(call, call.act_on(&paused.show(), &action, &options).await?).await?;
    if resumed.status.state == SandboxState::Paused {
        let why = resumed.status.message.as_deref().unwrap_or("it was paused again");
        let message = format!("sandbox {} is still paused, and has lost nothing: {why}", resumed.uid);
        return Err(ApiError::new(ErrorCode::NoCapacity, message));
    }
    Ok(resumed)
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
        (0, SandboxState::Running, OnDeadline::Pause) => {
            freeze(call, &sandbox, sandbox.spec.pause_memory).await
        }
        (0, SandboxState::Running, _) => kill(call, id).await,
        _ => {
            let ttl = ttl_of(call, &sandbox.spec.pool, Some(timeout))?;
            let renewed = call.act_on(&sandbox, "renew", &Renewal::new(Some(ttl), None)).await?;
            done(check_granted(call, &renewed, ttl)?)
        }
    }
}

/// Memory is saved in the background. A pause without it is not over before the processes have ended.
async fn freeze(call: &Call, sandbox: &Sandbox, keeps_memory: bool) -> Outcome {
    if keeps_memory {
        return done(call.act_on::<IgnoredAny>(sandbox, "pause", &Empty {}).await?);
    }
    let mut options = PauseOptions::default();
    options.memory = Some(false);
    match call.act_on::<IgnoredAny>(sandbox, &format!("pause?wait=hibernated&{SAVE_TIMEOUT}"), &options).await
    {
        // The SDKs take 409 to mean that the sandbox was paused already, and report no error.
        Err(error) if error.code == ErrorCode::Conflict => Err(ApiError::invalid(error.message).into()),
        outcome => done(outcome?),
    }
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
    let sandbox = call.live(id).await?;
    // One that waits for room in a move would go on by itself.
    if sandbox.state() == SandboxState::Paused && !sandbox.is_moving() {
        return Err(ApiError::conflict(format!("sandbox {} is paused already", sandbox.uid)).into());
    }
    if require_healthy_guest {
        envd::probe(call.api(), &sandbox).await?;
    }
    freeze(call, &sandbox.show(), memory != Some(false)).await
}
