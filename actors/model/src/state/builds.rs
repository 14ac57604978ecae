//! Each tenant's builds, and its cache.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{
    ApiError, Build, BuildFailure, BuildId, BuildJob, BuildState, BuildTotals, CacheOrigin, Cached, Digest,
    Template, TenantId, Timestamp,
};
use serde::{Deserialize, Serialize};

use super::asset_table::{AssetTable, IsGone};

/// For a build that has ended, and for what the cache has not been asked for.
const KEEP_UNUSED: Duration = Duration::from_hours(7 * 24);
/// How long a build waits for its plan, and so how long an upload is sure to be kept.
pub const PLAN_TIMEOUT: Duration = Duration::from_hours(1);
const KEPT_BUILDS: usize = 100;
const KEPT_LOG_BYTES: u64 = 64 << 20;
const KEPT_ENTRIES: usize = 1000;

/// What is asked of the Region about builds and tags. Each is safe to repeat.
pub enum BuildCommand {
    Create { build: Arc<Build>, job: Option<BuildJob> },
    Start { tenant: TenantId, build: BuildId, job: BuildJob },
    Resume { tenant: TenantId, build: BuildId },
    Cancel { tenant: TenantId, build: BuildId },
    Cache { tenant: TenantId, key: Digest, entry: Cached },
    End { tenant: TenantId, build: BuildId, end: BuildEnd },
    Prune { tenant: TenantId, surplus: Surplus },
    SaveTags(Vec<Template>),
}

pub struct BuildEnd {
    /// The templates are saved together with the end, or neither happens.
    pub outcome: Result<Vec<Template>, BuildFailure>,
    pub totals: BuildTotals,
    /// The keys in the cache that the build has used.
    pub used: Vec<Digest>,
}

/// What a tenant is to keep no longer.
#[derive(Debug, Default, PartialEq)]
pub struct Surplus {
    pub builds: Vec<BuildId>,
    pub keys: Vec<Digest>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Builds {
    pub tenants: BTreeMap<TenantId, Arc<TenantBuilds>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TenantBuilds {
    pub records: BTreeMap<BuildId, BuildRecord>,
    pub cache: BTreeMap<Digest, CacheRecord>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BuildRecord {
    pub build: Arc<Build>,
    /// Set while it is `building`.
    pub job: Option<Arc<BuildJob>>,
    /// How often it was broken off, and taken up again.
    pub resumes: u32,
    pub is_cancelled: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CacheRecord {
    pub entry: Cached,
    made_at: Timestamp,
    used_at: Timestamp,
}

/// The key of an upload in the cache. No hash that a tenant picks gives the key of a step.
pub fn upload_key(hash: Digest) -> Digest {
    Digest::of(&[b"upload", &<[u8; 32]>::from(hash)])
}

impl TenantBuilds {
    pub fn active(&self) -> impl Iterator<Item = &BuildRecord> {
        self.records.values().filter(|record| !record.build.state.has_ended())
    }

    /// The keys of the uploads that builds under way copy from.
    pub(crate) fn needed_uploads(&self) -> BTreeSet<Digest> {
        let jobs = self.records.values().filter_map(|record| record.job.as_ref());
        jobs.flat_map(|job| job.plan.files()).map(upload_key).collect()
    }

    /// What is too old, or too much. The cache is to take at most `most_bytes`.
    pub fn surplus(&self, now: Timestamp, most_bytes: u64) -> Surplus {
        let mut ended: Vec<_> = self
            .records
            .values()
            .filter_map(|record| Some((record.build.ended_at?, &record.build)))
            .collect();
        ended.sort_by_key(|&(ended_at, _)| Reverse(ended_at));
        let mut surplus = Surplus::default();
        let mut log_bytes = 0;
        for (place, (ended_at, build)) in ended.into_iter().enumerate() {
            log_bytes = build.totals.log_bytes.saturating_add(log_bytes);
            if place >= KEPT_BUILDS || log_bytes > KEPT_LOG_BYTES || now.since(ended_at) > KEEP_UNUSED {
                surplus.builds.push(build.id);
            }
        }

        // Of one build's steps the later go first, since their images keep the layers of the earlier.
        let mut cache: Vec<_> = self.cache.iter().collect();
        cache.sort_by_key(|(_, record)| (Reverse(record.used_at), record.made_at));
        let needed = self.needed_uploads();
        let mut bytes = 0;
        for (place, (key, record)) in cache.into_iter().enumerate() {
            bytes = record.entry.bytes.saturating_add(bytes);
            let awaits_plan = matches!(record.entry.origin, CacheOrigin::Upload { .. })
                && record.used_at == record.made_at
                && now.since(record.made_at) < PLAN_TIMEOUT;
            let is_over =
                place >= KEPT_ENTRIES || bytes > most_bytes || now.since(record.used_at) > KEEP_UNUSED;
            if is_over && !awaits_plan && !needed.contains(key) {
                surplus.keys.push(*key);
            }
        }
        surplus
    }
}

impl Builds {
    pub fn get(&self, tenant: &TenantId, id: BuildId) -> Result<&BuildRecord, ApiError> {
        self.tenants.get(tenant).and_then(|own| own.records.get(&id)).ok_or_else(|| {
            ApiError::not_found(format!(
                "tenant {tenant} has no build {id}: list the builds to see their ids"
            ))
        })
    }

    pub fn cached(&self, tenant: &TenantId, key: Digest) -> Option<Cached> {
        Some(self.tenants.get(tenant)?.cache.get(&key)?.entry)
    }

    pub fn active(&self) -> impl Iterator<Item = &BuildRecord> {
        self.tenants.values().flat_map(|own| own.active())
    }

    /// The manifests that the caches name, each with its tenant.
    pub(crate) fn images(&self) -> impl Iterator<Item = (Digest, &TenantId)> {
        self.tenants
            .iter()
            .flat_map(|(tenant, own)| own.cache.values().map(move |record| (record.entry.image, tenant)))
    }

    fn own(&mut self, tenant: &TenantId) -> &mut TenantBuilds {
        Arc::make_mut(self.tenants.entry(tenant.clone()).or_default())
    }

    fn change(&mut self, tenant: &TenantId, id: BuildId, change: impl FnOnce(&mut BuildRecord)) {
        if let Some(record) =
            self.tenants.get_mut(tenant).and_then(|own| Arc::make_mut(own).records.get_mut(&id))
        {
            change(record);
        }
    }

    pub(crate) fn create(&mut self, build: &Arc<Build>) {
        let record = BuildRecord { build: Arc::clone(build), job: None, resumes: 0, is_cancelled: false };
        self.own(&build.tenant).records.insert(build.id, record);
    }

    pub(crate) fn start(&mut self, tenant: &TenantId, id: BuildId, job: &Arc<BuildJob>, at: Timestamp) {
        self.change(tenant, id, |record| {
            record.job = Some(Arc::clone(job));
            let build = Arc::make_mut(&mut record.build);
            build.state = BuildState::Building;
            build.started_at = Some(at);
        });
    }

    pub(crate) fn resume(&mut self, tenant: &TenantId, id: BuildId) {
        self.change(tenant, id, |record| record.resumes = record.resumes.saturating_add(1));
    }

    pub(crate) fn cancel(&mut self, tenant: &TenantId, id: BuildId) {
        self.change(tenant, id, |record| record.is_cancelled = true);
    }

    pub(crate) fn end(
        &mut self,
        tenant: &TenantId,
        id: BuildId,
        failure: Option<&BuildFailure>,
        totals: BuildTotals,
        at: Timestamp,
    ) {
        self.change(tenant, id, |record| {
            record.job = None;
            let build = Arc::make_mut(&mut record.build);
            build.state = if failure.is_some() { BuildState::Failed } else { BuildState::Ready };
            build.ended_at = Some(at);
            build.failure = failure.cloned();
            build.totals = totals;
        });
    }

    pub(crate) fn cache(&mut self, tenant: &TenantId, key: Digest, entry: Cached, at: Timestamp) {
        self.own(tenant).cache.insert(key, CacheRecord { entry, made_at: at, used_at: at });
    }

    pub(crate) fn note_used(&mut self, tenant: &TenantId, keys: &[Digest], at: Timestamp) {
        let Some(own) = self.tenants.get_mut(tenant).map(Arc::make_mut) else { return };
        for key in keys {
            own.cache.entry(*key).and_modify(|record| record.used_at = at);
        }
    }

    pub(crate) fn prune(&mut self, tenant: &TenantId, builds: &[BuildId], keys: &[Digest]) {
        let own = self.own(tenant);
        for id in builds {
            own.records.remove(id);
        }
        for key in keys {
            own.cache.remove(key);
        }
        self.drop_empty();
    }

    fn drop_empty(&mut self) {
        self.tenants.retain(|_, own| !own.records.is_empty() || !own.cache.is_empty());
    }
}

impl AssetTable for Builds {
    fn is_empty(&self) -> bool {
        self.tenants.is_empty()
    }

    fn blocks_deletion_of(&self, tenant: &TenantId) -> Option<String> {
        let running = self.tenants.get(tenant)?.records.values().find(|record| record.job.is_some())?;
        Some(format!("build {} under way: cancel it, or wait until it ends", running.build.id))
    }

    fn forget(&mut self, is_gone: IsGone<'_>) {
        for (tenant, own) in self.tenants.iter_mut().filter(|(tenant, _)| is_gone(tenant, Timestamp::MIN)) {
            let own = Arc::make_mut(own);
            own.records.retain(|_, record| !is_gone(tenant, record.build.created_at));
            own.cache.retain(|_, record| !is_gone(tenant, record.made_at));
        }
        self.drop_empty();
    }

    /// A backup holds no blob of a cache, and a build that it has under way may have ended since.
    fn merge(&mut self, present: &Self, is_own_past: bool) {
        let backup = std::mem::replace(self, present.clone());
        let records = backup.tenants.values().flat_map(|own| own.records.values());
        for record in records.filter(|record| !is_own_past && record.build.state.has_ended()) {
            self.own(&record.build.tenant).records.entry(record.build.id).or_insert_with(|| record.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u8) -> Digest {
        Digest::of(&[&[number]])
    }

    fn at(minutes: u64) -> Timestamp {
        Timestamp::from_millis(minutes * 60_000)
    }

    fn with_entries(origin: CacheOrigin, count: u8) -> (Builds, TenantId) {
        let (mut builds, tenant) = (Builds::default(), TenantId::default());
        for number in 0..count {
            let entry = Cached { image: key(number), bytes: 10, origin };
            builds.cache(&tenant, key(number), entry, at(number.into()));
        }
        (builds, tenant)
    }

    #[test]
    fn a_full_cache_loses_the_least_recently_used_and_of_one_build_the_later_steps() {
        let (mut builds, tenant) = with_entries(CacheOrigin::Step { build: BuildId::new(1) }, 4);
        builds.note_used(&tenant, &[key(0), key(1), key(2)], at(9));
        let surplus = |now, most_bytes| builds.tenants[&tenant].surplus(now, most_bytes).keys;
        assert_eq!(surplus(at(10), 40), []);
        assert_eq!(surplus(at(10), 25), [key(2), key(3)]);
        assert_eq!(surplus(at(5) + KEEP_UNUSED, 40), [key(3)]);
    }

    #[test]
    fn an_upload_waits_an_hour_for_its_build_however_full_the_cache() {
        let (builds, tenant) = with_entries(CacheOrigin::Upload { content: key(0) }, 1);
        let surplus = |now| builds.tenants[&tenant].surplus(now, 0).keys;
        assert_eq!([surplus(at(59)), surplus(at(61))], [vec![], vec![key(0)]]);
    }

    #[test]
    fn a_restore_takes_no_cache_from_its_backup() {
        let (mut backup, _) = with_entries(CacheOrigin::Step { build: BuildId::new(1) }, 3);
        backup.merge(&with_entries(CacheOrigin::Step { build: BuildId::new(2) }, 1).0, false);
        assert_eq!(backup.images().map(|(image, _)| image).collect::<Vec<_>>(), [key(0)]);
    }
}
