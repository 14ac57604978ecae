//! One sandbox's events, from the stretches of the log that mention it.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use sandfleet_events::{ApiError, FeedItem, SandboxKey, Timestamp};
use serde::Serialize;
use utoipa::ToSchema;

use super::index::LogIndex;
use super::source::Source;

const MAX_EVENTS: usize = 500;
/// No earlier stretch is begun after this long.
const SEARCH_TIME: Duration = Duration::from_secs(3);

#[derive(Serialize, ToSchema)]
pub(crate) struct Timeline {
    /// The latest 500 at most, oldest first, as the feed shows them. An id that was used again has several `uid`s.
    events: Vec<FeedItem>,
    /// Set if there may be events before this time: the log was trimmed, or the search met a limit.
    cut_at: Option<Timestamp>,
}

pub(super) async fn read(
    source: &Source,
    log_index: &LogIndex,
    key: &SandboxKey,
    after: u64,
) -> Result<Timeline, ApiError> {
    let beginning = log_index.beginning();
    let began = Instant::now();
    let first = source.first_sequence().await?;
    let mut cut_at = log_index.mentions.forgotten_before().max(beginning.is_trimmed.then_some(beginning.at));
    let mut events = VecDeque::<FeedItem>::new();
    for stretch in log_index.mentions.of(key).take_while(|stretch| *stretch.end() >= first) {
        if events.len() > MAX_EVENTS || !events.is_empty() && began.elapsed() > SEARCH_TIME {
            cut_at = events.front().map(|event| event.at);
            break;
        }
        let mut earlier = events_in(source, first.max(*stretch.start())..=*stretch.end(), key).await?;
        earlier.retain(|event| event.index > after);
        // A message that repeats an old frame can put its events in two stretches.
        let last = earlier.back().map_or(0, |event| event.index);
        earlier.extend(events.into_iter().filter(|event| event.index > last));
        events = earlier;
    }
    if events.len() > MAX_EVENTS {
        events.drain(..events.len() - MAX_EVENTS);
        cut_at = events.front().map(|event| event.at);
    }
    if events.is_empty() {
        let since = cut_at.map(|time| format!(" since {time}, before which it is trimmed or not searched"));
        return Err(ApiError::not_found(format!(
            "the log has no event of sandbox {key}{}: check the id and the tenant",
            since.unwrap_or_default()
        )));
    }
    Ok(Timeline { events: events.into(), cut_at })
}

/// The latest, and one more than an answer holds, so that a cut shows.
async fn events_in(
    source: &Source,
    sequences: RangeInclusive<u64>,
    key: &SandboxKey,
) -> Result<VecDeque<FeedItem>, ApiError> {
    let mut frames = source.frames(sequences).await?;
    let mut events = VecDeque::<FeedItem>::new();
    while let Some((_, frame)) = frames.try_next().await? {
        let last = events.back().map_or(0, |event| event.index);
        for (index, event) in frame.indexed() {
            if index > last && event.sandbox() == Some((&key.tenant, &key.id)) {
                events.drain(..events.len().saturating_sub(MAX_EVENTS));
                events.push_back(FeedItem::new(index, frame.at, event));
            }
        }
    }
    Ok(events)
}
