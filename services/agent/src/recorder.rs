//! Samples what a sandbox uses. An idle one costs a read of its CPU counter, and neither memory nor a write.

use std::fs::{self, File};
use std::io::Write;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_events::{Encoding, Timestamp};
use sandfleet_guest_protocol::usage_history::{Figures, SAMPLE_MILLIS, Span, UsageHistory};
use serde::{Deserialize, Serialize};

use crate::runtime::{Instance, Meter};

/// A sample that is no later than this keeps its place in the series.
const TOLERATED_DELAY_MILLIS: u64 = 1000;
/// A shorter time says nothing of the CPU.
const SHORTEST_SPAN_MILLIS: u64 = 100;
/// With less CPU than this a sandbox has changed nothing.
const IDLE_CPU_TIME: Duration = Duration::from_millis(1);
/// The kernel may still take its cache away.
const IDLE_REFRESH_MILLIS: u64 = 60_000;

/// None for a sandbox that cannot be measured.
pub(crate) struct Recorder(Option<Box<Mutex<Recording>>>);

/// It is also on the disk, as of its last new span. After a restart of the agent, the next span begins there.
#[derive(Default, Serialize, Deserialize)]
struct Recording {
    history: UsageHistory,
    /// Where the next span begins. None while the sandbox is frozen.
    mark: Option<Mark>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Mark {
    at: u64,
    cpu_time: Duration,
}

impl Recorder {
    /// Goes on from what an earlier run of the agent has written, or [`Self::carry_over`].
    pub fn of(instance: &dyn Instance) -> Self {
        Self(instance.meter().map(|meter| Box::new(Mutex::new(Recording::read(meter).unwrap_or_default()))))
    }

    /// For a sandbox that has just been restored.
    pub fn carry_over(instance: &dyn Instance, history: UsageHistory) {
        if let Some(meter) = instance.meter() {
            Recording { history, mark: None }.write(meter);
        }
    }

    fn recording(&self) -> Option<MutexGuard<'_, Recording>> {
        Some(self.0.as_ref()?.lock().expect("nothing panics under this lock"))
    }

    pub fn history(&self) -> UsageHistory {
        self.recording().map(|recording| recording.history.clone()).unwrap_or_default()
    }

    /// Takes a sample if one is due, and says when to call again. Call it after each freeze and thaw too.
    pub fn sample(&self, instance: &dyn Instance, now: Timestamp, is_frozen: bool) -> Option<Duration> {
        self.recording()?.sample(instance.meter()?, now.as_millis(), is_frozen).map(Duration::from_millis)
    }
}

impl Recording {
    fn read(meter: &dyn Meter) -> Option<Self> {
        let bytes = fs::read(meter.history_path()).ok()?;
        serde_json::Deserializer::from_slice(&bytes).into_iter().next()?.ok()
    }

    /// In place, since truncating would make ext4 write the file out at once. A full disk costs only this copy.
    fn write(&self, meter: &dyn Meter) {
        let file = File::options().write(true).create(true).truncate(false).open(meter.history_path());
        if let Err(error) = file.and_then(|mut file| file.write_all(&Encoding::Json.encode(self))) {
            tracing::debug!("a sandbox's metrics would not outlast the agent: {error}");
        }
    }

    fn sample(&mut self, meter: &dyn Meter, now: u64, is_frozen: bool) -> Option<u64> {
        match self.mark {
            None if is_frozen => {}
            None => {
                let at = self.history.last().map_or(now, |last| now.max(last.end));
                self.mark = Some(Mark { at, cpu_time: meter.total_cpu_time() });
            }
            Some(mark) if is_frozen => {
                if now.saturating_sub(mark.at) >= SHORTEST_SPAN_MILLIS {
                    self.measure(meter, mark, now);
                }
                self.mark = None;
                self.write(meter);
            }
            Some(mark) => {
                if let Some(delay) = now.checked_sub(mark.at.saturating_add(SAMPLE_MILLIS))
                    && self.measure(
                        meter,
                        mark,
                        if delay < TOLERATED_DELAY_MILLIS { now - delay } else { now },
                    )
                {
                    self.write(meter);
                }
            }
        }
        self.mark.map(|mark| mark.at.saturating_add(SAMPLE_MILLIS).saturating_sub(now).min(SAMPLE_MILLIS))
    }

    /// Says whether the history has a new span.
    fn measure(&mut self, meter: &dyn Meter, mark: Mark, end: u64) -> bool {
        let cpu_time = meter.total_cpu_time();
        let used = cpu_time.saturating_sub(mark.cpu_time);
        let is_idle = used < IDLE_CPU_TIME && mark.at / IDLE_REFRESH_MILLIS == end / IDLE_REFRESH_MILLIS;
        let unchanged = self.history.last().filter(|last| is_idle && last.end == mark.at);
        let figures = unchanged.map_or_else(|| meter.levels(), |last| last.figures);
        let cpu_millis = used.as_micros() as u64 / (end - mark.at);
        self.mark = Some(Mark { at: end, cpu_time });
        self.history.add(Span { start: mark.at, end, figures: Figures { cpu_millis, ..figures } })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::path::PathBuf;

    use super::*;

    struct Counters {
        folder: tempfile::TempDir,
        cpu_millis: Cell<u64>,
        reads_of_levels: Cell<u32>,
    }

    impl Meter for Counters {
        fn total_cpu_time(&self) -> Duration {
            Duration::from_millis(self.cpu_millis.get())
        }

        fn levels(&self) -> Figures {
            self.reads_of_levels.update(|reads| reads + 1);
            Figures::default()
        }

        fn history_path(&self) -> PathBuf {
            self.folder.path().join("metrics")
        }
    }

    #[test]
    fn idleness_is_neither_measured_nor_written_and_a_restart_loses_none_of_it() {
        let folder = tempfile::tempdir().unwrap();
        let meter = Counters { folder, cpu_millis: Cell::new(0), reads_of_levels: Cell::new(0) };
        let mut recording = Recording::default();
        assert_eq!(recording.sample(&meter, 0, false), Some(5000));
        meter.cpu_millis.set(2500);
        assert_eq!(recording.sample(&meter, 5020, false), Some(4980));
        recording.sample(&meter, 10_000, false);
        let written = fs::read(meter.history_path()).unwrap();
        (3..10).for_each(|number| _ = recording.sample(&meter, number * 5000, false));
        assert_eq!((meter.reads_of_levels.get(), fs::read(meter.history_path()).unwrap()), (1, written));

        let mut restarted = Recording::read(&meter).unwrap();
        restarted.sample(&meter, 45_000, false);
        assert_eq!(restarted.history, recording.history);

        assert_eq!(restarted.sample(&meter, 45_010, true), None);
        restarted.sample(&meter, 100_000, false);
        restarted.sample(&meter, 105_000, false);
        let cpu =
            |range| restarted.history.samples(range).map(|(at, it)| (at, it.cpu_millis)).collect::<Vec<_>>();
        assert_eq!(cpu(0..=10_000), [(5000, 500), (10_000, 0)]);
        assert_eq!(cpu(45_000..=200_000), [(45_000, 0), (105_000, 0)]);
    }
}
