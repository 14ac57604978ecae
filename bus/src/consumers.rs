//! The durable consumers. In a cluster each is a Raft group of its own, which can break while its stream works.

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::consumer::Info;
use async_nats::jetstream::response::Response;
use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_events::PoolId;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;

/// Of each work queue.
pub const QUEUE_CONSUMER: &str = "leader";
const EXECUTOR_PREFIX: &str = "executor-";
const ASKED_AT_ONCE: usize = 64;

pub fn executor_consumer(pool: &PoolId) -> String {
    format!("{EXECUTOR_PREFIX}{pool}")
}

impl Bus {
    /// None if there is none of that name.
    pub(crate) async fn consumer(&self, stream: StreamKind, name: &str) -> Result<Option<Info>, BusError> {
        const WHAT: &str = "look at a consumer";
        let subject = format!("CONSUMER.INFO.{}.{name}", stream.name(&self.subjects));
        match self.call(WHAT, subject, json!({})).await? {
            Response::Ok(info) => Ok(Some(info)),
            Response::Err { error } if error.error_code() == ErrorCode::CONSUMER_NOT_FOUND => Ok(None),
            Response::Err { error } => Err(BusError::while_doing(WHAT)(error)),
        }
    }

    pub async fn delete_consumer(&self, stream: StreamKind, name: &str) -> Result<(), BusError> {
        let subject = format!("CONSUMER.DELETE.{}.{name}", stream.name(&self.subjects));
        self.ask::<IgnoredAny>("delete a consumer", subject, json!({})).await.map(drop)
    }

    /// Those of sandfleet's consumers that have no leader, though their stream has one.
    pub async fn leaderless_consumers(&self, kind: StreamKind) -> Result<Vec<String>, BusError> {
        const WHAT: &str = "list the consumers";
        // A lone node names itself as the leader of its streams, and none for their consumers.
        if !self.is_cluster() {
            return Ok(Vec::new());
        }
        let stream = self.jetstream().get_stream(kind.name(&self.subjects)).await;
        let stream = stream.map_err(BusError::while_doing(WHAT))?;
        if stream.cached_info().cluster.as_ref().is_none_or(|group| group.leader.is_none()) {
            return Ok(Vec::new());
        }
        let mut names: Vec<_> =
            stream.consumer_names().try_collect().await.map_err(BusError::while_doing(WHAT))?;
        names.retain(|name| name == QUEUE_CONSUMER || name.starts_with(EXECUTOR_PREFIX));
        let if_leaderless = async |name: String| {
            // One that no node has started is listed, and either unknown or shown with no group.
            let subject = format!("CONSUMER.INFO.{}.{name}", kind.name(&self.subjects));
            let info = self.ask::<Value>(WHAT, subject, json!({})).await.unwrap_or_default();
            info["cluster"]["leader"].as_str().is_none().then_some(name)
        };
        let looks = stream::iter(names).map(if_leaderless).buffer_unordered(ASKED_AT_ONCE);
        Ok(looks.filter_map(std::future::ready).collect().await)
    }
}
