//! The two streams that join planners and executors. Each write returns once NATS has stored the message.

use std::time::Duration;

use async_nats::jetstream::consumer::{DeliverPolicy, PullConsumer, pull};
use async_nats::jetstream::message::PublishMessage;
use sandfleet_events::executor::{Decision, Inventory};
use sandfleet_events::{Encoding, PoolId};

use serde::de::IgnoredAny;
use serde_json::json;

use crate::connection::{Bus, BusError};
use crate::streams::{MAX_DECISIONS, StreamKind};

/// A restart does not wait for this: it takes the open decisions again at once.
const REDELIVER_AFTER: Duration = Duration::from_hours(24);

/// It may leave as many unacknowledged as the stream keeps, so that what overtakes an open one can always be read.
pub fn executor_consumer(pool: &PoolId) -> String {
    format!("executor-{pool}")
}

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

    /// Makes the pool's consumer ready for an executor that starts. With decisions open, it starts again at the
    /// first, so that what overtook them comes again too. A token may make no consumer, so it asks the leader to.
    pub async fn open_decisions(&self, pool: &PoolId) -> Result<PullConsumer, BusError> {
        const WHAT: &str = "open the decisions";
        let (stream, name) = (StreamKind::Decisions.name(&self.subjects), executor_consumer(pool));
        if self.token.is_some() {
            let IgnoredAny = self
                .request(self.subjects.executors(pool), &json!({}))
                .await?
                .map_err(BusError::while_doing(WHAT))?;
            return self
                .jetstream()
                .get_consumer_from_stream(name, stream)
                .await
                .map_err(BusError::while_doing(WHAT));
        }
        let stream = self.jetstream().get_stream(stream).await.map_err(|error| {
            let region = &self.subjects.0;
            BusError::Unavailable(format!(
                "region {region} has no decisions to read ({error}): check that its server runs"
            ))
        })?;
        let config = pull::Config {
            durable_name: Some(name.clone()),
            filter_subject: self.subjects.decisions(pool, "*"),
            ack_wait: REDELIVER_AFTER,
            max_ack_pending: MAX_DECISIONS,
            ..Default::default()
        };
        let consumer: PullConsumer = stream
            .get_or_create_consumer(&name, config.clone())
            .await
            .map_err(BusError::while_doing(WHAT))?;
        let info = consumer.cached_info();
        if info.num_ack_pending == 0 {
            return Ok(consumer);
        }
        let first = match info.config.deliver_policy {
            DeliverPolicy::ByStartSequence { start_sequence } => start_sequence,
            _ => 1,
        };
        let start_sequence = first.max(info.ack_floor.stream_sequence + 1);
        self.clear(StreamKind::Decisions, start_sequence..=info.delivered.stream_sequence).await?;
        stream.delete_consumer(&name).await.map_err(BusError::while_doing(WHAT))?;
        let deliver_policy = DeliverPolicy::ByStartSequence { start_sequence };
        stream
            .create_consumer(pull::Config { deliver_policy, ..config })
            .await
            .map_err(BusError::while_doing(WHAT))
    }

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
}
