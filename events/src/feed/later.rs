//! The feed from a frame that a later release wrote, so that a program which follows the log outlives an upgrade.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{FeedFilter, FeedItem};
use crate::frame::{self, FrameError};
use crate::{Event, Timestamp};

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(with = "serde_bytes")]
    body: &'a [u8],
}

#[derive(Deserialize)]
struct Body {
    first_index: u64,
    at: Timestamp,
    events: Vec<Map<String, Value>>,
}

fn read<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, FrameError> {
    frame::read(bytes).map_err(FrameError::Unknown)
}

impl FeedFilter {
    /// As [`Self::select`], for a frame that gave [`FrameError::Unknown`], and whose hash is therefore right.
    #[doc(hidden)]
    pub fn select_later(&self, frame: &[u8], cursor: &mut u64) -> Result<Vec<FeedItem>, FrameError> {
        let Body { first_index, at, events } = read(read::<Envelope<'_>>(frame)?.body)?;
        let mut items = Vec::new();
        for (index, event) in (first_index..=u64::MAX).zip(events) {
            if index <= *cursor {
                continue;
            }
            *cursor = index;
            items.extend(match Event::deserialize(&event) {
                Ok(event) => self.passes(&event).then(|| FeedItem::new(index, at, &event)),
                Err(error) => {
                    let item = flattened(index, at, event);
                    Some(item.ok_or_else(|| FrameError::Unknown(error.to_string()))?)
                        .filter(|item| self.passes_by_fields(item))
                }
            });
        }
        Ok(items)
    }

    fn passes_by_fields(&self, item: &FeedItem) -> bool {
        let has = |name: &str, wanted: Option<&str>| {
            wanted.is_none() || wanted == item.fields.get(name).and_then(Value::as_str)
        };
        let worker = self.worker.as_ref().map(|id| id.as_str());
        (self.kinds.is_empty() || self.kinds.contains(&item.kind.as_str()))
            && has("tenant", self.tenant.as_ref().map(|id| id.as_str()))
            && has("sandbox", self.sandbox.as_ref().map(|id| id.as_str()))
            && (has("worker", worker) || has("machine", worker))
            && has("pool", self.pool.as_ref().map(|id| id.as_str()))
    }
}

/// Takes `{domain: {…, change: {Kind: {…}}}}` or `{region: {Kind: {…}}}` apart.
fn flattened(index: u64, at: Timestamp, event: Map<String, Value>) -> Option<FeedItem> {
    let only = |map: Map<String, Value>| match map.into_iter().next()? {
        (name, Value::Object(fields)) => Some((name, fields)),
        _ => None,
    };
    let (domain, mut fields) = only(event)?;
    let (kind, own) = match fields.shift_remove("change") {
        Some(Value::Object(change)) => only(change)?,
        _ => only(std::mem::take(&mut fields))?,
    };
    fields.extend(own);
    let prefix = match domain.as_str() {
        "sandbox" => "Sandbox",
        "worker" => "Worker",
        "pool" => "Pool",
        _ => "",
    };
    Some(FeedItem::without_secrets(index, at, format!("{prefix}{kind}"), fields))
}
