//! What NATS's clocks show, and what the log's last write says of time.

use std::time::Duration;

use futures::StreamExt;
use sandfleet_events::Timestamp;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;
use crate::system::System;

/// The header in which a leader says how its machine reckons the log's time.
pub(crate) const CLOCK_HEADER: &str = "Sandfleet-Clock";
const WHAT: &str = "ask NATS for the time";
const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);

pub struct NodeClock {
    pub node: String,
    pub time: Timestamp,
    /// The clock showed `time` between these two.
    pub asked_at: Instant,
    pub heard_at: Instant,
}

pub struct FrameStamp {
    /// By NATS's clock.
    pub stored_at: Timestamp,
    pub writers_clock: Option<String>,
}

impl Bus {
    /// The clock of the node that leads the log.
    pub async fn log_leaders_clock(&self) -> Result<NodeClock, BusError> {
        #[derive(Deserialize)]
        struct Info {
            ts: Timestamp,
            cluster: Option<crate::peers::RaftGroup>,
        }
        let asked_at = Instant::now();
        let Info { ts, cluster } = self.stream_info(StreamKind::Log, WHAT).await?;
        let node = cluster.map_or_else(|| self.nats.server_info().server_name, |group| group.leader);
        Ok(NodeClock { node, time: ts, asked_at, heard_at: Instant::now() })
    }

    pub async fn frame_stamp(&self, sequence: u64) -> Result<Option<FrameStamp>, BusError> {
        let stored = self.stored(StreamKind::Log, json!({"seq": sequence.max(1)})).await?;
        Ok(stored.map(|message| FrameStamp {
            stored_at: message.time,
            writers_clock: message.header(CLOCK_HEADER),
        }))
    }
}

impl System {
    /// Those of the nodes that answer at once.
    pub async fn clocks(&self) -> Result<Vec<NodeClock>, BusError> {
        #[derive(Deserialize)]
        struct Answer {
            server: Node,
        }
        #[derive(Deserialize)]
        struct Node {
            name: String,
            time: Timestamp,
        }
        let nats = &self.0.nats;
        let mut clocks = Vec::new();
        let inbox = nats.new_inbox();
        let asked_at = Instant::now();
        let mut answers = nats.subscribe(inbox.clone()).await.map_err(BusError::while_doing(WHAT))?;
        let asking = nats.publish_with_reply("$SYS.REQ.SERVER.PING", inbox, "{}".into());
        asking.await.map_err(BusError::while_doing(WHAT))?;
        while let Ok(Some(answer)) = timeout_at(asked_at + ANSWER_TIMEOUT, answers.next()).await {
            if let Ok(Answer { server: Node { name, time } }) = serde_json::from_slice(&answer.payload) {
                clocks.push(NodeClock { node: name, time, asked_at, heard_at: Instant::now() });
            }
        }
        Ok(clocks)
    }
}
