//! What the fold tells those who follow the manifests.

use std::sync::{Arc, OnceLock};

use sandfleet_events::ManifestKey;
use tokio::sync::broadcast;

use super::manifests::ManifestRecord;
use crate::records::sandbox::SandboxRecord;

/// A follower that is further behind must list again.
const RECENT_CHANGES: usize = 1 << 15;

#[derive(Clone)]
pub enum ListedManifest {
    Stored(Arc<ManifestRecord>),
    /// A live sandbox that has no manifest.
    Bare {
        sandbox: Arc<SandboxRecord>,
        modify_index: u64,
    },
}

#[derive(Clone)]
pub enum ManifestUpdate {
    Saved(ListedManifest),
    Removed(Arc<RemovedManifest>),
    /// The frame that ends at this index has been folded.
    Reached(u64),
    /// The state has changed in ways that no update tells of.
    Lost,
}

pub struct RemovedManifest {
    pub key: ManifestKey,
    pub name: String,
    pub index: u64,
}

/// The fold tells of changes only while somebody follows them.
#[derive(Default)]
pub(crate) struct ManifestFollowers {
    updates: OnceLock<broadcast::Sender<ManifestUpdate>>,
    /// Each follower of all sandboxes holds a clone.
    of_all: Arc<()>,
}

impl ManifestFollowers {
    pub fn send(&self, update: impl FnOnce() -> ManifestUpdate) {
        if let Some(updates) = self.updates.get().filter(|updates| updates.receiver_count() > 0) {
            let _ = updates.send(update());
        }
    }

    pub fn follow(&self, index: u64, has_bare: bool) -> ManifestFollower {
        ManifestFollower {
            index,
            updates: self.updates.get_or_init(|| broadcast::Sender::new(RECENT_CHANGES)).subscribe(),
            _of_all: has_bare.then(|| Arc::clone(&self.of_all)),
        }
    }

    pub fn follow_all(&self) -> bool {
        Arc::strong_count(&self.of_all) > 1
    }

    pub fn note_frame(&self, last_index: u64) {
        if self.follow_all() {
            self.send(|| ManifestUpdate::Reached(last_index));
        }
    }

    pub fn note_loss(&self) {
        self.send(|| ManifestUpdate::Lost);
    }
}

pub struct ManifestFollower {
    /// The updates are those after it.
    pub index: u64,
    pub updates: broadcast::Receiver<ManifestUpdate>,
    _of_all: Option<Arc<()>>,
}
