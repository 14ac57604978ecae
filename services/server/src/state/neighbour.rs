//! What has been heard of one other region, and what follows from it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use sandfleet_events::{LogId, REVISION, Region, RegionId, ServerId, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::older_servers::HOLD_TIME;

/// How often each server tells the other regions of itself.
pub(crate) const PRESENCE_INTERVAL: Duration = Duration::from_millis(500);
/// Four presences. After that a call fails at once, and one that is under way is given up.
const SILENCE: Duration = Duration::from_secs(2);
const STALE_AFTER: Duration = Duration::from_secs(5);
const TWO_LOGS: &str = "two clusters with different logs have its name, so one must be stopped";
const MAX_SERVERS: usize = 256;
/// Past this, every other one is dropped, so a long lag is known less exactly.
const MAX_ANNOUNCEMENTS: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) struct Presence {
    pub server: ServerId,
    pub leads: bool,
    pub log: Option<LogId>,
    pub index: u64,
    /// As in an announcement, since this server reads copies of the other regions' logs.
    pub reads_revision: u32,
}

/// How far a copy of a log has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Copied {
    pub log: Option<LogId>,
    pub index: u64,
}

struct Heard {
    at: Instant,
    leads: bool,
    log: Option<LogId>,
}

#[derive(Default)]
pub(crate) struct Neighbour {
    servers: BTreeMap<ServerId, Heard>,
    last_heard: Option<(Instant, Timestamp)>,
    log: Option<LogId>,
    /// What the region's leader said last. Unlike the others, this index can fall.
    leaders_index: Option<u64>,
    /// Each index that the region has told of, and when it first did.
    announced: VecDeque<(u64, Instant)>,
    /// When one of its servers last said that it reads only an earlier revision.
    older_heard_at: Option<Instant>,
}

impl Neighbour {
    /// Says whether the server is new.
    pub fn hear(&mut self, presence: Presence, now: Instant, time: Timestamp) -> bool {
        self.servers.retain(|_, heard| now - heard.at <= SILENCE);
        if presence.reads_revision < REVISION {
            self.older_heard_at = Some(now);
        }
        // What a region tells of after a silence may be as old as the silence.
        let before = self.last_heard.replace((now, time)).map(|(at, _)| at);
        let since = before.filter(|&before| now - before > SILENCE).unwrap_or(now);
        if presence.log.is_some() && std::mem::replace(&mut self.log, presence.log) != presence.log {
            self.announced.clear();
            self.leaders_index = None;
        }
        self.leaders_index = presence.leads.then_some(presence.index).or(self.leaders_index);
        if presence.index > self.index() {
            if self.announced.len() >= MAX_ANNOUNCEMENTS {
                self.announced = self.announced.iter().copied().step_by(2).collect();
            }
            self.announced.push_back((presence.index, since));
        }
        self.servers.len() < MAX_SERVERS
            && self
                .servers
                .insert(presence.server, Heard { at: now, leads: presence.leads, log: presence.log })
                .is_none()
    }

    fn index(&self) -> u64 {
        self.announced.back().map_or(0, |&(index, _)| index)
    }

    fn live(&self, now: Instant) -> impl Iterator<Item = (&ServerId, &Heard)> {
        self.servers.iter().filter(move |(_, heard)| now - heard.at <= SILENCE)
    }

    /// Only the time in which it is heard counts, so a region stays older for as long as it is cut off.
    pub fn is_older(&self) -> bool {
        self.older_heard_at.zip(self.last_heard).is_some_and(|(older, (last, _))| last - older < HOLD_TIME)
    }

    pub fn was_never_heard(&self) -> bool {
        self.last_heard.is_none()
    }

    pub fn is_heard(&self, now: Instant) -> bool {
        self.live(now).next().is_some()
    }

    pub fn leader(&self, now: Instant) -> Option<&ServerId> {
        self.live(now)
            .filter(|(_, heard)| heard.leads)
            .max_by_key(|(_, heard)| heard.at)
            .map(|(server, _)| server)
    }

    fn has_two_logs(&self, now: Instant) -> bool {
        self.live(now).any(|(_, heard)| heard.leads && heard.log != self.log)
    }

    /// The leader first. The error says why there is none.
    pub fn servers(&self, now: Instant) -> Result<Vec<ServerId>, String> {
        if self.has_two_logs(now) {
            return Err(TWO_LOGS.to_owned());
        }
        let leader = self.leader(now);
        let mut servers = Vec::from_iter(self.live(now).map(|(server, _)| server.clone()));
        servers.sort_by_key(|server| Some(server) != leader);
        match self.last_heard {
            _ if !servers.is_empty() => Ok(servers),
            Some((_, time)) => Err(format!("none of its servers has been heard since {time}")),
            None => Err("none of its servers has been heard since this one started".to_owned()),
        }
    }

    /// Whether the region's leader lacks an event that it had a while ago, as after a return to an older copy of its data.
    fn has_gone_back(&self, now: Instant) -> bool {
        let settled = self.announced.iter().rev().find(|&&(_, at)| now - at > STALE_AFTER);
        settled.zip(self.leaders_index).is_some_and(|(&(earlier, _), present)| present < earlier)
            && self.leader(now).is_some()
    }

    pub fn describe(&self, name: &RegionId, copied: Copied, now: Instant) -> Region {
        let is_another_log = copied.log.zip(self.log).is_some_and(|(copied, present)| copied != present)
            || self.has_gone_back(now);
        let mirrored = if is_another_log { 0 } else { copied.index };
        let lacking_since = self.announced.iter().find(|&&(index, _)| index > mirrored).map(|&(_, at)| at);
        let silence = self.servers(now).err();
        let silent_since = self.last_heard.filter(|_| silence.is_some()).map(|(at, _)| at);
        let lag = lacking_since.or(silent_since).map_or(Duration::ZERO, |since| now - since);

        let mut region = Region::default();
        region.name = name.clone();
        region.reachable = silence.is_none();
        region.leader = self.leader(now).cloned();
        region.last_heard_at = self.last_heard.map(|(_, time)| time);
        region.lag_seconds = lag.as_millis() as f64 / 1e3;
        region.index = self.index().max(mirrored);
        region.mirrored_index = mirrored;
        region.lag_events = region.index - mirrored;
        region.message = if is_another_log && !self.has_two_logs(now) {
            Some(format!(
                "it has lost its log, or the end of it, and the copy is of the old one. Export that if you need it, \
                 and then run `sandfleet region forget {name} --region '*'`"
            ))
        } else if copied.index == 0 {
            silence.or(Some("there is no copy of its log here yet".to_owned()))
        } else {
            silence.or((lag > STALE_AFTER).then(|| "the copy of its log is behind".to_owned()))
        };
        region.stale = region.message.is_some();
        region
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Uid;

    use super::*;

    /// One server, which is heard each second and has as many events. Gives how it looks at `second`.
    fn seen_at(second: u64, heard_until: u64, copied: Copied) -> Region {
        let start = Instant::now();
        let mut neighbour = Neighbour::default();
        let at = |second| start + Duration::from_secs(second);
        for index in 1..=heard_until {
            let presence = Presence {
                server: Uid(1).into(),
                leads: true,
                log: Some(LogId::new(7)),
                index,
                reads_revision: 1,
            };
            neighbour.hear(presence, at(index), Timestamp::MIN);
        }
        assert!(neighbour.announced.len() <= MAX_ANNOUNCEMENTS);
        neighbour.describe(&RegionId::default(), copied, at(second))
    }

    #[test]
    fn lag_counts_from_the_first_event_that_the_copy_lacks_or_else_from_silence() {
        let look = |second, index| {
            let region = seen_at(second, 20, Copied { log: Some(LogId::new(7)), index });
            (region.reachable, region.lag_events, region.lag_seconds, region.stale)
        };
        assert_eq!(look(21, 20), (true, 0, 0.0, false));
        assert_eq!(look(21, 18), (true, 2, 2.0, false));
        assert_eq!(look(21, 10), (true, 10, 10.0, true));
        assert_eq!(look(23, 20), (false, 0, 3.0, true));
    }

    #[test]
    fn a_leader_that_has_lost_events_makes_the_copy_stale_and_a_standby_that_lags_does_not() {
        for leads in [true, false] {
            let start = Instant::now();
            let mut neighbour = Neighbour::default();
            let later = start + STALE_AFTER * 2;
            for (leads, index, at) in [(true, 9, start), (leads, 4, later)] {
                neighbour.hear(
                    Presence {
                        server: Uid(index).into(),
                        leads,
                        log: Some(LogId::new(7)),
                        index,
                        reads_revision: 1,
                    },
                    at,
                    Timestamp::MIN,
                );
            }
            assert_eq!(
                neighbour
                    .describe(&RegionId::default(), Copied { log: Some(LogId::new(7)), index: 9 }, later)
                    .stale,
                leads
            );
        }
    }

    #[test]
    fn two_clusters_of_one_name_get_no_call_and_no_advice_to_forget_either() {
        let now = Instant::now();
        let mut neighbour = Neighbour::default();
        for log in [7, 8] {
            neighbour.hear(
                Presence {
                    server: Uid(log).into(),
                    leads: true,
                    log: Some(LogId::new(log)),
                    index: 1,
                    reads_revision: 1,
                },
                now,
                Timestamp::MIN,
            );
        }
        let region =
            neighbour.describe(&RegionId::default(), Copied { log: Some(LogId::new(7)), index: 1 }, now);
        assert_eq!((region.reachable, region.message.as_deref()), (false, Some(TWO_LOGS)));
    }

    #[test]
    fn a_copy_stays_stale_after_a_cut_until_it_has_caught_up() {
        let start = Instant::now();
        let mut neighbour = Neighbour::default();
        let healed = start + Duration::from_secs(60);
        for (index, at) in [(1, start), (900, healed)] {
            neighbour.hear(
                Presence {
                    server: Uid(1).into(),
                    leads: true,
                    log: Some(LogId::new(7)),
                    index,
                    reads_revision: 1,
                },
                at,
                Timestamp::MIN,
            );
        }
        let seen = |index| {
            neighbour.describe(&RegionId::default(), Copied { log: Some(LogId::new(7)), index }, healed)
        };
        assert_eq!(
            [1, 900].map(seen).map(|region| (region.stale, region.lag_seconds)),
            [(true, 60.0), (false, 0.0)]
        );
    }

    #[test]
    fn a_long_lag_is_still_known_and_a_copy_of_another_log_counts_for_nothing() {
        let region = seen_at(5000, 5000, Copied { log: Some(LogId::new(8)), index: 9000 });
        assert_eq!((region.mirrored_index, region.lag_seconds, region.stale), (0, 4999.0, true));
        assert!(region.message.unwrap().contains("region forget"));
    }
}
