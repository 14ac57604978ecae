//! The folders of checkpoints that restores are using.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use sandfleet_events::PartId;

use super::scratch::Scratch;

/// Locked while the folder is being made.
pub(super) type Slot = tokio::sync::Mutex<Weak<Fetched>>;

/// The folder as it was stored. Copies that are restored at once share it, so nothing may write to it.
pub(crate) struct Fetched {
    pub(super) folder: Scratch,
    pub(super) metadata: Vec<u8>,
    pub(super) _slot: Arc<Slot>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub checkpoint: PartId,
    pub has_memory: bool,
}

/// The folders that are in use, or being made.
#[derive(Default)]
pub(super) struct Unpacked(Mutex<HashMap<Key, Weak<Slot>>>);

impl Fetched {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }
}

impl Unpacked {
    pub fn slot(&self, key: Key) -> Arc<Slot> {
        let mut slots = self.0.lock().expect("nothing panics under this lock");
        slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = slots.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        slots.insert(key, Arc::downgrade(&slot));
        slot
    }
}
