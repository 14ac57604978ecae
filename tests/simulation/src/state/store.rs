//! What NATS holds, and the backups of it.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::Uid;
use sandfleet_events::frame::Frame;
use sandfleet_executor::Goal;
use sandfleet_model::{Checker, LastKnownState, View};
use tokio::time::Instant;

use super::blobs::StoredParts;
use super::servers::Mail;

/// Each way.
pub const LONGEST_APPEND: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Disk {
    /// Decoded from the bytes that were appended. The frame at position `n` has sequence `n + 1`.
    pub frames: Vec<Arc<Frame>>,
    /// All of them folded, on no server.
    pub view: View,
    pub checker: Checker,
    pub snapshot: Option<Vec<Vec<u8>>>,
}

impl Disk {
    pub fn last(&self) -> u64 {
        self.frames.len() as u64
    }
}

/// What JetStream keeps: every decision, and the last inventory.
#[derive(Default)]
pub struct Streams {
    /// The goals of each decision, and whether it has been acknowledged.
    pub decisions: Vec<(Vec<Goal>, bool)>,
    pub inventory: Option<Mail>,
    pub inventories_ever: u64,
    /// Until the operator has restarted the executor.
    pub is_lost: bool,
}

impl Streams {
    /// The decisions keep their places, since the executor counts on those.
    pub fn lose(&mut self) {
        self.decisions.iter_mut().for_each(|decision| *decision = (Vec::new(), true));
        self.inventory = None;
        self.is_lost = true;
    }
}

pub struct Backup {
    /// Those of its snapshot.
    pub pieces: Vec<Vec<u8>>,
    pub parts: StoredParts,
    /// The ages of the sandboxes that it has as saved.
    pub ages: Vec<(Uid, u64)>,
}

#[derive(Default)]
pub struct Restores {
    /// Oldest first.
    pub backups: Vec<Backup>,
    /// How often a candidate has been asked for a restore.
    pub attempts: u32,
    /// The backup that the next leader is to restore, and from when on.
    pub wanted: Option<(usize, Instant)>,
    /// From the fault until the restore that follows it.
    pub is_losing: bool,
    pub has_lost: bool,
    pub testimonies: Vec<LastKnownState>,
}

impl Restores {
    pub fn is_due(&self) -> bool {
        self.wanted.is_some_and(|(_, from)| from <= Instant::now())
    }

    pub fn attempts_if_none_is_wanted(&self) -> Option<u32> {
        self.wanted.is_none().then_some(self.attempts)
    }

    pub fn is_over(&self) -> bool {
        !self.is_losing && self.wanted.is_none()
    }

    pub fn note_restored(&mut self) {
        self.wanted = None;
        self.is_losing = false;
    }
}
