//! What a checkpoint says of its sandbox's volumes: only where they were mounted.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sandfleet_events::Digest;
use serde::{Deserialize, Serialize};

/// In a dump of memory.
const FILE: &str = "volumes.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedMount {
    /// As its claim had it.
    pub path: String,
    pub read_only: bool,
    /// With no links, as the host's kernel had it.
    pub mount_point: PathBuf,
}

/// A plain name for the volume at this path, whichever that is.
pub(crate) fn slot_of(path: &str) -> String {
    format!("{:.16}", Digest::of(&[path.as_bytes()]))
}

impl SavedMount {
    pub fn all_in(memory: &Path) -> io::Result<Vec<Self>> {
        match fs::read(memory.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            json => Ok(serde_json::from_slice(&json?)?),
        }
    }

    pub(super) fn write_all(mounts: &[Self], memory: &Path) -> io::Result<()> {
        fs::write(memory.join(FILE), serde_json::to_vec(mounts)?)
    }
}
