//! The committed state: every server folds the log into a View, which serves all reads.
//!
//! The fold uses no clock, random number or I/O. It has one writer at a time: the Journal while the
//! server leads, and the reader of the log while it does not.

mod controls;
mod decisions;
mod deletions;
mod ended;
mod held;
mod imaging;
mod keys;
mod occupancy;
mod paging;
mod pools;
mod sandboxes;
mod templates;
mod tokens;
mod usage;
mod used_ids;
mod workers;

use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

use sandfleet_events::frame::{Frame, FrameError, Head};
use sandfleet_events::{Event, PoolChange, REVISION, RegionChange, SandboxKey, ServerId, Timestamp, Uid};
use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, watch};

use crate::image::Staged;
use crate::settings::Milestones;
use crate::spills::{Spill, Spills};
pub(crate) use controls::Controls;
use decisions::Outbox;
pub(crate) use deletions::{Deletion, Deletions};
pub use ended::text_bytes;
pub(crate) use ended::{EndedEntry, abridged};
pub(crate) use keys::KeyRecord;
pub use occupancy::Occupancy;
pub use paging::{foreign_page_token, page_size};
pub(crate) use pools::PoolEntry;
use pools::Pools;
pub use sandboxes::SandboxFilter;
use sandboxes::Sandboxes;
pub(crate) use sandboxes::tally;
pub(crate) use templates::Templates;
pub use tokens::seeded_token;
pub(crate) use tokens::{MAX_REVOCATIONS, is_lasting_admin, proof_of_revocation};
pub(crate) use used_ids::TenantsIds;
use workers::Workers;

/// How far a follower of the feed may fall behind before it must read the log instead.
const RECENT_FRAMES: usize = 64;

/// How much of the log has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The stream's number for the last message.
    pub sequence: u64,
    /// That of the last frame, which is lower if junk follows it.
    pub frame_sequence: u64,
    pub head: Head,
}

impl Position {
    pub(crate) fn after(sequence: u64, head: Head) -> Self {
        Self { sequence, frame_sequence: sequence, head }
    }
}

pub struct View {
    /// Locked for the whole of a frame, so that an image is taken between two.
    staged: Mutex<Staged>,
    position: watch::Sender<Position>,
    frames: broadcast::Sender<Arc<Frame>>,
    region: RwLock<RegionRecord>,
    controls: RwLock<Controls>,
    sandboxes: Sandboxes,
    workers: Workers,
    pools: RwLock<Pools>,
    spills: RwLock<Spills>,
    outbox: watch::Sender<Outbox>,
    keys: RwLock<KeyRecord>,
    usage: RwLock<crate::usage::Ledger>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RegionRecord {
    pub log: Option<Uid>,
    /// The log that agents know their sandboxes by. After a restore it is the backup's.
    pub lineage: Option<Uid>,
    /// Further logs that agents may know this region's sandboxes by.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub merged_logs: Vec<Uid>,
    pub leader: Option<ServerId>,
    pub elected_at: Timestamp,
    /// Added to a claim's index, so that it comes after the claims of a backup from a longer log.
    pub arrival_offset: u64,
    pub milestones: Milestones,
    /// None in a log of revision 1, which had no event for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<u32>,
}

impl RegionRecord {
    pub fn revision(&self) -> u32 {
        self.revision.unwrap_or(1)
    }
}

impl Default for View {
    fn default() -> Self {
        let (staged, position, region, controls, sandboxes, workers, pools, spills, outbox) =
            Default::default();
        let frames = broadcast::Sender::new(RECENT_FRAMES);
        Self {
            staged,
            position,
            frames,
            region,
            controls,
            sandboxes,
            workers,
            pools,
            spills,
            outbox,
            keys: RwLock::default(),
            usage: RwLock::default(),
        }
    }
}

impl View {
    /// Folds the next frame. One that does not follow from the last changes nothing.
    pub fn apply(&self, sequence: u64, frame: impl Into<Arc<Frame>>) -> Result<(), FrameError> {
        let frame = frame.into();
        let mut staged = self.between_frames();
        let head = self.position().head.follow(&frame)?;
        frame.events.iter().try_for_each(check_revision)?;
        for (index, event) in frame.indexed() {
            if let Some(image) = staged.take(event).map_err(FrameError::from)? {
                self.restore(image, event, frame.at);
            }
            match event {
                Event::Region(change) => self.apply_region(frame.at, change),
                Event::Operator(event) => {
                    self.apply_to_keys(&event.change);
                    self.apply_control(index, frame.at, &event.change);
                }
                Event::Pool(change) => {
                    if let PoolChange::ScaledIn { machine, .. } | PoolChange::MachineGone { machine } =
                        &change.change
                    {
                        write(&self.controls).tokens.revoke_of_machine(machine, &change.pool);
                    }
                    write(&self.pools).apply(index, change);
                    self.keep_if_decision(index, frame.at, event);
                }
                Event::Worker(change) => {
                    write(&self.pools).apply_worker(change);
                    self.workers.apply(change);
                    self.keep_if_decision(index, frame.at, event);
                }
                Event::Sandbox(event) => {
                    self.apply_to_usage(frame.at, event);
                    self.workers.apply_sandbox(event);
                    self.sandboxes.apply(index + read(&self.region).arrival_offset, event);
                }
                _ => return Err(FrameError::Unknown(event.kind().to_owned())),
            }
        }
        self.position.send_replace(Position::after(sequence, head));
        // It is no fault that nobody follows the feed.
        let _ = self.frames.send(frame);
        Ok(())
    }

    fn between_frames(&self) -> MutexGuard<'_, Staged> {
        self.staged.lock().expect("a panic ends the process")
    }

    /// Moves past a message in the stream that is no part of the chain.
    pub fn pass(&self, sequence: u64) {
        self.position.send_modify(|position| position.sequence = position.sequence.max(sequence));
    }

    fn apply_region(&self, at: Timestamp, change: &RegionChange) {
        match change {
            RegionChange::LeaderElected { server, log, .. } => {
                let mut region = write(&self.region);
                (region.leader, region.log, region.elected_at) = (Some(server.clone()), Some(*log), at);
                region.lineage.get_or_insert(*log);
            }
            &RegionChange::TokenSeeded { digest } => write(&self.controls).tokens.seed(digest, at),
            RegionChange::EndedSandboxesDropped { ended_before } => {
                self.sandboxes.drop_ended_before(*ended_before);
                write(&self.spills).forget_old(at);
            }
            &RegionChange::ClaimSpilled { ref tenant, ref sandbox, until, may_wait, .. } => {
                let key = SandboxKey { tenant: tenant.clone(), id: sandbox.clone() };
                write(&self.spills).add(Spill { until, key, may_wait }, at);
            }
            &RegionChange::DecisionsPublished { through } => self.drop_decisions(through),
            &RegionChange::RevisionRaised { revision } => {
                write(&self.region).revision = Some(revision);
                self.sandboxes.bound_ended_by_tenant();
            }
            _ => {}
        }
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

    pub fn log_id(&self) -> Option<Uid> {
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

    /// What orders carry: the log that agents know their sandboxes by, and when this term began.
    pub fn letterhead(&self) -> Option<(Uid, Timestamp)> {
        let region = read(&self.region);
        Some((region.lineage?, region.elected_at))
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

/// A later revision may give a known event another meaning, so a reader stops where one begins.
fn check_revision(event: &Event) -> Result<(), FrameError> {
    match event {
        Event::Region(RegionChange::RevisionRaised { revision }) if *revision > REVISION => {
            Err(FrameError::Unknown(format!("revision {revision}")))
        }
        _ => Ok(()),
    }
}

fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().expect("a panic ends the process")
}

fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().expect("a panic ends the process")
}
