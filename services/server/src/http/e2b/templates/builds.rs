//! A build, which an SDK asks for, starts once it has uploaded its files, and then polls.

use std::collections::VecDeque;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use sandfleet_events::{
    Build, BuildFailure, BuildLog, BuildLogEntry, BuildLogKind, BuildState, NewBuild, TemplateId,
    TemplateSettings,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::ids::{build_in, uuid_of};
use super::plan::Steps;
use crate::http::answer::json;
use crate::http::e2b::call::{Call, finish};
use crate::http::e2b::failure::{Outcome, refuse_if};
use crate::http::e2b::listing::page_size;
use crate::http::request::{Query, read_json};

/// The SDKs sleep 200 ms between polls, which a build from the cache need not wait for.
const END_TIMEOUT: Duration = Duration::from_millis(150);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NewTemplate {
    #[serde(alias = "alias")]
    name: TemplateId,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
    /// The key says whose it is.
    #[serde(rename = "teamID")]
    _team: Option<IgnoredAny>,
}

pub(super) async fn create(call: &Call, body: Body) -> Outcome {
    call.may(Method::POST, "builds")?;
    let asked: NewTemplate = read_json(body).await?;
    let can_grow = asked.max_memory_mb.is_some() && asked.max_memory_mb != asked.memory_mb;
    refuse_if(can_grow, "maxMemoryMB", "set memoryMB to all that it needs")?;
    let millis = |count: u32| count.saturating_mul(1000);
    let settings = [
        ("cpu_millis", asked.cpu_count.map(millis)),
        ("cpu_max_millis", asked.max_cpu_count.map(millis)),
        ("memory_mib", asked.memory_mb),
        // What a build has written does not count against it.
        ("disk_mib", asked.min_free_disk_mb.filter(|&free| free > TemplateSettings::default().disk_mib)),
    ];
    let mut wanted = NewBuild::new(asked.name, None);
    wanted.tags = asked.tags.unwrap_or_default();
    wanted
        .settings
        .extend(settings.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.into()))));
    let build: Build = call.native(Method::POST, "builds", &wanted).await?;
    let name = &build.name;
    let shown = json!({
        "templateID": name, "buildID": uuid_of(build.id), "public": false, "names": [name], "aliases": [name],
        "tags": build.tags,
    });
    Ok(json(StatusCode::ACCEPTED, &shown))
}

pub(super) async fn start(call: &Call, id: &str, body: Body) -> Outcome {
    call.may(Method::POST, "builds")?;
    let id = build_in(id)?;
    let plan = read_json::<Steps>(body).await?.into_plan(call).await?;
    call.native::<IgnoredAny>(Method::POST, &format!("builds/{id}/start"), &plan).await?;
    Ok(StatusCode::ACCEPTED.into_response())
}

fn shown_entry(entry: &BuildLogEntry) -> Value {
    let level = if entry.kind == BuildLogKind::Error { "error" } else { "info" };
    json!({"timestamp": entry.at, "level": level, "message": entry.message, "step": entry.step})
}

/// In E2B's words where programs look for those.
fn shown_failure(failure: &BuildFailure) -> Value {
    let message = match (failure.label.strip_prefix("RUN "), &failure.unknown_user, failure.exit_code) {
        (Some(command), Some(user), _) => {
            format!(
                "failed to run command '{command}': command failed: unauthenticated: invalid username: '{user}'"
            )
        }
        (Some(command), None, Some(_)) => format!("failed to run command '{command}': {}", failure.message),
        _ => failure.to_string(),
    };
    let is_known =
        ["base", "finalize"].contains(&failure.step.as_str()) || failure.step.parse::<u32>().is_ok();
    json!({"message": message, "step": if is_known { failure.step.as_str() } else { "base" }})
}

pub(super) fn status_of(build: &Build) -> &'static str {
    match build.state {
        BuildState::Waiting => "waiting",
        BuildState::Building => "building",
        BuildState::Ready => "ready",
        _ => "error",
    }
}

/// From the time `cursor` on, or with `direction=backward` from there back.
pub(super) async fn logs(call: &Call, uuid: &str, mut query: Query) -> Outcome {
    let id = build_in(uuid)?;
    call.may(Method::GET, &format!("builds/{id}/logs"))?;
    let (cursor, limit) = (query.number("cursor")?, page_size(&mut query)?);
    let is_backward = query.text("direction")?.is_some_and(|direction| direction == "backward");
    let only_errors = query.text("level")?.is_some_and(|level| level == "warn" || level == "error");
    // A build has one log.
    query.text("source")?;
    finish(&query)?;
    let is_wanted = |entry: &BuildLogEntry| {
        let at = entry.at.as_millis();
        cursor.is_none_or(|cursor| if is_backward { at <= cursor } else { at >= cursor })
            && (!only_errors || entry.kind == BuildLogKind::Error)
    };
    let (mut found, mut offset) = (VecDeque::new(), 0);
    while is_backward || found.len() < limit {
        let log = call.api().build_log(&call.tenant, id, offset, Duration::ZERO).await?;
        if log.entries.is_empty() {
            break;
        }
        offset = log.next_offset;
        for entry in log.entries.into_iter().filter(is_wanted) {
            if is_backward { found.push_front(entry) } else { found.push_back(entry) }
        }
        found.truncate(limit);
    }
    Ok(json(StatusCode::OK, &json!({"logs": found.iter().map(shown_entry).collect::<Vec<_>>()})))
}

pub(super) async fn status(call: &Call, uuid: &str, mut query: Query) -> Outcome {
    let id = build_in(uuid)?;
    call.may(Method::GET, &format!("builds/{id}/logs"))?;
    let offset = query.number("logsOffset")?.unwrap_or(0);
    let limit = query.number("limit")?.map_or(usize::MAX, |limit| limit.try_into().unwrap_or(usize::MAX));
    finish(&query)?;
    let api = call.api();
    if offset == 0 {
        let _ = timeout(END_TIMEOUT, api.until_build_ends(&call.tenant, id)).await;
    }
    let BuildLog { build, entries, .. } = api.build_log(&call.tenant, id, offset, Duration::ZERO).await?;
    let status = status_of(&build);
    let entries: Vec<_> = entries.iter().take(limit).map(shown_entry).collect();
    let mut shown = json!({"templateID": build.name, "buildID": uuid_of(id), "status": status, "logs": [], "logEntries": entries});
    if let Some(failure) = &build.failure {
        shown["reason"] = shown_failure(failure);
    }
    Ok(json(StatusCode::OK, &shown))
}
