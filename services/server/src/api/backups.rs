//! Saving the whole state, and restoring it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use sandfleet_actors::Restore;
use sandfleet_events::{ApiError, Encoding, ErrorCode, Restored};
use sandfleet_model::{Caller, Decoder, RestoreEvidence, Snapshot};
use sha2::{Digest as _, Sha256};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Api, Freshness, Interruption, MAX_TRANSFERS, try_again};

/// A restore holds the state in memory until the whole file has been checked.
const MAX_BACKUP_BYTES: u64 = 4 << 30;
/// A transfer that stands still this long is given up.
const STALL: Duration = Duration::from_secs(30);

pub(crate) struct Backup {
    pub length: u64,
    pub sha256: [u8; 32],
    pub pieces: mpsc::Receiver<Vec<u8>>,
}

impl Api {
    fn begin_transfer(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        Arc::clone(&self.transfers).try_acquire_owned().map_err(|_| {
            ApiError::overloaded(format!(
                "{MAX_TRANSFERS} backups or restores are under way: try again later"
            ))
        })
    }

    /// It is encoded twice, so that its digest can go first and yet it is never whole in memory.
    pub async fn back_up(self: &Arc<Self>, freshness: Freshness) -> Result<Backup, ApiError> {
        let pass = self.begin_transfer()?;
        self.read(freshness).await?;
        let (api, (sender, pieces), (measure, measured)) =
            (Arc::clone(self), mpsc::channel(2), oneshot::channel());
        let runtime = tokio::runtime::Handle::current();
        spawn_blocking(move || {
            let (_pass, image) = (pass, api.image_of(&api.view));
            let add = |(length, sum): (u64, Sha256), piece: Vec<u8>| {
                (length + piece.len() as u64, sum.chain_update(piece))
            };
            let _ = measure.send(image.pieces().fold((0, Sha256::new()), add));
            image.pieces().try_for_each(|piece| runtime.block_on(sender.send_timeout(piece, STALL)))
        });
        let (length, sum) = measured.await.map_err(try_again)?;
        Ok(Backup { length, sha256: sum.finalize().into(), pieces })
    }

    /// Leaves in NATS what a restore should know, since this server will be restarted first. False if that failed.
    pub async fn testify(&self, replicas: Option<usize>) -> bool {
        let (view, server) = (Arc::clone(&self.view), self.server.clone());
        let storing = async {
            let testimony = spawn_blocking(move || {
                Encoding::MessagePack.encode(&view.snapshot().last_known_state(&server))
            });
            let testimony = testimony.await.map_err(try_again)?;
            self.link()?.bus.store_testimony(&self.server, testimony, replicas).await.map_err(try_again)
        };
        let stored = storing.await;
        match &stored {
            Ok(()) => {
                tracing::info!("left in NATS which tokens are good and which claims wait, for a restore")
            }
            Err(error) => tracing::debug!("cannot leave in NATS what a restore should know: {error}"),
        }
        stored.is_ok()
    }

    async fn witnesses_to(&self, backup: &Snapshot) -> Result<RestoreEvidence, ApiError> {
        let link = self.link()?;
        let entry = link.log.entry(backup.sequence().max(1)).await.map_err(try_again)?;
        let is_forked =
            entry.is_some_and(|entry| !entry.frame.is_ok_and(|frame| frame.hash == backup.head().hash));
        let stored = link.bus.testimonies().await.map_err(try_again)?;
        let testimonies =
            stored.iter().filter_map(|bytes| Encoding::MessagePack.decode(bytes).ok()).collect();
        Ok(RestoreEvidence { is_forked, last_known: testimonies })
    }

    /// Nothing changes unless the whole file is sound.
    pub async fn restore<E: std::fmt::Display>(
        &self,
        caller: &Caller,
        mut body: impl Stream<Item = Result<Bytes, E>> + Unpin,
        sha256: Option<Vec<u8>>,
        is_forced: bool,
    ) -> Result<Restored, ApiError> {
        let _pass = self.begin_transfer()?;
        let unusable = |why: &dyn std::fmt::Display| {
            ApiError::invalid(format!("the backup cannot be used, and nothing has changed: {why}"))
        };
        let (mut decoder, mut sum, mut length) = (Decoder::default(), Sha256::new(), 0);
        while let Some(bytes) =
            timeout(STALL, body.next()).await.map_err(|_| unusable(&"it stopped arriving"))?
        {
            let bytes = bytes.map_err(|error| unusable(&error))?;
            length += bytes.len() as u64;
            if length > MAX_BACKUP_BYTES {
                return Err(ApiError::new(ErrorCode::TooLarge, "the backup is over 4 GiB: check the file"));
            }
            sum.update(&bytes);
            decoder.push(&bytes);
            tokio::task::yield_now().await;
        }
        let backup = spawn_blocking(|| decoder.finish())
            .await
            .map_err(try_again)?
            .map_err(|error| unusable(&error))?;
        if sha256.is_some_and(|promised| promised != sum.finalize()[..]) {
            return Err(unusable(&"it is not the file that the Digest header stands for"));
        }
        self.fleet(caller).await?;
        self.view.check_may_restore(is_forced)?;
        let (answer, answered) = oneshot::channel();
        let evidence = self.witnesses_to(&backup).await?;
        let restore = Restore { backup, evidence, is_forced, asked_by: caller.token.clone(), answer };
        self.interrupt(Interruption::Restore(Box::new(restore)))?;
        let restored = answered.await.map_err(|_| {
            ApiError::no_leader("the server stepped down during the restore, which took effect wholly or not at all: try again")
        })?;
        // The caller's next request should find the actors running.
        let _ = self.fleet(caller).await;
        restored
    }
}
