//! The logs of builds, as the stream of blobs keeps them: in pages, each named for the offset of its first entry.

use std::collections::BTreeSet;

use async_nats::jetstream::message::PublishMessage;
use bytes::Bytes;
use sandfleet_events::BuildId;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;
use crate::subjects::last_token;

const LISTING: &str = "list the logs of builds";

impl Bus {
    /// A page that is stored again takes the place of the earlier.
    pub async fn add_log_page(&self, build: BuildId, offset: u64, page: Bytes) -> Result<(), BusError> {
        let message = PublishMessage::build().payload(page);
        self.store(self.subjects.build_log(build, offset), message, "store a build's log").await.map(drop)
    }

    pub async fn read_log_page(&self, build: BuildId, offset: u64) -> Result<Option<Vec<u8>>, BusError> {
        let query = json!({"last_by_subj": self.subjects.build_log(build, offset)});
        Ok(self.stored(StreamKind::Blobs, query).await?.map(|message| message.payload))
    }

    pub async fn log_pages(&self, build: BuildId) -> Result<BTreeSet<u64>, BusError> {
        let subjects =
            self.subjects_in(StreamKind::Blobs, &self.subjects.build_log(build, "*"), LISTING).await?;
        Ok(subjects.filter_map(|subject| last_token(&subject).parse().ok()).collect())
    }

    pub async fn builds_with_logs(&self) -> Result<BTreeSet<BuildId>, BusError> {
        let subjects = self.subjects_in(StreamKind::Blobs, &self.subjects.build_log("*", 0), LISTING).await?;
        Ok(subjects.filter_map(|subject| subject.rsplit('.').nth(2)?.parse().ok()).collect())
    }

    pub async fn delete_build_log(&self, build: BuildId) -> Result<(), BusError> {
        let pages = json!({"filter": self.subjects.build_log(build, "*")});
        self.ask::<IgnoredAny>("delete a build's log", self.blobs_api("STREAM.PURGE"), pages).await.map(drop)
    }
}
