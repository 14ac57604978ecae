//! Opens, reads and trims the log.

use std::ops::RangeInclusive;
use std::time::Duration;

use async_nats::jetstream::consumer::{Consumer, DeliverPolicy, push};
use async_nats::jetstream::stream::{ConsumerError, ConsumerErrorKind, Stream};
use backon::Retryable;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use sandfleet_events::ApiError;
use sandfleet_events::frame::{Frame, FrameError, Head};
use serde::de::IgnoredAny;
use serde_json::json;

use super::range::TIMEOUT;
use crate::connection::Bus;
use crate::error::BusError;
use crate::packing::unpack;
use crate::retry::retry_policy;
use crate::streams::StreamKind;
use crate::system::System;

/// Every leader's append has it. It tells a damaged frame from a message that never was one.
pub(super) const FRAME_HEADER: &str = "Sandfleet-Frame";
/// This many of the largest frames fit what NATS buffers for one connection.
const GETS_AT_ONCE: usize = 32;
/// NATS may put a new consumer on a node that has died, and answers nothing while it elects its own leader.
const CONSUMER_RETRIES: usize = 9;
const CONSUMER_RETRY_DELAY: Duration = Duration::from_millis(20);
const DECODED_AHEAD: usize = 4;
const SMALLEST_DECODED_ASIDE: usize = 4 << 10;

pub struct LogEntry {
    pub sequence: u64,
    /// [`FrameError::NotAFrame`] means that no server wrote it. The hash chain shows that passing it loses nothing.
    pub frame: Result<Frame, FrameError>,
    pub bytes: Bytes,
    /// The size of the message as NATS stores it.
    pub stored_bytes: usize,
}

impl LogEntry {
    fn new(sequence: u64, has_header: bool, stored: Bytes) -> Self {
        let stored_bytes = stored.len();
        let bytes = unpack(stored);
        let frame = match has_header.then(|| Frame::decode(&bytes)) {
            None => Err(FrameError::NotAFrame),
            Some(Err(FrameError::NotAFrame)) => Err(FrameError::Damaged("it cannot be read".into())),
            Some(frame) => frame,
        };
        Self { sequence, frame, bytes, stored_bytes }
    }

    /// A large frame is decoded on another thread, so that a replay folds one while the next is read.
    async fn decode_aside(sequence: u64, has_header: bool, stored: Bytes) -> Result<Self, BusError> {
        if stored.len() < SMALLEST_DECODED_ASIDE {
            return Ok(Self::new(sequence, has_header, stored));
        }
        let decoding = tokio::task::spawn_blocking(move || Self::new(sequence, has_header, stored));
        decoding.await.map_err(BusError::while_doing("read the log"))
    }
}

#[derive(Clone)]
pub struct EventLog {
    pub(super) bus: Bus,
    pub(super) stream: Stream<()>,
    pub(super) writers_clock: Option<fn() -> Option<String>>,
}

impl EventLog {
    pub async fn open(bus: &Bus) -> Result<Self, BusError> {
        let mut jetstream = bus.jetstream();
        jetstream.set_timeout(TIMEOUT);
        let stream = jetstream.get_stream_no_info(StreamKind::Log.name(&bus.subjects)).await;
        Ok(Self {
            bus: bus.clone(),
            stream: stream.map_err(BusError::while_doing("open the log"))?,
            writers_clock: None,
        })
    }

    /// Each append then carries what `writers_clock` gives, for [`Bus::frame_stamp`].
    #[must_use]
    pub fn stamped_with(self, writers_clock: fn() -> Option<String>) -> Self {
        Self { writers_clock: Some(writers_clock), ..self }
    }

    pub async fn last_sequence(&self) -> Result<u64, BusError> {
        Ok(*self.sequence_range().await?.end())
    }

    /// As [`Self::last_sequence`], for a caller that must miss no acknowledged write. Without `system` it goes by
    /// the leading replica's recent contact with a majority.
    pub async fn confirmed_last_sequence(&self, system: Option<&System>) -> Result<u64, BusError> {
        match system {
            Some(system) => self.bus.confirmed_log_end(system).await,
            None => self.last_sequence().await,
        }
    }

    /// The sequences that it has. They start above 1 once it has been trimmed.
    pub async fn sequence_range(&self) -> Result<RangeInclusive<u64>, BusError> {
        self.bus.log_range().await
    }

    /// Only NATS's own word counts, and not its silence.
    pub async fn is_missing(&self) -> bool {
        let finding = self.bus.find_stream::<IgnoredAny>(StreamKind::Log, "look for the log");
        matches!(tokio::time::timeout(TIMEOUT / 4, finding).await, Ok(Ok(None)))
    }

    /// None if the message has been trimmed or deleted, or is yet to come.
    pub async fn entry(&self, sequence: u64) -> Result<Option<LogEntry>, BusError> {
        let message = self.bus.stored(StreamKind::Log, json!({"seq": sequence})).await?;
        Ok(message
            .map(|message| LogEntry::new(sequence, message.has_header(FRAME_HEADER), message.payload.into())))
    }

    /// Those of these messages that it has. A token may make no consumer, since one can deliver to any subject.
    pub async fn read(
        &self,
        sequences: RangeInclusive<u64>,
    ) -> Result<BoxStream<'_, Result<LogEntry, BusError>>, BusError> {
        if self.bus.token.is_some() || sequences.is_empty() {
            let entries = stream::iter(sequences).map(|sequence| self.entry(sequence)).buffered(GETS_AT_ONCE);
            return Ok(entries.filter_map(|entry| std::future::ready(entry.transpose())).boxed());
        }
        let (first, last) = sequences.into_inner();
        let entries = stream::try_unfold(
            (self.read_after(first - 1).await?, first),
            move |(mut entries, next)| async move {
                if next > last {
                    return Ok(None);
                }
                let entry = match tokio::time::timeout(TIMEOUT, entries.try_next()).await {
                    Ok(Ok(Some(entry))) => Some(entry),
                    // The rest has been deleted, or the consumer has gone with its node.
                    _ => {
                        let rest = self.bus.stored_from(StreamKind::Log, next).await?;
                        let Some(message) = rest else { return Ok(None) };
                        entries = self.read_after(message.sequence).await?;
                        self.entry(message.sequence).await?
                    }
                };
                let entry = entry.filter(|entry| entry.sequence <= last);
                Ok(entry.map(|entry| {
                    let next = entry.sequence + 1;
                    (entry, (entries, next))
                }))
            },
        );
        Ok(entries.boxed())
    }

    /// Deletes everything before `sequence`.
    pub async fn trim_to(&self, sequence: u64) -> Result<(), BusError> {
        // NATS takes 0 to mean all of it.
        let subject = format!("STREAM.PURGE.{}", StreamKind::Log.name(&self.bus.subjects));
        let sequence = sequence.max(1);
        self.bus.ask::<IgnoredAny>("trim the log", subject, json!({"seq": sequence})).await.map(drop)
    }

    /// An error if events after `index` have been trimmed. Index 0 stands for whatever is the earliest.
    pub async fn check_kept(&self, index: u64) -> Result<(), ApiError> {
        let first = async { self.entry(*self.sequence_range().await?.start()).await };
        match first.await.map_err(|error| ApiError::unavailable(format!("{error}: try again")))? {
            Some(LogEntry { frame: Ok(frame), .. })
                if (1..frame.first_index.saturating_sub(1)).contains(&index) =>
            {
                Err(ApiError::invalid(format!(
                    "from: the log has been trimmed up to event {}: list again, and follow from that list's index",
                    frame.first_index - 1
                )))
            }
            _ => Ok(()),
        }
    }

    /// Every message after `sequence`, without end. It goes through a consumer, because a plain
    /// subscription would also see appends that the stream refused.
    pub async fn read_after(
        &self,
        sequence: u64,
    ) -> Result<BoxStream<'static, Result<LogEntry, BusError>>, BusError> {
        let consumer = self.consumer_after(sequence).await.map_err(BusError::while_doing("read the log"))?;
        let messages = consumer.messages().await.map_err(BusError::while_doing("read the log"))?;
        let mut seen = sequence;
        let entries = messages.filter_map(move |message| {
            let entry = message.map_err(BusError::while_doing("read the log")).and_then(|message| {
                let sequence = message.info().map_err(BusError::while_doing("read the log"))?.stream_sequence;
                // An ordered consumer that is made anew can start again from the beginning.
                let is_new = sequence > seen;
                seen = seen.max(sequence);
                let has_header =
                    message.headers.as_ref().is_some_and(|headers| headers.get(FRAME_HEADER).is_some());
                Ok(is_new.then(|| LogEntry::decode_aside(sequence, has_header, message.payload.clone())))
            });
            std::future::ready(entry.transpose())
        });
        Ok(entries.map(async |entry| entry?.await).buffered(DECODED_AHEAD).boxed())
    }

    async fn consumer_after(&self, sequence: u64) -> Result<Consumer<push::OrderedConfig>, ConsumerError> {
        let create = || {
            self.stream.create_consumer(push::OrderedConfig {
                deliver_subject: self.bus.nats.new_inbox(),
                deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: sequence + 1 },
                ..Default::default()
            })
        };
        create
            .retry(retry_policy(CONSUMER_RETRY_DELAY, CONSUMER_RETRY_DELAY).with_max_times(CONSUMER_RETRIES))
            .when(is_timeout)
            .await
    }

    /// A sequence, at most `last`, from which [`Self::read_after`] gives every event after `index`.
    pub async fn seek(&self, index: u64, last: u64) -> Result<u64, BusError> {
        let mut low = 0;
        let mut high = if index == 0 { 0 } else { last };
        while low < high {
            let middle = high - (high - low) / 2;
            // What is no frame moves the answer earlier, which is always safe.
            let message = self.bus.stored_from(StreamKind::Log, middle).await?;
            let frame = message.filter(|message| message.has_header(FRAME_HEADER));
            match frame.map(|message| Frame::decode(&unpack(message.payload.into()))) {
                Some(Ok(frame)) if Head::of(&frame).index <= index => low = middle,
                _ => high = middle - 1,
            }
        }
        Ok(low)
    }

    /// Gives the sequence of the last frame up to `last`, and deletes what follows it and cannot be delivered.
    /// No leader can read past such a message, so none is ever further back.
    pub async fn clear_tail(&self, last: u64) -> Result<u64, BusError> {
        for sequence in (1..=last).rev() {
            match self
                .bus
                .stored_from(StreamKind::Log, sequence)
                .await?
                .filter(|message| message.sequence == sequence)
            {
                Some(message) if message.has_header(FRAME_HEADER) => return Ok(sequence),
                Some(message) => self.bus.delete_if_undeliverable(StreamKind::Log, &message).await?,
                None => {
                    let why = format!(
                        "message {sequence} has been deleted: unless it was malformed, its events are lost"
                    );
                    self.bus.drops.note("log's end", &why);
                }
            }
        }
        Ok(0)
    }
}

fn is_timeout(error: &ConsumerError) -> bool {
    error.kind() == ConsumerErrorKind::TimedOut
}
