//! A hibernated sandbox's record, packed. Such sandboxes are many and seldom read, so each keeps one short string of
//! bytes, and shares the rest with others. Snapshots hold them like that too, so these shapes are a stored format.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use sandfleet_events::{
    Checkpoint, Digest, Encoding, EnvFingerprint, KeySource, Labels, Part, PartId, Platform, RequestId,
    SandboxId, SandboxKey, SandboxSpec, SandboxUid, TenantId, Timestamp, Uid, WorkerId, frame,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::sandbox::{ChangedEgress, Phase, SandboxRecord};
use super::saved::{SavedState, Standing};

/// Past it the packer starts afresh, which costs one more copy of each.
const MAX_REMEMBERED: usize = 1 << 16;
/// A short command often names its session. A longer one is most likely a script that many sandboxes run.
const MAX_OWN_COMMAND_BYTES: usize = 256;

#[derive(Clone)]
pub(crate) struct PackedRecord {
    common: Arc<Common>,
    own: OwnBytes,
}

/// What one tenant's sandboxes of one kind have in common.
#[derive(Serialize, Deserialize)]
struct Common {
    tenant: TenantId,
    /// Without what [`Own`] has of it.
    spec: Arc<SandboxSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    platform: Option<Arc<Platform>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    changed_egress: Option<Box<ChangedEgress>>,
    /// Of the other fields.
    #[serde(skip)]
    digest: Digest,
}

/// An encoded [`Layout`].
#[derive(Clone)]
struct OwnBytes(Arc<[u8]>);

/// Fields are known by their places, so any change to them needs another variant.
#[derive(Serialize, Deserialize)]
enum Layout {
    #[serde(rename = "1")]
    First(Own),
}

/// Uids, times and digests are plain numbers and bytes here, since their text is twice as long.
#[derive(Serialize, Deserialize)]
struct Own {
    uid: u64,
    /// None if it is the uid.
    id: Option<SandboxId>,
    version: u64,
    arrival: u64,
    created_at: u64,
    request_id: Option<RequestId>,
    of_spec: Option<OwnSpec>,
    env_fingerprint: Option<OwnFingerprint>,
    deadline: u64,
    lease_until: Option<u64>,
    message: Option<Box<str>>,
    may_have_run: bool,
    moves: u32,
    standing: Standing,
    lacks_memory: bool,
    checkpoint: OwnCheckpoint,
    #[serde(default)]
    metered_until: u64,
}

/// What of a spec tends to differ from one claim to the next.
#[derive(Serialize, Deserialize)]
struct OwnSpec {
    labels: Labels,
    shutdown_time: Option<u64>,
    command: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct OwnFingerprint {
    #[serde(with = "serde_bytes")]
    salt: [u8; 16],
    #[serde(with = "serde_bytes")]
    digest: [u8; 32],
    key: u64,
}

#[derive(Serialize, Deserialize)]
struct OwnCheckpoint {
    id: u64,
    #[serde(with = "serde_bytes")]
    manifest: [u8; 32],
    data_key: u64,
    salt: u64,
    parts: Vec<OwnPart>,
    worker: WorkerId,
}

#[derive(Serialize, Deserialize)]
struct OwnPart {
    id: u64,
    bytes: u64,
}

/// Packs records, and remembers what they have in common for as long as one of them lives.
#[derive(Default)]
pub(crate) struct Packer(HashMap<Digest, Weak<Common>>);

impl Packer {
    /// None unless the sandbox is hibernated, and has nothing of its `env` that a snapshot must yet encrypt or take out.
    pub fn pack(&mut self, record: &SandboxRecord) -> Option<PackedRecord> {
        let SandboxRecord {
            key,
            uid,
            version,
            arrival,
            created_at,
            spec,
            request_id,
            env: None,
            env_fingerprint,
            phase: Phase::Hibernated { deadline, lease_until, message },
            failed_starts,
            may_have_run,
            saved: Some(saved),
            metered_until,
            moves,
            has_left_a_worker: true,
            changed_egress,
        } = record
        else {
            return None;
        };
        let SavedState { checkpoint, standing, lacks_memory, resuming: None } = &**saved else { return None };
        if !failed_starts.is_empty() {
            return None;
        }
        let env_fingerprint = match env_fingerprint {
            Some(fingerprint) => Some(OwnFingerprint::of(fingerprint)?),
            None => None,
        };
        let mut spec = Arc::clone(spec);
        let own = Own {
            uid: uid.plain().0,
            id: record.is_named().then(|| key.id.clone()),
            version: *version,
            arrival: *arrival,
            created_at: created_at.as_millis(),
            request_id: request_id.clone(),
            of_spec: OwnSpec::take_from(&mut spec),
            env_fingerprint,
            deadline: deadline.as_millis(),
            lease_until: lease_until.map(Timestamp::as_millis),
            message: message.clone(),
            may_have_run: *may_have_run,
            moves: *moves,
            standing: *standing,
            lacks_memory: *lacks_memory,
            checkpoint: OwnCheckpoint::of(checkpoint),
            metered_until: metered_until.as_millis(),
        };
        let own = rmp_serde::to_vec(&Layout::First(own)).expect("its lists have known lengths");
        let common = Common::new(key.tenant.clone(), spec, checkpoint.memory.clone(), changed_egress.clone());
        Some(PackedRecord { common: self.share(common), own: OwnBytes(own.into()) })
    }

    fn share(&mut self, common: Common) -> Arc<Common> {
        if let Some(known) = self.0.get(&common.digest).and_then(Weak::upgrade) {
            return known;
        }
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        let common = Arc::new(common);
        self.0.insert(common.digest, Arc::downgrade(&common));
        common
    }
}

impl PackedRecord {
    pub fn tenant(&self) -> &TenantId {
        &self.common.tenant
    }

    pub fn image(&self) -> Option<Digest> {
        self.common.spec.pin.as_ref().map(|pin| pin.image)
    }

    pub fn unpack(&self) -> Arc<SandboxRecord> {
        Arc::new(self.try_unpack().expect("it was packed here, or checked with its snapshot"))
    }

    /// For one that has just been read from a snapshot.
    pub fn try_unpack(&self) -> Option<SandboxRecord> {
        let Layout::First(own) = frame::read(&self.own.0).ok()?;
        let uid = SandboxUid::new(own.uid);
        let mut spec = Arc::clone(&self.common.spec);
        if let Some(of_spec) = own.of_spec {
            of_spec.put_into(Arc::make_mut(&mut spec));
        }
        let saved = SavedState {
            checkpoint: Arc::new(own.checkpoint.with(self.common.platform.clone())),
            standing: own.standing,
            lacks_memory: own.lacks_memory,
            resuming: None,
        };
        Some(SandboxRecord {
            key: SandboxKey { tenant: self.common.tenant.clone(), id: own.id.unwrap_or_else(|| uid.into()) },
            uid,
            version: own.version,
            arrival: own.arrival,
            created_at: Timestamp::from_millis(own.created_at),
            spec,
            request_id: own.request_id,
            env: None,
            env_fingerprint: own.env_fingerprint.map(|fingerprint| Arc::new(fingerprint.whole())),
            phase: Phase::Hibernated {
                deadline: Timestamp::from_millis(own.deadline),
                lease_until: own.lease_until.map(Timestamp::from_millis),
                message: own.message,
            },
            failed_starts: Vec::new(),
            may_have_run: own.may_have_run,
            saved: Some(Box::new(saved)),
            moves: own.moves,
            metered_until: Timestamp::from_millis(own.metered_until),
            changed_egress: self.common.changed_egress.clone(),
            has_left_a_worker: true,
        })
    }
}

impl Common {
    fn new(
        tenant: TenantId,
        spec: Arc<SandboxSpec>,
        platform: Option<Arc<Platform>>,
        changed_egress: Option<Box<ChangedEgress>>,
    ) -> Self {
        Self { tenant, spec, platform, changed_egress, digest: Digest::default() }.with_digest()
    }

    fn with_digest(self) -> Self {
        Self { digest: Digest::of(&[&Encoding::MessagePack.encode(&self)]), ..self }
    }
}

impl OwnSpec {
    /// None if the spec has nothing to take.
    fn take_from(spec: &mut Arc<SandboxSpec>) -> Option<Self> {
        let command_bytes: usize = spec.command.iter().map(|word| word.len() + 1).sum();
        let is_command_own = (1..=MAX_OWN_COMMAND_BYTES).contains(&command_bytes);
        if spec.labels.is_empty() && spec.shutdown_time.is_none() && !is_command_own {
            return None;
        }
        let spec = Arc::make_mut(spec);
        Some(Self {
            labels: std::mem::take(&mut spec.labels),
            shutdown_time: spec.shutdown_time.take().map(Timestamp::as_millis),
            command: is_command_own.then(|| std::mem::take(&mut spec.command)),
        })
    }

    fn put_into(self, spec: &mut SandboxSpec) {
        spec.labels = self.labels;
        spec.shutdown_time = self.shutdown_time.map(Timestamp::from_millis);
        if let Some(command) = self.command {
            spec.command = command;
        }
    }
}

impl OwnFingerprint {
    /// None for one of revision 1, which no key has signed.
    fn of(fingerprint: &EnvFingerprint) -> Option<Self> {
        let EnvFingerprint { salt, digest, key } = *fingerprint;
        Some(Self { salt, digest: digest.into(), key: key?.0 })
    }

    fn whole(self) -> EnvFingerprint {
        EnvFingerprint { salt: self.salt, digest: self.digest.into(), key: Some(Uid(self.key)) }
    }
}

impl OwnCheckpoint {
    fn of(checkpoint: &Checkpoint) -> Self {
        Self {
            id: checkpoint.id.plain().0,
            manifest: checkpoint.manifest.into(),
            data_key: checkpoint.key.data_key.0,
            salt: checkpoint.key.salt.0,
            parts: checkpoint
                .parts
                .iter()
                .map(|part| OwnPart { id: part.id.plain().0, bytes: part.bytes })
                .collect(),
            worker: checkpoint.worker.clone(),
        }
    }

    fn with(self, memory: Option<Arc<Platform>>) -> Checkpoint {
        Checkpoint {
            id: PartId::new(self.id),
            manifest: self.manifest.into(),
            key: KeySource { data_key: Uid(self.data_key), salt: Uid(self.salt) },
            parts: self
                .parts
                .into_iter()
                .map(|part| Part { id: PartId::new(part.id), bytes: part.bytes })
                .collect(),
            worker: self.worker,
            memory,
        }
    }
}

/// Records of one kind, as a part of a snapshot holds them.
#[derive(Serialize, Deserialize)]
pub(crate) struct PackedGroup {
    #[serde(deserialize_with = "read_common")]
    common: Arc<Common>,
    records: Vec<OwnBytes>,
}

impl PackedGroup {
    /// Each has at most `most` records. They are the same each time.
    pub fn all_of(records: &[PackedRecord], most: usize) -> impl Iterator<Item = Self> {
        let mut sorted: Vec<_> = records.iter().collect();
        sorted.sort_by_key(|record| record.common.digest);
        let mut rest = sorted.into_iter().peekable();
        std::iter::from_fn(move || {
            let common = Arc::clone(&rest.peek()?.common);
            let alike = std::iter::from_fn(|| rest.next_if(|record| record.common.digest == common.digest));
            let records = alike.take(most).map(|record| record.own.clone()).collect();
            Some(Self { common, records })
        })
    }

    pub fn into_records(self) -> impl Iterator<Item = PackedRecord> {
        self.records.into_iter().map(move |own| PackedRecord { common: Arc::clone(&self.common), own })
    }
}

fn read_common<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<Common>, D::Error> {
    Ok(Arc::new(Common::deserialize(deserializer)?.with_digest()))
}

impl Serialize for OwnBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for OwnBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytes.into()))
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::SandboxChange;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{at, hibernated};

    /// As an agent's session might be claimed.
    fn session(number: u64) -> SandboxRecord {
        let id = format!("3f2c1a9e-0b7d-4c55-9d1e-{number:012}");
        let claim = json!({
            "id": id,
            "labels": {"session": id, "user": "someone@example.com"},
            "env": {"API_KEY": id, "HOME": "/home/user"},
            "command": ["agent", "--session", id],
            "shutdown_time": at(1000 + number),
            "idle_pause_seconds": 60,
        });
        let mut sandbox = hibernated(number, claim);
        sandbox.request_id = Some(Uid(number).into());
        sandbox.env_fingerprint.iter_mut().for_each(|known| Arc::make_mut(known).key = Some(Uid(u64::MAX)));
        sandbox
    }

    #[test]
    fn a_record_comes_back_whole() {
        let mut unusual = session(1);
        unusual.record(SandboxChange::Hibernated {
            deadline: at(900),
            lease_until: Some(at(70)),
            message: Some("worker w1 was drained".to_owned()),
        });
        unusual.may_have_run = true;
        unusual.moves = 3;
        let saved = unusual.saved.as_mut().unwrap();
        saved.standing = Standing::FromBackup;
        saved.lacks_memory = true;
        Arc::make_mut(&mut saved.checkpoint).memory = None;
        let script = json!({"command": ["sh", "-c", "x".repeat(300)], "labels": {"a": "b"}});
        for sandbox in [hibernated(1, json!({})), hibernated(1, script), session(1), unusual] {
            assert_eq!(*Packer::default().pack(&sandbox).unwrap().unpack(), sandbox);
        }
    }

    #[test]
    fn a_sandbox_costs_only_its_own_few_bytes() {
        let mut packer = Packer::default();
        let plain = |number| hibernated(number, json!({}));
        for (sandboxes, bytes) in [([plain(1), plain(2)], 149), ([session(1), session(2)], 399)] {
            let [first, second] = sandboxes.map(|sandbox| packer.pack(&sandbox).unwrap());
            assert!(Arc::ptr_eq(&first.common, &second.common));
            assert_eq!(second.own.0.len(), bytes);
        }
    }

    #[test]
    fn a_group_has_only_records_of_its_own_kind() {
        let claim = |number: u64| -> Value { json!({"memory_mib": 128 << (number % 2)}) };
        let sandboxes: Vec<_> = (1..=6).map(|number| hibernated(number, claim(number))).collect();
        let pack = |sandbox| Packer::default().pack(sandbox).unwrap();
        let packed: Vec<_> = sandboxes.iter().map(pack).collect();
        let groups: Vec<_> = PackedGroup::all_of(&packed, 2).collect();
        assert_eq!(groups.iter().map(|group| group.records.len()).collect::<Vec<_>>(), [2, 1, 2, 1]);
        let records = groups.into_iter().flat_map(PackedGroup::into_records);
        let mut unpacked: Vec<_> = records.map(|record| record.try_unpack().unwrap()).collect();
        unpacked.sort_by_key(|sandbox| sandbox.arrival);
        assert_eq!(unpacked, sandboxes);
    }

    #[test]
    fn bytes_that_are_cut_short_are_no_record() {
        let PackedRecord { common, own } = Packer::default().pack(&session(1)).unwrap();
        for length in 0..own.0.len() {
            let cut = PackedRecord { common: Arc::clone(&common), own: OwnBytes(own.0[..length].into()) };
            assert_eq!(cut.try_unpack(), None);
        }
    }

    #[test]
    fn a_digest_that_no_key_has_signed_stays_where_a_snapshot_finds_it() {
        assert!(Packer::default().pack(&hibernated(1, json!({"env": {"KEY": "hunter2"}}))).is_none());
    }
}
