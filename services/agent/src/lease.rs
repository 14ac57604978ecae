//! A lease is a length of time. An order's deadline is in the log's time, and becomes an uptime of this machine here.

use std::time::Duration;

use sandfleet_events::agent::{DEFAULT_MAX_OUTAGE, LEASE_GRACE, Orders, Target};
use sandfleet_events::{LogId, OnDeadline, Timestamp};

/// Two machines' monotonic clocks drift apart by less than one part in this many.
const DRIFT: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub version: u64,
    /// In the log's time. The agent only reports it back to the server.
    pub deadline: Timestamp,
    pub is_paused: bool,
    /// The lease has run out, and the sandbox is frozen until an order says what becomes of it.
    pub is_lapsed: bool,
    /// The uptime at the deadline.
    pub runs_until: Duration,
    /// The uptime at which a sandbox that no order has come for is ended.
    pub kept_until: Duration,
}

impl Lease {
    /// For a sandbox that no log knows.
    pub(crate) fn until(uptime: Duration) -> Self {
        let deadline = Timestamp::MIN;
        Self {
            version: 1,
            deadline,
            is_paused: false,
            is_lapsed: false,
            runs_until: uptime,
            kept_until: uptime,
        }
    }

    pub fn is_frozen(self) -> bool {
        self.is_paused || self.is_lapsed
    }

    pub(crate) fn as_of(self, uptime: Duration) -> Self {
        Self { is_lapsed: self.runs_until + LEASE_GRACE <= uptime, ..self }
    }

    /// The log's time at `uptime`, by the order that granted this lease.
    pub(crate) fn time_at(self, uptime: Duration) -> Timestamp {
        self.deadline + uptime - self.runs_until
    }

    /// Zero once the sandbox is to be ended.
    pub(crate) fn time_to_keep(self, uptime: Duration) -> Duration {
        (self.kept_until + LEASE_GRACE).saturating_sub(uptime)
    }

    /// Until the lease lapses, or once it has, until the sandbox is ended.
    pub(crate) fn time_to_next_step(self, uptime: Duration) -> Duration {
        if self.is_lapsed {
            self.time_to_keep(uptime)
        } else {
            (self.runs_until + LEASE_GRACE).saturating_sub(uptime)
        }
    }
}

/// The log's time at an uptime of this machine.
#[derive(Clone, Copy, Default)]
struct Reading {
    time: Timestamp,
    uptime: Duration,
}

#[derive(Clone, Copy, PartialEq)]
struct Term {
    log: LogId,
    elected_at: Timestamp,
}

/// What the latest message of orders says of time.
#[derive(Default)]
pub(crate) struct LeaseClock {
    /// The leader that `quickest` is from.
    term: Option<Term>,
    /// From the message that took the least time on its way, so that a late one does not stretch a lease.
    quickest: Reading,
    now: Reading,
    max_outage: Duration,
    max_paused: Duration,
}

impl LeaseClock {
    /// `wall_clock` is read only for a server that does not say its time.
    pub fn set(&mut self, orders: &Orders, uptime: Duration, wall_clock: impl FnOnce() -> Timestamp) {
        let term = orders.sent_at.map(|_| Term { log: orders.log.into(), elected_at: orders.elected_at });
        let said = Reading { time: orders.sent_at.unwrap_or_else(wall_clock), uptime };
        let elapsed = uptime.saturating_sub(self.quickest.uptime);
        let carried = self.quickest.time + (elapsed - elapsed / DRIFT);
        if term.is_some() && term == self.term && said.time < carried {
            self.now = Reading { time: carried, uptime };
        } else {
            self.term = term;
            self.quickest = said;
            self.now = said;
        }
        self.max_outage = orders.max_outage_seconds.map_or(DEFAULT_MAX_OUTAGE, bounded);
        self.max_paused = orders.max_paused_seconds.map_or(self.max_outage, bounded);
    }

    /// The log's time when the latest message was read.
    pub fn now(&self) -> Timestamp {
        self.now.time
    }

    /// The lease that an order asks for.
    pub fn lease(&self, target: &Target, on_deadline: OnDeadline, is_paused: bool) -> Lease {
        let Reading { time, uptime } = self.now;
        let runs_until = (uptime + target.deadline.since(time)).saturating_sub(time.since(target.deadline));
        let pauses = on_deadline == OnDeadline::Pause && !is_paused;
        let kept_until =
            runs_until + if pauses { self.max_paused.max(self.max_outage) } else { self.max_outage };
        Lease {
            version: target.version,
            deadline: target.deadline,
            is_paused,
            is_lapsed: false,
            runs_until,
            kept_until,
        }
    }
}

/// So that no sum of such times can overflow.
fn bounded(seconds: u64) -> Duration {
    Duration::from_secs(seconds.min(u32::MAX.into()))
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Fields, Uid};
    use serde_json::{from_value, json};

    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::from_millis(seconds * 1000)
    }

    /// The lease of an order that ends at 1,100 s, after messages of (elected at, sent at, read at uptime).
    fn lease_after(messages: &[(u64, u64, u64)], on_deadline: OnDeadline) -> Lease {
        let mut clock = LeaseClock::default();
        for &(elected_at, sent_at, uptime) in messages {
            let orders = json!({"instance": "a", "log": Uid(1), "elected_at": at(elected_at), "sent_at": at(sent_at),
                                "max_outage_seconds": 60, "max_paused_seconds": 900, "orders": []});
            clock.set(&from_value(orders).unwrap(), Duration::from_secs(uptime), || Timestamp::MAX);
        }
        let id = "a".parse().unwrap();
        let target = Fields::<Target> { id, uid: Uid(7), version: 2, epoch: 1.into(), deadline: at(1100) };
        clock.lease(&target.into(), on_deadline, false)
    }

    #[test]
    fn a_lease_is_counted_from_its_order_whatever_the_wall_clock_shows() {
        for (on_deadline, kept_until) in [(OnDeadline::End, 165), (OnDeadline::Pause, 1005)] {
            let lease = lease_after(&[(0, 1000, 5)], on_deadline);
            assert_eq!((lease.runs_until.as_secs(), lease.kept_until.as_secs()), (105, kept_until));
        }
    }

    #[test]
    fn a_late_message_stretches_no_lease_and_a_new_leader_is_believed() {
        let runs_until = |messages| lease_after(messages, OnDeadline::End).runs_until.as_secs();
        assert_eq!(runs_until(&[(0, 1000, 5), (0, 1001, 45)]), 105);
        assert_eq!(runs_until(&[(0, 1000, 5), (1001, 1001, 45)]), 144);
    }
}
