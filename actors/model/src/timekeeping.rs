//! The time that a new leader goes on from. No one wrong clock can move it.
//!
//! The log's time runs on monotonic clocks, and is handed from leader to leader. Wall clocks set it only where it
//! was not handed on, or while no lease could notice.

use std::time::Duration;

use sandfleet_events::Timestamp;

/// Two clocks agree if they are at most this far apart.
pub const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

/// What most of these wall clocks show. One clock alone is no majority.
pub fn agreed_time(clocks: &[Timestamp]) -> Option<Timestamp> {
    let mut sorted = clocks.to_vec();
    sorted.sort();
    let median = *sorted.get(sorted.len() / 2)?;
    let agreeing = clocks.iter().filter(|clock| clock.distance(median) <= CLOCK_TOLERANCE).count();
    (agreeing > 1 && agreeing * 2 > clocks.len()).then_some(median)
}

/// All readings are as of one instant.
pub struct TimeEvidence {
    /// An earlier leader's time, carried on by this machine's monotonic clock.
    pub carried: Option<Timestamp>,
    /// The wall clocks of the servers and of NATS's nodes.
    pub clocks: Vec<Timestamp>,
    pub last_frame_at: Timestamp,
    /// The last frame's time, plus how long NATS says that it has had it. It settles a tie.
    pub expected: Timestamp,
    pub has_live_sandboxes: bool,
}

impl TimeEvidence {
    pub fn time(&self) -> Timestamp {
        // A time before the last frame has missed something, as on a virtual machine that was stopped.
        let carried = self.carried.filter(|&time| time + CLOCK_TOLERANCE >= self.last_frame_at);
        match (carried, agreed_time(&self.clocks)) {
            (Some(carried), Some(agreed))
                if !self.has_live_sandboxes && carried.distance(agreed) > CLOCK_TOLERANCE =>
            {
                agreed
            }
            (Some(time), _) | (None, Some(time)) => time,
            (None, None) => {
                let nearest = self.clocks.iter().min_by_key(|clock| clock.distance(self.expected));
                nearest.copied().unwrap_or(self.expected)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRUE: u64 = 100_000;
    const FAST: u64 = TRUE + 3600;
    const SLOW: u64 = TRUE - 3600;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::from_millis(seconds * 1000)
    }

    fn evidence(carried: Option<u64>, clocks: &[u64]) -> TimeEvidence {
        TimeEvidence {
            carried: carried.map(at),
            clocks: clocks.iter().copied().map(at).collect(),
            last_frame_at: at(TRUE - 7200),
            expected: at(TRUE + 1),
            has_live_sandboxes: true,
        }
    }

    #[test]
    fn one_wrong_clock_is_outvoted_or_loses_the_tie() {
        for wrong in [FAST, SLOW] {
            assert_eq!(evidence(None, &[wrong, TRUE]).time(), at(TRUE));
            let misled = TimeEvidence { expected: at(wrong), ..evidence(None, &[TRUE, wrong, TRUE]) };
            assert_eq!(misled.time(), at(TRUE));
        }
    }

    #[test]
    fn even_a_majority_moves_a_carried_time_only_while_no_sandbox_lives() {
        let idle = |clocks| TimeEvidence { has_live_sandboxes: false, ..evidence(Some(TRUE), clocks) }.time();
        assert_eq!(evidence(Some(TRUE), &[FAST, FAST]).time(), at(TRUE));
        assert_eq!([idle(&[FAST, FAST]), idle(&[FAST, TRUE]), idle(&[FAST])], [FAST, TRUE, TRUE].map(at));
    }

    #[test]
    fn a_carried_time_before_the_last_frame_is_dropped() {
        assert_eq!(evidence(Some(TRUE - 9000), &[TRUE, TRUE]).time(), at(TRUE));
    }
}
