//! The stream in which revision 1 keeps the key of E2B's access tokens, in the clear.

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::Config;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;

const WHAT: &str = "use the stream of the access key";

impl Bus {
    /// Says whether the stream was there.
    async fn call_on_keys(&self, call: &str) -> Result<bool, BusError> {
        let subject = format!("STREAM.{call}.{}", StreamKind::Keys.name(&self.subjects));
        match self.call::<IgnoredAny>(WHAT, subject, json!({})).await? {
            Response::Ok(_) => Ok(true),
            Response::Err { error } if error.error_code() == ErrorCode::STREAM_NOT_FOUND => Ok(false),
            Response::Err { error } => Err(BusError::while_doing(WHAT)(error)),
        }
    }

    pub async fn clear_access_key(&self) -> Result<Option<Vec<u8>>, BusError> {
        if !self.call_on_keys("INFO").await? {
            return Ok(None);
        }
        Ok(self.stored_from(StreamKind::Keys, 1).await?.map(|stored| stored.payload))
    }

    /// The stream takes one message, so of two servers that race, one is refused. Read it to see which.
    pub async fn offer_clear_access_key(&self, key: [u8; 32]) -> Result<(), BusError> {
        let config =
            Config { num_replicas: self.wanted_replicas(None, 1), ..StreamKind::Keys.config(&self.subjects) };
        self.jetstream().get_or_create_stream(config).await.map_err(BusError::while_doing(WHAT))?;
        let _ = self
            .store(self.subjects.keys(), PublishMessage::build().payload(key.to_vec().into()), WHAT)
            .await;
        Ok(())
    }

    /// With the stream go its files, and those of its Raft group.
    pub async fn delete_clear_access_key(&self) -> Result<(), BusError> {
        if self.call_on_keys("INFO").await? {
            self.call_on_keys("DELETE").await?;
        }
        Ok(())
    }
}
