//! Blobs, as an operator sees them.

use sandfleet_bus::internal::Seal;
use sandfleet_events::{Digest, TenantId};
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

/// A layer, or the description of an image, and where it is kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BlobEntry {
    #[schema(value_type = String, pattern = "^[0-9a-f]{64}$")]
    pub digest: Digest,
    pub bytes: u64,
    pub store: StoreKind,
    /// The `blobs.url` of the server that stored the blob in S3.
    pub bucket: Option<String>,
    /// The tenant that a snapshot counts against.
    pub tenant: Option<TenantId>,
}

impl From<Seal> for BlobEntry {
    fn from(seal: Seal) -> Self {
        let store = StoreKind::of(&seal);
        Self {
            digest: seal.upload.digest,
            bytes: seal.bytes,
            store,
            bucket: seal.bucket,
            tenant: seal.tenant,
        }
    }
}
