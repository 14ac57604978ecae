//! A sandbox's logs: its events, and the starts, outputs and ends of its commands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::{Method, Request, StatusCode};
use sandfleet_events::{ApiError, ErrorCode, FeedItem, SandboxState, Timestamp, excerpt};
use sandfleet_guest_protocol::{JOURNAL_PATH, JournalEntry, JournalKind};
use sandfleet_model::SandboxRecord;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::call::{Call, finish};
use super::failure::Outcome;
use crate::http::answer::json;
use crate::http::request::{Query, word};

const MAX_PAGE_SIZE: u64 = 1000;
/// A full journal fits, however much of it JSON must escape.
const MAX_JOURNAL_BYTES: usize = 512 << 10;
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(10);
/// The fields of an event that say something to a sandbox's owner.
const SHOWN_FIELDS: [&str; 5] = ["deadline", "exit_code", "message", "reason", "worker"];

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Direction {
    Forward,
    Backward,
}

#[derive(Serialize)]
struct Entry {
    timestamp: Timestamp,
    level: Level,
    message: String,
    fields: BTreeMap<&'static str, String>,
}

#[derive(Deserialize)]
struct Timeline {
    events: Vec<FeedItem>,
}

impl Entry {
    fn of_event(event: FeedItem) -> Self {
        let level = match event.kind.as_str() {
            "SandboxCrashed" => Level::Error,
            "SandboxStrained" | "SandboxSaveFailed" | "SandboxRequeued" => Level::Warn,
            "SandboxLeaseConfirmed" | "SandboxSaveStarted" | "SandboxBound" => Level::Debug,
            _ => Level::Info,
        };
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let shown = SHOWN_FIELDS.into_iter().filter_map(|name| Some((name, text(event.fields.get(name)?))));
        let fields = shown.chain([("logger", "sandbox".to_owned())]).collect();
        Self { timestamp: event.at, level, message: event.kind, fields }
    }

    /// Output gives an entry for each line.
    fn of_command(entry: &JournalEntry) -> Vec<Self> {
        let JournalEntry { millis, pid, kind, text } = entry;
        let (event, messages) = match kind {
            JournalKind::Start => ("process_start", vec![text.as_str()]),
            JournalKind::Stdout => ("stdout", text.lines().collect()),
            JournalKind::Stderr => ("stderr", text.lines().collect()),
            JournalKind::End => ("process_end", vec![text.as_str()]),
        };
        let entries = messages.into_iter().filter(|message| !message.is_empty()).map(|message| {
            let mut entry = Self::of_process(Timestamp::from_millis(*millis), event, message);
            entry.fields.insert("pid", pid.to_string());
            entry
        });
        entries.collect()
    }

    fn of_process(timestamp: Timestamp, event: &str, message: &str) -> Self {
        let fields = [("logger", "process".to_owned()), ("event_type", event.to_owned())].into();
        Self { timestamp, level: Level::Info, message: message.to_owned(), fields }
    }

    /// E2B's CLI parses the line.
    fn as_line(&self) -> Value {
        let mut line = json!(self.fields);
        line["level"] = json!(self.level);
        line["message"] = json!(self.message);
        json!({"timestamp": self.timestamp, "line": line.to_string()})
    }
}

pub(super) async fn list(call: &Call, id: &str, mut query: Query) -> Outcome {
    let start = query.number("start")?.map(Timestamp::from_millis);
    let size = page_size(&mut query)?;
    finish(&query)?;
    let mut entries = read(call, id, start.is_none()).await?;
    entries.retain(|entry| start.is_none_or(|start| start <= entry.timestamp));
    cut(&mut entries, size);
    let lines: Vec<_> = entries.iter().map(Entry::as_line).collect();
    Ok(json(StatusCode::OK, &json!({"logs": lines, "logEntries": entries})))
}

/// The second version of the route.
pub(super) async fn search(call: &Call, id: &str, mut query: Query) -> Outcome {
    let cursor = query.number("cursor")?.map(Timestamp::from_millis);
    let size = page_size(&mut query)?;
    let direction = query.text("direction")?.map(|text| word("direction", &text)).transpose()?;
    let level = query.text("level")?.map(|text| word("level", &text)).transpose()?.unwrap_or(Level::Debug);
    let text = query.text("search")?.unwrap_or_default();
    finish(&query)?;
    let mut entries = read(call, id, cursor.is_none()).await?;
    entries.retain(|entry| entry.level >= level && entry.message.contains(&text));
    if direction == Some(Direction::Backward) {
        entries.retain(|entry| cursor.is_none_or(|cursor| entry.timestamp <= cursor));
        entries.reverse();
    } else {
        entries.retain(|entry| cursor.is_none_or(|cursor| cursor <= entry.timestamp));
    }
    cut(&mut entries, size);
    Ok(json(StatusCode::OK, &json!({"logs": entries})))
}

fn page_size(query: &mut Query) -> Result<usize, ApiError> {
    Ok(query.number("limit")?.unwrap_or(MAX_PAGE_SIZE).min(MAX_PAGE_SIZE) as usize)
}

/// A reader goes on from the next millisecond, so a page ends with a whole one, unless it has only one.
fn cut(entries: &mut Vec<Entry>, size: usize) {
    if let Some(next) = entries.get(size).map(|entry| entry.timestamp) {
        let last_whole = entries[..size].iter().rposition(|entry| entry.timestamp != next);
        entries.truncate(last_whole.map_or(size, |last| last + 1));
    }
}

/// Oldest first. Output that has no time of its own is only for a first read, since a follower has had it.
async fn read(call: &Call, id: &str, is_first_read: bool) -> Result<Vec<Entry>, ApiError> {
    let missing = || ApiError::not_found(format!("sandbox {} was not found: check the id", excerpt(id)));
    let sandbox = call.find(id).await?.ok_or_else(missing)?;
    let path = format!("sandboxes/{}", sandbox.key.id);
    call.may(Method::GET, &format!("{path}/logs"))?;
    let events = match call.native::<Timeline>(Method::GET, &format!("{path}/timeline"), &()).await {
        // They have been trimmed.
        Err(error) if error.code == ErrorCode::NotFound => Vec::new(),
        timeline => timeline?.events,
    };
    let uid = json!(sandbox.uid);
    let own = events.into_iter().filter(|event| event.fields.get("uid") == Some(&uid));
    let mut entries: Vec<_> = own.map(Entry::of_event).collect();
    if let Some(journal) = journal_of(call, &sandbox).await {
        entries.extend(journal.iter().flat_map(Entry::of_command));
    } else if is_first_read && let Ok(logs) = call.api().logs(&sandbox.key, None).await {
        let time = entries.last().map_or_else(crate::clock::now, |last| last.timestamp);
        let lines =
            logs.output.lines().filter(|line| !line.is_empty()).rev().take(MAX_PAGE_SIZE as usize / 2);
        let mut output: Vec<_> = lines.map(|line| Entry::of_process(time, "stdout", line)).collect();
        output.reverse();
        entries.splice(0..0, output);
    }
    entries.sort_by_key(|entry| entry.timestamp);
    Ok(entries)
}

/// None unless the guest runs, and has a journal. Nothing is resumed for it.
async fn journal_of(call: &Call, sandbox: &Arc<SandboxRecord>) -> Option<Vec<JournalEntry>> {
    if sandbox.state() != SandboxState::Running {
        return None;
    }
    let guest = call.api().data_plane.guest(Arc::clone(sandbox), Some(call.token.id.clone()));
    let reading = async {
        let answer = guest.relay(Request::get(JOURNAL_PATH).body(Body::empty()).ok()?).await.ok()?;
        to_bytes(answer.into_body(), MAX_JOURNAL_BYTES).await.ok()
    };
    serde_json::from_slice(&timeout(JOURNAL_TIMEOUT, reading).await.ok()??).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_does_not_end_within_a_millisecond_that_the_next_could_hold() {
        let length = |size| {
            let entry = |millis| Entry::of_process(Timestamp::from_millis(millis), "stdout", "line");
            let mut entries = Vec::from([1, 1, 2, 2, 2, 3].map(entry));
            cut(&mut entries, size);
            entries.len()
        };
        assert_eq!([0, 1, 2, 3, 4, 5, 6, 7].map(length), [0, 1, 2, 2, 2, 5, 6, 6]);
    }
}
