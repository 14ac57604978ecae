//! Which blobs there are.
//!
//! A deletion can reach NATS after its leader was deposed. So it breaks only the very seal that was read while that
//! server led, and whoever is about to rely on a blob writes its seal anew.

use std::collections::HashSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use sandfleet_blobs::Blob;
use sandfleet_bus::internal::Seal;
use sandfleet_events::{ApiError, Digest, Timestamp};

use crate::errors::try_again;
use crate::state::{Api, Catalog, Hold};

/// How long an admin's layer waits for the rest of its image.
const TEMPLATE_TIMEOUT: Duration = Duration::from_hours(1);
/// A change of a seal fails if another server changes it at that moment.
pub(super) const SEAL_ATTEMPTS: usize = 8;
const READS_AT_ONCE: usize = 16;

pub(super) fn template_deadline() -> Timestamp {
    crate::clock::now() + TEMPLATE_TIMEOUT
}

pub(super) fn contended(digest: Digest) -> ApiError {
    ApiError::unavailable(format!("blob {digest:.12} keeps being stored anew: try again"))
}

impl Api {
    pub async fn seal_of(&self, digest: Digest) -> Result<Option<Seal>, ApiError> {
        self.link()?.bulk.seal_of(digest).await.map_err(try_again)
    }

    pub async fn seals_of(&self, digests: Vec<Digest>) -> Result<Vec<Seal>, ApiError> {
        let reads = futures::stream::iter(digests).map(|digest| self.seal_of(digest)).buffered(READS_AT_ONCE);
        let seals: Vec<_> = reads.boxed().try_collect().await?;
        Ok(seals.into_iter().flatten().collect())
    }

    /// The seal of a held blob, with `change`. No earlier leader can delete the blob after this.
    pub(super) async fn renew_seal(
        &self,
        hold: &Hold,
        change: impl Fn(&mut Seal),
    ) -> Result<Option<Seal>, ApiError> {
        let bus = &self.link()?.bulk;
        let mut catalog = self.blobs.catalog.lock().await;
        for _ in 0..SEAL_ATTEMPTS {
            let state = bus.seal_state(hold.digest).await.map_err(try_again)?;
            let Some(mut seal) = state.seal.clone() else { return Ok(None) };
            change(&mut seal);
            if seal.bucket.is_none() {
                // What an earlier log has left in JetStream is this log's from its first use on.
                seal.log = self.view.log_id().or(seal.log);
            }
            if bus.write_seal(&state, &seal).await.map_err(try_again)? {
                catalog.seals.entry(hold.digest).and_modify(|known| known.clone_from(&seal));
                return Ok(Some(seal));
            }
        }
        Err(contended(hold.digest))
    }

    /// None if there is no seal, or its store has lost the blob.
    pub(super) async fn size_if_stored(&self, seal: Option<Seal>) -> Result<Option<u64>, ApiError> {
        let Some(seal) = seal else { return Ok(None) };
        Ok(self.blobs.stores()?.has(&seal).await?.then_some(seal.bytes))
    }

    /// The size of a held blob, if it is there.
    pub async fn blob_size(&self, hold: &Hold) -> Result<Option<u64>, ApiError> {
        self.size_if_stored(self.renew_seal(hold, |_| {}).await?).await
    }

    /// As [`Self::blob_size`], and keeps the blob for a template that is yet to be added, whoever leads by then.
    pub async fn keep_for_template(&self, digest: Digest) -> Result<Option<u64>, ApiError> {
        let hold = self.blobs.hold(digest).await;
        let deadline = template_deadline();
        self.size_if_stored(self.renew_seal(&hold, move |seal| seal.kept_until = Some(deadline)).await?).await
    }

    /// None if the blob is not stored. Damage has the code `internal`.
    pub async fn read_blob(&self, digest: Digest) -> Result<Option<Blob>, ApiError> {
        let Some(seal) = self.seal_of(digest).await? else { return Ok(None) };
        self.blobs.stores()?.read(&seal).await.map(Some)
    }

    /// In order.
    pub async fn sealed_after(&self, after: Option<Digest>) -> Result<Vec<Digest>, ApiError> {
        let mut digests = self.link()?.bulk.sealed_blobs().await.map_err(try_again)?;
        digests.retain(|&digest| Some(digest) > after);
        digests.sort_unstable();
        Ok(digests)
    }

    pub(super) fn is_current(&self, catalog: &Catalog) -> bool {
        catalog.term == Some(self.view.position().head.term)
    }

    /// Reads only the seals that are new to this term.
    pub(super) async fn refresh_catalog(&self, catalog: &mut Catalog) -> Result<(), ApiError> {
        let term = self.view.position().head.term;
        if !self.is_current(catalog) {
            *catalog = Catalog::default();
        }
        let listed: HashSet<_> =
            self.link()?.bulk.sealed_blobs().await.map_err(try_again)?.into_iter().collect();
        catalog.seals.retain(|digest, _| listed.contains(digest));
        let new = listed.into_iter().filter(|digest| !catalog.seals.contains_key(digest)).collect();
        let new = self.seals_of(new).await?;
        catalog.seals.extend(new.into_iter().map(|seal| (seal.upload.digest, seal)));
        catalog.term = Some(term);
        Ok(())
    }
}
