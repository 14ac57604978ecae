//! Which ended sandboxes the view keeps whole, keeps without their text, or drops early.
//!
//! A repeated claim gets its sandbox only while the record is there, so each tenant has bounds of its own.
//! Changing a bound changes what a log replays to.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use sandfleet_events::{Digest, Encoding, SandboxSpec, TenantId, Timestamp};

use crate::records::sandbox::SandboxRecord;

const TENANT_BOUND: Amount = Amount { records: 200_000, bytes: 16 << 20 };
/// Past it, the tenant that has most gives way.
const REGION_BOUND: Amount = Amount { records: 1_000_000, bytes: 256 << 20 };
/// The tenant that has most is looked for once for this much.
const REGION_STEP: Amount = Amount { records: 256, bytes: 256 << 10 };
/// In a log of revision 1, the oldest is dropped past it, whoever's it is.
const SHARED_BOUND: Amount = Amount { records: 200_000, bytes: 256 << 20 };
/// So little text is always kept, and is not counted.
const SHORT_TEXT_BYTES: usize = 256;

/// When a sandbox ended, its arrival, and the bytes of its text.
pub(crate) type EndedEntry = (Timestamp, u64, usize);

/// About the memory that the parts of a spec take whose size the user chooses.
pub fn text_bytes(spec: &SandboxSpec) -> usize {
    const PER_STRING: usize = 32;
    let pairs = spec.labels.iter().chain(spec.selector.iter()).flat_map(|(key, value)| [key, value]);
    let strings = spec.command.iter().chain(spec.env.expose().keys()).map(String::as_str).chain(pairs);
    let strings = strings.chain(spec.volumes.iter().flat_map(|mount| [mount.name.as_str(), &mount.path]));
    let process = spec.process.iter().flat_map(|process| process.workdir.iter().chain(&process.user));
    let strings = strings.chain(process.map(String::as_str));
    let ranges = spec.egress.as_ref().map_or(0, |egress| egress.allow.len() + egress.deny.len());
    let hosts = spec.egress.iter().flat_map(|egress| egress.allow_hosts.iter().chain(&egress.deny_hosts));
    let strings = strings.chain(hosts.map(|host| host.as_str()));
    strings.map(|text| text.len() + PER_STRING).sum::<usize>()
        + ranges * PER_STRING
        + spec.egress.as_ref().map_or(0, |egress| egress.header_bytes())
}

/// The spec with a digest in place of its text, which is still enough to tell a repeat from another claim.
pub(crate) fn abridged(spec: &SandboxSpec) -> SandboxSpec {
    let mut short = spec.clone();
    // A repeat of the claim does not have its template's command.
    if spec.pin.as_ref().is_some_and(|pin| pin.has_command) {
        short.command.clear();
    }
    let text = (
        std::mem::take(&mut short.command),
        std::mem::take(&mut short.labels),
        std::mem::take(&mut short.selector),
        std::mem::take(&mut short.env),
        short.egress.take(),
    );
    short.command =
        vec![format!("<no longer kept: {}>", Digest::of(&[&Encoding::MessagePack.encode(&text)]))];
    if !short.volumes.is_empty() {
        let mounts = std::mem::take(&mut short.volumes).into_iter().map(sandfleet_events::VolumeMount::from);
        let digest = Digest::of(&[&Encoding::MessagePack.encode(&mounts.collect::<Vec<_>>())]);
        short.command.push(format!("<volumes: {digest}>"));
    }
    short
}

/// What the view must do to the record with this arrival.
pub(crate) enum Eviction {
    Drop(u64),
    /// Before its time, so its id stays taken.
    DropEarly(u64),
    Abridge(u64),
}

#[derive(Clone, Copy, Default)]
struct Amount {
    records: usize,
    bytes: usize,
}

pub(crate) enum Ended {
    /// Revision 1.
    RegionWide(RegionWide),
    ByTenant(ByTenant),
}

#[derive(Default)]
pub(crate) struct RegionWide {
    oldest_first: VecDeque<EndedEntry>,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct ByTenant {
    tenants: BTreeMap<TenantId, OfTenant>,
    total: Amount,
}

/// When a sandbox ended, and its arrival.
type Age = (Timestamp, u64);

#[derive(Default)]
struct OfTenant {
    all: BTreeSet<Age>,
    /// The sandboxes whose text counts, each with its bytes.
    long: BTreeMap<Age, usize>,
    bytes: usize,
}

fn age_of(record: &SandboxRecord) -> Option<Age> {
    Some((record.ending()?.ended_at, record.arrival))
}

impl Default for Ended {
    fn default() -> Self {
        Self::RegionWide(RegionWide::default())
    }
}

impl Ended {
    pub fn shared(entries: Vec<EndedEntry>) -> Self {
        let bytes = entries.iter().map(|&(_, _, bytes)| bytes).sum();
        Self::RegionWide(RegionWide { oldest_first: entries.into(), bytes })
    }

    /// The outcome does not depend on the order of `records`.
    pub fn by_tenant<'a>(
        records: impl Iterator<Item = &'a SandboxRecord>,
        evictions: &mut Vec<Eviction>,
    ) -> Self {
        let mut ended = ByTenant::default();
        records.for_each(|record| ended.insert(record));
        for own in ended.tenants.values_mut() {
            own.shrink_to(TENANT_BOUND, &mut ended.total, evictions);
        }
        ended.keep_region_bound(evictions);
        Self::ByTenant(ended)
    }

    pub fn add(&mut self, record: &SandboxRecord, evictions: &mut Vec<Eviction>) {
        match self {
            Self::RegionWide(ended) => {
                let Some((ended_at, arrival)) = age_of(record) else { return };
                let bytes = text_bytes(&record.spec);
                ended.oldest_first.push_back((ended_at, arrival, bytes));
                ended.bytes += bytes;
                ended.drop_before(Timestamp::default(), evictions);
            }
            Self::ByTenant(ended) => {
                ended.insert(record);
                if let Some(own) = ended.tenants.get_mut(&record.key.tenant) {
                    own.shrink_to(TENANT_BOUND, &mut ended.total, evictions);
                }
                ended.keep_region_bound(evictions);
            }
        }
    }

    /// The record has gone in another way, as when a new claim takes over its id.
    pub fn forget(&mut self, record: &SandboxRecord) {
        if let Self::ByTenant(ended) = self
            && let Some((own, age)) = ended.tenants.get_mut(&record.key.tenant).zip(age_of(record))
        {
            own.remove(age, &mut ended.total);
        }
    }

    pub fn drop_before(&mut self, time: Timestamp, evictions: &mut Vec<Eviction>) {
        match self {
            Self::RegionWide(ended) => ended.drop_before(time, evictions),
            Self::ByTenant(ended) => ended.tenants.retain(|_, own| {
                while let Some(&(ended_at, arrival)) =
                    own.all.first().filter(|&&(ended_at, _)| ended_at < time)
                {
                    own.remove((ended_at, arrival), &mut ended.total);
                    evictions.push(Eviction::Drop(arrival));
                }
                !own.all.is_empty()
            }),
        }
    }

    pub fn earliest_end(&self) -> Option<Timestamp> {
        match self {
            Self::RegionWide(ended) => ended.oldest_first.front().map(|&(ended_at, ..)| ended_at),
            Self::ByTenant(ended) => ended.tenants.values().filter_map(|own| Some(own.all.first()?.0)).min(),
        }
    }

    /// What a snapshot needs besides the records.
    pub fn entries(&self) -> Vec<EndedEntry> {
        match self {
            Self::RegionWide(ended) => ended.oldest_first.iter().copied().collect(),
            Self::ByTenant(_) => Vec::new(),
        }
    }
}

impl RegionWide {
    fn drop_before(&mut self, time: Timestamp, evictions: &mut Vec<Eviction>) {
        while let Some(&(ended_at, arrival, bytes)) = self.oldest_first.front()
            && (ended_at < time
                || self.oldest_first.len() > SHARED_BOUND.records
                || self.bytes > SHARED_BOUND.bytes)
        {
            self.oldest_first.pop_front();
            self.bytes -= bytes;
            evictions.push(Eviction::Drop(arrival));
        }
    }
}

impl ByTenant {
    fn insert(&mut self, record: &SandboxRecord) {
        let Some(age) = age_of(record) else { return };
        let own = self.tenants.entry(record.key.tenant.clone()).or_default();
        if !own.all.insert(age) {
            return;
        }
        self.total.records += 1;
        let bytes = text_bytes(&record.spec);
        if bytes > SHORT_TEXT_BYTES {
            own.long.insert(age, bytes);
            own.bytes += bytes;
            self.total.bytes += bytes;
        }
    }

    fn keep_region_bound(&mut self, evictions: &mut Vec<Eviction>) {
        while self.total.records > REGION_BOUND.records
            && let Some(own) = self.tenants.values_mut().max_by_key(|own| own.all.len())
        {
            let records = own.all.len().saturating_sub(REGION_STEP.records);
            own.shrink_to(Amount { records, ..TENANT_BOUND }, &mut self.total, evictions);
        }
        while self.total.bytes > REGION_BOUND.bytes
            && let Some(own) = self.tenants.values_mut().max_by_key(|own| own.bytes)
        {
            let bytes = own.bytes.saturating_sub(REGION_STEP.bytes);
            own.shrink_to(Amount { bytes, ..TENANT_BOUND }, &mut self.total, evictions);
        }
    }
}

impl OfTenant {
    fn shrink_to(&mut self, bound: Amount, total: &mut Amount, evictions: &mut Vec<Eviction>) {
        while self.all.len() > bound.records
            && let Some(&(ended_at, arrival)) = self.all.first()
        {
            self.remove((ended_at, arrival), total);
            evictions.push(Eviction::DropEarly(arrival));
        }
        while self.bytes > bound.bytes
            && let Some(((_, arrival), bytes)) = self.long.pop_first()
        {
            self.bytes -= bytes;
            total.bytes -= bytes;
            evictions.push(Eviction::Abridge(arrival));
        }
    }

    fn remove(&mut self, age: Age, total: &mut Amount) {
        total.records -= usize::from(self.all.remove(&age));
        let bytes = self.long.remove(&age).unwrap_or(0);
        self.bytes -= bytes;
        total.bytes -= bytes;
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Reason;
    use serde_json::json;

    use super::*;
    use crate::records::sandbox::ending;
    use crate::testing::{at, claim};

    /// Ends `count` sandboxes of each tenant in turn, and gives the arrivals that are dropped and abridged.
    fn evicted(body: serde_json::Value, counts: &[u64]) -> [Vec<u64>; 2] {
        let (mut record, mut evictions) = (claim(0, body), Vec::new());
        record.record(ending(Reason::Released, at(0)));
        let mut ended = Ended::by_tenant(std::iter::empty(), &mut evictions);
        for (tenant, &count) in counts.iter().enumerate() {
            record.key.tenant = format!("t{tenant}").parse().unwrap();
            for _ in 0..count {
                record.arrival += 1;
                ended.add(&record, &mut evictions);
            }
        }
        let mut found = [Vec::new(), Vec::new()];
        for eviction in evictions {
            match eviction {
                Eviction::Drop(arrival) | Eviction::DropEarly(arrival) => found[0].push(arrival),
                Eviction::Abridge(arrival) => found[1].push(arrival),
            }
        }
        found
    }

    #[test]
    fn a_flood_of_ends_drops_only_its_own_tenants_oldest() {
        assert_eq!(evicted(json!({}), &[1, 200_002]), [vec![2, 3], vec![]]);
    }

    #[test]
    fn large_claims_lose_their_text_and_keep_their_records() {
        let large = json!({"command": ["x".repeat(65_504)]});
        assert_eq!(evicted(large.clone(), &[1, 4200]), [vec![], (2..2 + 4200 - 256).collect()]);
        let [dropped, abridged] = evicted(large, &[[1].as_slice(), &[256; 17]].concat());
        assert!(dropped.is_empty() && abridged.len() > 256 && !abridged.contains(&1));
    }
}
