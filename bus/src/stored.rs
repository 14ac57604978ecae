//! Stored messages, read without the NATS client's own parser.
//!
//! That parser drops the connection at a subject or header that it cannot read, and takes a message with a
//! status line for one of NATS's own. A stream would deliver such a message again and again, so it is deleted.

use std::ops::RangeInclusive;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_events::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::connection::Bus;
use crate::error::BusError;
use crate::headers;
use crate::streams::StreamKind;

#[derive(Deserialize)]
pub(crate) struct Stored {
    #[serde(rename = "seq")]
    pub sequence: u64,
    pub time: Timestamp,
    /// NATS puts U+FFFD for bytes that are not UTF-8.
    subject: String,
    #[serde(rename = "hdrs", default, deserialize_with = "from_base64")]
    headers: Vec<u8>,
    #[serde(rename = "data", default, deserialize_with = "from_base64")]
    pub payload: Vec<u8>,
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

impl Stored {
    pub fn has_header(&self, name: &str) -> bool {
        headers::are_well_formed(&self.headers) && headers::value(&self.headers, name).is_some()
    }

    pub fn header(&self, name: &str) -> Option<String> {
        headers::value(&self.headers, name).map(str::to_owned)
    }

    fn is_deliverable(&self) -> bool {
        self.subject.is_ascii() && headers::are_well_formed(&self.headers)
    }
}

impl Bus {
    /// Returns once NATS has stored the message, with its sequence.
    pub(crate) async fn store(
        &self,
        subject: String,
        message: PublishMessage,
        what: &str,
    ) -> Result<u64, BusError> {
        let sent =
            self.jetstream().send_publish(subject, message).await.map_err(BusError::while_doing(what))?;
        Ok(sent.await.map_err(BusError::while_doing(what))?.sequence)
    }

    /// The first message from `sequence` on.
    pub(crate) async fn stored_from(
        &self,
        stream: StreamKind,
        sequence: u64,
    ) -> Result<Option<Stored>, BusError> {
        self.stored(stream, json!({"seq": sequence, "next_by_subj": ">"})).await
    }

    /// The sequence from which on NATS has stored messages at `time` or later, by its own clock.
    pub(crate) async fn first_stored_since(
        &self,
        kind: StreamKind,
        time: Timestamp,
    ) -> Result<u64, BusError> {
        let stream = self.jetstream().get_stream(kind.name(&self.subjects)).await;
        let stream = stream.map_err(BusError::while_doing("look at a stream"))?;
        let (mut low, mut high) = (1, stream.cached_info().state.last_sequence + 1);
        while low < high {
            let middle = low.midpoint(high);
            match self.stored_from(kind, middle).await? {
                Some(message) if message.time < time => low = message.sequence + 1,
                _ => high = middle,
            }
        }
        Ok(low)
    }

    pub(crate) async fn stored(&self, stream: StreamKind, query: Value) -> Result<Option<Stored>, BusError> {
        const WHAT: &str = "read a stored message";
        #[derive(Deserialize)]
        struct Found {
            message: Stored,
        }
        match self.call(WHAT, format!("STREAM.MSG.GET.{}", stream.name(&self.subjects)), query).await? {
            Response::Ok(Found { message }) => Ok(Some(message)),
            Response::Err { error } if error.error_code() == ErrorCode::NO_MESSAGE_FOUND => Ok(None),
            Response::Err { error } => Err(BusError::while_doing(WHAT)(error)),
        }
    }

    pub(crate) async fn delete_if_undeliverable(
        &self,
        stream: StreamKind,
        message: &Stored,
    ) -> Result<(), BusError> {
        if message.is_deliverable() {
            return Ok(());
        }
        self.drops
            .note("envelopes", &format!("{:.200}: its subject or headers are malformed", message.subject));
        let subject = format!("STREAM.MSG.DELETE.{}", stream.name(&self.subjects));
        let request = json!({"seq": message.sequence, "no_erase": true});
        let answer: Response<IgnoredAny> = self.call("delete a malformed message", subject, request).await?;
        // A refusal is no reason to stop, since another server may have deleted it first.
        if let Response::Err { error } = answer {
            self.drops.note("deletions", &format!("NATS would not delete a malformed message: {error}"));
        }
        Ok(())
    }

    /// Has NATS overwrite a claim that may have `env`, which an acknowledgement does not. A claim that is gone already is no error.
    pub async fn erase_if_secret(
        &self,
        stream: StreamKind,
        sequence: u64,
        payload: &[u8],
    ) -> Result<(), BusError> {
        const WHAT: &str = "erase a claim";
        // The raw bytes are searched, since a claim that cannot be read may hold secrets too. JSON can escape any letter.
        let may_be_secret =
            payload.windows(3).any(|bytes| bytes.eq_ignore_ascii_case(b"env") || bytes == br"\u0")
                || payload.windows(5).any(|bytes| bytes.eq_ignore_ascii_case(b"login"));
        if stream != StreamKind::Claims || !may_be_secret {
            return Ok(());
        }
        let subject = format!("STREAM.MSG.DELETE.{}", stream.name(&self.subjects));
        match self.call::<IgnoredAny>(WHAT, subject, json!({"seq": sequence})).await? {
            Response::Err { error } if self.stored(stream, json!({"seq": sequence})).await?.is_some() => {
                Err(BusError::while_doing(WHAT)(error))
            }
            _ => Ok(()),
        }
    }

    /// Deletes what cannot be delivered among these sequences.
    pub async fn clear(&self, stream: StreamKind, sequences: RangeInclusive<u64>) -> Result<(), BusError> {
        let (mut next, last) = sequences.into_inner();
        while next <= last
            && let Some(message) = self.stored_from(stream, next).await?
        {
            self.delete_if_undeliverable(stream, &message).await?;
            next = message.sequence + 1;
        }
        Ok(())
    }
}
