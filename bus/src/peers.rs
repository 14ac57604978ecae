//! What NATS says of the replicas of the log, and how they are changed, from the region's own account.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::Config;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;

/// A Raft group, as its leader sees it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct RaftGroup {
    /// Empty if it has none.
    pub leader: String,
    pub replicas: Vec<Follower>,
}

impl RaftGroup {
    pub fn has(&self, name: &str) -> bool {
        self.leader == name || self.replicas.iter().any(|peer| peer.name == name)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Follower {
    pub name: String,
    #[serde(rename = "peer")]
    pub id: String,
    pub offline: bool,
    pub(crate) current: bool,
    /// In nanoseconds. 0 if it has never been heard.
    active: u64,
    pub lag: u64,
}

impl Follower {
    pub fn last_contact(&self) -> Option<Duration> {
        (self.active > 0).then(|| Duration::from_millis(self.active / 1_000_000))
    }
}

#[derive(Clone, Debug)]
pub struct LogReplicas {
    pub group: RaftGroup,
    /// How many it should have.
    pub wanted: usize,
    pub last_sequence: u64,
}

/// Raft's id for the server of this name. NATS tells only those of followers.
pub fn peer_id(name: &str) -> String {
    const DIGITS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let hash = sandfleet_events::Digest::of(&[name.as_bytes()]).to_string();
    let byte = |position: usize| u8::from_str_radix(&hash[2 * position..][..2], 16).unwrap_or_default();
    (0..8).map(|position| char::from(DIGITS[usize::from(byte(position)) % DIGITS.len()])).collect()
}

impl Bus {
    pub async fn log_replicas(&self, setting: Option<usize>) -> Result<LogReplicas, BusError> {
        let info: serde_json::Value =
            self.stream_info(StreamKind::Log, "ask NATS for the log's replicas").await?;
        let alone = || RaftGroup { leader: self.nats.server_info().server_name, replicas: Vec::new() };
        Ok(LogReplicas {
            group: RaftGroup::deserialize(&info["cluster"]).unwrap_or_else(|_| alone()),
            wanted: self
                .wanted_replicas(setting, info["config"]["num_replicas"].as_u64().unwrap_or(1) as usize),
            last_sequence: info["state"]["last_seq"].as_u64().unwrap_or(0),
        })
    }

    /// Has NATS put another node in the place of this one, in every stream of the region. Says whether it could: with
    /// no other node, NATS leaves this one where it is.
    pub async fn replace_in_streams(&self, peer: &str) -> Result<bool, BusError> {
        const WHAT: &str = "remove the peer";
        let mut is_replaced = true;
        for stream in StreamKind::ALL {
            let subject = format!("STREAM.PEER.REMOVE.{}", stream.name(&self.subjects));
            let answer = self.call::<IgnoredAny>(WHAT, subject, json!({"peer": peer})).await?;
            let Response::Err { error } = answer else { continue };
            match error.error_code() {
                ErrorCode::PEER_REMAP => is_replaced = false,
                ErrorCode::CLUSTER_PEER_NOT_MEMBER | ErrorCode::STREAM_NOT_FOUND => {}
                _ => return Err(BusError::while_doing(WHAT)(error)),
            }
        }
        Ok(is_replaced)
    }

    /// Gives each stream the replicas that it lacks. NATS looks for a node when one joins, or when their number is raised.
    pub async fn refill_streams(&self, wanted: usize) -> Result<(), BusError> {
        const WHAT: &str = "add a replica";
        for kind in StreamKind::ALL {
            let stream = self
                .jetstream()
                .get_or_create_stream(Config { num_replicas: wanted, ..kind.config(&self.subjects) })
                .await
                .map_err(BusError::while_doing(WHAT))?;
            let info = stream.cached_info();
            let led = info.cluster.as_ref().filter(|group| group.leader.is_some());
            let Some(present) = led.map(|group| group.replicas.len() + 1).filter(|&present| present < wanted)
            else {
                continue;
            };
            for num_replicas in [present, wanted] {
                let config = Config { num_replicas, ..info.config.clone() };
                self.jetstream().update_stream(config).await.map_err(BusError::while_doing(WHAT))?;
            }
        }
        Ok(())
    }

    /// NATS chooses which of the other replicas takes over.
    pub async fn change_log_leader(&self) -> Result<(), BusError> {
        let subject = format!("STREAM.LEADER.STEPDOWN.{}", StreamKind::Log.name(&self.subjects));
        self.ask::<IgnoredAny>("change the log's leader", subject, json!({})).await.map(drop)
    }
}
