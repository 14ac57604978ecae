//! Stores snapshots, deletes old ones, and trims the log behind one.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{Bus, BusError, EventLog, SnapshotName, pack};
use sandfleet_events::frame::Head;
use sandfleet_events::{OperatorChange, Timestamp};
use sandfleet_model::{Snapshot, Snapshots};
use sha2::{Digest as _, Sha256};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::retention;
use crate::archive::Archiver;
use crate::state::Api;
use crate::store::{Mark, PIECES_AHEAD, read_snapshot};

pub(super) struct Keeper {
    pub api: Arc<Api>,
    pub bus: Bus,
    pub log: EventLog,
    /// None if this server does not lead.
    pub fleet: Option<Fleet>,
    /// None if what is trimmed is not archived.
    pub archiver: Option<Archiver>,
    pub settings: Snapshots,
}

impl Keeper {
    pub async fn new(api: &Arc<Api>, fleet: Option<Fleet>) -> Result<Self, BusError> {
        let bus = api.link().map_err(BusError::while_doing("keep snapshots"))?.bulk.clone();
        let log = EventLog::open(&bus).await?;
        let archiver = Archiver::new(api, &bus, &log);
        let settings = api.store.settings.get().cloned().unwrap_or_default();
        Ok(Self { api: Arc::clone(api), bus, log, fleet, archiver, settings })
    }

    /// A log of revision 1 has no such events.
    pub async fn note(&self, change: OperatorChange) -> Result<(), BusError> {
        match self.fleet.as_ref().filter(|_| self.api.view.revision() >= 2) {
            Some(fleet) => {
                fleet.note(change).await.map_err(BusError::while_doing("log a change to the store"))
            }
            None => Ok(()),
        }
    }

    /// Takes a snapshot of the present.
    pub async fn take(&self, within: Mark) -> Result<SnapshotName, BusError> {
        let api = Arc::clone(&self.api);
        let snapshot = spawn_blocking(move || api.image_of(&api.view).with_sandboxes_by_worker()).await;
        self.store(snapshot.map_err(BusError::while_doing("take a snapshot"))?, crate::clock::now(), within)
            .await
    }

    /// A snapshot that cannot be stored, or does not read back as it was written, is deleted.
    pub async fn store(
        &self,
        snapshot: Snapshot,
        taken_at: Timestamp,
        within: Mark,
    ) -> Result<SnapshotName, BusError> {
        let mut name = SnapshotName { sequence: snapshot.sequence(), taken_at };
        let index = snapshot.head().index;
        let names = self.bus.snapshots().await?;
        while names.contains(&name) {
            name.taken_at = name.taken_at + Duration::from_millis(1);
        }
        let (encoder, mut pieces) = mpsc::channel(PIECES_AHEAD);
        spawn_blocking(move || {
            snapshot.pieces().try_for_each(|piece| encoder.blocking_send(pack(piece.into())))
        });
        let storing = async {
            let mut written = Sha256::new();
            while let Some(piece) = pieces.recv().await {
                written.update(&piece);
                self.add_piece(name, piece.into(), within).await?;
            }
            let mut read = Sha256::new();
            let mut stored = pin!(self.bus.read_snapshot(name));
            while let Some(piece) = stored.try_next().await? {
                read.update(piece);
            }
            let is_same = written.finalize() == read.finalize();
            if is_same {
                Ok(())
            } else {
                Err(BusError::while_doing("store a snapshot")("it reads back changed"))
            }
        };
        if let Err(error) = storing.await {
            let _ = self.bus.delete_snapshot(name).await;
            let _ = self.api.measure_store(false).await;
            return Err(error);
        }
        tracing::debug!(index, "took snapshot {name}");
        Ok(name)
    }

    pub async fn add_piece(&self, name: SnapshotName, piece: Vec<u8>, within: Mark) -> Result<(), BusError> {
        let bytes = piece.len();
        if self.api.store.would_pass(within, bytes as u64) {
            return Err(BusError::while_doing("store a snapshot")("NATS's store has no room for it"));
        }
        self.bus.add_to_snapshot(name, piece).await?;
        self.api.store.note_written(bytes);
        Ok(())
    }

    pub async fn trim_by_age(&self) -> Result<(), BusError> {
        loop {
            let names = self.bus.snapshots().await?;
            let range = self.log.sequence_range().await?;
            let base = retention::next_base(&names, &range, &self.settings, crate::clock::now());
            match base.filter(|base| base.sequence <= self.trim_limit()) {
                // No event tells of this trim, since that would call for the next snapshot, and an idle region would never rest.
                Some(base) => self.trim_if_sound(base).await?,
                None => return self.delete_needless().await,
            };
        }
    }

    /// A leader's archiver retries by itself, so its trims need not wait for a bucket that is known to be down.
    pub fn trim_limit(&self) -> u64 {
        if self.fleet.is_some() { self.api.store.archived.trim_limit() } else { u64::MAX }
    }

    /// Says whether the snapshot is sound.
    pub async fn trim_behind(&self, base: SnapshotName, reason: &str) -> Result<bool, BusError> {
        let Some(head) = self.trim_if_sound(base).await? else { return Ok(false) };
        self.delete_needless().await?;
        let reason = reason.to_owned();
        self.note(OperatorChange::LogTrimmed { through: head.index, through_at: head.at, reason }).await?;
        Ok(true)
    }

    /// A snapshot that is not sound is deleted, and the log stays.
    async fn trim_if_sound(&self, base: SnapshotName) -> Result<Option<Head>, BusError> {
        match read_snapshot(&self.bus, &self.log, base).await? {
            Ok(snapshot) => {
                let head = snapshot.head();
                drop(snapshot);
                if let Some(archiver) = &self.archiver {
                    archiver.archive_through(base.sequence).await?;
                }
                self.log.trim_to(base.sequence).await?;
                if self.archiver.is_none() {
                    self.api.store.archived.skipped.notify_one();
                }
                tracing::info!("trimmed the log up to event {}", head.index);
                Ok(Some(head))
            }
            Err(why) => {
                tracing::warn!("snapshot {base} is deleted: {why}");
                self.bus.delete_snapshot(base).await.map(|()| None)
            }
        }
    }

    async fn delete_needless(&self) -> Result<(), BusError> {
        // In this order, a leader that was frozen in between knows none of its successor's.
        let names = self.bus.snapshots().await?;
        let range = self.log.sequence_range().await?;
        for name in retention::needless(&names, &range, &self.settings) {
            self.bus.delete_snapshot(name).await?;
        }
        Ok(())
    }
}
