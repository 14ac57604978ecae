//! What servers knew when NATS lost their log. It is kept in NATS, so that it outlasts their restart.

use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::Config;
use sandfleet_events::ServerId;
use serde::de::IgnoredAny;

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;

const STREAM: StreamKind = StreamKind::Testimonies;

impl Bus {
    pub async fn store_last_known_state(
        &self,
        server: &ServerId,
        state: Vec<u8>,
        replicas: Option<usize>,
    ) -> Result<(), BusError> {
        const WHAT: &str = "store what this server knows";
        let config =
            Config { num_replicas: self.wanted_replicas(replicas, 1), ..STREAM.config(&self.subjects) };
        self.jetstream().get_or_create_stream(config).await.map_err(BusError::while_doing(WHAT))?;
        let message = PublishMessage::build().payload(state.into());
        self.store(self.subjects.testimonies(server), message, WHAT).await.map(drop)
    }

    pub async fn last_known_states(&self) -> Result<Vec<Vec<u8>>, BusError> {
        let mut all = Vec::new();
        let mut next = 1;
        if self.find_stream::<IgnoredAny>(STREAM, "look for what servers knew").await?.is_none() {
            return Ok(all);
        }
        while let Some(message) = self.stored_from(STREAM, next).await? {
            next = message.sequence + 1;
            all.push(message.payload);
        }
        Ok(all)
    }
}
