//! Tells what a drain waits for.

use sandfleet_events::{SandboxState, WorkerState};

use super::View;
use crate::records::sandbox::SandboxRecord;
use crate::records::worker::{Liveness, WorkerRecord};

/// It bounds the cost of a read.
const SANDBOXES_LOOKED_AT: usize = 1000;

/// Why a sandbox is still on its worker. Those that need an operator come last.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Delay {
    Leaving,
    NoDestination,
    Stuck(String),
}

fn delay_of(sandbox: &SandboxRecord) -> Delay {
    if sandbox.open_save().is_some() || sandbox.is_moving() || sandbox.resumption().is_some() {
        return Delay::Leaving;
    }
    if let Some(failure) = sandbox.save_failure() {
        return Delay::Stuck(format!("its last save failed: {}", failure.message));
    }
    let state = sandbox.state();
    if state == SandboxState::Running {
        return sandbox.obstacle_to_move().map_or(Delay::NoDestination, |why| Delay::Stuck(why.to_owned()));
    }
    if state == SandboxState::Paused && (sandbox.has_lost_memory() || !sandbox.saves_memory()) {
        return Delay::Stuck("it is paused, and its memory is only on this worker".to_owned());
    }
    Delay::Leaving
}

impl View {
    /// None unless the worker is draining.
    pub(super) fn explain_drain(&self, worker: &WorkerRecord) -> Option<String> {
        if worker.state != WorkerState::Draining {
            return None;
        }
        if worker.liveness != Liveness::Ready {
            return Some("its agent is silent, so the drain waits until that is heard, or lost".to_owned());
        }
        let uids = worker.bindings.keys().take(SANDBOXES_LOOKED_AT);
        let sandboxes = uids.filter_map(|&uid| self.sandbox_by_uid(uid));
        let delays = sandboxes.map(|sandbox| (delay_of(&sandbox), sandbox));
        let Some((delay, sandbox)) = delays.max_by(|(one, _), (other, _)| one.cmp(other)) else {
            return Some("it is empty, and waits for its agent to say so".to_owned());
        };
        let key = &sandbox.key;
        let advice = if worker.drain_deadline.is_none() { ". A deadline would force it off" } else { "" };
        Some(match delay {
            Delay::Leaving => format!("sandbox {key} is starting, or on its way out"),
            Delay::NoDestination => format!(
                "sandbox {key} waits for another worker that has room and can restore it. \
                 `sandfleet sandbox move` says what the others lack"
            ),
            Delay::Stuck(why) => format!("sandbox {key} stays, since {why}{advice}"),
        })
    }
}
