//! What the leader does about a survey. It does one thing at a time.

use std::fmt;

use sandfleet_events::{AutopilotSettings, Peer, PeerKind, Timestamp};

use crate::state::Survey;

#[derive(Debug, PartialEq)]
pub(super) enum Action<'a> {
    Remove(&'a Peer),
    Refill,
    MoveReplica { from: &'a Peer, zone: &'a str },
    HandOverTo(&'a Peer),
    ChangeLogLeader,
}

impl fmt::Display for Action<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remove(peer) => write!(f, "removing {}, which is dead", peer.name),
            Self::MoveReplica { from, zone } => {
                write!(f, "moving the log's replica on {} to zone {zone}", from.name)
            }
            Self::HandOverTo(server) => write!(f, "handing over to {}, which is newer", server.name),
            Self::Refill => f.write_str("giving the log the replica that it lacks"),
            Self::ChangeLogLeader => f.write_str("moving the log's leadership to a newer peer"),
        }
    }
}

struct Rules<'a, 's> {
    survey: &'a Survey,
    settings: &'s AutopilotSettings,
    now: Timestamp,
}

pub(super) fn decide<'a>(
    survey: &'a Survey,
    settings: &AutopilotSettings,
    now: Timestamp,
) -> Option<Action<'a>> {
    // With more voters than replicas, NATS is still moving one.
    survey.leader(PeerKind::Nats).filter(|_| survey.voters().count() <= survey.replicas)?;
    let rules = Rules { survey, settings, now };
    rules
        .clean_up()
        .or_else(|| rules.refill())
        .or_else(|| rules.spread_over_zones())
        .or_else(|| rules.migrate())
}

impl<'a> Rules<'a, '_> {
    fn is_stable(&self, peer: &Peer) -> bool {
        peer.stable_since + self.settings.server_stabilization_time <= self.now
    }

    fn spares(&self) -> impl Iterator<Item = &'a Peer> {
        self.survey.of_kind(PeerKind::Nats).filter(|peer| !peer.voter && peer.healthy && self.is_stable(peer))
    }

    fn could_replace(&self, spare: &Peer, voter: &Peer) -> bool {
        let is_taken = self.survey.voters().any(|other| other.id != voter.id && other.zone == spare.zone);
        !self.settings.enable_redundancy_zones || (spare.zone.is_some() && !is_taken)
    }

    fn clean_up(&self) -> Option<Action<'a>> {
        let survey = self.survey;
        let is_dead = |peer: &Peer| {
            survey
                .silent_since
                .get(&peer.id)
                .is_some_and(|&since| since + self.settings.server_stabilization_time <= self.now)
        };
        let is_replaceable =
            |peer: &Peer| !peer.voter || self.spares().any(|spare| self.could_replace(spare, peer));
        let may_go = |peer: &&Peer| {
            !peer.healthy
                && is_dead(peer)
                && is_replaceable(peer)
                && survey.check_removal(peer, self.settings).is_ok()
        };
        survey.peers.iter().filter(|_| self.settings.cleanup_dead_servers).find(may_go).map(Action::Remove)
    }

    fn refill(&self) -> Option<Action<'a>> {
        (self.survey.voters().count() < self.survey.replicas && self.spares().next().is_some())
            .then_some(Action::Refill)
    }

    fn spread_over_zones(&self) -> Option<Action<'a>> {
        let may_move = self.settings.enable_redundancy_zones && self.survey.voters().all(|peer| peer.healthy);
        let from = self.survey.misplaced_voter().filter(|_| may_move)?;
        let zone = self.spares().find(|spare| self.could_replace(spare, from))?.zone.as_deref()?;
        Some(Action::MoveReplica { from, zone })
    }

    fn migrate(&self) -> Option<Action<'a>> {
        let version = |peer: &Peer| -> Vec<u64> {
            let text =
                if self.settings.enable_custom_upgrades { &peer.upgrade_version } else { &peer.version };
            text.iter()
                .flat_map(|text| text.split(|c: char| !c.is_ascii_digit()))
                .filter_map(|part| part.parse().ok())
                .collect()
        };
        let newer_than_leader = |kind| {
            let leader = self.survey.leader(kind).filter(|_| !self.settings.disable_upgrade_migration)?;
            let able = self
                .survey
                .of_kind(kind)
                .filter(|peer| peer.healthy && self.is_stable(peer) && peer.voter == leader.voter);
            able.max_by_key(|peer| version(peer)).filter(|newest| version(newest) > version(leader))
        };
        let may_elect = self.survey.answering.is_some() && self.survey.voters().all(|peer| peer.healthy);
        let change_log_leader =
            || newer_than_leader(PeerKind::Nats).filter(|_| may_elect).map(|_| Action::ChangeLogLeader);
        newer_than_leader(PeerKind::Sandfleet).map(Action::HandOverTo).or_else(change_log_leader)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A peer is its name, and then words: `votes`, `leads`, `dead`, `lags`, `new`, `server`, `zone=…`, `v=…`, `custom=…`.
    fn action(peers: &[&str], settings: Value) -> String {
        let now = Timestamp::from_millis(100_000);
        let describe = |text: &&str| {
            let mut peer = Peer::default();
            let words = text.split(' ').collect::<Vec<_>>();
            let has = |word| words.contains(&word);
            let value = |key| words.iter().find_map(|word| word.strip_prefix(key)).map(str::to_owned);
            peer.id = words[0].to_owned();
            peer.name = words[0].to_owned();
            peer.kind = if has("server") { PeerKind::Sandfleet } else { PeerKind::Nats };
            peer.leader = has("leads");
            peer.voter = has("votes") || (has("leads") && !has("server"));
            peer.zone = value("zone=");
            peer.version = value("v=");
            peer.upgrade_version = value("custom=");
            peer.healthy = !has("dead") && !has("lags");
            peer.stable_since = if has("new") { now } else { Timestamp::MIN };
            peer
        };
        let answering =
            Some(peers.iter().filter(|text| !text.contains("dead")).map(|text| describe(text).id).collect());
        let dead = peers.iter().filter(|text| text.contains("dead")).map(describe);
        let silent_since = dead.map(|peer| (peer.id, peer.stable_since)).collect();
        let survey = Survey {
            peers: peers.iter().map(describe).collect(),
            replicas: 3,
            answering,
            silent_since,
            ..Survey::default()
        };
        decide(&survey, &serde_json::from_value(settings).unwrap(), now)
            .map(|action| action.to_string())
            .unwrap_or_default()
    }

    #[test]
    fn a_dead_peer_goes_only_once_a_stable_one_can_take_its_place_and_a_quorum_is_left() {
        let replaceable = ["a leads", "b votes", "c votes dead", "d"];
        assert_eq!(action(&replaceable, json!({})), "removing c, which is dead");
        assert_eq!(action(&replaceable, json!({"cleanup_dead_servers": false})), "");
        assert_eq!(action(&["a leads", "b votes", "d"], json!({})), Action::Refill.to_string());
        assert_eq!(action(&replaceable, json!({"min_quorum": 4})), "");
        for rest in [
            &["b votes", "c votes dead"][..],
            &["b votes", "c votes dead", "d new"],
            &["b votes", "c votes dead new", "d"],
            &["b votes", "c votes lags", "d"],
            &["b votes dead", "c votes dead", "d"],
        ] {
            assert_eq!(action(&[&["a leads"], rest].concat(), json!({})), "", "{rest:?}");
        }
    }

    #[test]
    fn with_zones_a_replica_moves_to_a_free_one_and_no_spare_in_a_taken_one_counts() {
        let on = json!({"enable_redundancy_zones": true});
        let crowded = ["a leads zone=1", "b votes zone=1", "c votes zone=2", "d zone=2", "e zone=3"];
        assert_eq!(action(&crowded, on.clone()), "moving the log's replica on b to zone 3");
        assert_eq!(action(&crowded, json!({})), "");
        assert_eq!(action(&["a leads zone=1", "b votes zone=2", "c votes dead zone=3", "d zone=2"], on), "");
    }

    #[test]
    fn leadership_moves_to_what_is_newer_and_stable() {
        let with = |other, settings| action(&["a leads", "s server leads v=0.9.0 custom=2", other], settings);
        assert_eq!(with("t server v=0.10.0", json!({})), "handing over to t, which is newer");
        assert_eq!(with("t server v=0.10.0 new", json!({})), "");
        assert_eq!(with("t server v=0.10.0", json!({"disable_upgrade_migration": true})), "");
        assert_eq!(with("t server v=0.10.0 custom=1", json!({"enable_custom_upgrades": true})), "");
        assert_eq!(
            action(&["a leads v=2.10.27", "b votes v=2.11.0"], json!({})),
            Action::ChangeLogLeader.to_string()
        );
    }
}
