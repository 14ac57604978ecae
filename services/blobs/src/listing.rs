//! Blobs, as an operator sees them.

use sandfleet_bus::internal::Seal;
use sandfleet_events::{Digest, PartId, TenantId};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Where the bytes of a blob are kept.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum StoreKind {
    JetStream,
    S3,
}

impl StoreKind {
    pub fn of(seal: &Seal) -> Self {
        if seal.bucket.is_some() { Self::S3 } else { Self::JetStream }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum BlobKind {
    /// A layer, the description of an image, or a guest's program.
    #[default]
    File,
    /// The chunks that one save of a sandbox has stored.
    Checkpoint,
}

/// A blob, and where it is kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BlobEntry {
    /// The SHA-256 of a file. For a checkpoint, the id of its part, after zeros.
    #[schema(value_type = String, pattern = "^[0-9a-f]{64}$")]
    pub digest: Digest,
    #[serde(default)]
    pub kind: BlobKind,
    pub bytes: u64,
    pub store: StoreKind,
    /// The `blobs.url` of the server that stored the blob in S3.
    pub bucket: Option<String>,
    /// The tenant that a snapshot or a checkpoint counts against.
    pub tenant: Option<TenantId>,
}

impl BlobEntry {
    /// No bytes have a SHA-256 with so many zeros, so a part can be listed and copied like any blob.
    pub fn digest_of(part: PartId) -> Digest {
        let mut digest = [0; 32];
        digest[24..].copy_from_slice(&part.plain().0.to_be_bytes());
        digest.into()
    }

    pub fn part_of(digest: Digest) -> Option<PartId> {
        digest.to_string()[48..].parse().ok().filter(|&part| Self::digest_of(part) == digest)
    }
}

impl From<Seal> for BlobEntry {
    fn from(seal: Seal) -> Self {
        let store = StoreKind::of(&seal);
        Self {
            digest: seal.upload.digest,
            kind: BlobKind::File,
            bytes: seal.bytes,
            store,
            bucket: seal.bucket,
            tenant: seal.tenant,
        }
    }
}
