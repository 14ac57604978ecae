//! Where the log ends, by the word of a replica that has the right to say.
//!
//! NATS does not take this question through Raft. A leader that is cut off answers it for up to 20 s, long after
//! another has been elected, and so does a follower that has just started. Either may be far behind.

use std::ops::RangeInclusive;
use std::time::Duration;

use futures::StreamExt;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use crate::connection::{Bus, BusError};
use crate::log::TIMEOUT;
use crate::peers::{Follower, RaftGroup};
use crate::streams::StreamKind;

const WHAT: &str = "ask NATS where the log ends";
/// A follower calls no election for 4 s after it has heard its leader, which beats at least every 2 s.
const LEADER_LEASE: Duration = Duration::from_secs(3);
/// How long the leader's answer may come after that of another replica.
const LAST_CALL: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
struct Info {
    config: Config,
    state: State,
    cluster: Option<RaftGroup>,
}

#[derive(Deserialize)]
struct Config {
    num_replicas: usize,
}

#[derive(Deserialize)]
struct State {
    first_seq: u64,
    last_seq: u64,
}

impl Info {
    /// Or why it cannot be believed.
    fn extent(&self) -> Result<RangeInclusive<u64>, &'static str> {
        if let Some(RaftGroup { leader, replicas }) = &self.cluster {
            // A replica lists the others. One whose Raft has not started lists none, and calls itself the leader.
            let members = if replicas.is_empty() { self.config.num_replicas } else { replicas.len() + 1 };
            // No time is given for a follower that was heard while the answer was being made.
            let is_heard =
                |peer: &&Follower| peer.last_contact().map_or(peer.current, |ago| ago < LEADER_LEASE);
            if leader.is_empty() {
                return Err("its replicas have no leader");
            } else if replicas.iter().any(|peer| peer.name == *leader) {
                return Err("its leading replica does not answer");
            } else if replicas.iter().filter(is_heard).count() < members / 2 {
                return Err("its leading replica has lost touch with the others");
            }
        }
        Ok(self.state.first_seq.max(1)..=self.state.last_seq)
    }
}

impl Bus {
    pub(crate) async fn log_extent(&self) -> Result<RangeInclusive<u64>, BusError> {
        let subject = format!("STREAM.INFO.{}", StreamKind::Log.name(&self.subjects));
        let first = timeout(TIMEOUT, self.ask::<Info>(WHAT, subject.clone(), json!({}))).await;
        match first.map_err(|_| BusError::while_doing(WHAT)("it did not answer in time"))??.extent() {
            Ok(extent) => Ok(extent),
            Err(why) => {
                let found = timeout(LAST_CALL, self.leaders_answer(&subject)).await;
                found.ok().flatten().ok_or_else(|| BusError::while_doing(WHAT)(why))
            }
        }
    }

    /// A plain request takes only the quickest answer.
    async fn leaders_answer(&self, subject: &str) -> Option<RangeInclusive<u64>> {
        let inbox = self.nats.new_inbox();
        let mut answers = self.nats.subscribe(inbox.clone()).await.ok()?;
        self.nats
            .publish_with_reply(format!("{}.{subject}", self.api_prefix()), inbox, "{}".into())
            .await
            .ok()?;
        loop {
            let info = serde_json::from_slice::<Info>(&answers.next().await?.payload);
            if let Ok(Ok(extent)) = info.map(|info| info.extent()) {
                return Some(extent);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn only_a_leader_that_hears_a_majority_is_believed() {
        let is_believed = |num_replicas: usize, cluster: Value| {
            let state = json!({"first_seq": 0, "last_seq": 7});
            let info = json!({"config": {"num_replicas": num_replicas}, "state": state, "cluster": cluster});
            Info::deserialize(info).unwrap().extent() == Ok(1..=7)
        };
        let heard = |name: &str, millis: u64| json!({"name": name, "active": millis * 1_000_000});
        let led_by = |leader: &str, replicas: &[Value]| json!({"leader": leader, "replicas": replicas});
        assert!(is_believed(1, Value::Null) && is_believed(1, led_by("a", &[])));
        assert!(is_believed(3, led_by("a", &[heard("b", 2_999), heard("c", 60_000)])));
        assert!(is_believed(3, led_by("a", &[json!({"name": "b", "current": true}), heard("c", 0)])));
        for (count, cluster) in [
            (3, led_by("a", &[heard("b", 3_000), heard("c", 0)])),
            (3, led_by("a", &[heard("a", 1), heard("c", 1)])),
            (3, led_by("", &[heard("a", 1), heard("b", 1), heard("c", 1)])),
            (3, led_by("a", &[])),
            (5, led_by("a", &[heard("b", 1), heard("c", 0), heard("d", 0), heard("e", 0)])),
        ] {
            assert!(!is_believed(count, cluster.clone()), "{cluster}");
        }
    }
}
