//! Checks a log against the invariants. It shares no state or fold with the actors, so it cannot share their faults.

#![warn(clippy::wildcard_enum_match_arm)]

mod parts;
mod sandboxes;
#[cfg(test)]
mod tests;
mod verdict;
mod volumes;
mod workers;

use sandfleet_events::frame::{Frame, Head};
use sandfleet_events::{Event, RegionChange};

use crate::snapshot::Snapshot;
use crate::snapshot::staging::StagedRestore;
use parts::Parts;
use sandboxes::Sandboxes;
use verdict::Verdict;
use volumes::Volumes;
use workers::Workers;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("event {index}: {rule}")]
pub struct Violation {
    pub index: u64,
    pub rule: String,
}

/// Give it every frame in order. Its memory follows the live workers, sandboxes and parts, and the tombstones.
#[derive(Default)]
pub struct Checker {
    head: Head,
    staged: StagedRestore,
    workers: Workers,
    sandboxes: Sandboxes,
    parts: Parts,
    volumes: Volumes,
}

impl Checker {
    /// Takes a snapshot on trust, and checks what follows it.
    pub fn after(snapshot: &Snapshot) -> Self {
        let mut parts = Parts::of_templates_and_jobs(snapshot);
        Self {
            head: snapshot.head(),
            staged: StagedRestore::default(),
            workers: Workers::of(snapshot),
            volumes: Volumes::of(snapshot),
            sandboxes: Sandboxes::of(snapshot, &mut parts),
            parts,
        }
    }

    pub fn head(&self) -> Head {
        self.head
    }

    pub fn check(&mut self, frame: &Frame) -> Result<(), Violation> {
        let broken = |rule: String| Violation { index: frame.first_index, rule };
        let head = self.head.follow(frame).map_err(|error| broken(error.to_string()))?;
        let is_election =
            matches!(frame.events.first(), Some(Event::Region(RegionChange::LeaderElected { .. })));
        if frame.term != self.head.term + u64::from(is_election) || frame.term == 0 {
            return Err(broken("a term has one writer, and begins with its election".to_owned()));
        }
        for (index, event) in frame.indexed() {
            let broken =
                |rule: &dyn std::fmt::Display| Violation { index, rule: format!("{}: {rule}", event.kind()) };
            if let Some(snapshot) = self.staged.take(event).map_err(|error| broken(&error))? {
                self.check_restore(&snapshot).map_err(|rule| broken(&rule))?;
            }
            self.check_event(event).map_err(|rule| broken(&rule))?;
        }
        self.head = head;
        Ok(())
    }

    fn check_restore(&mut self, snapshot: &Snapshot) -> Verdict {
        let before = std::mem::replace(self, Self::after(snapshot));
        self.workers.check_restore(before.workers)
    }

    fn check_event(&mut self, event: &Event) -> Verdict {
        self.volumes.check(event)?;
        match event {
            Event::Pool(event) => self.workers.check_pool(event),
            Event::Worker(event) => self.workers.check_worker(event),
            Event::Sandbox(event) => self.sandboxes.check(event, &mut self.workers, &mut self.parts),
            Event::Operator(event) => self.parts.check(&event.change),
            Event::Region(_) => Ok(()),
        }
    }
}
