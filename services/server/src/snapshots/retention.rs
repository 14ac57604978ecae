//! Which snapshots are kept, and how far the log is trimmed. `names` are oldest first.

use std::ops::RangeInclusive;

use sandfleet_bus::internal::SnapshotName;
use sandfleet_events::Timestamp;
use sandfleet_model::Snapshots;

/// One snapshot is kept for each such part of the retention, so the log is at most that much longer than it must be.
const PARTS: u32 = 4;

/// The snapshot up to which the log may now be trimmed. That is never the newest, so that each has another to fall back on.
pub(super) fn next_base(
    names: &[SnapshotName],
    log: &RangeInclusive<u64>,
    settings: &Snapshots,
    now: Timestamp,
) -> Option<SnapshotName> {
    let retention = settings.log_retention?;
    let older = names.iter().rev().filter(|name| log.contains(&name.sequence)).skip(1);
    older.copied().find(|name| name.taken_at + retention <= now).filter(|name| name.sequence > *log.start())
}

pub(super) fn needless(
    names: &[SnapshotName],
    log: &RangeInclusive<u64>,
    settings: &Snapshots,
) -> Vec<SnapshotName> {
    let (usable, mut needless): (Vec<_>, Vec<_>) =
        names.iter().copied().partition(|name| log.contains(&name.sequence));
    let part = |name: &SnapshotName| {
        settings
            .log_retention
            .map(|retention| u128::from(name.taken_at.as_millis()) / (retention / PARTS).as_millis())
    };
    let mut last_part = None;
    for name in &usable[..usable.len().saturating_sub(settings.keep)] {
        // An audit starts from the snapshot at which a trimmed log does.
        let is_base = name.sequence == *log.start() && name.sequence > 1;
        if std::mem::replace(&mut last_part, part(name)) == part(name) && !is_base {
            needless.push(*name);
        }
    }
    needless
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Takes a snapshot a minute for ten hours, and gives those that are left, and where the log starts.
    fn after_ten_hours(log_retention: Option<Duration>) -> (Vec<u64>, u64) {
        let settings = Snapshots { log_retention, ..Snapshots::default() };
        let mut names = Vec::new();
        let mut start = 1;
        for minute in 2..=600 {
            let now = Timestamp::from_millis(minute * 60_000);
            names.push(SnapshotName { sequence: minute, taken_at: now });
            start = next_base(&names, &(start..=minute), &settings, now).map_or(start, |base| base.sequence);
            let needless = needless(&names, &(start..=minute), &settings);
            names.retain(|name| !needless.contains(name));
        }
        (names.iter().map(|name| name.sequence).collect(), start)
    }

    #[test]
    fn the_log_is_trimmed_only_on_request_and_only_behind_a_snapshot_that_is_kept() {
        assert_eq!(after_ten_hours(None), (vec![598, 599, 600], 1));
        let two_hours = (vec![480, 510, 540, 570, 598, 599, 600], 480);
        assert_eq!(after_ten_hours(Some(Duration::from_hours(2))), two_hours);
        assert_eq!(after_ten_hours(Some(Duration::from_secs(1))), (vec![599, 600], 599));
    }
}
