//! Which live sandboxes have each volume.

use std::collections::{BTreeMap, BTreeSet};

use sandfleet_events::{SandboxSpec, SandboxUid, Uid};

/// By the volume's uid. One that no sandbox has has no entry.
#[derive(Default)]
pub(crate) struct Mounts(BTreeMap<Uid, BTreeSet<SandboxUid>>);

pub(crate) fn volumes_in(spec: &SandboxSpec) -> impl Iterator<Item = Uid> {
    spec.volumes.iter().filter_map(|mount| Some(mount.pin?.uid))
}

impl Mounts {
    pub fn set(&mut self, sandbox: SandboxUid, spec: &SandboxSpec, is_live: bool) {
        for volume in volumes_in(spec) {
            let sandboxes = self.0.entry(volume).or_default();
            if is_live {
                sandboxes.insert(sandbox);
            } else if sandboxes.remove(&sandbox) && sandboxes.is_empty() {
                self.0.remove(&volume);
            }
        }
    }

    pub fn count(&self, volume: Uid) -> u64 {
        self.0.get(&volume).map_or(0, |sandboxes| sandboxes.len() as u64)
    }

    pub fn first(&self, volume: Uid) -> Option<SandboxUid> {
        self.0.get(&volume)?.first().copied()
    }
}
