//! How a pool's Pods are named and marked, and so which Pods are its own.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use sandfleet_events::{Digest, GroupId, PoolId, RegionId, WorkerId};

const REGION: &str = "sandfleet/region";
const POOL: &str = "sandfleet/pool";
const GROUP: &str = "sandfleet/group";
const MACHINE: &str = "sandfleet/machine";
/// Of a host name, and of a label's value.
const MAX_NAME_BYTES: usize = 63;
const DIGEST_DIGITS: usize = 16;

/// The id itself if Kubernetes allows it. Ids that differ only in case, or past the limit, still get different names.
pub(super) fn name_of(id: &str) -> String {
    let plain = id.to_ascii_lowercase().replace('_', "-");
    if plain == id && id.len() <= MAX_NAME_BYTES && !id.ends_with('-') {
        return plain;
    }
    let digest = Digest::of(&[id.as_bytes()]).to_string();
    format!("{plain:.start$}-{digest:.DIGEST_DIGITS$}", start = MAX_NAME_BYTES - DIGEST_DIGITS - 1)
}

pub(super) struct Owner {
    pub region: RegionId,
    pub pool: PoolId,
}

impl Owner {
    pub fn labels(&self) -> BTreeMap<String, String> {
        let labels = [(REGION, self.region.as_str()), (POOL, self.pool.as_str())];
        labels.into_iter().map(|(key, id)| (key.to_owned(), name_of(id))).collect()
    }

    pub fn selector(&self) -> String {
        self.labels().iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
    }

    /// A dot is in neither part, so no two pools share one.
    pub fn secret_name(&self) -> String {
        format!("sandfleet-join.{}.{}", name_of(self.region.as_str()), name_of(self.pool.as_str()))
    }

    /// Annotations hold the ids as they are, which labels cannot.
    pub fn mark(&self, pod: &mut ObjectMeta, id: &WorkerId, group: &GroupId) {
        pod.name = Some(name_of(id.as_str()));
        let labels = pod.labels.get_or_insert_default();
        labels.extend(self.labels());
        labels.insert(GROUP.to_owned(), name_of(group.as_str()));
        let ids = [(MACHINE.to_owned(), id.to_string()), (GROUP.to_owned(), group.to_string())];
        pod.annotations.get_or_insert_default().extend(ids);
    }

    /// None for a foreign Pod, and for a copy of an own one under another name.
    pub fn machine_of(&self, pod: &ObjectMeta) -> Option<(WorkerId, GroupId)> {
        let labels = pod.labels.as_ref()?;
        let annotations = pod.annotations.as_ref()?;
        let id: WorkerId = annotations.get(MACHINE)?.parse().ok()?;
        let group = annotations.get(GROUP)?.parse().ok()?;
        let is_of_the_pool = self.labels().iter().all(|(key, value)| labels.get(key) == Some(value));
        (is_of_the_pool && pod.name == Some(name_of(id.as_str()))).then_some((id, group))
    }
}
