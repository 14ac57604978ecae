//! A file that an upload is still creating. An upload that stalls and then fails must not harm the one that repeated it.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use rustix::fs::OFlags;

use crate::guard;

/// The device, and the number on it.
type Inode = (u64, u64);

/// This lock also keeps a name from changing between a look at it and its removal.
static UNFINISHED: Mutex<BTreeSet<Inode>> = Mutex::new(BTreeSet::new());

fn unfinished() -> MutexGuard<'static, BTreeSet<Inode>> {
    UNFINISHED.lock().expect("nothing panics under this lock")
}

fn inode_of(metadata: &Metadata) -> Inode {
    (metadata.dev(), metadata.ino())
}

/// Unless it is kept, the file is removed when this is dropped: a part of a file is of no use, and may be what fills the disk.
pub(super) struct NewFile {
    pub file: File,
    path: PathBuf,
    inode: Inode,
    is_whole: bool,
}

impl NewFile {
    /// Fails with `AlreadyExists` if anything has that name.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut unfinished = unfinished();
        let file = guard::open_unfollowed(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        let inode = inode_of(&file.metadata()?);
        unfinished.insert(inode);
        Ok(Self { file, path: path.to_owned(), inode, is_whole: false })
    }

    pub fn keep(mut self) {
        self.is_whole = true;
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        let mut unfinished = unfinished();
        unfinished.remove(&self.inode);
        if !self.is_whole
            && fs::symlink_metadata(&self.path).is_ok_and(|found| inode_of(&found) == self.inode)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The file at `path`, for writing. None if there is none, or if another upload is still creating it.
/// That upload's file then loses its name, so that neither its writes nor its failure can reach the next.
pub(super) fn open_finished(path: &Path) -> io::Result<Option<File>> {
    let unfinished = unfinished();
    let file = match guard::open_unfollowed(path, OFlags::WRONLY) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    if unfinished.contains(&inode_of(&file.metadata()?)) {
        fs::remove_file(path)?;
        return Ok(None);
    }
    Ok(Some(file))
}

pub(super) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let _names = unfinished();
    fs::rename(from, to)
}
