//! The pages that list what backups have pinned, as the stream of blobs keeps them. A page never changes.

use std::collections::BTreeSet;

use async_nats::jetstream::message::PublishMessage;
use bytes::Bytes;
use sandfleet_events::Uid;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;
use crate::subjects::last_token;

impl Bus {
    pub async fn pin_pages(&self) -> Result<BTreeSet<Uid>, BusError> {
        let subjects = self.subjects_in(StreamKind::Blobs, &self.subjects.pins("*"), "list the pins").await?;
        Ok(subjects.filter_map(|subject| last_token(&subject).parse().ok()).collect())
    }

    pub async fn read_pin_page(&self, page: Uid) -> Result<Option<Bytes>, BusError> {
        self.read_first(self.subjects.pins(page)).await
    }

    pub async fn add_pin_page(&self, page: Uid, pins: Bytes) -> Result<(), BusError> {
        self.store(self.subjects.pins(page), PublishMessage::build().payload(pins), "store pins")
            .await
            .map(drop)
    }

    pub async fn delete_pin_page(&self, page: Uid) -> Result<(), BusError> {
        let pins = json!({"filter": self.subjects.pins(page)});
        self.ask::<IgnoredAny>("delete pins", self.blobs_api("STREAM.PURGE"), pins).await.map(drop)
    }
}
