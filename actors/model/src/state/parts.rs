//! Which parts of checkpoints the state names. It follows from the sandboxes, templates and jobs, so no snapshot has it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::fast::FixedState;
use sandfleet_events::{Checkpoint, Digest, PartId, SandboxUid, TenantId};

#[derive(Default)]
pub(crate) struct Parts {
    /// How many checkpoints name each.
    pub names: HashMap<PartId, u32, FixedState>,
    /// The parts that sandboxes are being saved into.
    pub open: HashMap<PartId, SandboxUid, FixedState>,
    pub bytes: HashMap<TenantId, u64>,
    pub guests: HashMap<Digest, u32, FixedState>,
}

/// Whether it is the first name.
fn count_up<K: Eq + Hash>(counts: &mut HashMap<K, u32, FixedState>, key: K) -> bool {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add(1);
    *count == 1
}

/// Whether it was the last name.
fn count_down<K: Eq + Hash>(counts: &mut HashMap<K, u32, FixedState>, key: K) -> bool {
    let Entry::Occupied(mut count) = counts.entry(key) else { return false };
    *count.get_mut() -= 1;
    *count.get() == 0 && count.remove() == 0
}

fn guest_of(checkpoint: &Checkpoint) -> Option<Digest> {
    checkpoint.memory.as_ref()?.guest
}

/// A shared template's checkpoint counts against tenant `default`, whoever is the first or the last to name it.
fn payer(holder: &TenantId, checkpoint: &Checkpoint) -> TenantId {
    if checkpoint.key.is_shared() { TenantId::default() } else { holder.clone() }
}

impl Parts {
    pub fn hold(&mut self, tenant: &TenantId, checkpoint: &Checkpoint) {
        let tenant = &payer(tenant, checkpoint);
        for part in &checkpoint.parts {
            if count_up(&mut self.names, part.id) {
                let bytes = self.bytes.entry(tenant.clone()).or_default();
                *bytes = bytes.wrapping_add(part.bytes);
            }
        }
        guest_of(checkpoint).map(|guest| count_up(&mut self.guests, guest));
    }

    pub fn release(&mut self, tenant: &TenantId, checkpoint: &Checkpoint) {
        let tenant = &payer(tenant, checkpoint);
        for part in &checkpoint.parts {
            if count_down(&mut self.names, part.id)
                && let Some(bytes) = self.bytes.get_mut(tenant)
            {
                *bytes = bytes.wrapping_sub(part.bytes);
                if *bytes == 0 {
                    self.bytes.remove(tenant);
                }
            }
        }
        guest_of(checkpoint).map(|guest| count_down(&mut self.guests, guest));
    }
}
