//! Notices when a sandbox with `idle_pause_seconds` has had no call, no traffic and next to no CPU for that long.

use std::time::Duration;

use tokio::time::Instant;

use crate::resident::Resident;

const POLL_INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(500)..=Duration::from_secs(2);
const POLLS_PER_PERIOD: u32 = 4;
/// What is counted of a runtime's own timers stays below this.
const MAX_IDLE_CPU_MILLIS: u32 = 30;

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    at: Instant,
    /// None while a call is open.
    calls: Option<u32>,
    traffic_bytes: u64,
    cpu_time: Duration,
}

impl Sample {
    pub fn of(sandbox: &Resident) -> Self {
        Self {
            at: Instant::now(),
            calls: sandbox.calls.count_if_none_is_open(),
            traffic_bytes: sandbox.instance.traffic().bytes,
            cpu_time: sandbox.instance.cpu_time().unwrap_or_default(),
        }
    }
}

pub(crate) struct IdleWatch {
    period: Duration,
    max_cpu_millis: u32,
    last: Sample,
    quiet_since: Instant,
}

impl IdleWatch {
    /// Begins to watch a sandbox that has just started or thawed. None if its claim does not ask for that.
    pub fn begin(sandbox: &Resident) -> Option<Self> {
        let seconds = sandbox.allocation.origin.as_ref()?.spec.idle_pause_seconds?;
        Some(Self::new(seconds, sandbox.allocation.size.cpu_millis, Sample::of(sandbox)))
    }

    fn new(seconds: u32, cpu_millis: u32, first: Sample) -> Self {
        Self {
            period: Duration::from_secs(seconds.into()),
            // A small sandbox that uses all that it may is not idle.
            max_cpu_millis: MAX_IDLE_CPU_MILLIS.min(cpu_millis.div_ceil(2)),
            last: first,
            quiet_since: first.at,
        }
    }

    pub fn next_poll(&self) -> Instant {
        self.last.at + (self.period / POLLS_PER_PERIOD).clamp(*POLL_INTERVALS.start(), *POLL_INTERVALS.end())
    }

    pub fn is_idle(&mut self, now: Sample) -> bool {
        let last = std::mem::replace(&mut self.last, now);
        let is_quiet = now.calls.is_some()
            && now.calls == last.calls
            && now.traffic_bytes == last.traffic_bytes
            && now.cpu_time.saturating_sub(last.cpu_time) <= (now.at - last.at) * self.max_cpu_millis / 1000;
        if !is_quiet {
            self.quiet_since = now.at;
        }
        now.at - self.quiet_since >= self.period
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first second at which a sandbox is idle, if `disturb` changes its samples from second 2 on.
    fn first_idle(cpu_millis: u32, disturb: fn(&mut Sample)) -> Option<u64> {
        let mut sample =
            Sample { at: Instant::now(), calls: Some(0), traffic_bytes: 0, cpu_time: Duration::ZERO };
        let mut watch = IdleWatch::new(3, cpu_millis, sample);
        (1..10).find(|&second| {
            sample.at += Duration::from_secs(1);
            if second == 2 {
                disturb(&mut sample);
            }
            watch.is_idle(sample)
        })
    }

    #[test]
    fn a_call_traffic_or_work_starts_the_count_again_and_an_open_call_stops_it() {
        assert_eq!(first_idle(500, |sample| sample.cpu_time += Duration::from_millis(10)), Some(3));
        assert_eq!(first_idle(10, |sample| sample.cpu_time += Duration::from_millis(10)), Some(5));
        assert_eq!(first_idle(500, |sample| sample.cpu_time += Duration::from_millis(100)), Some(5));
        assert_eq!(first_idle(500, |sample| sample.traffic_bytes += 1), Some(5));
        assert_eq!(first_idle(500, |sample| sample.calls = Some(1)), Some(5));
        assert_eq!(first_idle(500, |sample| sample.calls = None), None);
    }
}
