//! The committed state: every server folds the log into a View, which serves all reads.

#![warn(clippy::wildcard_enum_match_arm)]

mod awaited;
mod builds;
mod checkpoints;
mod controls;
mod decisions;
mod drains;
mod fold;
mod held;
mod keys;
mod lifecycle;
mod links;
pub(crate) mod manifests;
pub(crate) mod occupancy;
pub(crate) mod paging;
mod pools;
pub(crate) mod sandboxes;
mod secrets;
mod snapshots;
pub(crate) mod templates;
mod tokens;
mod usage;
pub(crate) mod volumes;
mod webhooks;
mod workers;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard};

use sandfleet_events::executor::Decision;
use sandfleet_events::frame::Frame;
use sandfleet_events::{LogId, ServerId, Timestamp};
use tokio::sync::{broadcast, watch};

use crate::snapshot::staging::StagedRestore;
use crate::state::backlogs::Backlogs;
use crate::state::controls::Controls;
use crate::state::keys::KeyRecord;
use crate::state::locks::read;
use crate::state::pools::Pools;
use crate::state::region::{Milestones, Position, RegionRecord};
use crate::state::sandboxes::Sandboxes;
use crate::state::spills::Spills;
use crate::state::workers::Workers;
use crate::usage::ledger::Ledger;

/// How far a follower of the feed may fall behind before it must read the log instead.
const RECENT_FRAMES: usize = 64;

/// What every message of orders carries.
#[derive(Clone, Copy, Debug)]
pub struct OrderHeader {
    /// The log that agents know their sandboxes by.
    pub log: LogId,
    pub term_began: Timestamp,
}

pub struct View {
    /// Locked for the whole of a frame, so that a snapshot is taken between two.
    staged: Mutex<StagedRestore>,
    position: watch::Sender<Position>,
    frames: broadcast::Sender<Arc<Frame>>,
    region: RwLock<RegionRecord>,
    controls: RwLock<Controls>,
    sandboxes: Sandboxes,
    workers: Workers,
    pools: RwLock<Pools>,
    spills: RwLock<Spills>,
    /// Decisions that their stream may lack, each with the index of its event.
    outbox: watch::Sender<VecDeque<(u64, Decision)>>,
    keys: RwLock<KeyRecord>,
    usage: RwLock<Ledger>,
    backlogs: RwLock<Backlogs>,
    manifest_followers: crate::state::manifest_updates::ManifestFollowers,
}

impl Default for View {
    fn default() -> Self {
        Self {
            staged: Mutex::default(),
            position: watch::Sender::default(),
            frames: broadcast::Sender::new(RECENT_FRAMES),
            region: RwLock::default(),
            controls: RwLock::default(),
            sandboxes: Sandboxes::default(),
            workers: Workers::default(),
            pools: RwLock::default(),
            spills: RwLock::default(),
            outbox: watch::Sender::default(),
            keys: RwLock::default(),
            usage: RwLock::default(),
            backlogs: RwLock::default(),
            manifest_followers: Default::default(),
        }
    }
}

impl View {
    fn between_frames(&self) -> MutexGuard<'_, StagedRestore> {
        self.staged.lock().expect("a panic ends the process")
    }

    pub fn position(&self) -> Position {
        *self.position.borrow()
    }

    /// Returns once the view has read the stream up to `sequence`.
    pub async fn reach(&self, sequence: u64) {
        let _ = self.position.subscribe().wait_for(|position| position.sequence >= sequence).await;
    }

    /// Frames from now on. Each is sent after [`Self::position`] has passed it.
    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Frame>> {
        self.frames.subscribe()
    }

    pub fn log_id(&self) -> Option<LogId> {
        read(&self.region).log
    }

    /// Nothing of a later revision may be written, since a server that reads this log could not read it.
    pub fn revision(&self) -> u32 {
        read(&self.region).revision()
    }

    /// The server that was elected last, which may have stopped since.
    pub fn leader(&self) -> Option<ServerId> {
        read(&self.region).leader.clone()
    }

    pub fn order_header(&self) -> Option<OrderHeader> {
        let region = read(&self.region);
        Some(OrderHeader { log: region.lineage?, term_began: region.elected_at })
    }

    pub(crate) fn spills(&self) -> RwLockReadGuard<'_, Spills> {
        read(&self.spills)
    }

    pub(crate) fn milestones(&self) -> Milestones {
        read(&self.region).milestones
    }

    /// No committed claim has arrived later.
    pub(crate) fn last_arrival(&self) -> u64 {
        self.position().head.index + read(&self.region).arrival_offset
    }
}
