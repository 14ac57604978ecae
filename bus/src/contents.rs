//! What a stream holds, by NATS's count. Each `what` names the purpose, for an error.

use std::collections::BTreeMap;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::response::Response;
use sandfleet_events::TenantId;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;

#[derive(Deserialize)]
struct Info {
    state: State,
}

#[derive(Deserialize)]
struct State {
    bytes: u64,
    #[serde(default)]
    subjects: BTreeMap<String, u64>,
}

impl Bus {
    pub(crate) async fn stream_info<T: DeserializeOwned>(
        &self,
        kind: StreamKind,
        what: &str,
    ) -> Result<T, BusError> {
        self.ask(what, format!("STREAM.INFO.{}", kind.name(&self.subjects)), json!({})).await
    }

    /// None if NATS says that there is no such stream.
    pub(crate) async fn find_stream<T: DeserializeOwned>(
        &self,
        kind: StreamKind,
        what: &str,
    ) -> Result<Option<T>, BusError> {
        match self.call(what, format!("STREAM.INFO.{}", kind.name(&self.subjects)), json!({})).await? {
            Response::Ok(info) => Ok(Some(info)),
            Response::Err { error } if error.error_code() == ErrorCode::STREAM_NOT_FOUND => Ok(None),
            Response::Err { error } => Err(BusError::while_doing(what)(error)),
        }
    }

    async fn state_of(&self, stream: StreamKind, query: Value, what: &str) -> Result<State, BusError> {
        let subject = format!("STREAM.INFO.{}", stream.name(&self.subjects));
        self.ask(what, subject, query).await.map(|Info { state }| state)
    }

    pub(crate) async fn bytes_in(&self, stream: StreamKind, what: &str) -> Result<u64, BusError> {
        Ok(self.state_of(stream, json!({}), what).await?.bytes)
    }

    /// A claim stays on the work queue until it is committed or refused.
    pub async fn has_queued_claims(&self, tenant: &TenantId) -> Result<bool, BusError> {
        let subject = self.subjects.claims(tenant);
        Ok(self.subjects_in(StreamKind::Claims, &subject, "look at the work queue").await?.next().is_some())
    }

    /// Those that match `filter` and have a message. NATS lists at most 100,000.
    pub(crate) async fn subjects_in(
        &self,
        stream: StreamKind,
        filter: &str,
        what: &str,
    ) -> Result<impl Iterator<Item = String> + use<>, BusError> {
        Ok(self.state_of(stream, json!({"subjects_filter": filter}), what).await?.subjects.into_keys())
    }
}
