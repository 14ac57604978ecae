//! No volume is deleted while a live sandbox has it.

use std::collections::HashMap;

use sandfleet_events::{Event, OperatorChange, SandboxChange, SandboxSpec, SandboxUid, Uid};

use super::verdict::{Verdict, require};
use crate::snapshot::Snapshot;

#[derive(Default)]
pub(super) struct Volumes {
    /// Only the live sandboxes that have any.
    of_sandbox: HashMap<SandboxUid, Vec<Uid>>,
    mounts: HashMap<Uid, u64>,
}

impl Volumes {
    pub fn of(snapshot: &Snapshot) -> Self {
        let mut volumes = Self::default();
        snapshot.live_sandboxes().for_each(|sandbox| volumes.mount(sandbox.uid, &sandbox.spec));
        volumes
    }

    fn mount(&mut self, sandbox: SandboxUid, spec: &SandboxSpec) {
        for pin in spec.volumes.iter().filter_map(|mount| mount.pin) {
            self.of_sandbox.entry(sandbox).or_default().push(pin.uid);
            *self.mounts.entry(pin.uid).or_default() += 1;
        }
    }

    pub fn check(&mut self, event: &Event) -> Verdict {
        if let Event::Sandbox(event) = event {
            if let SandboxChange::Claimed { spec, .. } = &event.change {
                self.mount(event.uid, spec);
            } else if event.change.ending().is_some() {
                for volume in self.of_sandbox.remove(&event.uid).unwrap_or_default() {
                    self.mounts.entry(volume).and_modify(|count| *count -= 1);
                }
            }
        } else if let Event::Operator(event) = event
            && let OperatorChange::VolumeDeleted { uid, .. } = &event.change
        {
            let is_free = self.mounts.remove(uid).is_none_or(|count| count == 0);
            return require(is_free, "a volume that a live sandbox has is never deleted");
        }
        Ok(())
    }
}
