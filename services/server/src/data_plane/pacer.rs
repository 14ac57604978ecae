//! Slows bytes in bulk down while the log is being written, if this machine is short of cores.
//!
//! Unpaced, a few copies keep the server, NATS and whatever else runs beside them busy, and each step of a commit then
//! waits for a core. Priorities cannot prevent that, since NATS carries both in one process. So bulk is promised a
//! rate, and gets more only while cores stay idle.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::available_parallelism;
use std::time::Duration;

use sandfleet_model::View;
use tokio::time::{Instant, sleep_until};

/// In bytes a second, for each core of the server.
const MIN_RATE_PER_CORE: f64 = (32 << 20) as f64;
/// With this many idle on average, a thread that wakes seldom finds every core taken.
const SPARE_CORES: f64 = 1.5;
/// Pacing lasts this long after a commit, since more are likely to follow.
const PACING_PERIOD: Duration = Duration::from_secs(2);
/// The kernel counts idle time in steps of 10 ms.
const ADJUST_INTERVAL: Duration = Duration::from_millis(200);
const SPEED_UP: f64 = 1.15;
const SLOW_DOWN: f64 = 0.7;
/// Timers fire up to 2 ms late, and so much unused time can be made up for.
const MAX_BURST: Duration = Duration::from_millis(2);

pub(super) struct Pacer {
    view: Arc<View>,
    schedule: Mutex<Schedule>,
}

struct Schedule {
    min_rate: f64,
    rate: f64,
    /// The log's last sequence, as it was last seen.
    sequence: u64,
    paced_until: Instant,
    next_turn: Instant,
    sample: Sample,
}

/// What has happened since the rate was last adjusted.
struct Sample {
    began: Instant,
    idle_seconds_before: Option<f64>,
    bytes: usize,
}

/// Of all cores together, since the machine started. A core that waits for a disk does not count as idle.
fn idle_seconds() -> Option<f64> {
    std::fs::read_to_string("/proc/uptime").ok()?.split_whitespace().nth(1)?.parse().ok()
}

impl Pacer {
    pub fn new(view: Arc<View>) -> Self {
        let cores = available_parallelism().map_or(1, NonZeroUsize::get);
        Self { view, schedule: Mutex::new(Schedule::new(MIN_RATE_PER_CORE * cores as f64, Instant::now())) }
    }

    fn schedule(&self) -> MutexGuard<'_, Schedule> {
        self.schedule.lock().expect("nothing panics under this lock")
    }

    pub fn is_pacing(&self) -> bool {
        let sequence = self.view.position().sequence;
        self.schedule().is_pacing(sequence, Instant::now())
    }

    /// Returns when it is the turn of these bytes.
    pub async fn wait(&self, bytes: usize) {
        if !self.is_pacing() {
            return;
        }
        let now = Instant::now();
        let turn = self.schedule().reserve(bytes, now, idle_seconds);
        if turn > now {
            sleep_until(turn).await;
        }
    }
}

impl Schedule {
    fn new(min_rate: f64, now: Instant) -> Self {
        let sample = Sample { began: now, idle_seconds_before: None, bytes: 0 };
        Self { min_rate, rate: min_rate, sequence: 0, paced_until: now, next_turn: now, sample }
    }

    fn is_pacing(&mut self, sequence: u64, now: Instant) -> bool {
        if std::mem::replace(&mut self.sequence, sequence) != sequence {
            self.paced_until = now + PACING_PERIOD;
        }
        now < self.paced_until
    }

    fn reserve(&mut self, bytes: usize, now: Instant, idle_seconds: impl FnOnce() -> Option<f64>) -> Instant {
        if now >= self.sample.began + ADJUST_INTERVAL {
            self.adjust(now, idle_seconds());
        }
        self.sample.bytes += bytes;
        let turn = self.next_turn.max(now.checked_sub(MAX_BURST).unwrap_or(now));
        self.next_turn = turn + Duration::from_secs_f64(bytes as f64 / self.rate);
        turn
    }

    fn adjust(&mut self, now: Instant, idle_seconds: Option<f64>) {
        let next = Sample { began: now, idle_seconds_before: idle_seconds, bytes: 0 };
        let last = std::mem::replace(&mut self.sample, next);
        let seconds = (now - last.began).as_secs_f64();
        let idle = idle_seconds.zip(last.idle_seconds_before).map_or(0.0, |(after, before)| after - before);
        let factor = if idle / seconds >= SPARE_CORES { SPEED_UP } else { SLOW_DOWN };
        // A rate that was not used proves nothing of what the machine can take.
        let proven = self.rate.min(last.bytes as f64 / seconds * SPEED_UP);
        self.rate = (proven * factor).max(self.min_rate);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    /// The MiB that an endless copy moves in its tenth second, where a MiB takes `core_seconds`.
    fn settled_rate(cores: f64, core_seconds: f64) -> f64 {
        let start = Instant::now();
        let mut schedule = Schedule::new(64.0 * MIB, start);
        let mut now = start;
        let mut moved = 0.0;
        let mut moved_lately = 0.0;
        while now < start + Duration::from_secs(10) {
            let idle = (now - start).as_secs_f64() * cores - moved * core_seconds;
            now = now.max(schedule.reserve(1 << 18, now, || Some(idle)));
            moved += 0.25;
            moved_lately += if now > start + Duration::from_secs(9) { 0.25 } else { 0.0 };
        }
        moved_lately
    }

    #[test]
    fn bulk_gets_its_promised_rate_on_a_busy_machine_and_the_spare_cores_of_an_idle_one() {
        assert!((63.0..65.0).contains(&settled_rate(2.0, 0.02)));
        // Half a core is spare, which is enough for 250 MiB a second.
        assert!((175.0..290.0).contains(&settled_rate(2.0, 0.002)));
        assert!(settled_rate(16.0, 0.002) > 4000.0);
    }

    #[test]
    fn nothing_is_paced_while_the_log_stands_still() {
        let now = Instant::now();
        let mut schedule = Schedule::new(MIB, now);
        assert!(schedule.is_pacing(1, now) && schedule.is_pacing(1, now + PACING_PERIOD / 2));
        assert!(!schedule.is_pacing(1, now + PACING_PERIOD));
        assert!(schedule.is_pacing(2, now + PACING_PERIOD));
    }
}
