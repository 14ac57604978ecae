//! The blobs as an operator lists and copies them: first the parts that the log names or a backup pins, and then the
//! sealed blobs.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_blobs::{BlobEntry, BlobKind, PartStore, StoreKind};
use sandfleet_events::{ApiError, Checkpoint, Digest, Page, PartId, TenantId};
use sandfleet_model::{View, foreign_page_token};

use crate::state::{Api, Freshness, NamedPart, NamedParts, Pinned, Pins};

/// It takes a look at every sandbox to find the parts, so the later pages of a list share one look.
const CATALOG_TTL: Duration = Duration::from_mins(1);
const LOOKS_AT_ONCE: usize = 16;

fn named_parts(view: &View, pins: &Pins) -> NamedParts {
    let state = view.snapshot();
    let mut parts = BTreeMap::new();
    let mut add = |checkpoint: Option<&Arc<Checkpoint>>, tenant: Option<&TenantId>| {
        // The simulated driver stores nothing.
        for part in checkpoint.iter().flat_map(|checkpoint| &checkpoint.parts).filter(|part| part.bytes > 0) {
            parts.entry(part.id).or_insert_with(|| NamedPart { bytes: part.bytes, tenant: tenant.cloned() });
        }
    };
    for sandbox in state.live_sandboxes() {
        add(sandbox.last_checkpoint(), Some(&sandbox.key.tenant));
    }
    for template in state.templates() {
        add(template.checkpoint.as_ref(), template.tenant.as_ref());
    }
    for pin in pins.in_force() {
        if let Pinned::Part(id) = pin.what {
            parts.entry(id).or_insert(NamedPart { bytes: pin.bytes.unwrap_or(0), tenant: None });
        }
    }
    parts
}

fn entry(id: PartId, part: &NamedPart, store: &PartStore) -> BlobEntry {
    BlobEntry {
        digest: BlobEntry::digest_of(id),
        kind: BlobKind::Checkpoint,
        bytes: part.bytes,
        store: store.kind(),
        bucket: (store.kind() == StoreKind::S3).then(|| store.name().to_owned()),
        tenant: part.tenant.clone(),
    }
}

/// A part that is in both stores shows as being in the one that it is to leave.
async fn locate(stores: &[PartStore], id: PartId, part: NamedPart) -> Result<BlobEntry, ApiError> {
    let store = match stores {
        [_, other] if !other.chunks(id).await?.is_empty() => other,
        _ => &stores[0],
    };
    Ok(entry(id, &part, store))
}

impl Api {
    /// The last look is used again if it `will_do`.
    async fn part_catalog(&self, will_do: impl Fn(&NamedParts) -> bool) -> Result<Arc<NamedParts>, ApiError> {
        let last = self.blobs.memory().named_parts.upgrade();
        if let Some(last) = last.filter(|last| will_do(last)) {
            return Ok(last);
        }
        let pins = self.pins().await?;
        let parts = Arc::new(self.scan(Freshness::Fresh, move |view| named_parts(view, &pins)).await?);
        let mut memory = self.blobs.memory();
        memory.named_parts = Arc::downgrade(&parts);
        let kept = Arc::clone(&parts);
        let keeping = tokio::spawn(async move {
            tokio::time::sleep(CATALOG_TTL).await;
            drop(kept);
        });
        if let Some(last) = memory.keeping_named_parts.replace(keeping.abort_handle()) {
            last.abort();
        }
        Ok(parts)
    }

    /// In the order of their digests.
    pub async fn list_blobs(&self, size: usize, token: Option<&str>) -> Result<Page<BlobEntry>, ApiError> {
        let after = token.filter(|token| !token.is_empty());
        let after =
            after.map(|token| token.parse::<Digest>().map_err(|_| foreign_page_token(token))).transpose()?;
        let index = self.read(Freshness::Fresh).await?.position().head.index;
        let mut entries = match after.map(BlobEntry::part_of) {
            None => self.list_parts(Bound::Unbounded, size + 1).await?,
            Some(Some(part)) => self.list_parts(Bound::Excluded(part), size + 1).await?,
            Some(None) => Vec::new(),
        };
        let mut next = None;
        if entries.len() > size {
            entries.truncate(size);
            next = entries.last().map(|entry| entry.digest);
        } else {
            let mut digests = self.sealed_after(after).await?;
            if digests.len() > size - entries.len() {
                digests.truncate(size - entries.len());
                next = digests.last().copied().or(entries.last().map(|entry| entry.digest));
            }
            entries.extend(self.seals_of(digests).await?.into_iter().map(BlobEntry::from));
        }
        Ok(Page::new(entries, next.map(|digest| digest.to_string()), index))
    }

    async fn list_parts(&self, from: Bound<PartId>, most: usize) -> Result<Vec<BlobEntry>, ApiError> {
        let catalog = self.part_catalog(|_| from != Bound::Unbounded).await?;
        let page: Vec<_> = catalog.range((from, Bound::Unbounded)).take(most).map(|(&id, _)| id).collect();
        let stores = self.own_stores()?;
        let entries = stream::iter(page).map(|id| locate(&stores, id, catalog[&id].clone()));
        entries.buffered(LOOKS_AT_ONCE).boxed().try_collect().await
    }

    /// Does nothing to a blob that is in that store already.
    pub async fn copy_blob(&self, digest: Digest, to: StoreKind) -> Result<BlobEntry, ApiError> {
        let Some(id) = BlobEntry::part_of(digest) else { return self.copy_sealed(digest, to).await };
        self.bucket_of(to)?;
        let missing = || ApiError::not_found(format!("no checkpoint has part {id}"));
        if !self.read(Freshness::Fresh).await?.names_part(id) && !self.pins().await?.has(Pinned::Part(id)) {
            return Err(missing());
        }
        let part = self
            .part_catalog(|parts| parts.contains_key(&id))
            .await?
            .get(&id)
            .cloned()
            .ok_or_else(missing)?;
        let (wanted, others): (Vec<_>, Vec<_>) =
            self.own_stores()?.into_iter().partition(|store| store.kind() == to);
        let wanted = wanted.first().expect("the server has that store, or has refused");
        for other in others {
            if other.chunks(id).await?.is_empty() {
                continue;
            }
            if to == StoreKind::JetStream {
                self.check_room_in_nats(part.bytes).await?;
            }
            // Two copies in opposite directions would each delete what the other has found there.
            if self.store_for_parts()?.kind() != to {
                let fix = if to == StoreKind::S3 { "remove" } else { "set" };
                return Err(ApiError::conflict(format!(
                    "checkpoints move only to the store that takes new ones: {fix} blobs.drain on every server"
                )));
            }
            self.copy_part(id, &other, wanted).await?;
            other.delete(id).await?;
        }
        Ok(entry(id, &part, wanted))
    }
}
