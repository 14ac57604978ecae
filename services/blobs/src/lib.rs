//! Blobs: bytes in bulk, named by their SHA-256. Private to the project.
//!
//! A blob is the numbered pieces of one upload, and a seal. The pieces are in a [`Store`], which is JetStream or a
//! bucket of S3, and never change. The seal is a small message in NATS that says which upload is whole, and in which
//! store. So every server finds a blob wherever another has put it, or can say exactly what it lacks for that.
//!
//! The same stores keep the `parts` of checkpoints.

mod bucket;
mod errors;
mod handoff;
mod jetstream;
mod listing;
mod parts;
mod s3;
mod signed;
mod store;
mod stores;
mod transfer;

pub use bucket::{Bucket, Object};
pub use handoff::{SnapshotOffer, read_line, send_by_urls, sign_for_agent, write_line};
pub use listing::{BlobEntry, BlobKind, StoreKind};
pub use parts::{Listing, PartStore};
pub use s3::{OBJECT_BYTES, S3Store};
pub use signed::UrlClient;
pub use store::Store;
pub use stores::{Blob, Stores};
