//! Saving and deleting manifests.

use std::time::{Duration, Instant};

use sandfleet_events::{
    ApiError, ErrorCode, ManifestKey, ManifestKind, ManifestStatus, ManifestWrite, SandboxState, Uid, Wait,
};
use sandfleet_model::{Caller, Control, ListedManifest, ManifestAction, ManifestRequest, ManifestSave};

use crate::metrics::ACTIVITY;
use crate::state::Api;

/// A claim is bound or queued in the commit that records it, or in the next, unless it waits for others to leave.
const PLACEMENT_TIMEOUT: Duration = Duration::from_secs(1);
/// About what a claim's events take beside its manifest.
const CLAIM_BYTES: usize = 1 << 10;

impl Api {
    /// Gives the manifest as it is then. A dry run gives none.
    pub async fn save_manifest(
        &self,
        caller: &Caller,
        key: ManifestKey,
        write: ManifestWrite,
    ) -> Result<Option<ListedManifest>, ApiError> {
        let (began, is_dry_run) = (Instant::now(), write.is_dry_run);
        let claims = write.claim.is_some() && !is_dry_run;
        let committed = self.commit_manifest(caller, key.clone(), write).await;
        if claims {
            ACTIVITY.note_claim(Wait::None, committed.as_ref().err(), began.elapsed());
        }
        committed?;
        if is_dry_run {
            return Ok(None);
        }
        if claims {
            let _ = tokio::time::timeout(PLACEMENT_TIMEOUT, self.until_placed_or_queued(&key)).await;
        }
        let gone =
            || ApiError::conflict(format!("{} {} was deleted as soon as it was saved", key.kind, key.id));
        self.view.manifest(&key).ok_or_else(gone).map(Some)
    }

    async fn commit_manifest(
        &self,
        caller: &Caller,
        key: ManifestKey,
        write: ManifestWrite,
    ) -> Result<(), ApiError> {
        write.check()?;
        let bytes = write.bytes();
        let ManifestWrite { name, document, secrets, is_due, cas, claim, warm, is_dry_run } = write;
        if claim.is_some() && key.kind != ManifestKind::Sandbox
            || warm.is_some() && key.kind != ManifestKind::WarmPool
        {
            return Err(ApiError::invalid("only a sandbox has a claim, and only a warm pool is kept warm"));
        }
        // A name that is taken must not cost a pull.
        if cas == 0 && claim.is_some() && self.view.manifest(&key).is_some() {
            return Err(ApiError::new(ErrorCode::AlreadyExists, format!("sandbox {} exists", key.id)));
        }
        // In a cluster every claim comes with the adapter's token, and must still heed `reject_claims`.
        let caller = &Caller { is_admin: caller.is_admin && claim.is_none(), ..caller.clone() };
        let mut _pulled = None;
        let claim = match claim {
            Some(wanted) => {
                let needs = wanted.needs;
                let (claim, pulled) =
                    self.claim_for_manifest(caller, &key.tenant, *wanted, is_dry_run).await?;
                _pulled = pulled;
                Some((Box::new(claim), needs))
            }
            None => None,
        };
        let warm = match warm {
            Some(warm) => {
                let source = self.template_for(&key.tenant, &warm.image, warm.needs)?;
                Some(warm.settings_over(source.map(|source| source.settings.clone()).unwrap_or_default()))
            }
            None => None,
        };
        let claimed =
            claim.as_ref().map_or(0, |(claim, _)| CLAIM_BYTES + sandfleet_model::text_bytes(&claim.spec));
        let _room = self.store.admit(bytes + claimed).await?;
        let save = ManifestSave { name, document, secrets, is_due, cas, claim, warm, is_dry_run };
        self.change_manifest(caller, key, ManifestAction::Save(Box::new(save))).await.map(drop)
    }

    /// Says whether a sandbox was claimed or released.
    async fn change_manifest(
        &self,
        caller: &Caller,
        key: ManifestKey,
        action: ManifestAction,
    ) -> Result<bool, ApiError> {
        let (fleet, request) = (self.fleet(caller).await?, Box::new(ManifestRequest { key, action }));
        match request.key.kind {
            ManifestKind::Sandbox => Ok(fleet.change_manifest(request).await?.version > 0),
            ManifestKind::Template | ManifestKind::WarmPool => {
                fleet.control(Control::Manifest(request)).await.map(|()| false)
            }
        }
    }

    async fn until_placed_or_queued(&self, key: &ManifestKey) {
        let is_undecided =
            |status: &ManifestStatus| status.state == SandboxState::Pending && status.message.is_none();
        loop {
            let sequence = self.view.position().sequence;
            match self.view.manifest(key) {
                Some(ListedManifest::Stored(record)) if record.status.as_ref().is_some_and(is_undecided) => {
                    self.view.reach(sequence + 1).await
                }
                _ => return,
            }
        }
    }

    /// Releases its sandbox first.
    pub async fn delete_manifest(&self, caller: &Caller, key: ManifestKey, uid: Uid) -> Result<(), ApiError> {
        if !self.change_manifest(caller, key.clone(), ManifestAction::Delete { uid }).await? {
            return Ok(());
        }
        match self.change_manifest(caller, key, ManifestAction::Delete { uid }).await {
            // The sandbox had no manifest, or somebody who saw its release was quicker.
            Err(error) if error.code == ErrorCode::NotFound => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
