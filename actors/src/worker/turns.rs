//! Spreads out leases that end together. All at once, they would stand ahead of every claim for a second.

use std::cell::Cell;
use std::time::Duration;

use sandfleet_events::Timestamp;

/// About half of what the actors' thread can do.
const LEASES_PER_MILLISECOND: u64 = 60;
/// No turn is later than this after the deadline, since a sandbox that is to be paused ends once its grace is over.
const LONGEST_OVERDUE: Duration = Duration::from_secs(2);

/// The first free turn. Each millisecond has [`LEASES_PER_MILLISECOND`] of them.
#[derive(Default)]
pub(crate) struct Turns(Cell<u64>);

impl Turns {
    /// When this many leases may be woken, of which the first ended at `deadline`.
    pub(super) fn book(&self, leases: usize, deadline: Timestamp, now: Timestamp) -> Timestamp {
        let [earliest, latest] =
            [now, deadline + LONGEST_OVERDUE].map(|time| time.as_millis() * LEASES_PER_MILLISECOND);
        let turn = self.0.get().min(latest).max(earliest);
        self.0.set(turn + leases as u64);
        Timestamp::from_millis(turn / LEASES_PER_MILLISECOND)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_few_leases_never_wait_and_none_waits_over_two_seconds() {
        let turns = Turns::default();
        let booked = [1, 1, 60_000, 1_000_000, 1].map(|leases| turns.book(leases, at(10), at(10)));
        assert_eq!(booked, [10, 10, 10, 11, 12].map(at));
        assert_eq!(turns.book(1, at(13), at(13)), at(13));
    }

    #[test]
    fn the_time_that_leases_were_overdue_before_a_leader_came_counts_as_waiting() {
        for (now, last_turn) in [(11, 12), (12, 12), (14, 14)] {
            let turns = Turns::default();
            let booked = [1_000_000, 1].map(|leases| turns.book(leases, at(10), at(now)));
            assert_eq!(booked, [now, last_turn].map(at));
        }
    }
}
