//! Snapshots, as their stream keeps them: each in pieces, under a subject of its own.

use std::fmt;

use async_nats::jetstream::message::PublishMessage;
use futures::Stream;
use sandfleet_events::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;
use crate::subjects::last_token;

/// The time keeps a name from being used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotName {
    /// The sequence of the snapshot's last frame.
    pub sequence: u64,
    pub taken_at: Timestamp,
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.sequence, self.taken_at.as_millis())
    }
}

impl SnapshotName {
    fn parse(text: &str) -> Option<Self> {
        let (sequence, millis) = text.split_once('-')?;
        Some(Self {
            sequence: sequence.parse().ok()?,
            taken_at: Timestamp::from_millis(millis.parse().ok()?),
        })
    }
}

impl Bus {
    /// Oldest first. Any of them may be unfinished or damaged.
    pub async fn snapshots(&self) -> Result<Vec<SnapshotName>, BusError> {
        let subjects = self.subjects_in(StreamKind::Snapshots, ">", "list the snapshots").await?;
        let mut names: Vec<_> =
            subjects.filter_map(|subject| SnapshotName::parse(last_token(&subject))).collect();
        names.sort();
        Ok(names)
    }

    pub async fn add_to_snapshot(&self, name: SnapshotName, piece: Vec<u8>) -> Result<(), BusError> {
        let message = PublishMessage::build().payload(piece.into());
        self.store(self.subjects.snapshots(name), message, "store a snapshot").await.map(drop)
    }

    pub async fn last_piece_of(&self, name: SnapshotName) -> Result<Option<Vec<u8>>, BusError> {
        let query = json!({"last_by_subj": self.subjects.snapshots(name)});
        Ok(self.stored(StreamKind::Snapshots, query).await?.map(|piece| piece.payload))
    }

    /// The snapshot's pieces, in order.
    pub fn read_snapshot(&self, name: SnapshotName) -> impl Stream<Item = Result<Vec<u8>, BusError>> {
        futures::stream::try_unfold(1, move |next| async move {
            let query = json!({"seq": next, "next_by_subj": self.subjects.snapshots(name)});
            let piece = self.stored(StreamKind::Snapshots, query).await?;
            Ok(piece.map(|piece| (piece.payload, piece.sequence + 1)))
        })
    }

    pub async fn delete_snapshot(&self, name: SnapshotName) -> Result<(), BusError> {
        let subject = format!("STREAM.PURGE.{}", StreamKind::Snapshots.name(&self.subjects));
        let filter = json!({"filter": self.subjects.snapshots(name)});
        self.ask::<IgnoredAny>("delete a snapshot", subject, filter).await.map(drop)
    }
}
