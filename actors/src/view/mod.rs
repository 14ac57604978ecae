//! The committed state: every server folds the log into a View, which serves all reads.
//!
//! The fold uses no clock, random number or I/O. It has one writer at a time: the Journal while the
//! server leads, and the reader of the log while it does not.

mod decisions;
mod paging;
mod pools;
mod sandboxes;
mod workers;

use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use sandfleet_events::frame::{Frame, FrameError, Head};
use sandfleet_events::{Digest, Event, RegionChange, ServerId, Uid};
use tokio::sync::{broadcast, watch};

use decisions::Outbox;
use pools::Pools;
pub use sandboxes::SandboxFilter;
use sandboxes::Sandboxes;
use workers::Workers;

/// How far a follower of the feed may fall behind before it must read the log instead.
const RECENT_FRAMES: usize = 64;

/// How much of the log has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The stream's number for the last message.
    pub sequence: u64,
    pub head: Head,
}

pub struct View {
    position: watch::Sender<Position>,
    frames: broadcast::Sender<Arc<Frame>>,
    region: RwLock<RegionRecord>,
    sandboxes: Sandboxes,
    workers: Workers,
    pools: RwLock<Pools>,
    outbox: watch::Sender<Outbox>,
}

#[derive(Default)]
struct RegionRecord {
    log: Option<Uid>,
    leader: Option<ServerId>,
    token: Option<Digest>,
}

impl Default for View {
    fn default() -> Self {
        Self {
            position: watch::Sender::default(),
            frames: broadcast::Sender::new(RECENT_FRAMES),
            region: RwLock::default(),
            sandboxes: Sandboxes::default(),
            workers: Workers::default(),
            pools: RwLock::default(),
            outbox: watch::Sender::default(),
        }
    }
}

impl View {
    /// Folds the next frame. One that does not follow from the last changes nothing.
    pub fn apply(&self, sequence: u64, frame: Frame) -> Result<(), FrameError> {
        let head = self.position().head.follow(&frame)?;
        for (index, event) in frame.indexed() {
            match event {
                Event::Region(change) => self.apply_region(change),
                Event::Pool(change) => {
                    write(&self.pools).apply(index, change);
                    self.keep_if_decision(index, frame.at, event);
                }
                Event::Worker(change) => {
                    write(&self.pools).apply_worker(change);
                    self.workers.apply(change);
                    self.keep_if_decision(index, frame.at, event);
                }
                Event::Sandbox(event) => {
                    self.workers.apply_sandbox(event);
                    self.sandboxes.apply(index, event);
                }
                _ => return Err(FrameError::Unknown(event.kind().to_owned())),
            }
        }
        self.position.send_replace(Position { sequence, head });
        // It is no fault that nobody follows the feed.
        let _ = self.frames.send(Arc::new(frame));
        Ok(())
    }

    /// Moves past a message in the stream that is no part of the chain.
    pub fn pass(&self, sequence: u64) {
        self.position.send_modify(|position| position.sequence = position.sequence.max(sequence));
    }

    fn apply_region(&self, change: &RegionChange) {
        let mut region = write(&self.region);
        match change {
            RegionChange::LeaderElected { server, log, .. } => {
                (region.leader, region.log) = (Some(server.clone()), Some(*log))
            }
            RegionChange::TokenSeeded { digest } => region.token = Some(*digest),
            RegionChange::EndedSandboxesDropped { ended_before } => {
                self.sandboxes.drop_ended_before(*ended_before)
            }
            &RegionChange::DecisionsPublished { through } => self.drop_decisions(through),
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

    /// The server that was elected last, which may have stopped since.
    pub fn leader(&self) -> Option<ServerId> {
        read(&self.region).leader.clone()
    }

    pub fn token(&self) -> Option<Digest> {
        read(&self.region).token
    }
}

fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().expect("a panic ends the process")
}

fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().expect("a panic ends the process")
}
