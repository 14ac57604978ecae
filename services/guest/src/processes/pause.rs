//! Stops and continues the sandbox's processes, and keeps a clock that stands still meanwhile.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::time::{Instant, sleep};

use super::procfs::{is_stopped, pids};

const SHORTEST_TICK: Duration = Duration::from_millis(50);
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// During a pause this holds the processes that were stopped before, and so are to stay stopped.
#[derive(Default)]
pub(super) struct Pause(RefCell<Option<BTreeSet<i32>>>);

impl Pause {
    pub fn is_on(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub fn set(&self, is_on: bool) {
        if is_on {
            self.0.borrow_mut().get_or_insert_with(|| pids().into_iter().filter(is_stopped).collect());
            // Process group 1 means every other process. The call fails only if there is none.
            let _ = kill_process_group(Pid::INIT, Signal::STOP);
        } else if let Some(stopped_before) = self.0.take() {
            let all = pids();
            if all.is_empty() {
                // `/proc` cannot be read, and to wake too many is better than to wake none.
                let _ = kill_process_group(Pid::INIT, Signal::CONT);
            }
            // Children first: a shell that saw its job stopped would take the terminal back.
            for &pid in all.iter().rev().filter(|pid| !stopped_before.contains(pid)) {
                let _ = Pid::from_raw(pid).map(|pid| kill_process(pid, Signal::CONT));
            }
        }
    }

    /// Returns once the sandbox has run for that long. Time is counted in ticks, so a pause costs at most one of them even where the guest is frozen too.
    pub async fn run_for(&self, mut left: Duration) {
        while !left.is_zero() || self.is_on() {
            let tick = if self.is_on() {
                LONGEST_TICK
            } else {
                (left / 4).clamp(SHORTEST_TICK, LONGEST_TICK).min(left)
            };
            let (began, was_on) = (Instant::now(), self.is_on());
            sleep(tick).await;
            if !was_on && !self.is_on() {
                left = left.saturating_sub(began.elapsed().min(tick + SHORTEST_TICK));
            }
        }
    }
}
