//! How the state keeps one sandbox. Only whole records leave it.

use std::sync::Arc;

use sandfleet_events::{Digest, TenantId};

use crate::records::packed::PackedRecord;
use crate::records::sandbox::SandboxRecord;

#[derive(Clone)]
pub(crate) enum Kept {
    Whole(Arc<SandboxRecord>),
    /// The sandbox is hibernated.
    Packed(PackedRecord),
}

// The table of a million then takes under 70 MB.
const _: () = assert!(size_of::<Kept>() <= 24);

impl Kept {
    pub fn record(&self) -> Arc<SandboxRecord> {
        match self {
            Self::Whole(record) => Arc::clone(record),
            Self::Packed(packed) => packed.unpack(),
        }
    }

    /// For whoever looks for no hibernated sandbox.
    pub fn unless_packed(&self) -> Option<&Arc<SandboxRecord>> {
        match self {
            Self::Whole(record) => Some(record),
            Self::Packed(_) => None,
        }
    }

    /// Leaves the record unpacked.
    pub fn record_mut(&mut self) -> &mut SandboxRecord {
        match self {
            Self::Whole(record) => Arc::make_mut(record),
            Self::Packed(packed) => {
                *self = Self::Whole(packed.unpack());
                self.record_mut()
            }
        }
    }

    pub fn tenant(&self) -> &TenantId {
        match self {
            Self::Whole(record) => &record.key.tenant,
            Self::Packed(packed) => packed.tenant(),
        }
    }

    /// None once the sandbox has ended.
    pub fn image_in_use(&self) -> Option<Digest> {
        match self {
            Self::Whole(record) => record.image_in_use(),
            Self::Packed(packed) => packed.image(),
        }
    }
}
