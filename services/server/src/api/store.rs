//! Room in NATS's store, as callers meet it.

use std::time::Duration;

use backon::Retryable;
use sandfleet_bus::internal::{BusError, EventLog, Fill, retry_policy};
use sandfleet_events::{ApiError, Fields, SandboxKey, StoreStatus, TenantId, ValidClaim};

use crate::errors::try_again;
use crate::state::Api;
use crate::store::{Mark, Room};

/// What a claim's events take beside its own text.
const CLAIM_BYTES: usize = 1 << 10;
const ROOM_RETRY_DELAY: Duration = Duration::from_millis(500);

impl Api {
    /// A repeat writes nothing, and needs no room.
    pub async fn admit_claim(&self, tenant: &TenantId, claim: &ValidClaim) -> Result<Option<Room>, ApiError> {
        let spec = &claim.spec;
        let env = claim.env.expose().iter().map(|(name, value)| 2 * name.len() + value.len());
        let labels =
            spec.labels.iter().chain(spec.selector.iter()).map(|(key, value)| key.len() + value.len());
        let bytes =
            CLAIM_BYTES + env.chain(labels).chain(spec.command.iter().map(String::len)).sum::<usize>();
        let is_repeat = || {
            let key = claim.id.clone().map(|id| SandboxKey { tenant: tenant.clone(), id });
            key.is_some_and(|key| self.view.sandbox(&key).is_ok_and(|sandbox| sandbox.holds_its_id()))
        };
        if self.store.would_pass(Mark::Reserve, bytes as u64) && is_repeat() {
            return Ok(None);
        }
        self.store.admit(bytes).await.map(Some)
    }

    /// A queued claim stays in its queue until there is room, since a logged refusal would take from the reserve.
    pub async fn until_room_for(&self, bytes: usize) -> Room {
        let admit = || self.store.admit(bytes + CLAIM_BYTES);
        admit.retry(retry_policy(ROOM_RETRY_DELAY, ROOM_RETRY_DELAY)).await.expect("the retries never end")
    }

    pub async fn measure_store(&self, may_probe: bool) -> Result<(), BusError> {
        let link = self.link().map_err(BusError::while_doing("measure NATS's store"))?;
        let mut probe = Ok(());
        if may_probe && link.system.is_none() {
            let term = self.view.position().head.term;
            probe = self.store.gauge.probe_if_due(&link.bus, term, self.store.is_past(Mark::Warning)).await;
        }
        let knows_limit = self.store.measure(&link.bus, link.system.as_ref()).await?;
        if knows_limit { Ok(()) } else { probe }
    }

    pub async fn store_status(&self) -> Result<StoreStatus, ApiError> {
        self.measure_store(self.is_leader()).await.map_err(try_again)?;
        let log = EventLog::open(&self.link()?.bus).await.map_err(try_again)?;
        let first =
            log.entry(*log.sequence_range().await.map_err(try_again)?.start()).await.map_err(try_again)?;
        let first = first.and_then(|entry| entry.frame.ok());
        let Fill { used, limit } = self.store.fill().ok_or_else(|| {
            try_again("without SANDFLEET_NATS_SYSTEM only the leader knows the limit, once NATS has told it")
        })?;
        let archived = self.store.archived.lock().clone();
        Ok(Fields::<StoreStatus> {
            used_bytes: used,
            limit_bytes: limit,
            log_bytes: self.store.log_bytes(),
            first_index: first.as_ref().map_or(1, |frame| frame.first_index),
            first_at: first.map(|frame| frame.at),
            keeps_all_history: self.store.keeps_all_history(),
            takes_claims: !self.store.is_past(Mark::Reserve),
            archived_index: (archived.sequence > 0).then_some(archived.head.index),
            archive_error: archived.error,
        }
        .into())
    }
}
