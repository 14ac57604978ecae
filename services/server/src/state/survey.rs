//! One look at the peers and servers, and what an operator may ask given that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sandfleet_events::{ApiError, AutopilotSettings, Health, Peer, PeerKind, Timestamp};
use tokio::time::Instant;

const NEEDS_SYSTEM: &str =
    "only NATS's system account sees every node: set SANDFLEET_NATS_SYSTEM on the servers";

const MUTE_AFTER: Duration = Duration::from_secs(10);
/// A sound follower stores a frame within one of Raft's beats, which are at most 2 s apart.
const STUCK_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Survey {
    /// None before the first.
    pub began: Option<Instant>,
    pub peers: Vec<Peer>,
    /// How many the log should have.
    pub replicas: usize,
    pub is_cluster: bool,
    /// The ids of the NATS nodes that answer the system account. None without that.
    pub answering: Option<BTreeSet<String>>,
    /// NATS peers that have not answered since then, by id. One that only lags is not among them.
    pub silent_since: BTreeMap<String, Timestamp>,
    /// NATS nodes that answer but have been no members of the cluster since then, by name.
    pub outside_since: BTreeMap<String, Timestamp>,
    /// Replicas that lack frames, by their nodes' names: where each ends, and since when.
    pub behind: BTreeMap<String, (u64, Timestamp)>,
    /// The NATS account of the log.
    pub account: Option<String>,
    /// How many frames this server lacks.
    pub own_lag: u64,
    pub warnings: Vec<String>,
}

impl Survey {
    pub fn of_kind(&self, kind: PeerKind) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(move |peer| peer.kind == kind)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| peer.voter)
    }

    pub fn leader(&self, kind: PeerKind) -> Option<&Peer> {
        self.of_kind(kind).find(|peer| peer.leader)
    }

    fn quorum(&self) -> usize {
        self.voters().count() / 2 + 1
    }

    /// A voter that shares its zone with another, or has none. The log's leader is the last choice.
    pub fn misplaced_voter(&self) -> Option<&Peer> {
        let shares = |peer: &Peer| self.voters().any(|other| other.id != peer.id && other.zone == peer.zone);
        self.voters().filter(|peer| peer.zone.is_none() || shares(peer)).min_by_key(|peer| peer.leader)
    }

    /// The names of the nodes that answer, but are no members, or are voters that Raft does not hear.
    fn maybe_mute(&self) -> impl Iterator<Item = &String> {
        let answers = |peer: &Peer| self.answering.as_ref().is_some_and(|all| all.contains(&peer.id));
        let is_unheard = move |peer: &&Peer| {
            !peer.healthy && answers(peer) && peer.last_contact.is_none_or(|silence| silence > MUTE_AFTER)
        };
        let outside =
            self.outside_since.iter().filter(|(_, since)| **since + MUTE_AFTER < crate::clock::now());
        outside.map(|(name, _)| name).chain(self.voters().filter(is_unheard).map(|peer| &peer.name))
    }

    /// The names of the nodes whose copies of the log do not catch up. Raft can still call them current.
    pub fn stuck(&self) -> impl Iterator<Item = &String> {
        let is_stuck = |since: Timestamp| since + STUCK_AFTER < crate::clock::now();
        self.behind.iter().filter(move |(_, (_, since))| is_stuck(*since)).map(|(name, _)| name)
    }

    pub fn health(&self, settings: &AutopilotSettings) -> Health {
        let mut health = Health::default();
        let voters = self.voters().count();
        let has_quorum = self.leader(PeerKind::Nats).is_some();
        let faults = [
            (!has_quorum, "the log's replicas have no leader: most of them must be up".to_owned()),
            (self.leader(PeerKind::Sandfleet).is_none(), "no server leads".to_owned()),
            (
                voters < self.replicas,
                format!("the log has {voters} of its {} replicas: add a NATS node", self.replicas),
            ),
        ];
        health.healthy = faults.iter().all(|(holds, _)| !holds) && self.peers.iter().all(|peer| peer.healthy);
        let is_blind = self.is_cluster && self.answering.is_none();
        let lacks_tag = |peer: &Peer| peer.kind == PeerKind::Sandfleet && peer.upgrade_version.is_none();
        let cautions = [
            (
                is_blind,
                format!(
                    "dead NATS peers are not replaced, nor is their leadership moved, since {NEEDS_SYSTEM}"
                ),
            ),
            (
                settings.enable_redundancy_zones && !is_blind && self.misplaced_voter().is_some(),
                "the log's replicas are not in distinct zones yet: that needs a stable node in a free one"
                    .to_owned(),
            ),
            (
                settings.enable_custom_upgrades && self.peers.iter().any(lacks_tag),
                "a server has no --upgrade-version, and so counts as the oldest".to_owned(),
            ),
        ];
        let said = faults.into_iter().chain(cautions).filter_map(|(holds, warning)| holds.then_some(warning));
        let mute = self.maybe_mute().map(|node| {
            format!("{node} answers, but takes no part in Raft. If that lasts, check its routes to the other nodes, and restart it")
        });
        let stuck = self.stuck().map(|node| {
            format!(
                "{node} is stuck, and stores no more of the log. If that lasts, replace it: \
                 a full disk can leave a node so"
            )
        });
        health.warnings = said.chain(mute).chain(stuck).chain(self.warnings.iter().cloned()).collect();
        let spare_votes = self.voters().filter(|peer| peer.healthy).count().saturating_sub(self.quorum());
        health.failure_tolerance = if has_quorum { spare_votes as u32 } else { 0 };
        health.servers = self.peers.clone();
        health
    }

    /// No removal leaves the log without a quorum, or the cluster below `min_quorum`.
    pub fn check_removal(&self, peer: &Peer, settings: &AutopilotSettings) -> Result<(), ApiError> {
        let left = self.of_kind(PeerKind::Nats).count().saturating_sub(1);
        let votes_left = self.voters().filter(|other| other.healthy && other.id != peer.id).count();
        let refusal = match peer.kind {
            PeerKind::Sandfleet if peer.healthy => {
                "is a server that runs: stop it, and it leaves by itself".to_owned()
            }
            PeerKind::Sandfleet => return Ok(()),
            _ if left == 0 => "is NATS's only node, and holds the log".to_owned(),
            _ if self.replicas < 2 => {
                "may hold a stream's only replica: set cluster.replicas to 3 first".to_owned()
            }
            _ if left < settings.min_quorum as usize => {
                format!(
                    "would leave {left} peers, and min_quorum is {}: add a node first",
                    settings.min_quorum
                )
            }
            _ if peer.voter && votes_left < self.quorum().max(self.replicas / 2 + 1) => {
                format!(
                    "would leave the log with {votes_left} healthy replicas, which is no quorum: add or mend a node first"
                )
            }
            _ => return Ok(()),
        };
        Err(ApiError::conflict(format!("peer {} {refusal}", peer.name)))
    }

    /// Refuses to turn on what could not act here.
    pub fn check_settings(
        &self,
        before: &AutopilotSettings,
        after: &AutopilotSettings,
    ) -> Result<(), ApiError> {
        let refuse =
            |key, why: &str| Err(ApiError::invalid(format!("{key}: cannot be turned on, since {why}")));
        if after.cleanup_dead_servers
            && !before.cleanup_dead_servers
            && self.is_cluster
            && self.answering.is_none()
        {
            return refuse("cleanup_dead_servers", NEEDS_SYSTEM);
        }
        if !after.enable_redundancy_zones || before.enable_redundancy_zones {
            return Ok(());
        }
        let zones: BTreeSet<_> = self.peers.iter().filter_map(|peer| peer.zone.as_ref()).collect();
        let why = match self.answering {
            _ if self.replicas < 2 => "the log has one replica: run NATS as a cluster".to_owned(),
            None => NEEDS_SYSTEM.to_owned(),
            Some(_) if zones.len() < self.replicas => format!(
                "NATS's nodes are in {} zones, and the log has {} replicas: give each node `server_tags: [\"zone:NAME\"]`",
                zones.len(),
                self.replicas
            ),
            Some(_) => return Ok(()),
        };
        refuse("enable_redundancy_zones", &why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_answers_and_is_not_heard_in_raft_is_named() {
        let voter = |(name, silence): (&str, u64)| {
            let mut peer = Peer::default();
            peer.id = name.to_owned();
            peer.name = name.to_owned();
            peer.voter = true;
            peer.last_contact = Some(Duration::from_secs(silence));
            peer
        };
        let survey = Survey {
            peers: [("mute", 11), ("late", 3), ("dead", 11)].map(voter).into(),
            answering: Some(["mute", "late"].map(str::to_owned).into()),
            outside_since: [("outside".to_owned(), Timestamp::MIN)].into(),
            ..Survey::default()
        };
        let warnings = survey.health(&AutopilotSettings::default()).warnings;
        let named = warnings.iter().filter_map(|warning| Some(warning.split_once(" answers, but")?.0));
        assert_eq!(named.collect::<Vec<_>>(), ["outside", "mute"]);
    }
}
