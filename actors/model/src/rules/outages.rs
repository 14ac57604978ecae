//! When nobody could have renewed a lease: before this term, and whenever its leader could not commit.

use std::cell::Cell;
use std::time::Duration;

use sandfleet_events::Timestamp;

/// How long after an outage a lease that ran out in it can still be renewed.
pub const RENEWAL_WINDOW: Duration = Duration::from_mins(1);
/// A leader confirms its leadership each second, so a longer gap than this was an outage.
const LONGEST_GAP: Duration = Duration::from_secs(3);
/// A client that has been failing needs a moment to find the leader: as long as the outage, up to this.
const LONGEST_RETURN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Outage {
    from: Timestamp,
    to: Timestamp,
}

pub struct Outages {
    last: Cell<Outage>,
    confirmed_at: Cell<Option<Timestamp>>,
}

impl Outages {
    /// For all that a new leader knows, the last one was gone from its last write on.
    pub fn new(last_write: Timestamp, now: Timestamp) -> Self {
        Self { last: Cell::new(Outage { from: last_write, to: now }), confirmed_at: Cell::new(None) }
    }

    /// The leader has just shown that it can commit.
    pub fn note_confirmed(&self, now: Timestamp) {
        self.last.set(self.latest(now));
        self.confirmed_at.set(Some(now));
    }

    /// Some tenants could not renew until now, because a restore had held their tokens back.
    pub fn note_lockout_ended(&self, now: Timestamp) {
        self.last.set(Outage { to: now, ..self.latest(now) });
    }

    /// The last outage, which may not be over yet.
    fn latest(&self, now: Timestamp) -> Outage {
        match self.confirmed_at.get() {
            Some(from) if now.since(from) > LONGEST_GAP => Outage { from, to: now },
            _ => self.last.get(),
        }
    }

    /// Until when an overdue lease is kept for its renewal. None if it is to end now.
    pub(crate) fn grace(
        &self,
        granted_at: Timestamp,
        deadline: Timestamp,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let Outage { from, to } = self.latest(now);
        let was_hit = granted_at < to && deadline <= to + to.since(from).min(LONGEST_RETURN);
        Some(to + RENEWAL_WINDOW).filter(|&until| was_hit && now < until)
    }
}
