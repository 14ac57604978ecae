//! The leader's part in a restore, and what a server that outlives its log leaves for one.

use std::sync::Arc;

use sandfleet_actors::Restore;
use sandfleet_events::{ApiError, Encoding, Restored};
use sandfleet_model::{Caller, RestoreEvidence, Snapshot};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::spawn_blocking;

use crate::errors::try_again;
use crate::state::{Api, Interruption, MAX_TRANSFERS};

impl Api {
    /// Keep the permit for as long as the backup or the restore lasts.
    pub fn begin_transfer(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        Arc::clone(&self.transfers).try_acquire_owned().map_err(|_| {
            ApiError::overloaded(format!(
                "{MAX_TRANSFERS} backups or restores are under way: try again later"
            ))
        })
    }

    /// Leaves in NATS what a restore should know, since this server will be restarted first. False if that failed.
    pub async fn save_last_known_state(&self, replicas: Option<usize>) -> bool {
        let view = Arc::clone(&self.view);
        let server = self.server.clone();
        let storing = async {
            let state = spawn_blocking(move || {
                Encoding::MessagePack.encode(&view.snapshot().last_known_state(&server))
            });
            let state = state.await.map_err(try_again)?;
            self.link()?.bus.store_last_known_state(&self.server, state, replicas).await.map_err(try_again)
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

    async fn evidence_for(&self, backup: &Snapshot) -> Result<RestoreEvidence, ApiError> {
        let link = self.link()?;
        let entry = link.log.entry(backup.sequence().max(1)).await.map_err(try_again)?;
        let is_forked =
            entry.is_some_and(|entry| !entry.frame.is_ok_and(|frame| frame.hash == backup.head().hash));
        let stored = link.bus.last_known_states().await.map_err(try_again)?;
        let last_known = stored.iter().filter_map(|bytes| Encoding::MessagePack.decode(bytes).ok()).collect();
        Ok(RestoreEvidence { is_forked, last_known })
    }

    pub async fn check_may_restore(&self, caller: &Caller, is_forced: bool) -> Result<(), ApiError> {
        self.fleet(caller).await?;
        self.view.check_may_restore(is_forced)
    }

    /// Ends the term, and begins the next with the backup laid over the present state.
    pub async fn restore_state(
        &self,
        caller: &Caller,
        backup: Snapshot,
        is_forced: bool,
    ) -> Result<Restored, ApiError> {
        let (answer, answered) = oneshot::channel();
        let evidence = self.evidence_for(&backup).await?;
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
