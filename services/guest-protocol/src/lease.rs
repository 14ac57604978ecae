//! A sandbox's lease as its agent writes it down, for the guest, its keeper and the agent's next run.
//!
//! The file is seven little-endian numbers, rewritten in place. A guest of revision 1 reads the first three: the
//! version, when to end the sandbox by the wall clock, and whether to stop its processes. An eighth number, the
//! [`restore_id`], is written only once.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

/// Longer than the agent's grace, so that a guest or a keeper acts only where the agent has not.
const GRACE: Duration = Duration::from_secs(2);

/// A restore of memory needs the file to have the size that it had.
pub const FILE_BYTES: u64 = 64;
const RESTORE_ID_AT: u64 = 56;

/// Tells one restore of a guest's memory from the next. None if the guest has booted on this worker.
pub fn restore_id(file: &File) -> Option<NonZeroU64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, RESTORE_ID_AT).ok()?;
    NonZeroU64::new(u64::from_le_bytes(bytes))
}

pub fn write_new_restore_id(file: &File) -> io::Result<()> {
    file.write_all_at(&rand::random::<NonZeroU64>().get().to_le_bytes(), RESTORE_ID_AT)
}

/// The time since the machine booted, suspensions included. Nobody can set it, so leases are counted on it.
pub fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

fn wall_clock() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub version: u64,
    /// In the log's time, since the start of 1970. The agent only reports it back to the server.
    pub deadline_millis: u64,
    pub is_paused: bool,
    /// The sandbox is paused, or its agent has found that the lease has run out.
    pub is_frozen: bool,
    /// The [`uptime`] at which the sandbox is frozen.
    pub runs_until: Duration,
    /// The [`uptime`] at which the sandbox is ended.
    pub kept_until: Duration,
}

impl Lease {
    pub fn write(self, file: &File) -> io::Result<()> {
        let end = if self.is_frozen { self.kept_until } else { self.runs_until };
        let end_by_wall_clock = wall_clock().saturating_add(end).saturating_sub(uptime());
        let numbers = [
            self.version,
            millis(end_by_wall_clock),
            self.is_frozen.into(),
            self.deadline_millis,
            self.is_paused.into(),
            millis(self.runs_until),
            millis(self.kept_until),
        ];
        file.write_all_at(numbers.map(u64::to_le_bytes).as_flattened(), 0)
    }

    pub fn read(file: &File) -> io::Result<Self> {
        let [version, _, is_frozen, deadline_millis, is_paused, runs_until, kept_until] = numbers_in(file)?;
        Ok(Self {
            version,
            deadline_millis,
            is_paused: is_paused != 0,
            is_frozen: is_frozen != 0,
            runs_until: Duration::from_millis(runs_until),
            kept_until: Duration::from_millis(kept_until),
        })
    }

    /// Reads the three numbers that an agent of revision 1 wrote. The sandbox is kept for `kept_for` past them.
    pub fn read_revision_1(file: &File, kept_for: Duration) -> io::Result<Self> {
        let [version, deadline_millis, is_paused] = numbers_in(file)?;
        let runs_until = (uptime() + Duration::from_millis(deadline_millis)).saturating_sub(wall_clock());
        let is_paused = is_paused != 0;
        Ok(Self {
            version,
            deadline_millis,
            is_paused,
            is_frozen: is_paused,
            runs_until,
            kept_until: runs_until + kept_for,
        })
    }

    /// Zero once the sandbox must stand still.
    pub fn time_to_run(self) -> Duration {
        (self.runs_until + GRACE).saturating_sub(uptime())
    }

    /// The file is all zeros until the sandbox is activated.
    pub fn is_blank(self) -> bool {
        self.version == 0 && self.kept_until.is_zero()
    }

    pub fn is_over(self) -> bool {
        self.kept_until + GRACE <= uptime()
    }
}

fn numbers_in<const COUNT: usize>(file: &File) -> io::Result<[u64; COUNT]> {
    let mut numbers = [[0; 8]; COUNT];
    file.read_exact_at(numbers.as_flattened_mut(), 0)?;
    Ok(numbers.map(u64::from_le_bytes))
}
