//! The leader deletes the parts that the log will never name again.
//!
//! It sweeps each store a slice at a time, so a round costs the same however many checkpoints there are. A chunk that
//! arrives after its part was deleted is found by the next sweep. In a bucket it deletes only in its own log's folder.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use sandfleet_blobs::{Listing, PartStore, StoreKind};
use sandfleet_bus::internal::{PartsOwner, retry_policy};
use sandfleet_events::{ApiError, ErrorCode, PartId};
use sandfleet_model::{Caller, JOBS_REVISION};
use tokio::time::{Instant, sleep};

use super::holds::RENEW_INTERVAL;
use crate::errors::try_again;
use crate::state::{Api, Pinned, ServerRole};
use crate::templates::{RESTORE_TIMEOUT, round_interval};

/// NATS's store is small, and a list of it costs no money.
const MAX_JETSTREAM_INTERVAL: Duration = Duration::from_secs(10);
/// In one event.
const MAX_COLLECTED: usize = 1000;
const DELETIONS_AT_ONCE: usize = 8;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);

/// What the collector keeps about one store, for one term.
struct Sweep<'a> {
    api: &'a Api,
    store: PartStore,
    /// Where the next round's listing begins.
    next: Option<String>,
    /// The named or pinned parts that this sweep has found so far, and that the last whole one found.
    named_so_far: usize,
    named: usize,
    owner: Option<PartsOwner>,
    /// Parts in JetStream that wait for the restore of a lost log.
    of_earlier_log: HashSet<PartId>,
}

/// A round ends with its term, since a restore may name what it has found unused.
pub(super) async fn collect_while_leading(api: Arc<Api>) {
    let mut role = api.role();
    while role.wait_for(|role| matches!(role, ServerRole::Leader(..))).await.is_ok() {
        tokio::select! {
            biased;
            _ = role.changed() => {}
            () = lead(&api) => {}
        }
        let mut memory = api.blobs.memory();
        memory.part_warnings.clear();
        memory.reservations.clear();
    }
}

async fn lead(api: &Api) {
    // By then a standby has said whether it holds the parts.
    sleep(3 * RENEW_INTERVAL).await;
    while api.view.revision() < JOBS_REVISION {
        sleep(RENEW_INTERVAL).await;
    }
    let (Ok(stores), Ok(config)) = (api.own_stores(), api.blobs.config()) else { return };
    let interval = round_interval(config.limits.keep_unused);
    let mut sweeps = Vec::new();
    for store in stores {
        sweeps.push(Sweep::new(api, store).run(interval).boxed());
    }
    let adopting = (|| adopt(api))
        .retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY))
        .notify(|error: &ApiError, _| {
            tracing::warn!("cannot copy the checkpoints of an earlier log: {error}")
        })
        .boxed();
    let _ = tokio::join!(join_all(sweeps), adopting);
}

/// Copies the named parts that only an earlier log's folder has. That log may live on elsewhere, and collect them.
async fn adopt(api: &Api) -> Result<(), ApiError> {
    if api.view.named_part_count() == 0 {
        return Ok(());
    }
    let own = api.store_for_parts()?;
    for earlier in api.earlier_stores().await? {
        let mut from = None;
        loop {
            let Listing { mut parts, next } = earlier.list(from).await?;
            parts.retain(|&part| api.view.names_part(part));
            for part in parts {
                if own.chunks(part).await?.len() >= earlier.chunks(part).await?.len() {
                    continue;
                }
                match api.copy_part(part, &earlier, &own).await {
                    Err(error) if matches!(error.code, ErrorCode::Internal | ErrorCode::NotFound) => {
                        tracing::warn!("cannot copy a part of an earlier log: {error}");
                    }
                    outcome => outcome?,
                }
            }
            from = next;
            if from.is_none() {
                break;
            }
        }
    }
    Ok(())
}

impl<'a> Sweep<'a> {
    fn new(api: &'a Api, store: PartStore) -> Self {
        Self {
            api,
            store,
            next: None,
            named_so_far: 0,
            named: 0,
            owner: None,
            of_earlier_log: HashSet::new(),
        }
    }

    /// Never returns.
    async fn run(mut self, interval: Duration) {
        let kind = self.store.kind();
        let interval = if kind == StoreKind::S3 { interval } else { interval.min(MAX_JETSTREAM_INTERVAL) };
        let mut has_failed = false;
        loop {
            let error = self.round().await.err();
            // One failed round is no news, since any election of NATS causes one.
            let had_failed = std::mem::replace(&mut has_failed, error.is_some());
            let failure = error.filter(|_| had_failed);
            let failure = failure.map(|error| format!("some unused checkpoints are not collected: {error}"));
            let warning = failure.or_else(|| self.misplaced());
            let last = self.api.blobs.memory().part_warnings.insert(kind.to_string(), warning.clone());
            if let Some(warning) = warning.filter(|_| has_failed && last.flatten().is_none()) {
                tracing::warn!("{warning}");
            }
            sleep(interval).await;
        }
    }

    fn misplaced(&self) -> Option<String> {
        let wanted = self.api.store_for_parts().ok()?.kind();
        (self.named > 0 && wanted != self.store.kind()).then(|| {
            format!(
                "{} parts of checkpoints are still in {}: run `sandfleet operator blobs copy --to {wanted}`",
                self.named,
                self.store.name()
            )
        })
    }

    async fn round(&mut self) -> Result<(), ApiError> {
        let api = self.api;
        // A token that S3 refuses is not tried for ever.
        let from = self.next.take();
        if from.is_none() {
            self.named_so_far = 0;
        }
        let Listing { parts, next } = self.store.list(from).await?;
        let earlier_before = self.earlier_before(!parts.is_empty()).await?;
        let (named, mut unnamed): (Vec<_>, Vec<_>) =
            parts.into_iter().partition(|&part| api.view.names_part(part));
        self.named_so_far += named.len();
        if !unnamed.is_empty() {
            let pins = api.pins().await?;
            self.named_so_far += unnamed.extract_if(.., |part| pins.has(Pinned::Part(*part))).count();
        }
        if next.is_none() {
            self.named = self.named_so_far;
        }
        self.next = next;

        let mut candidates = Vec::new();
        for part in unnamed {
            if !self.is_of_earlier_log(part, earlier_before).await? {
                candidates.push(part);
            }
        }
        for batch in candidates.chunks(MAX_COLLECTED) {
            if self.is_held_elsewhere() || api.blobs.parts.try_write().is_err() {
                return Ok(());
            }
            // A backup holds the parts until it has pinned them, so the pins are read after the holds.
            let pins = api.pins().await?;
            let batch: Vec<_> = batch.iter().copied().filter(|&part| !pins.has(Pinned::Part(part))).collect();
            if batch.is_empty() {
                continue;
            }
            let collected = api.fleet(&Caller::default()).await?.collect_parts(batch).await?;
            for parts in collected.chunks(DELETIONS_AT_ONCE) {
                let alone = api.blobs.parts.try_write().ok().filter(|_| !self.is_held_elsewhere());
                let Some(_alone) = alone else { return Ok(()) };
                let deletions: Vec<_> = parts.iter().map(|&part| self.store.delete(part)).collect();
                try_join_all(deletions).await?;
            }
        }
        Ok(())
    }

    fn is_held_elsewhere(&self) -> bool {
        self.api.blobs.memory().parts_held_until.is_some_and(|until| Instant::now() < until)
    }

    /// While what a lost log has left in JetStream still waits, the sequence before which it was stored.
    async fn earlier_before(&mut self, has_parts: bool) -> Result<Option<u64>, ApiError> {
        let (PartStore::JetStream(bus), Some(log)) = (&self.store, self.api.view.log_id()) else {
            return Ok(None);
        };
        let now = crate::clock::now();
        if self.owner.is_none() {
            self.owner = Some(match bus.parts_owner().await.map_err(try_again)? {
                Some(owner) if owner.log == log => owner,
                None if !has_parts => return Ok(None),
                earlier => {
                    let first_sequence = bus.blob_stream_state().await.map_err(try_again)?.last_sequence + 1;
                    let kept_until = if earlier.is_some() { now + RESTORE_TIMEOUT } else { now };
                    let owner = PartsOwner { log, first_sequence, kept_until };
                    bus.set_parts_owner(&owner).await.map_err(try_again)?;
                    owner
                }
            });
        }
        Ok(self.owner.as_ref().filter(|owner| owner.kept_until > now).map(|owner| owner.first_sequence))
    }

    async fn is_of_earlier_log(&mut self, part: PartId, before: Option<u64>) -> Result<bool, ApiError> {
        let (PartStore::JetStream(bus), Some(before)) = (&self.store, before) else { return Ok(false) };
        if !self.of_earlier_log.contains(&part)
            && bus.part_begun_at(part).await.map_err(try_again)?.is_some_and(|sequence| sequence < before)
        {
            self.of_earlier_log.insert(part);
        }
        Ok(self.of_earlier_log.contains(&part))
    }
}
