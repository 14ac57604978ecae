//! The tenants' manifests. They have a table of their own, so a sandbox that has none pays nothing for them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use sandfleet_events::{
    ManifestData, ManifestKey, ManifestKind, ManifestStatus, SandboxId, TenantId, Timestamp, Uid,
};
use serde::{Deserialize, Serialize};

use super::asset_table::{AssetTable, IsGone};

/// About what a record takes besides its content.
const RECORD_BYTES: usize = 1 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManifestRecord {
    pub key: ManifestKey,
    pub name: String,
    pub uid: Uid,
    pub created_at: Timestamp,
    pub create_index: u64,
    pub modify_index: u64,
    pub data: Arc<ManifestData>,
    pub status: Option<ManifestStatus>,
}

pub(crate) fn bytes_of(data: &ManifestData) -> usize {
    RECORD_BYTES + data.document.len() + data.secrets.as_ref().map_or(0, |secrets| secrets.bytes.len())
}

#[derive(Clone, Default)]
struct TenantManifests {
    by_id: BTreeMap<(ManifestKind, SandboxId), Arc<ManifestRecord>>,
    bytes: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Arc<ManifestRecord>>", into = "Vec<Arc<ManifestRecord>>")]
pub(crate) struct Manifests {
    by_tenant: BTreeMap<TenantId, Arc<TenantManifests>>,
    pub bytes: usize,
}

impl Manifests {
    pub fn find(
        &self,
        tenant: &TenantId,
        kind: ManifestKind,
        id: &SandboxId,
    ) -> Option<&Arc<ManifestRecord>> {
        self.by_tenant.get(tenant)?.by_id.get(&(kind, id.clone()))
    }

    pub fn get(&self, key: &ManifestKey) -> Option<&Arc<ManifestRecord>> {
        self.find(&key.tenant, key.kind, &key.id)
    }

    pub fn bytes_of_tenant(&self, tenant: &TenantId) -> usize {
        self.by_tenant.get(tenant).map_or(0, |own| own.bytes)
    }

    pub fn save(&mut self, record: Arc<ManifestRecord>) {
        let own = Arc::make_mut(self.by_tenant.entry(record.key.tenant.clone()).or_default());
        let added = bytes_of(&record.data);
        let replaced = own.by_id.insert((record.key.kind, record.key.id.clone()), record);
        let freed = replaced.map_or(0, |replaced| bytes_of(&replaced.data));
        own.bytes = own.bytes + added - freed;
        self.bytes = self.bytes + added - freed;
    }

    pub fn delete(&mut self, key: &ManifestKey) {
        let Some(own) = self.by_tenant.get_mut(&key.tenant).map(Arc::make_mut) else { return };
        let freed = own.by_id.remove(&(key.kind, key.id.clone())).map_or(0, |gone| bytes_of(&gone.data));
        own.bytes -= freed;
        self.bytes -= freed;
        if own.by_id.is_empty() {
            self.by_tenant.remove(&key.tenant);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<ManifestRecord>> {
        self.by_tenant.values().flat_map(|own| own.by_id.values())
    }

    /// Those of one kind, in the order of their tenants and ids. With no tenant, everyone's.
    pub fn after<'a>(
        &'a self,
        tenant: Option<&'a TenantId>,
        kind: ManifestKind,
        after: Option<&'a (TenantId, SandboxId)>,
    ) -> impl Iterator<Item = &'a Arc<ManifestRecord>> {
        let first = tenant.or(after.map(|(tenant, _)| tenant));
        let tenants =
            self.by_tenant.range((first.map_or(Bound::Unbounded, Bound::Included), Bound::Unbounded));
        let tenants = tenants.take_while(move |(name, _)| tenant.is_none_or(|tenant| tenant == *name));
        tenants.flat_map(move |(name, own)| {
            let start = match after.filter(|(tenant, _)| tenant == name) {
                Some((_, id)) => Bound::Excluded((kind, id.clone())),
                None => Bound::Included((kind, "0".parse::<SandboxId>().expect("it is the least id"))),
            };
            let rest = own.by_id.range((start, Bound::Unbounded)).map(|(_, record)| record);
            rest.take_while(move |record| record.key.kind == kind)
        })
    }
}

impl From<Vec<Arc<ManifestRecord>>> for Manifests {
    fn from(records: Vec<Arc<ManifestRecord>>) -> Self {
        let mut manifests = Self::default();
        records.into_iter().for_each(|record| manifests.save(record));
        manifests
    }
}

impl From<Manifests> for Vec<Arc<ManifestRecord>> {
    fn from(manifests: Manifests) -> Self {
        manifests.all().cloned().collect()
    }
}

impl AssetTable for Manifests {
    fn is_empty(&self) -> bool {
        self.by_tenant.is_empty()
    }

    /// They go with their tenant. A live sandbox or a warm pool's template blocks that by itself.
    fn blocks_deletion_of(&self, _: &TenantId) -> Option<String> {
        None
    }

    fn forget(&mut self, is_gone: IsGone<'_>) {
        let gone = self.all().filter(|record| is_gone(&record.key.tenant, record.created_at));
        for record in gone.cloned().collect::<Vec<_>>() {
            self.delete(&record.key);
        }
    }

    /// As with what they stand for: the log's own past brings back templates and warm pools, and no sandbox.
    fn merge(&mut self, present: &Self, is_own_past: bool) {
        let is_kept =
            |record: &&Arc<ManifestRecord>| !is_own_past || record.key.kind != ManifestKind::Sandbox;
        *self = self.all().filter(is_kept).chain(present.all()).cloned().collect::<Vec<_>>().into();
    }
}
