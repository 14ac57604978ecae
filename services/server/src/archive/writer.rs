//! Copies the log to the archive, a piece at a time.
//!
//! The leader does not wait for a trim to do so. When S3 fails, nearly all of the log is then archived and can still
//! be trimmed, so claims go on until the store has filled anew.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use backon::Retryable;
use futures::TryStreamExt;
use sandfleet_bus::internal::{Bus, BusError, EventLog, Reminder, retry_policy};
use sandfleet_events::frame::{Frame, FrameError, Head};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::Instrument;

use super::chain::first_in_log;
use super::folder::{Folder, unavailable};
use super::piece::{MAX_PIECE_BYTES, Piece, PieceKind, Records};
use crate::state::Api;
use crate::store::{Archived, read_base};

/// A piece is cut at this part of NATS's store, within the next two bounds.
const PIECES_PER_STORE: u64 = 32;
const SMALLEST_PIECE_BYTES: u64 = 64 << 10;
const LARGEST_PIECE_BYTES: u64 = 8 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(10);

pub(crate) struct Archiver {
    api: Arc<Api>,
    bus: Bus,
    log: EventLog,
    /// Another leader may have added to the archive since this server last did.
    has_found_end: AtomicBool,
}

/// What to do with frames that are too few to fill a piece.
#[derive(Clone, Copy, PartialEq)]
enum Rest {
    Archive,
    Leave,
}

/// A server that no longer leads would never learn that the archive works again.
struct ForgetError<'a>(&'a Archived);

impl Drop for ForgetError<'_> {
    fn drop(&mut self) {
        self.0.lock().error = None;
    }
}

impl Archiver {
    /// None if the blob store is JetStream.
    pub fn new(api: &Arc<Api>, bus: &Bus, log: &EventLog) -> Option<Self> {
        api.blobs.bucket()?;
        Some(Self { api: Arc::clone(api), bus: bus.clone(), log: log.clone(), has_found_end: false.into() })
    }

    /// Archives each piece's worth of the log as it is written.
    pub async fn keep_up(&self) -> Infallible {
        let store = &self.api.store;
        let _term = ForgetError(&store.archived);
        let mut reminder = Reminder::default();
        loop {
            let written = store.bytes_written();
            let catch_up = || {
                // Only a piece that has been stored shows that a fault is over.
                let rest = if store.archived.error().is_some() { Rest::Archive } else { Rest::Leave };
                self.archive(self.api.view.position().frame_sequence, rest)
            };
            let retrying = catch_up.retry(retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY));
            let warn = |error: &BusError, _: Duration| {
                if reminder.is_due("archive") {
                    tracing::warn!("{error}");
                }
            };
            let _ = retrying.notify(warn).await;
            if reminder.clear() {
                tracing::info!("the log is being archived again");
            }
            while store.bytes_written() - written < self.piece_bytes() && store.archived.error().is_none() {
                if timeout(POLL_INTERVAL, store.archived.skipped.notified()).await.is_ok() {
                    break;
                }
            }
        }
    }

    /// Returns once every frame up to `sequence` is stored in the archive, and has been read back.
    pub async fn archive_through(&self, sequence: u64) -> Result<(), BusError> {
        if self.api.store.archived.lock().sequence >= sequence {
            return Ok(());
        }
        self.archive(sequence, Rest::Archive).await
    }

    fn piece_bytes(&self) -> u64 {
        let share = self.api.store.fill().map_or(u64::MAX, |fill| fill.limit / PIECES_PER_STORE);
        share.clamp(SMALLEST_PIECE_BYTES, LARGEST_PIECE_BYTES)
    }

    async fn archive(&self, through: u64, rest: Rest) -> Result<(), BusError> {
        let archived = &self.api.store.archived;
        let writing = async {
            let Some(folder) = Folder::of(&self.api)? else { return Ok(()) };
            loop {
                // The lock is let go between pieces, so that a trim waits only for those that it needs.
                let _alone = archived.writing.lock().await;
                self.find_end(&folder).await?;
                if !self.write_next_piece(&folder, through, rest).await? {
                    return Ok::<_, BusError>(());
                }
            }
        };
        let outcome = writing.instrument(tracing::info_span!("archive_log", through)).await;
        let outcome = outcome.map_err(BusError::while_doing("archive the log"));
        archived.lock().error = outcome.as_ref().err().map(ToString::to_string);
        outcome
    }

    fn note_end(&self, sequence: u64, head: Head) {
        let mut progress = self.api.store.archived.lock();
        progress.sequence = sequence;
        progress.head = head;
    }

    /// Finds where the archive meets the log. If it does not, as when S3 is new to a trimmed log, a snapshot begins it.
    async fn find_end(&self, folder: &Folder) -> Result<(), BusError> {
        let first = *self.log.sequence_range().await?.start();
        let known = self.api.store.archived.lock().sequence;
        if self.has_found_end.load(Relaxed) && known.max(1) >= first {
            return Ok(());
        }
        let mut pieces = folder.pieces().await?;
        pieces.reverse();
        let warn = |warning| tracing::warn!("{warning}");
        if let Some((piece, frame)) = self.newest_sound(folder, pieces).await? {
            self.note_end(piece.last_sequence, Head::of(&frame));
        } else if let Some(mut base) = read_base(&self.bus, &self.log, first, warn).await? {
            let head = base.head();
            let piece = Piece::between(PieceKind::Snapshot, Head::default(), head, base.sequence());
            let encoding = spawn_blocking(move || {
                let mut records = Records::default();
                base.take_envs();
                base.pieces().for_each(|part| records.push(part));
                records
            });
            store(folder, piece, encoding.await.map_err(unavailable)?).await?;
            tracing::info!(
                "the archive begins with a snapshot, since events up to {} are trimmed",
                head.index
            );
            self.note_end(piece.last_sequence, head);
        } else {
            self.note_end(0, Head::default());
        }
        self.has_found_end.store(true, Relaxed);
        Ok(())
    }

    /// The last piece that a leader wrote may be one that it could not read back. `pieces` are newest first.
    async fn newest_sound(
        &self,
        folder: &Folder,
        mut pieces: Vec<Piece>,
    ) -> Result<Option<(Piece, Frame)>, BusError> {
        while let Some((piece, frame)) = first_in_log(&self.log, pieces.clone()).await? {
            let bytes = folder.bucket.get(&folder.key(piece), MAX_PIECE_BYTES).await.map_err(unavailable)?;
            let checking = spawn_blocking(move || piece.decode(bytes.unwrap_or_default()).map(drop));
            match checking.await.map_err(unavailable)? {
                Ok(()) => return Ok(Some((piece, frame))),
                Err(why) => tracing::warn!("piece {piece} of the archive is written again: {why}"),
            }
            pieces.retain(|other| *other != piece);
        }
        Ok(None)
    }

    /// Says whether there was a piece to write.
    async fn write_next_piece(&self, folder: &Folder, through: u64, rest: Rest) -> Result<bool, BusError> {
        let before = self.api.store.archived.lock().clone();
        let full = self.piece_bytes() as usize;
        let mut head = before.head;
        let mut sequence = before.sequence;
        let mut records = Records::default();
        // Frames count with their `env` values, which a piece lacks, since it is NATS's room that a piece frees.
        let mut stored_bytes = 0;
        let mut entries = self.log.read(before.sequence + 1..=through).await?;
        while stored_bytes.max(records.bytes()) < full
            && let Some(entry) = entries.try_next().await?
        {
            let unreadable =
                |why: String| unavailable(format!("frame {} is unusable: {why}", entry.sequence));
            head = match &entry.frame {
                Ok(frame) if frame.first_index > head.index => {
                    head.follow(frame).map_err(|error| unreadable(error.to_string()))?
                }
                Ok(_) | Err(FrameError::NotAFrame) => continue,
                Err(error) => return Err(unreadable(error.to_string())),
            };
            records.push_frame(&entry.bytes).map_err(unreadable)?;
            sequence = entry.sequence;
            stored_bytes += entry.stored_bytes;
        }
        drop(entries);
        if rest == Rest::Leave && stored_bytes.max(records.bytes()) < full || before.sequence >= through {
            return Ok(false);
        }
        if sequence == before.sequence {
            return Err(unavailable(format!("the log has no frame {through}")));
        }
        store(folder, Piece::between(PieceKind::Frames, before.head, head, sequence), records).await?;
        self.note_end(sequence, head);
        Ok(true)
    }
}

async fn store(folder: &Folder, piece: Piece, records: Records) -> Result<(), BusError> {
    let key = folder.key(piece);
    let bytes = spawn_blocking(move || piece.encode(&records)).await.map_err(unavailable)?;
    folder.bucket.put(&key, bytes.clone()).await.map_err(unavailable)?;
    let read = folder.bucket.get(&key, bytes.len() as u64).await.map_err(unavailable)?;
    if read != Some(bytes) {
        return Err(unavailable(format!(
            "{} does not give {key} back as it was stored",
            folder.bucket.url()
        )));
    }
    tracing::debug!("archived events {} to {}", piece.first_index, piece.last_index);
    Ok(())
}
