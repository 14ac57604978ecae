//! When chunks give way to the log.
//!
//! A frozen sandbox waits for them, and its own save or restore makes a few commits. So unlike other bytes in bulk,
//! they are paced only while commits come thick and fast.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

const BUSY_COMMITS_PER_SECOND: f64 = 100.0;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct LogLoad(Mutex<Option<Sample>>);

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    sequence: u64,
    is_busy: bool,
}

impl LogLoad {
    /// `sequence` is the log's last.
    pub fn is_busy(&self, sequence: u64, now: Instant) -> bool {
        let mut last = self.0.lock().expect("nothing panics under this lock");
        let last = last.get_or_insert(Sample { at: now, sequence, is_busy: false });
        let elapsed = now.saturating_duration_since(last.at);
        if elapsed >= SAMPLE_INTERVAL {
            let rate = sequence.saturating_sub(last.sequence) as f64 / elapsed.as_secs_f64();
            *last = Sample { at: now, sequence, is_busy: rate > BUSY_COMMITS_PER_SECOND };
        }
        last.is_busy
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commits_of_one_move_do_not_pace_it_and_a_stream_of_claims_does() {
        let load = LogLoad::default();
        let start = Instant::now();
        let is_busy = |sequence, samples: u32| load.is_busy(sequence, start + SAMPLE_INTERVAL * samples);
        assert_eq!(
            [is_busy(500, 0), is_busy(510, 1), is_busy(600, 2), is_busy(601, 3)],
            [false, false, true, false]
        );
    }
}
