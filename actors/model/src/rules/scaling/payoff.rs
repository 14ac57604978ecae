//! Whether emptying a machine would save more than its moves cost.

use std::time::Duration;

use sandfleet_events::Timestamp;

use crate::limits::MOVES_AT_ONCE;
use crate::records::lease::LeaseSource;
use crate::records::sandbox::{BoundSandbox, SandboxRecord};

/// What a move takes, from the first copy of its memory to the restore.
const MOVE_TIME: Duration = Duration::from_millis(500);
const MOVE_TIME_PER_GIB: Duration = Duration::from_secs(12);
/// The sandbox runs on while its memory is copied ahead, and stands still only for this part.
const STALL: Duration = Duration::from_millis(200);
const STALL_PER_GIB: Duration = Duration::from_secs(4);
/// A sandbox that has moved is not moved again within this, to save a machine.
const SANDBOX_REST: Duration = Duration::from_mins(30);
/// A second in which a sandbox stands still is worth this many seconds of a machine.
const STALL_PRICE: u32 = 2;
/// A smaller gain is not worth the risk that the machine is needed again.
const LEAST_GAIN: Duration = Duration::from_mins(2);
/// A sandbox is expected to live as long again as it has, and this much more.
const YOUNG_LIFE: Duration = Duration::from_mins(10);

/// How long a move holds room on both workers, if all the sandbox's memory is in use.
pub fn move_time(memory_mib: u32) -> Duration {
    MOVE_TIME + MOVE_TIME_PER_GIB * memory_mib / 1024
}

/// How long the sandbox stands still meanwhile.
pub fn move_stall(memory_mib: u32) -> Duration {
    STALL + STALL_PER_GIB * memory_mib / 1024
}

#[derive(Clone, Copy, Default)]
pub(super) struct Payoff {
    pub moves: usize,
    /// Of all the moves, added up.
    time: Duration,
    stall: Duration,
    longest_move: Duration,
    /// How long the machine would be kept for its sandboxes, if none moved.
    pub stay: Duration,
}

impl Payoff {
    /// None if one of the sandboxes may not move now.
    pub fn of<'a>(sandboxes: impl IntoIterator<Item = &'a SandboxRecord>, now: Timestamp) -> Option<Self> {
        sandboxes.into_iter().try_fold(Self::default(), |sum, sandbox| {
            let bound = sandbox.as_bound().filter(|bound| may_move(bound, now))?;
            let time = move_time(sandbox.spec.memory_mib);
            Some(Self {
                moves: sum.moves + 1,
                time: sum.time + time,
                stall: sum.stall + move_stall(sandbox.spec.memory_mib),
                longest_move: sum.longest_move.max(time),
                stay: sum.stay.max(expected_stay(&bound, now)),
            })
        })
    }

    /// Until the machine is empty.
    pub fn duration(&self) -> Duration {
        self.longest_move.max(self.time / MOVES_AT_ONCE as u32)
    }

    pub fn is_worthwhile(&self) -> bool {
        self.stay > self.duration() + self.stall * STALL_PRICE + LEAST_GAIN
    }
}

fn may_move(BoundSandbox { record, binding, .. }: &BoundSandbox<'_>, now: Timestamp) -> bool {
    record.obstacle_to_move().is_none()
        && record.save_failure().is_none_or(|failure| failure.retry_at <= now)
        && (record.moves() == 0 || binding.bound_at + SANDBOX_REST <= now)
}

/// Most sandboxes are released long before their lease ends, and a lease that is being renewed says nothing.
fn expected_stay(BoundSandbox { record, binding, lease }: &BoundSandbox<'_>, now: Timestamp) -> Duration {
    let age = now.since(binding.bound_at);
    // One that pauses itself may give up its room at any moment.
    let life = if record.spec.idle_pause_seconds.is_some() { age } else { age + YOUNG_LIFE };
    let leased = life.min(lease.deadline.since(now));
    match lease.source {
        LeaseSource::Claim => leased,
        LeaseSource::Replacement => leased.max(age),
    }
}
