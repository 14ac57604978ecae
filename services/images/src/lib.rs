//! Images: reading them from their sources, and packing and unpacking their layers. Private to the project.
//!
//! Everything here blocks. A layer is untrusted input, whoever uploaded it.

mod compression;
mod hashing;
mod owners;
mod pack;
mod source;
mod unpack;

pub use compression::compress;
use compression::decompress;
pub use hashing::Hashing;
pub use owners::{FIRST_HOST_ID, ID_COUNT, NOBODY};
use pack::pack_root;
pub use pack::{pack_bare, pack_upper};
pub use source::{Platform, Source};
pub use unpack::{Limits, Unpacker};

/// The size of an image's JSON.
pub const MAX_MANIFEST_BYTES: u64 = 256 << 10;
/// As in Docker.
pub const MAX_LAYERS: usize = 127;
/// How many snapshots may lie on one another. Each is a folder of an overlay, whose options must fit one page.
pub const MAX_SNAPSHOT_DEPTH: usize = 16;
/// Files, folders and links in one image or snapshot.
pub const MAX_ENTRIES: u64 = 2_000_000;
