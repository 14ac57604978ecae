//! Spreads out leases that end together. All at once, they would stand ahead of every claim for a second.

use std::cell::Cell;
use std::time::Duration;

use sandfleet_events::Timestamp;

/// About half of what the actors' thread can do.
const LEASES_PER_MILLISECOND: u64 = 60;
/// No turn is later than this after the deadline, so that room comes free on time.
const LONGEST_OVERDUE: Duration = Duration::from_secs(2);

/// The time of the last booking, and how many turns were taken from then on. Each millisecond has
/// [`LEASES_PER_MILLISECOND`]. It keeps no time in the future, which a clock that is set back would have to reach again.
#[derive(Default)]
pub(crate) struct ExpiryPacer(Cell<(Timestamp, u64)>);

fn turns_in(span: Duration) -> u64 {
    span.as_millis() as u64 * LEASES_PER_MILLISECOND
}

impl ExpiryPacer {
    /// When this many leases may be woken, of which the first ended at `deadline`.
    pub fn book(&self, leases: usize, deadline: Timestamp, now: Timestamp) -> Timestamp {
        let (booked_at, taken) = self.0.get();
        let ahead = taken.saturating_sub(turns_in(now.since(booked_at)));
        let ahead = ahead.min(turns_in((deadline + LONGEST_OVERDUE).since(now)));
        self.0.set((now, ahead + leases as u64));
        now + Duration::from_millis(ahead / LEASES_PER_MILLISECOND)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::from_millis(seconds * 1000)
    }

    #[test]
    fn a_few_leases_never_wait_and_none_waits_over_two_seconds() {
        let pacer = ExpiryPacer::default();
        let booked = [1, 1, 60_000, 1_000_000, 1].map(|leases| pacer.book(leases, at(10), at(10)));
        assert_eq!(booked, [10, 10, 10, 11, 12].map(at));
        assert_eq!(pacer.book(1, at(13), at(13)), at(13));
    }

    #[test]
    fn a_clock_that_is_set_back_makes_no_lease_wait() {
        let pacer = ExpiryPacer::default();
        assert_eq!([18, 10].map(|now| pacer.book(1, at(now), at(now))), [18, 10].map(at));
    }

    #[test]
    fn the_time_that_leases_were_overdue_before_a_leader_came_counts_as_waiting() {
        for (now, last_turn) in [(11, 12), (12, 12), (14, 14)] {
            let pacer = ExpiryPacer::default();
            let booked = [1_000_000, 1].map(|leases| pacer.book(leases, at(10), at(now)));
            assert_eq!(booked, [now, last_turn].map(at));
        }
    }
}
