//! An operator's trim of the whole log, which leaves none of it in NATS's files.
//!
//! NATS only marks a trimmed message as gone while its file holds a later one. So each stream is first padded into a
//! new file, which also makes a cluster compact the stream's Raft log.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_bus::internal::{BusError, FILE_BYTES, SnapshotName};
use sandfleet_events::{ApiError, OperatorChange, StoreStatus};
use sandfleet_model::{Caller, KeyChange};

use super::keeper::Keeper;
use crate::errors::try_again;
use crate::state::Api;
use crate::store::Mark;

/// A piece leaves a frame room for the events that came before it.
const PIECE_BYTES: usize = 256 << 10;
const PIECES: usize = FILE_BYTES / PIECE_BYTES + 2;
const REASON: &str = "an operator asked for it";

/// Text that no compression shrinks.
fn padding() -> String {
    let mut bytes = vec![0u8; PIECE_BYTES / 4 * 3];
    rand::fill(&mut bytes[..]);
    BASE64_STANDARD.encode(bytes)
}

impl Api {
    /// With `skips_archive`, what the archive lacks is lost.
    pub async fn trim_whole_log(
        self: &Arc<Self>,
        caller: &Caller,
        skips_archive: bool,
    ) -> Result<StoreStatus, ApiError> {
        let fleet = self.fleet(caller).await?;
        fleet.change_keys(KeyChange::Ensure).await?;
        let mut keeper = Keeper::new(self, Some(fleet)).await.map_err(try_again)?;
        if skips_archive {
            keeper.archiver = None;
        }
        // A bucket that is down then costs no padding.
        if let Some(archiver) = &keeper.archiver {
            archiver.archive_through(self.view.position().frame_sequence).await.map_err(|error| {
                ApiError::unavailable(format!(
                    "{error}. Try again, or give that history up with --no-archive"
                ))
            })?;
        }
        // A task of its own, so that a caller who hangs up does not leave it half done.
        tokio::spawn(async move { keeper.erase().await }).await.map_err(try_again)?.map_err(try_again)?;
        self.store_status().await
    }
}

impl Keeper {
    async fn erase(&self) -> Result<(), BusError> {
        let _alone = self.api.store.changing.lock().await;
        let lacks_room = || self.api.store.would_pass(Mark::Reserve, (2 * PIECES * PIECE_BYTES) as u64);
        if lacks_room() {
            self.trim_to_the_present().await?;
        }
        if lacks_room() {
            let mib = (2 * PIECES * PIECE_BYTES) >> 20;
            return Err(BusError::Unavailable(format!(
                "the log is trimmed, but NATS may keep some of it in its files. To be rid of those takes {mib} MiB \
                 for a moment, so give NATS more disk"
            )));
        }
        // The filler is of no frame, so it goes with the old snapshots.
        let filler = SnapshotName { sequence: 0, taken_at: crate::clock::now() };
        for _ in 0..PIECES {
            self.note(OperatorChange::LogPadded { data: padding() }).await?;
            self.add_piece(filler, padding().into(), Mark::Full).await?;
        }
        let first = self.trim_to_the_present().await?;
        self.bus.mark_erased(first).await?;
        // So that the snapshot which stands for the log has another behind it.
        self.take(Mark::Reserve).await.map(drop)
    }

    /// Gives the log's first sequence.
    async fn trim_to_the_present(&self) -> Result<u64, BusError> {
        let base = self.take(Mark::Full).await?;
        if !self.trim_behind(base, REASON).await? {
            return Err(BusError::while_doing("trim the log")("its new snapshot is not sound"));
        }
        self.api.measure_store(false).await.map(|()| base.sequence)
    }
}
