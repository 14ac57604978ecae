//! `/v1/sandboxes/{id}/pause`, `…/resume` and `…/move`

use axum::body::Body;
use sandfleet_events::{MoveOptions, PauseOptions, PauseWait, ResumeOptions, Sandbox, SandboxId};

use super::answer::{Answer, done_or_accepted};
use super::parameters::{AsTenant, InPath, OfUid};
use super::request::{Id, Query, State, read_json, word};

/// Pause a sandbox, for at most `max_paused`
///
/// It freezes at once, is saved in the background, and then gives up its room. If a save that is waited for fails,
/// the answer says why, and the sandbox stays paused on its worker.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", tag = "sandboxes", request_body = PauseOptions,
    params(InPath, AsTenant, OfUid,
        ("wait" = Option<PauseWait>, Query, description = "How far it must get. The default is `frozen`. `hibernated` also gives up the room now."),
        ("timeout" = Option<String>, Query, format = "humantime", description = "How long to wait. The default is `5s` for `frozen`, and otherwise `60s`.")),
    responses(
        (status = 200, body = Sandbox, description = "It has got that far"),
        (status = 202, body = Sandbox, description = "It is recorded, and has not got that far yet")))]
pub(super) async fn pause(api: State, Id(id): Id<SandboxId>, mut query: Query, body: Body) -> Answer {
    let options: PauseOptions = read_json(body).await?;
    let wait = query.text("wait")?.map(|text| word("wait", &text)).transpose()?.unwrap_or_default();
    let timeout = query.duration("timeout")?;
    let key = query.finish_for(id)?;
    done_or_accepted(api.pause(&query.caller, key, &options, wait, timeout).await?)
}

/// Resume a paused sandbox, with a new ttl
///
/// A hibernated one is placed like a claim, and is `pending` while it waits. If no room comes, it is paused again and
/// the answer is `no_capacity`. If its memory is gone the answer is 409, unless `memory` is false.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", tag = "sandboxes", request_body = ResumeOptions,
    params(InPath, AsTenant, OfUid,
        ("timeout" = Option<String>, Query, format = "humantime", description = "How long to wait. The default is `5s`, or `60s` if it must be placed.")),
    responses(
        (status = 200, body = Sandbox, description = "The worker has confirmed it"),
        (status = 202, body = Sandbox, description = "It is recorded, and no worker has confirmed it yet")))]
pub(super) async fn resume(api: State, Id(id): Id<SandboxId>, mut query: Query, body: Body) -> Answer {
    let options: ResumeOptions = read_json(body).await?;
    let timeout = query.duration("timeout")?;
    let key = query.finish_for(id)?;
    done_or_accepted(api.resume(&query.caller, key, &options, false, timeout).await?)
}

/// Move a running sandbox to another worker
///
/// Its id, lease, processes, commands and terminals carry on. Only an admin may name the `worker`. If it cannot move,
/// the answer is 409.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/move", operation_id = "move_sandbox", tag = "sandboxes",
    request_body = MoveOptions,
    params(InPath, AsTenant,
        ("timeout" = Option<String>, Query, format = "humantime", description = "How long to wait. The default is `60s`.")),
    responses(
        (status = 200, body = Sandbox, description = "It runs there"),
        (status = 202, body = Sandbox, description = "The move is under way")))]
pub(super) async fn move_sandbox(api: State, Id(id): Id<SandboxId>, mut query: Query, body: Body) -> Answer {
    let options: MoveOptions = read_json(body).await?;
    let timeout = query.duration("timeout")?;
    query.finish()?;
    done_or_accepted(api.move_sandbox(&query.caller, query.key(id), &options, timeout).await?)
}
