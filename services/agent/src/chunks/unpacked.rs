//! The folders of checkpoints that restores are using.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use sandfleet_events::PartId;
use tokio::sync::watch;

use super::scratch::Scratch;

/// Locked while the folder is being made.
pub(super) type Slot = tokio::sync::Mutex<Weak<Fetched>>;

/// The folder as it was stored. Copies that are restored at once share it, so nothing may write to it.
pub(crate) struct Fetched {
    pub(super) folder: Scratch,
    pub(super) metadata: Vec<u8>,
    pub(super) _promise: Promise,
    pub(super) _slot: Arc<Slot>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub checkpoint: PartId,
    pub has_memory: bool,
}

/// The folders that are in use, or being made.
#[derive(Default)]
pub(super) struct Unpacked {
    slots: Mutex<HashMap<Key, Weak<Slot>>>,
    promised_bytes: watch::Sender<u64>,
}

/// Room on the disk that no other restore takes.
pub(super) struct Promise {
    bytes: u64,
    total: watch::Sender<u64>,
}

impl Fetched {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.total.send_modify(|total| *total -= self.bytes);
    }
}

impl Unpacked {
    pub fn promised_bytes(&self) -> watch::Receiver<u64> {
        self.promised_bytes.subscribe()
    }

    /// None unless `bytes` fit in `room_bytes` beside the other promises.
    pub fn promise(&self, bytes: u64, room_bytes: u64) -> Option<Promise> {
        let fits = self.promised_bytes.send_if_modified(|total| {
            let wanted = total.checked_add(bytes).filter(|&wanted| wanted <= room_bytes);
            wanted.inspect(|&wanted| *total = wanted).is_some()
        });
        fits.then(|| Promise { bytes, total: self.promised_bytes.clone() })
    }

    pub fn slot(&self, key: Key) -> Arc<Slot> {
        let mut slots = self.slots.lock().expect("nothing panics under this lock");
        slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = slots.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        slots.insert(key, Arc::downgrade(&slot));
        slot
    }
}
