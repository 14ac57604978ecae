//! Reads of the manifests, what events do to them, and the stream of their changes.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Manifest, ManifestContent, ManifestData, ManifestKey, ManifestKind, ManifestStatus, Page,
    Reason, SandboxChange, SandboxEvent, SandboxId, SandboxState, TenantId, Timestamp, Uid,
};

use super::View;
use crate::keys::ring::Keys;
use crate::records::sandbox::SandboxRecord;
use crate::state::arrivals::Scan;
use crate::state::asset_table::AssetTable;
use crate::state::ended::text_bytes;
use crate::state::locks::{read, write};
use crate::state::manifest_updates::{ListedManifest, ManifestFollower, ManifestUpdate, RemovedManifest};
use crate::state::manifests::{ManifestRecord, bytes_of};

const MAX_PAGE_BYTES: usize = 4 << 20;
/// The sandboxes of pulls and builds are sandfleet's own business.
const HIDDEN_LABELS: [&str; 2] = ["sandfleet/pull", "sandfleet/build"];

/// What an encrypted value of this manifest opens for.
pub(crate) fn owner_of_manifest(key: &ManifestKey) -> String {
    format!("manifest {} {} {}", key.tenant, key.kind, key.id)
}

impl ListedManifest {
    pub fn tenant(&self) -> &TenantId {
        match self {
            Self::Stored(record) => &record.key.tenant,
            Self::Bare { sandbox, .. } => &sandbox.key.tenant,
        }
    }

    pub fn uid(&self) -> Uid {
        match self {
            Self::Stored(record) => record.uid,
            Self::Bare { sandbox, .. } => sandbox.uid.plain(),
        }
    }

    pub fn modify_index(&self) -> u64 {
        match self {
            Self::Stored(record) => record.modify_index,
            Self::Bare { modify_index, .. } => *modify_index,
        }
    }

    /// Whether it is a sandbox that goes its way as its manifest says, and needs nobody's attention.
    pub fn is_settled(&self) -> bool {
        let Self::Stored(record) = self else { return true };
        let is_under_way =
            |status: &ManifestStatus| status.state.is_live() && status.state != SandboxState::Paused;
        !record.data.is_due && record.status.as_ref().is_some_and(is_under_way)
    }

    /// With no `keys`, its secrets are left out.
    pub fn show(&self, keys: Option<&Keys>) -> Manifest {
        match self {
            Self::Stored(record) => {
                let ManifestRecord { key, name, uid, created_at, create_index, modify_index, data, status } =
                    (**record).clone();
                let secrets = data.secrets.as_ref().zip(keys);
                let secrets = secrets
                    .and_then(|(secrets, keys)| keys.decrypt_secret(&owner_of_manifest(&key), secrets));
                let is_redacted = data.secrets.is_some() && secrets.is_none();
                let content =
                    ManifestContent::Document { document: data.document.clone(), secrets, is_redacted };
                Manifest { key, name, uid, created_at, create_index, modify_index, content, status }
            }
            Self::Bare { sandbox, modify_index } => Manifest {
                key: ManifestKey::of_sandbox(sandbox.key.clone()),
                name: sandbox.key.id.to_string(),
                uid: sandbox.uid.plain(),
                created_at: sandbox.created_at,
                create_index: *modify_index,
                modify_index: *modify_index,
                content: ManifestContent::Spec(sandbox.show().spec),
                status: Some(status_of(sandbox, None, sandbox.created_at)),
            },
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Stored(record) => bytes_of(&record.data),
            Self::Bare { sandbox, .. } => text_bytes(&sandbox.spec),
        }
    }
}

fn status_of(sandbox: &SandboxRecord, before: Option<&ManifestStatus>, at: Timestamp) -> ManifestStatus {
    let (uid, status) = (sandbox.uid.plain(), sandbox.show().status);
    let unchanged = before.filter(|before| (before.uid, before.state) == (uid, status.state));
    ManifestStatus {
        uid,
        state: status.state,
        since: unchanged.map_or(at, |before| before.since),
        // A later order to save it is not confirmed at once, and thaws nothing.
        is_frozen: status.state == SandboxState::Paused
            && (status.confirmed || unchanged.is_some_and(|before| before.is_frozen)),
        worker: status.worker,
        deadline: status.deadline,
        reason: status.reason,
        exit_code: status.exit_code,
        message: status.message,
    }
}

/// For a sandbox whose record is gone.
fn ended(before: &ManifestStatus, reason: Reason, at: Timestamp) -> ManifestStatus {
    ManifestStatus {
        state: reason.state(),
        since: at,
        is_frozen: false,
        reason: Some(reason),
        ..before.clone()
    }
}

fn is_shown(sandbox: &SandboxRecord) -> bool {
    sandbox.ending().is_none() && HIDDEN_LABELS.iter().all(|label| sandbox.spec.labels.get(label).is_none())
}

/// A key in a page token. Sandboxes with no manifest come first, so one that gets its own meanwhile is not missed.
enum Place {
    Bare(u64),
    Stored((TenantId, SandboxId)),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bare(arrival) => write!(f, "{arrival}"),
            Self::Stored((tenant, id)) => write!(f, "{tenant}~{id}"),
        }
    }
}

impl FromStr for Place {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        Ok(match text.split_once('~') {
            Some((tenant, id)) => Self::Stored((tenant.parse().map_err(drop)?, id.parse().map_err(drop)?)),
            None => Self::Bare(text.parse().map_err(drop)?),
        })
    }
}

impl View {
    pub(crate) fn stored_manifest(&self, key: &ManifestKey) -> Option<Arc<ManifestRecord>> {
        self.controls().assets.manifests.get(key).cloned()
    }

    pub(crate) fn manifest_of(&self, tenant: &TenantId, id: &SandboxId) -> Option<Arc<ManifestRecord>> {
        self.controls().assets.manifests.find(tenant, ManifestKind::Sandbox, id).cloned()
    }

    pub fn manifest(&self, key: &ManifestKey) -> Option<ListedManifest> {
        let bare = || self.live_sandbox_of(key).filter(|sandbox| is_shown(sandbox)).map(|it| self.bare(it));
        self.stored_manifest(key).map(ListedManifest::Stored).or_else(bare)
    }

    pub(crate) fn live_sandbox_of(&self, key: &ManifestKey) -> Option<Arc<SandboxRecord>> {
        let sandbox = (key.kind == ManifestKind::Sandbox).then(|| self.sandboxes.get(&key.sandbox()))?;
        sandbox.filter(|sandbox| sandbox.ending().is_none())
    }

    /// A sandbox's record has no index of its last event. This one is no later, and rises with each event.
    fn bare(&self, sandbox: Arc<SandboxRecord>) -> ListedManifest {
        let claimed = sandbox.arrival.saturating_sub(read(&self.region).arrival_offset).max(1);
        let modify_index = claimed.saturating_add(sandbox.version - 1).min(self.position().head.index);
        ListedManifest::Bare { sandbox, modify_index }
    }

    /// With `has_bare`, it may look at every sandbox, so call it where blocking is allowed.
    pub fn list_manifests(
        &self,
        tenant: Option<&TenantId>,
        kind: ManifestKind,
        has_bare: bool,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<ListedManifest>, ApiError> {
        let paging = self.paging::<Place>(page_size, page_token)?;
        let (beyond, after) = match &paging.after {
            None => (None, None),
            Some(Place::Bare(arrival)) => (Some(*arrival), None),
            Some(Place::Stored(key)) => (None, Some(key)),
        };
        let scan = Scan { beyond, tenant: tenant.cloned(), ..Scan::default() };
        let bare = (has_bare && kind == ManifestKind::Sandbox && after.is_none()).then_some(scan);
        let bare = bare.into_iter().flat_map(|scan| self.sandboxes.scan(scan));
        let bare = bare.filter(|it| is_shown(it) && self.manifest_of(&it.key.tenant, &it.key.id).is_none());
        let stored = std::iter::once(()).flat_map(|()| {
            // One more than fits shows whether there is another page.
            let most = super::paging::page_size(page_size) + 1;
            let controls = self.controls();
            let records: Vec<_> =
                controls.assets.manifests.after(tenant, kind, after).take(most).cloned().collect();
            records
        });
        let found = bare.map(|sandbox| (Place::Bare(sandbox.arrival), self.bare(sandbox))).chain(stored.map(
            |record| {
                (
                    Place::Stored((record.key.tenant.clone(), record.key.id.clone())),
                    ListedManifest::Stored(record),
                )
            },
        ));
        let mut bytes = 0;
        Ok(paging.fill_until(found, |listed| {
            bytes += listed.bytes();
            bytes >= MAX_PAGE_BYTES
        }))
    }

    /// Only with `has_bare` is it sure to hear of sandboxes that have no manifest, and of each frame's end.
    /// It waits for the fold, so call it where blocking is allowed.
    pub fn follow_manifests(&self, has_bare: bool) -> ManifestFollower {
        let _between_frames = self.between_frames();
        self.manifest_followers.follow(self.position().head.index, has_bare)
    }

    fn put_manifest(&self, record: ManifestRecord) {
        let record = Arc::new(record);
        Arc::make_mut(&mut write(&self.controls).assets.manifests).save(Arc::clone(&record));
        self.manifest_followers.send(|| ManifestUpdate::Saved(ListedManifest::Stored(record)));
    }

    fn tell_of_removal(&self, key: ManifestKey, name: String, index: u64) {
        self.manifest_followers
            .send(|| ManifestUpdate::Removed(Arc::new(RemovedManifest { key, name, index })));
    }

    /// A new manifest takes on the live sandbox that has its id.
    pub(super) fn save_manifest(
        &self,
        (index, at): (u64, Timestamp),
        key: ManifestKey,
        name: &str,
        uid: Uid,
        data: &Arc<ManifestData>,
    ) {
        let data = Arc::clone(data);
        self.put_manifest(match self.stored_manifest(&key) {
            Some(before) => ManifestRecord { modify_index: index, data, ..(*before).clone() },
            None => {
                let sandbox = self.live_sandbox_of(&key);
                let created_at = sandbox.as_ref().map_or(at, |sandbox| sandbox.created_at);
                let status = sandbox.map(|sandbox| status_of(&sandbox, None, created_at));
                let name = name.to_owned();
                ManifestRecord {
                    key,
                    name,
                    uid,
                    created_at,
                    create_index: index,
                    modify_index: index,
                    data,
                    status,
                }
            }
        });
    }

    pub(super) fn delete_manifest(&self, index: u64, key: ManifestKey, name: &str) {
        Arc::make_mut(&mut write(&self.controls).assets.manifests).delete(&key);
        self.tell_of_removal(key, name.to_owned(), index);
    }

    /// Call it before the tenant's manifests are forgotten.
    pub(super) fn note_deletion_of_manifests(&self, tenant: &TenantId) {
        if self.controls().assets.manifests.bytes_of_tenant(tenant) > 0 {
            self.manifest_followers.note_loss();
        }
    }

    /// Call it once the sandbox's record has the event.
    pub(super) fn apply_to_manifests(&self, index: u64, at: Timestamp, event: &SandboxEvent) {
        let Some(record) = self.manifest_of(&event.tenant, &event.sandbox) else {
            return self.tell_of_bare(index, event);
        };
        let before = record.status.as_ref();
        let is_own = matches!(event.change, SandboxChange::Claimed { .. })
            || before.is_some_and(|before| before.uid == event.uid.plain());
        let status = match self.sandboxes.with_uid(event.uid) {
            Some(sandbox) => Some(status_of(&sandbox, before, at)),
            None => {
                before.zip(event.change.ending()).map(|(before, ending)| ended(before, ending.reason, at))
            }
        };
        if is_own && status.is_some() && status.as_ref() != before {
            self.put_manifest(ManifestRecord { modify_index: index, status, ..(*record).clone() });
        }
    }

    fn tell_of_bare(&self, index: u64, event: &SandboxEvent) {
        if !self.manifest_followers.follow_all() {
            return;
        }
        if event.change.ending().is_some() {
            self.tell_of_removal(ManifestKey::of_sandbox(event.key()), event.sandbox.to_string(), index);
        } else if let Some(sandbox) = self.sandboxes.with_uid(event.uid).filter(|sandbox| is_shown(sandbox)) {
            self.manifest_followers
                .send(|| ManifestUpdate::Saved(ListedManifest::Bare { sandbox, modify_index: index }));
        }
    }

    /// A restore changes sandboxes with no event, and brings indexes of another log.
    pub(super) fn renew_manifests(&self, index: u64, at: Timestamp) {
        let manifests = Arc::clone(&self.controls().assets.manifests);
        if manifests.is_empty() {
            return;
        }
        let renew = |record: &Arc<ManifestRecord>| {
            let before = record.status.as_ref();
            let own = before.and_then(|before| self.sandboxes.with_uid(before.uid.into()));
            let own = own.filter(|own| own.key == record.key.sandbox());
            let status = match self.live_sandbox_of(&record.key).or(own) {
                Some(sandbox) => Some(status_of(&sandbox, before, at)),
                None => before.map(|before| match before.state.is_live() {
                    true => ended(before, Reason::Vanished, at),
                    false => before.clone(),
                }),
            };
            Arc::new(ManifestRecord {
                create_index: index,
                modify_index: index,
                status,
                ..(**record).clone()
            })
        };
        let renewed: Vec<_> = manifests.all().map(renew).collect();
        write(&self.controls).assets.manifests = Arc::new(renewed.into());
    }
}
