//! A folder for a checkpoint's plain bytes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tokio::runtime::Handle;

use crate::data_folder::create_private;

/// It is removed when it is dropped, or else when the agent next starts.
pub(crate) struct Scratch {
    path: PathBuf,
    room_bytes: u64,
}

pub(super) fn remove(folder: &Path) {
    if let Some(error) =
        fs::remove_dir_all(folder).err().filter(|error| error.kind() != io::ErrorKind::NotFound)
    {
        tracing::warn!("cannot remove {}: {error}", folder.display());
    }
}

impl Scratch {
    pub(super) fn create(path: PathBuf, room_bytes: u64) -> io::Result<Self> {
        create_private(&path).map(|()| Self { path, room_bytes })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the disk could spare when the folder was made.
    pub fn room_bytes(&self) -> u64 {
        self.room_bytes
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        match Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(move || remove(&path))),
            Err(_) => remove(&path),
        }
    }
}
