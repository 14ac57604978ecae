//! The links to sandboxes' ports. A link goes with its sandbox or its token, and one that has expired goes when the next
//! is made.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use sandfleet_events::{Digest, Link, LinkId, SandboxUid, TenantId, Timestamp, TokenId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokio::sync::Notify;

use super::asset_table::{AssetTable, IsGone};

#[derive(Serialize, Deserialize)]
pub struct LinkRecord {
    pub link: Link,
    /// Of the secret in its host name.
    digest: Digest,
    #[serde(skip)]
    removal: Notify,
}

impl LinkRecord {
    /// Returns if the link is taken out of the table after this call.
    pub fn until_removed(&self) -> impl Future<Output = ()> + Send + '_ {
        self.removal.notified()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Links {
    by_digest: HashMap<Digest, Arc<LinkRecord>>,
    by_sandbox: BTreeMap<SandboxUid, BTreeMap<LinkId, Arc<LinkRecord>>>,
    by_expiry: BTreeSet<(Timestamp, Digest)>,
    counts: HashMap<TenantId, usize>,
}

impl Links {
    pub fn with_digest(&self, digest: &Digest) -> Option<&Arc<LinkRecord>> {
        self.by_digest.get(digest)
    }

    pub fn of(&self, sandbox: SandboxUid) -> Option<&BTreeMap<LinkId, Arc<LinkRecord>>> {
        self.by_sandbox.get(&sandbox)
    }

    pub fn get(&self, sandbox: SandboxUid, id: &LinkId) -> Option<&Arc<LinkRecord>> {
        self.of(sandbox)?.get(id)
    }

    fn expired(&self, now: Timestamp) -> impl Iterator<Item = &Arc<LinkRecord>> {
        let expired = self.by_expiry.iter().take_while(move |(expires_at, _)| *expires_at <= now);
        expired.filter_map(|(_, digest)| self.by_digest.get(digest))
    }

    /// Those that have not expired.
    pub fn count(&self, now: Timestamp) -> usize {
        self.by_digest.len() - self.expired(now).count()
    }

    pub fn count_of(&self, tenant: &TenantId, now: Timestamp) -> usize {
        let expired = self.expired(now).filter(|record| record.link.tenant == *tenant).count();
        self.counts.get(tenant).map_or(0, |count| count - expired)
    }

    pub fn create(&mut self, link: Link, digest: Digest, now: Timestamp) {
        self.remove_all(self.expired(now).cloned().collect());
        self.insert(Arc::new(LinkRecord { link, digest, removal: Notify::new() }));
    }

    pub fn revoke(&mut self, sandbox: SandboxUid, id: &LinkId) {
        self.remove_all(self.get(sandbox, id).cloned().into_iter().collect());
    }

    pub fn end_those_of(&mut self, sandbox: SandboxUid) {
        self.remove_all(self.of(sandbox).into_iter().flat_map(BTreeMap::values).cloned().collect());
    }

    pub fn made_by(&self, token: &TokenId) -> Vec<Arc<LinkRecord>> {
        self.by_digest.values().filter(|it| it.link.created_by.as_ref() == Some(token)).cloned().collect()
    }

    fn insert(&mut self, record: Arc<LinkRecord>) {
        let link = &record.link;
        if self.by_digest.contains_key(&record.digest) || self.get(link.uid.into(), &link.id).is_some() {
            return;
        }
        self.by_digest.insert(record.digest, Arc::clone(&record));
        self.by_sandbox.entry(link.uid.into()).or_default().insert(link.id.clone(), Arc::clone(&record));
        self.by_expiry.insert((link.expires_at, record.digest));
        *self.counts.entry(link.tenant.clone()).or_default() += 1;
    }

    pub fn remove_all(&mut self, records: Vec<Arc<LinkRecord>>) {
        for record in records {
            let link = &record.link;
            let sandbox = SandboxUid::from(link.uid);
            self.by_digest.remove(&record.digest);
            self.by_expiry.remove(&(link.expires_at, record.digest));
            match self.by_sandbox.get_mut(&sandbox) {
                Some(own) if own.len() > 1 => drop(own.remove(&link.id)),
                _ => drop(self.by_sandbox.remove(&sandbox)),
            }
            match self.counts.get_mut(&link.tenant) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.counts.remove(&link.tenant)),
            }
            record.removal.notify_waiters();
        }
    }
}

impl Serialize for Links {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.by_sandbox.values().flat_map(BTreeMap::values).collect::<Vec<_>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Links {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut links = Self::default();
        Vec::deserialize(deserializer)?.into_iter().for_each(|record| links.insert(record));
        Ok(links)
    }
}

impl AssetTable for Links {
    fn is_empty(&self) -> bool {
        self.by_digest.is_empty()
    }

    /// A tenant's sandboxes must go first, and their links go with them.
    fn blocks_deletion_of(&self, _: &TenantId) -> Option<String> {
        None
    }

    fn forget(&mut self, is_gone: IsGone<'_>) {
        let gone = self.by_digest.values().filter(|it| is_gone(&it.link.tenant, it.link.created_at));
        self.remove_all(gone.cloned().collect());
    }

    /// A restore brings back no link, since the backup cannot know which were revoked later.
    fn merge(&mut self, present: &Self, _: bool) {
        self.clone_from(present);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use sandfleet_events::{Encoding, Uid};
    use serde_json::json;

    use super::*;
    use crate::testing::at;

    fn add(links: &mut Links, id: &str, tenant: &str, sandbox: u64, [from, to]: [u64; 2]) -> Digest {
        let link = json!({"id": id, "tenant": tenant, "sandbox": "s", "uid": Uid(sandbox), "port": 80,
                          "created_at": at(from), "expires_at": at(to)});
        let digest = Digest::of(&[id.as_bytes()]);
        links.create(serde_json::from_value(link).unwrap(), digest, at(from));
        digest
    }

    #[test]
    fn a_link_counts_until_it_expires_and_leaves_nothing_when_it_goes() {
        let mut links = Links::default();
        let acme = "acme".parse().unwrap();
        let short = add(&mut links, "short", "acme", 1, [0, 5]);
        let long = add(&mut links, "long", "acme", 1, [0, 50]);
        add(&mut links, "other", "other", 2, [0, 50]);
        assert_eq!([4, 5].map(|now| links.count_of(&acme, at(now))), [2, 1]);

        let stored = Encoding::MessagePack.encode(&BTreeMap::from([("links", links)]));
        let mut tables: BTreeMap<String, Links> = Encoding::MessagePack.decode(&stored).unwrap();
        let mut links = tables.remove("links").unwrap();
        assert!(links.with_digest(&short).is_some());
        add(&mut links, "next", "acme", 3, [5, 50]);
        assert!(links.with_digest(&short).is_none());
        assert_eq!(links.count(at(5)), 3);

        let record = Arc::clone(links.with_digest(&long).unwrap());
        let removed = record.until_removed();
        links.end_those_of(SandboxUid::new(1));
        assert!(removed.now_or_never().is_some());
        links.revoke(SandboxUid::new(3), &"next".parse().unwrap());
        links.forget(&|tenant, _| tenant.as_str() == "other");
        assert!(links.is_empty() && links.by_sandbox.is_empty());
        assert!(links.by_expiry.is_empty() && links.counts.is_empty());
    }

    #[test]
    fn a_restore_keeps_the_present_links_and_none_of_the_backups() {
        let [mut backup, mut present] = [Links::default(), Links::default()];
        let revoked = add(&mut backup, "revoked", "acme", 1, [0, 50]);
        let later = add(&mut present, "later", "acme", 1, [1, 50]);
        backup.merge(&present, false);
        assert_eq!([revoked, later].map(|digest| backup.with_digest(&digest).is_some()), [false, true]);
    }
}
