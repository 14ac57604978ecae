//! Images: reading them from their sources, and packing and unpacking their layers. Private to the project.
//!
//! Everything here blocks. A layer is untrusted input, whoever uploaded it.

mod compression;
mod copy;
pub mod dockerfile;
mod expansion;
mod hashing;
mod limits;
mod owners;
mod pack;
pub mod puller;
mod source;
mod unpack;

pub use compression::compress;
pub use copy::{NamePattern, PathPattern, Placement, content_digest, matches_several, place};
pub use expansion::{expand, quote, quote_but_variables};
pub use hashing::Hashing;
pub use limits::{MAX_ENTRIES, MAX_LAYERS, MAX_MANIFEST_BYTES, MAX_SNAPSHOT_DEPTH};
pub use owners::{FIRST_HOST_ID, ID_COUNT, NOBODY};
pub use pack::{pack_bare, pack_merged, pack_upper};
pub use source::{Defaults, Platform, Reference, Source, stand_ins};
pub use unpack::{Limits, Unpacker};
