//! Backups: the state, and the blobs and checkpoints that its templates and sandboxes start from.

mod file;
mod needs;
mod parts;
mod restore;
mod save;

pub use file::{BackupContents, BackupReader};
pub(crate) use restore::{RestoreOptions, restore};
pub(crate) use save::{SaveOptions, save};
