//! What the state says of the region as a whole, and of its log.

use sandfleet_events::frame::Head;
use sandfleet_events::{LogId, ServerId, Timestamp};
use serde::{Deserialize, Serialize};

/// How much of the log has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The stream's number for the last message.
    pub sequence: u64,
    /// That of the last frame, which is lower if junk follows it.
    pub frame_sequence: u64,
    pub head: Head,
}

impl Position {
    pub fn after(sequence: u64, head: Head) -> Self {
        Self { sequence, frame_sequence: sequence, head }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RegionRecord {
    pub log: Option<LogId>,
    /// The log that agents know their sandboxes by. After a restore it is the backup's.
    pub lineage: Option<LogId>,
    /// Further logs that agents may know this region's sandboxes by.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub merged_logs: Vec<LogId>,
    pub leader: Option<ServerId>,
    pub elected_at: Timestamp,
    /// Added to a claim's index, so that it comes after the claims of a backup from a longer log.
    pub arrival_offset: u64,
    pub milestones: Milestones,
    /// None in a log of revision 1, which had no event for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<u32>,
}

impl RegionRecord {
    pub fn revision(&self) -> u32 {
        self.revision.unwrap_or(1)
    }
}

/// When things last happened that decisions go by. They come from the log, never from a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Milestones {
    /// When placement was last paused no more.
    pub resumed_at: Timestamp,
    pub restored_at: Option<Timestamp>,
}
