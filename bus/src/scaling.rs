//! The two streams that join planners and executors. Each write returns once NATS has stored the message.

use std::time::Duration;

use async_nats::jetstream::consumer::{DeliverPolicy, PullConsumer, pull};
use async_nats::jetstream::message::PublishMessage;
use sandfleet_events::executor::{Decision, Inventory};
use sandfleet_events::{Encoding, PoolId, Timestamp};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::connection::Bus;
use crate::consumers::executor_consumer;
use crate::error::BusError;
use crate::streams::{MAX_DECISIONS, StreamKind};

/// A restart does not wait for this: it takes the open decisions again at once.
const REDELIVER_AFTER: Duration = Duration::from_hours(24);
const OPENING: &str = "open the decisions";

impl Bus {
    /// NATS drops a repeat that comes within two minutes.
    pub async fn publish_decision(&self, decision: &Decision) -> Result<(), BusError> {
        let message =
            PublishMessage::build().payload(Encoding::Json.encode(decision).into()).message_id(&decision.id);
        let subject = self.subjects.decisions(&decision.pool, decision.kind());
        self.store(subject, message, "publish a decision").await.map(drop)
    }

    /// Gives its sequence.
    pub async fn publish_inventory(&self, pool: &PoolId, inventory: &Inventory) -> Result<u64, BusError> {
        let message = PublishMessage::build().payload(Encoding::MessagePack.encode(inventory).into());
        self.store(self.subjects.machines(pool), message, "store the inventory").await
    }

    /// Has the leader make the pool's consumer ready for an executor that starts.
    pub async fn open_decisions(&self, pool: &PoolId) -> Result<PullConsumer, BusError> {
        if self.token.is_none() && self.is_copy(StreamKind::Decisions).await? {
            // The leader does not reach a copy's consumers, and only it knows which decisions are needed.
            self.rewind_decisions(pool, Timestamp::MIN).await?;
        } else {
            let answer = self.request(self.subjects.executors(pool), &json!({})).await?;
            let IgnoredAny = answer.map_err(BusError::while_doing(OPENING))?;
        }
        let stream = StreamKind::Decisions.name(&self.subjects);
        let name = executor_consumer(pool);
        self.jetstream().get_consumer_from_stream(name, stream).await.map_err(BusError::while_doing(OPENING))
    }

    /// With decisions open, the consumer starts again at the first, so that what overtook them comes again too.
    /// If there is no consumer, nothing says what has been carried out, and it starts at `needed_since`.
    pub async fn rewind_decisions(&self, pool: &PoolId, needed_since: Timestamp) -> Result<(), BusError> {
        let stream = StreamKind::Decisions.name(&self.subjects);
        let name = executor_consumer(pool);
        let start_sequence = match self.consumer(StreamKind::Decisions, &name).await? {
            None => self.first_stored_since(StreamKind::Decisions, needed_since).await?,
            Some(info) if info.num_ack_pending == 0 => return Ok(()),
            Some(info) => {
                let first = match info.config.deliver_policy {
                    DeliverPolicy::ByStartSequence { start_sequence } => start_sequence,
                    _ => 1,
                };
                let first_open = first.max(info.ack_floor.stream_sequence + 1);
                self.clear(StreamKind::Decisions, first_open..=info.delivered.stream_sequence).await?;
                self.delete_consumer(StreamKind::Decisions, &name).await?;
                first_open
            }
        };
        let config = pull::Config {
            durable_name: Some(name),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence },
            filter_subject: self.subjects.decisions(pool, "*"),
            ack_wait: REDELIVER_AFTER,
            // So that what overtakes an open one can always be read.
            max_ack_pending: MAX_DECISIONS,
            ..Default::default()
        };
        let created = self.jetstream().create_consumer_on_stream(config, stream).await;
        created.map(drop).map_err(BusError::while_doing(OPENING))
    }
}
