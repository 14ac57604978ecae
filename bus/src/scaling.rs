//! Writes to the two streams that join planners and executors. Each call returns once NATS has stored the message.

use async_nats::jetstream::message::PublishMessage;
use sandfleet_events::executor::{Decision, Inventory};
use sandfleet_events::{Encoding, PoolId};

use crate::connection::{Bus, BusError};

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

    async fn store(&self, subject: String, message: PublishMessage, what: &str) -> Result<u64, BusError> {
        let sent =
            self.jetstream().send_publish(subject, message).await.map_err(BusError::while_doing(what))?;
        Ok(sent.await.map_err(BusError::while_doing(what))?.sequence)
    }
}
