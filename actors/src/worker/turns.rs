//! Spreads out leases that end together. All at once, they would stand ahead of every claim for a second.

use std::cell::Cell;
use std::time::Duration;

use sandfleet_events::Timestamp;

/// About half of what the actors' thread can do.
const LEASES_PER_MILLISECOND: u64 = 60;
/// None waits longer, since a sandbox that is to be paused ends once its grace is over.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// The first free turn. Each millisecond has [`LEASES_PER_MILLISECOND`] of them.
#[derive(Default)]
pub(crate) struct Turns(Cell<u64>);

impl Turns {
    /// When this many leases may be woken.
    pub(super) fn book(&self, leases: usize, now: Timestamp) -> Timestamp {
        let [earliest, latest] =
            [now, now + LONGEST_WAIT].map(|time| time.as_millis() * LEASES_PER_MILLISECOND);
        let turn = self.0.get().clamp(earliest, latest);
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
        let booked = [1, 1, 60_000, 1_000_000, 1].map(|leases| turns.book(leases, at(10)));
        assert_eq!(booked, [10, 10, 10, 11, 12].map(at));
        assert_eq!(turns.book(1, at(13)), at(13));
    }
}
