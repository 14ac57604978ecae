//! Where the log ends, by the word of a replica that has the right to say.
//!
//! NATS does not take this question through Raft. A leader that is cut off answers it for up to 20 s, long after
//! another has been elected, and so does a follower that has just started. Either may be far behind.

use std::future::ready;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::connection::Bus;
use crate::error::BusError;
use crate::peers::{Follower, RaftGroup};
use crate::streams::StreamKind;
use crate::system::System;

/// For each call about the log.
pub(super) const TIMEOUT: Duration = Duration::from_secs(2);
const WHAT: &str = "ask NATS where the log ends";
/// A follower calls no election for 4 s after it has heard its leader, which beats at least every 2 s.
const LEADER_LEASE: Duration = Duration::from_secs(3);
/// How long the leader's answer may come after that of another replica.
const LEADERS_ANSWER_TIMEOUT: Duration = Duration::from_millis(250);
const CONTACT_POLL_INTERVAL: Duration = Duration::from_millis(100);
const OUT_OF_TOUCH: &str = "its leading replica has lost touch with the others";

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
    fn range(&self) -> RangeInclusive<u64> {
        self.state.first_seq.max(1)..=self.state.last_seq
    }

    fn followers(&self) -> &[Follower] {
        self.cluster.as_ref().map_or(&[], |group| &group.replicas)
    }

    /// How many make a majority with the leader.
    fn followers_needed(&self) -> usize {
        // A replica lists the others. One whose Raft has not started lists none, and calls itself the leader.
        match (&self.cluster, self.followers().len()) {
            (None, _) => 0,
            (Some(_), 0) => self.config.num_replicas / 2,
            (Some(_), followers) => followers.div_ceil(2),
        }
    }

    fn heard_within(&self, period: Duration) -> impl Iterator<Item = &Follower> {
        // No time is given for a follower that was heard while the answer was being made.
        self.followers()
            .iter()
            .filter(move |peer| peer.last_contact().map_or(peer.current, |ago| ago < period))
    }

    /// The error says why it cannot be believed.
    fn check(self) -> Result<Self, &'static str> {
        let Some(RaftGroup { leader, replicas }) = &self.cluster else { return Ok(self) };
        if leader.is_empty() {
            Err("its replicas have no leader")
        } else if replicas.iter().any(|peer| peer.name == *leader) {
            Err("its leading replica does not answer")
        } else if self.heard_within(LEADER_LEASE).count() < self.followers_needed() {
            Err(OUT_OF_TOUCH)
        } else {
            Ok(self)
        }
    }
}

impl Bus {
    pub(crate) async fn log_range(&self) -> Result<RangeInclusive<u64>, BusError> {
        Ok(self.leaders_info().await?.range())
    }

    /// A follower that has been silent may call an election at any moment, and win it with the vote of one that the
    /// leader has only just heard. So while one is, a majority must show that it still follows after the question.
    pub(crate) async fn confirmed_log_end(&self, system: &System) -> Result<u64, BusError> {
        let asked_at = Instant::now();
        let info = self.leaders_info().await?;
        let heard: Vec<_> = info.heard_within(LEADER_LEASE).collect();
        let Some(group) = info.cluster.as_ref().filter(|group| heard.len() < group.replicas.len()) else {
            return Ok(info.state.last_seq);
        };
        let answers: FuturesUnordered<_> =
            heard.iter().map(|peer| system.log_leader_known_to(&peer.name)).collect();
        let needed = info.followers_needed();
        let agreeing = answers.filter(|leader| ready(leader.as_ref() == Some(&group.leader))).take(needed);
        let confirming = async {
            tokio::select! {
                true = agreeing.count().map(|count| count == needed) => Ok(()),
                outcome = self.until_majority_is_heard(&group.leader, asked_at) => outcome,
            }
        };
        timeout(LEADER_LEASE, confirming).await.map_err(|_| BusError::while_doing(WHAT)(OUT_OF_TOUCH))??;
        Ok(info.state.last_seq)
    }

    /// The slower proof, which holds while the system account's connection is down.
    async fn until_majority_is_heard(&self, leader: &str, since: Instant) -> Result<(), BusError> {
        loop {
            sleep(CONTACT_POLL_INTERVAL).await;
            let period = since.elapsed();
            let info = self.leaders_info().await?;
            if info.cluster.as_ref().is_none_or(|group| group.leader != leader) {
                return Err(BusError::while_doing(WHAT)("its replicas have elected another leader"));
            } else if info.heard_within(period).count() >= info.followers_needed() {
                return Ok(());
            }
        }
    }

    async fn leaders_info(&self) -> Result<Info, BusError> {
        let subject = format!("STREAM.INFO.{}", StreamKind::Log.name(&self.subjects));
        let first = timeout(TIMEOUT, self.ask::<Info>(WHAT, subject.clone(), json!({}))).await;
        match first.map_err(|_| BusError::while_doing(WHAT)("it did not answer in time"))??.check() {
            Ok(info) => Ok(info),
            Err(why) => {
                let found = timeout(LEADERS_ANSWER_TIMEOUT, self.leaders_answer(&subject)).await;
                found.ok().flatten().ok_or_else(|| BusError::while_doing(WHAT)(why))
            }
        }
    }

    /// A plain request takes only the quickest answer.
    async fn leaders_answer(&self, subject: &str) -> Option<Info> {
        let inbox = self.nats.new_inbox();
        let mut answers = self.nats.subscribe(inbox.clone()).await.ok()?;
        self.nats
            .publish_with_reply(format!("{}.{subject}", self.api_prefix()), inbox, "{}".into())
            .await
            .ok()?;
        loop {
            let info = serde_json::from_slice::<Info>(&answers.next().await?.payload);
            if let Ok(Ok(info)) = info.map(Info::check) {
                return Some(info);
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
            Info::deserialize(info).unwrap().check().map(|info| info.range()) == Ok(1..=7)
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
