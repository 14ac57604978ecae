//! The bounds on an image.

/// The size of an image's JSON.
pub const MAX_MANIFEST_BYTES: u64 = 256 << 10;
/// As in Docker.
pub const MAX_LAYERS: usize = 127;
/// How many snapshots may lie on one another. Each is a folder of an overlay, whose options must fit one page.
/// The next snapshot merges them all into one.
pub const MAX_SNAPSHOT_DEPTH: usize = 16;
/// Files, folders and links in one image or snapshot.
pub const MAX_ENTRIES: u64 = 2_000_000;
