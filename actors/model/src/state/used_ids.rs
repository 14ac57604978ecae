//! The ids of ended sandboxes whose records were dropped early, so that a repeated claim still runs nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::{ApiError, ErrorCode, SandboxKey, TenantId, Timestamp};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// A snapshot shares whole batches, so the fold copies only the last after one is taken.
const IDS_PER_BATCH: usize = 1 << 16;
/// A tenant that has this many gets no claim with an id.
const MAX_BATCHES: usize = 128;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct IdBatch {
    /// When each ended, by a hash of its id.
    ends: BTreeMap<u64, Timestamp>,
    last_end: Timestamp,
}

pub(crate) type TenantsIds = (TenantId, Arc<IdBatch>);

#[derive(Default)]
pub(crate) struct UsedIds(BTreeMap<TenantId, Vec<Arc<IdBatch>>>);

fn hash(key: &SandboxKey) -> u64 {
    Sha256::digest(key.id.as_str()).iter().take(8).fold(0, |hash, &byte| hash << 8 | u64::from(byte))
}

impl UsedIds {
    pub fn add(&mut self, key: &SandboxKey, ended_at: Timestamp) {
        let batches = self.0.entry(key.tenant.clone()).or_default();
        let mut last = batches.pop_if(|batch| batch.ends.len() < IDS_PER_BATCH).unwrap_or_default();
        let batch = Arc::make_mut(&mut last);
        batch.ends.insert(hash(key), ended_at);
        batch.last_end = batch.last_end.max(ended_at);
        batches.push(last);
    }

    /// An end before `since` has freed its id.
    pub fn check_is_free(&self, key: &SandboxKey, since: Timestamp) -> Result<(), ApiError> {
        let Some(batches) = self.0.get(&key.tenant) else { return Ok(()) };
        let hash = hash(key);
        if let Some(ended_at) =
            batches.iter().filter_map(|batch| batch.ends.get(&hash)).find(|&&at| at >= since)
        {
            let message = format!(
                "sandbox {key} ended at {ended_at}, and its record is no longer kept: use another id"
            );
            return Err(ApiError::new(ErrorCode::AlreadyExists, message));
        }
        if batches.len() >= MAX_BATCHES {
            let tenant = &key.tenant;
            return Err(ApiError::overloaded(format!(
                "tenant {tenant} has used too many ids within leases.keep_ended: slow down, or claim without an id"
            )));
        }
        Ok(())
    }

    pub fn drop_before(&mut self, time: Timestamp) {
        self.0.retain(|_, batches| {
            batches.retain(|batch| batch.last_end >= time);
            !batches.is_empty()
        });
    }

    pub fn forget_tenant(&mut self, tenant: &TenantId) {
        self.0.remove(tenant);
    }

    /// From then on [`Self::drop_before`] has something to do.
    pub fn earliest_batch_end(&self) -> Option<Timestamp> {
        self.0.values().flatten().map(|batch| batch.last_end).min()
    }

    pub fn all(&self) -> Vec<TenantsIds> {
        let of = |(tenant, batches): (&TenantId, &Vec<_>)| {
            batches.iter().map(|batch| (tenant.clone(), Arc::clone(batch))).collect::<Vec<_>>()
        };
        self.0.iter().flat_map(of).collect()
    }
}

impl FromIterator<TenantsIds> for UsedIds {
    fn from_iter<I: IntoIterator<Item = TenantsIds>>(batches: I) -> Self {
        let mut all = Self::default();
        batches.into_iter().for_each(|(tenant, batch)| all.0.entry(tenant).or_default().push(batch));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_tenant_that_has_used_too_many_is_refused_and_none_is_forgotten() {
        let key = SandboxKey { tenant: TenantId::default(), id: "new".parse().unwrap() };
        let ids: UsedIds = std::iter::repeat_n((key.tenant.clone(), Arc::default()), MAX_BATCHES).collect();
        assert_eq!(ids.check_is_free(&key, at(0)).unwrap_err().code, ErrorCode::Overloaded);
    }
}
