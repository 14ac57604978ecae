//! The stored format of checkpoints. Private to the project. It reads and writes folders, and knows of no store.
//!
//! A save lists a [`Folder`], and takes a fingerprint of each page that is not all zeros. Its [`Plan`] finds the pages
//! that the base checkpoint has, and packs the others into chunks. The `manifest` says where every page is, and is
//! itself stored as chunks. An [`Unpacker`] makes the folder again.
//!
//! Each step works on one chunk, so the caller chooses the threads, and can stop between any two. Beside the chunks in
//! hand, a save needs memory for about 6% of its data, and a restore for under 2%.

mod chunk;
mod error;
mod folder;
mod manifest;
mod plan;
#[cfg(test)]
mod tests;
mod unpack;

pub use chunk::{Keys, MAX_CHUNK_BYTES, Sealed, is_intact};
pub use error::FormatError;
pub use folder::{Folder, Page};
pub use manifest::{Layout, MAX_METADATA_BYTES, MEMORY_FOLDER, PageTable, Root};
pub use plan::{Base, Manifest, Plan};
pub use sandfleet_events::ChunkId;
pub use unpack::Unpacker;
