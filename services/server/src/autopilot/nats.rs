//! Makes peers of what NATS says. What it does not say now is kept from the last survey.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::OptionFuture;
use sandfleet_bus::internal::{Follower, LogReplicas, Node, RaftGroup, peer_id};
use sandfleet_events::{AutopilotSettings, Peer, PeerKind, Timestamp};
use tokio::time::timeout;

use crate::state::{Api, Survey};

pub(super) const ZONE_TAG: &str = "zone:";
const UPGRADE_TAG: &str = "upgrade_version:";
/// Raft's leader looks each second, and sends a beat only if it has sent nothing for a whole one.
const LONGEST_RAFT_BEAT: Duration = Duration::from_secs(2);
/// With no leader, nobody answers.
const LEADER_TIMEOUT: Duration = Duration::from_secs(2);

/// By their ids.
struct Peers<'a>(BTreeMap<String, Peer>, &'a Survey);

impl Peers<'_> {
    fn entry(&mut self, id: String, name: &str) -> &mut Peer {
        self.0.entry(id).or_insert_with_key(|id| {
            let mut peer =
                self.1.of_kind(PeerKind::Nats).find(|peer| peer.id == *id).cloned().unwrap_or_default();
            if peer.id.is_empty() || peer_id(name) == *id {
                peer.id = id.clone();
                peer.name = name.to_owned();
            }
            peer.leader = false;
            peer.voter = false;
            peer.healthy = false;
            peer.last_contact = None;
            peer
        })
    }

    fn add_node(&mut self, node: &Node) {
        let peer = self.entry(peer_id(&node.name), &node.name);
        let tag = |prefix| node.tags.iter().find_map(|tag| tag.strip_prefix(prefix)).map(str::to_owned);
        peer.version = Some(node.version.clone());
        peer.zone = tag(ZONE_TAG);
        peer.upgrade_version = tag(UPGRADE_TAG);
        peer.address = node.address.clone().or(peer.address.take());
        peer.term = node.log.as_ref().and_then(|log| log.term);
        peer.index = node.log.as_ref().map(|log| log.last_sequence);
        peer.healthy = true;
        peer.last_contact = Some(Duration::ZERO);
    }

    fn add_voters(
        &mut self,
        LogReplicas { group, last_sequence, .. }: &LogReplicas,
        settings: &AutopilotSettings,
    ) {
        let leader = self.entry(peer_id(&group.leader), &group.leader);
        leader.leader = true;
        leader.voter = true;
        leader.healthy = true;
        leader.last_contact = Some(Duration::ZERO);
        leader.index = Some(*last_sequence);
        for follower @ Follower { name, id, offline, lag, .. } in &group.replicas {
            let peer = self.entry(id.clone(), name);
            peer.voter = true;
            peer.last_contact = follower.last_contact();
            peer.healthy = !offline
                && *lag <= settings.max_trailing_logs
                && peer
                    .last_contact
                    .is_some_and(|silence| silence <= LONGEST_RAFT_BEAT + settings.last_contact_threshold);
            // Raft counts its own entries, so this is only near.
            peer.index = peer.index.or(Some(last_sequence.saturating_sub(*lag)));
        }
    }
}

pub(super) async fn look(
    api: &Api,
    replicas: Option<usize>,
    last: &Survey,
    settings: &AutopilotSettings,
) -> Survey {
    let link = api.link().ok();
    let mut warnings = Vec::new();
    let asking_log = link.map(|link| timeout(LEADER_TIMEOUT, link.bus.log_replicas(replicas)));
    let asking_nodes = link.and_then(|link| link.system.as_ref()).map(|system| system.nodes());
    let (log, nodes) = tokio::join!(OptionFuture::from(asking_log), OptionFuture::from(asking_nodes));
    let log = log.and_then(|log| log.ok()?.ok()).filter(|log| !log.group.leader.is_empty());
    let nodes = nodes.and_then(|nodes| nodes.inspect_err(|error| warnings.push(error.to_string())).ok());
    let mut peers = Peers(BTreeMap::new(), last);
    let cluster = nodes.iter().flatten().find_map(|node| node.cluster.as_ref());
    for Follower { id, name, .. } in cluster.into_iter().flat_map(|RaftGroup { replicas, .. }| replicas) {
        peers.entry(id.clone(), name);
    }
    // A node that was removed may still answer for a moment.
    let is_member = |node: &&Node| cluster.is_none_or(|all| all.has(&node.name));
    nodes.iter().flatten().filter(is_member).for_each(|node| peers.add_node(node));
    let answering =
        nodes.as_ref().map(|nodes| nodes.iter().filter(is_member).map(|node| peer_id(&node.name)).collect());
    if let Some(log) = &log {
        peers.add_voters(log, settings);
    }
    for old in
        last.of_kind(PeerKind::Nats).filter(|_| log.is_none() || (nodes.is_some() && cluster.is_none()))
    {
        peers.entry(old.id.clone(), &old.name).voter |= old.voter && log.is_none();
    }
    for node in nodes.iter().flatten().filter(|node| log.is_none() && node.log.is_some()) {
        peers.entry(peer_id(&node.name), &node.name).voter = true;
    }
    let own = link.map(|link| link.bus.nats.server_info());
    if let Some(own) = &own
        && let Some(peer) = peers.0.get_mut(&peer_id(&own.server_name))
    {
        peer.version.get_or_insert_with(|| own.version.clone());
        peer.address.get_or_insert_with(|| format!("{}:{}", own.host, own.port));
    }
    let outside_since = |node: &Node| {
        (node.name.clone(), last.outside_since.get(&node.name).copied().unwrap_or_else(crate::clock::now))
    };
    let behind = log.as_ref().map(|log| behind(log, nodes.as_deref().unwrap_or_default(), last));
    let mut survey = Survey {
        began: None,
        behind: behind.unwrap_or_default(),
        silent_since: BTreeMap::new(),
        peers: peers.0.into_values().collect(),
        replicas: log.as_ref().map_or(last.replicas, |log| log.wanted),
        is_cluster: own.map_or(last.is_cluster, |own| own.cluster.is_some()),
        answering,
        outside_since: nodes.iter().flatten().filter(|node| !is_member(node)).map(outside_since).collect(),
        account: nodes.iter().flatten().find_map(|node| Some(node.log.as_ref()?.account.clone())),
        own_lag: log.map_or(0, |log| log.last_sequence.saturating_sub(api.view.position().sequence)),
        warnings,
    };
    let stuck: Vec<_> = survey.stuck().cloned().collect();
    survey.peers.iter_mut().for_each(|peer| peer.healthy &= !stuck.contains(&peer.name));
    survey
}

/// By what each node has stored. After a full disk, NATS 2.10 can take Raft's entries and store none of them.
fn behind(log: &LogReplicas, nodes: &[Node], last: &Survey) -> BTreeMap<String, (u64, Timestamp)> {
    let if_behind = |node: &Node| {
        let before = last.behind.get(&node.name).copied();
        // Such a node keeps starting its replica anew, and tells nothing of it meanwhile.
        let end = node.log.as_ref().map(|replica| replica.last_sequence).or(before.map(|(end, _)| end))?;
        let unmoved = before.filter(|&(earlier, _)| earlier == end);
        (end < log.last_sequence).then(|| (node.name.clone(), unmoved.unwrap_or((end, crate::clock::now()))))
    };
    nodes.iter().filter(|node| log.group.has(&node.name)).filter_map(if_behind).collect()
}

#[cfg(test)]
mod tests {
    use sandfleet_bus::internal::Replica;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_replica_is_stuck_if_it_stays_behind_whatever_raft_says() {
        let ends = [("stuck", Some(5)), ("restarting", None), ("moving", Some(6)), ("level", Some(9))];
        let nodes = ends.map(|(name, end)| Node {
            name: name.to_owned(),
            log: end.map(|last_sequence| Replica { last_sequence, ..Replica::default() }),
            ..Node::default()
        });
        let replicas = ends.map(|(name, _)| json!({"name": name, "current": true, "lag": 0}));
        let group = serde_json::from_value(json!({"leader": "a", "replicas": replicas})).unwrap();
        let long_behind = ends.map(|(name, _)| (name.to_owned(), (5, Timestamp::MIN)));
        let last = Survey { behind: long_behind.into(), ..Survey::default() };
        let behind = behind(&LogReplicas { group, last_sequence: 9, wanted: 5 }, &nodes, &last);
        assert_eq!(Survey { behind, ..last }.stuck().collect::<Vec<_>>(), ["restarting", "stuck"]);
    }

    #[test]
    fn a_replica_is_healthy_through_the_beat_that_raft_skips_after_a_write() {
        let is_healthy_after = |millis: u64| {
            let follower = json!({"name": "b", "peer": "B", "active": millis * 1_000_000});
            let group = serde_json::from_value(json!({"leader": "a", "replicas": [follower]})).unwrap();
            let last = Survey::default();
            let mut peers = Peers(BTreeMap::new(), &last);
            peers.add_voters(
                &LogReplicas { group, last_sequence: 1, wanted: 2 },
                &AutopilotSettings::default(),
            );
            peers.0["B"].healthy
        };
        assert_eq!([1_287, 2_200, 2_201].map(is_healthy_after), [true, true, false]);
    }
}
