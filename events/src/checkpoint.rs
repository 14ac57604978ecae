//! Checkpoints: a sandbox's files, and perhaps its memory, in the blob store.
//!
//! Each save stores its new chunks in a *part* of its own, and may also use the parts of the checkpoint before. The log
//! names parts, and never chunks, so what is in use follows from the log alone.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::uid::PartId;
use crate::words::words;
use crate::{Digest, Driver, Uid, WorkerId};

/// A worker has this label, as `true`, if one of its drivers can save memory.
pub const CHECKPOINTS_LABEL: &str = "sandfleet/checkpoints";
/// A save that would use more parts stores the chunks of some again.
pub const MAX_PARTS: usize = 16;
const MAX_FORMAT_BYTES: usize = 128;
const MAX_FEATURE_WORDS: usize = 32;

words! {
    /// What of a sandbox is saved. `memory` includes its processes and its files.
    Saved { Files, Memory }
}

/// A sandbox at one instant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Checkpoint {
    /// The part that its own save has stored.
    pub id: PartId,
    /// The chunk of that part from which all the others are found.
    #[schema(value_type = String, pattern = "^[0-9a-fA-F]{64}$")]
    pub manifest: Digest,
    pub key: KeySource,
    /// Every part that it has a chunk in.
    pub parts: Vec<Part>,
    /// The worker that saved it, and so may still have its chunks.
    pub worker: WorkerId,
    /// What can restore its memory. With none, it has only files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Arc<Platform>>,
}

impl Checkpoint {
    pub fn keeps(&self) -> Saved {
        if self.memory.is_some() { Saved::Memory } else { Saved::Files }
    }

    /// Whether this can be what the save `id` has made. A part that the log does not name may be deleted by now.
    pub fn is_made_by(&self, id: PartId, key: KeySource, base: Option<&Self>) -> bool {
        let is_allowed = |(place, part): (usize, &Part)| {
            (part.id == id || base.is_some_and(|base| base.key == key && base.parts.contains(part)))
                && self.parts[..place].iter().all(|earlier| earlier.id != part.id)
        };
        self.id == id
            && self.key == key
            && self.parts.len() <= MAX_PARTS
            && self.parts.iter().enumerate().all(is_allowed)
            && self.memory.as_deref().is_none_or(Platform::is_within_limits)
    }
}

/// A chunk's name is a keyed hash of its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkId {
    pub part: PartId,
    pub name: Digest,
}

/// The chunks that one save has stored. They are deleted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Part {
    pub id: PartId,
    /// As stored. 0 for the simulated driver, which stores nothing.
    pub bytes: u64,
}

/// What a checkpoint's key is derived from. Only a sandbox's later checkpoints and its copies inherit the salt, so no
/// other sandbox or tenant has the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct KeySource {
    pub data_key: Uid,
    pub salt: Uid,
}

impl KeySource {
    /// That of the checkpoints of shared templates. No sandbox inherits it, since those of other tenants have it too.
    pub const SHARED_SALT: Uid = Uid(u64::MAX);

    pub fn is_shared(self) -> bool {
        self.salt == Self::SHARED_SALT
    }
}

/// It names and encrypts chunks. It is sent to agents, and never stored.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CheckpointKey {
    pub source: KeySource,
    #[serde(with = "hex")]
    #[schema(value_type = String)]
    pub secret: [u8; 32],
}

impl fmt::Debug for CheckpointKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

/// What saved memory needs, or what one driver of a worker offers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Platform {
    /// None for the simulated driver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<Driver>,
    /// All that must be the same, such as the architecture and the runtime's format.
    pub format: String,
    /// A runtime restores what it, or an earlier version, has saved in that format.
    pub version: u32,
    /// One bit for each feature of the CPU, in words whose meaning the format decides.
    pub cpu_features: Vec<u32>,
    /// Stands for the worker's own libraries, which a sandbox with no image has in its memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Uid>,
    /// The blob with the guest that runs in the saved memory. Any release can fetch it, so an upgrade strands nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, pattern = "^[0-9a-fA-F]{64}$")]
    pub guest: Option<Digest>,
}

impl Platform {
    pub fn can_restore(&self, saved: &Self) -> bool {
        let has = |(word, &needed): (usize, &u32)| {
            self.cpu_features.get(word).copied().unwrap_or(0) & needed == needed
        };
        self.driver == saved.driver
            && self.format == saved.format
            && self.version >= saved.version
            && saved.cpu_features.iter().enumerate().all(has)
            && (saved.host.is_none() || saved.host == self.host)
    }

    /// Whether a worker that offers these can restore this memory.
    pub fn is_restored_by(&self, offered: &[Self]) -> bool {
        offered.iter().any(|own| own.can_restore(self))
    }

    pub fn is_within_limits(&self) -> bool {
        self.format.len() <= MAX_FORMAT_BYTES && self.cpu_features.len() <= MAX_FEATURE_WORDS
    }
}

/// What an agent can save of one sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Saves {
    pub keeps: Saved,
    /// The sandbox's driver. None for the simulated one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<Driver>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SaveFailureCause {
    /// The runtime cannot save these processes, so trying again at once would not help.
    Memory,
    /// The tenant is at its storage limit.
    Quota,
    /// The move was to wait for a moment with no connection, and none came.
    Busy,
    /// Such as an outage of the blob store, or a full disk.
    #[serde(other)]
    Other,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn platform() -> Platform {
        Platform {
            driver: Some(Driver::Runc),
            format: "criu".to_owned(),
            version: 4,
            cpu_features: vec![0b101, 1],
            host: None,
            guest: None,
        }
    }

    #[test]
    fn memory_is_restored_only_by_its_own_runtime_or_a_later_one_on_a_cpu_with_every_feature() {
        let saved = platform();
        let better =
            Platform { version: 5, cpu_features: vec![0b111, 1, 9], host: Some(Uid(1)), ..platform() };
        assert!(better.can_restore(&saved) && !saved.can_restore(&better));
        for worker in [
            Platform { driver: Some(Driver::Runsc), ..platform() },
            Platform { format: "other".to_owned(), ..platform() },
            Platform { version: 3, ..platform() },
            Platform { cpu_features: vec![0b110, 1], ..platform() },
            Platform { cpu_features: vec![0b101], ..platform() },
        ] {
            assert!(!worker.can_restore(&saved), "{worker:?}");
        }
        assert!(!better.can_restore(&Platform { host: Some(Uid(2)), ..platform() }));
    }

    #[test]
    fn a_save_may_name_only_its_own_part_and_those_of_its_base() {
        let key = KeySource { data_key: Uid(1), salt: Uid(2) };
        let of = |id: u64, parts: &[(u64, u64)]| Checkpoint {
            id: PartId::new(id),
            manifest: Digest::default(),
            key,
            parts: parts.iter().map(|&(id, bytes)| Part { id: PartId::new(id), bytes }).collect(),
            worker: "w".parse().unwrap(),
            memory: None,
        };
        let base = of(2, &[(2, 20), (1, 10)]);
        let is_taken = |parts: &[(u64, u64)]| of(3, parts).is_made_by(PartId::new(3), key, Some(&base));
        assert!(is_taken(&[(3, 30), (1, 10)]));
        assert!(
            !is_taken(&[(3, 30), (9, 10)]) && !is_taken(&[(3, 30), (1, 1)]) && !is_taken(&[(3, 1), (3, 1)])
        );
        assert!(!of(3, &[(1, 10)]).is_made_by(PartId::new(3), key, None));
    }
}
