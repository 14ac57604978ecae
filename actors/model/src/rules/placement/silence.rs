//! When many workers fall silent together, the fault is more likely the network's.

use std::time::Duration;

use sandfleet_events::Timestamp;

use crate::records::worker::Liveness;

const SUSPECT_PERCENT: usize = 45;
const SUSPECT_COUNT: usize = 3;

/// Counts a pool's workers that have been heard from and are not lost.
#[derive(Default)]
pub(crate) struct LivenessCounts {
    pub ready: usize,
    pub silent: usize,
    suspicion_ended_at: Option<Timestamp>,
}

impl LivenessCounts {
    pub fn suspects_network(&self) -> bool {
        self.silent > SUSPECT_COUNT && self.silent * 100 > (self.ready + self.silent) * SUSPECT_PERCENT
    }

    pub fn count(&mut self, before: Option<Liveness>, after: Option<Liveness>, now: Timestamp) {
        let did_suspect = self.suspects_network();
        for (counter, liveness) in
            [(&mut self.ready, Liveness::Ready), (&mut self.silent, Liveness::NotReady)]
        {
            *counter =
                *counter + usize::from(after == Some(liveness)) - usize::from(before == Some(liveness));
        }
        if did_suspect && !self.suspects_network() {
            self.suspicion_ended_at = Some(now);
        }
    }

    /// Workers come back one by one after a partition, so the last of them get a full `grace` too.
    pub fn allows_loss(&self, grace: Duration, now: Timestamp) -> bool {
        !self.suspects_network() && self.suspicion_ended_at.is_none_or(|ended| ended + grace <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn suspicion_needs_over_45_percent_and_more_than_3_workers() {
        let suspects =
            |ready, silent| LivenessCounts { ready, silent, ..LivenessCounts::default() }.suspects_network();
        assert!(!suspects(0, 3) && suspects(0, 4));
        assert!(!suspects(55, 45) && suspects(54, 46));
    }

    #[test]
    fn the_last_workers_back_from_a_partition_get_a_full_grace() {
        let mut liveness = LivenessCounts { silent: 4, ..LivenessCounts::default() };
        liveness.count(Some(Liveness::NotReady), Some(Liveness::Ready), at(1000));
        assert!(!liveness.allows_loss(Duration::from_secs(300), at(1299)));
        assert!(liveness.allows_loss(Duration::from_secs(300), at(1300)));
    }
}
