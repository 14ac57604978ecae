//! The log's time. It runs on this machine's uptime, so no change to a wall clock moves it.
//!
//! A standby takes it from the leader, a server that is about to lead settles it in `clock_sync`.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};
use sandfleet_actors::Clock;
use sandfleet_events::Timestamp;

/// The log's time when this machine booted, in microseconds. Until it is set, it is a guess by the wall clock.
static BOOT_TIME: LazyLock<AtomicI64> = LazyLock::new(|| AtomicI64::new(boot_time_by_wall_clock()));
static IS_SET: AtomicBool = AtomicBool::new(false);
/// Names this boot of this machine. Clones of a running virtual machine differ only in their host names.
static BOOT: LazyLock<Option<String>> = LazyLock::new(|| {
    let id = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    let digest = sandfleet_events::Digest::of(&[&id, rustix::system::uname().nodename().to_bytes()]);
    Some(digest.to_string()[..16].to_owned())
});

fn uptime_micros() -> i64 {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default().as_micros() as i64
}

fn boot_time_by_wall_clock() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64 - uptime_micros()
}

fn time_since(boot_time: i64) -> Timestamp {
    Timestamp::from_millis((boot_time.saturating_add(uptime_micros()) / 1000).max(0).cast_unsigned())
}

pub(crate) fn now() -> Timestamp {
    time_since(BOOT_TIME.load(Ordering::Relaxed))
}

/// None until this server has heard a leader's time, or has led.
pub(crate) fn known() -> Option<Timestamp> {
    IS_SET.load(Ordering::Relaxed).then(now)
}

pub(crate) fn set(time: Timestamp) {
    set_boot_time(time.as_millis().cast_signed() * 1000 - uptime_micros());
}

pub(crate) fn set_to_wall_clock() {
    set_boot_time(boot_time_by_wall_clock());
}

fn set_boot_time(micros: i64) {
    BOOT_TIME.store(micros, Ordering::Relaxed);
    IS_SET.store(true, Ordering::Relaxed);
}

pub(crate) fn shift(micros: i64) {
    BOOT_TIME.fetch_add(micros, Ordering::Relaxed);
}

/// The leader's clock showed `time` within the last `round_trip`.
pub(crate) fn follow(time: Timestamp, round_trip: Duration) {
    let own = now();
    let latest = time + round_trip + Duration::from_millis(1);
    if own < time || latest < own {
        set(own.clamp(time, latest));
    }
    IS_SET.store(true, Ordering::Relaxed);
}

/// The stamp goes with each frame, so that a server which starts on this machine can go on from it.
pub(crate) fn stamp() -> Option<String> {
    Some(format!("{} {}", BOOT.as_ref()?, BOOT_TIME.load(Ordering::Relaxed)))
}

/// None for another machine's stamp.
pub(crate) fn time_by_stamp(stamp: &str) -> Option<Timestamp> {
    stamp.strip_prefix(BOOT.as_ref()?)?.trim().parse().ok().map(time_since)
}

pub(crate) struct LogClock;

impl Clock for LogClock {
    fn now(&self) -> Timestamp {
        now()
    }
}
