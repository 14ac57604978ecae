//! Keeps an upload apart until it is whole, so that one which fails leaves the old file as it was.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::{CHUNK_BYTES, new_file};

const PREFIX: &str = ".sandfleet-upload-";
/// Up to this much is kept in memory.
const MEMORY_BYTES: u64 = 256 << 10;

/// An unused name in the folder of `path`.
pub(super) fn name_beside(path: &Path) -> PathBuf {
    path.with_file_name(format!("{PREFIX}{:016x}", RandomState::new().hash_one(path)))
}

pub(super) fn is_staging(name: &Path) -> bool {
    name.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
}

/// The whole content of an upload.
pub(super) struct Staged {
    start: Vec<u8>,
    /// A file with no name, if the start is not all. It then has the start too.
    file: Option<File>,
    length: u64,
}

impl Staged {
    pub fn receive(content: &mut dyn Read, target: &Path) -> io::Result<Self> {
        let mut start = Vec::new();
        let length = content.take(MEMORY_BYTES).read_to_end(&mut start)? as u64;
        if length < MEMORY_BYTES {
            return Ok(Self { start, file: None, length });
        }
        // A file can be writable in a folder that is not.
        let file = unnamed_file_beside(target).or_else(|_| unnamed_file_beside(Path::new("/tmp/upload")))?;
        let mut writer = BufWriter::with_capacity(CHUNK_BYTES, &file);
        let length = io::copy(&mut start.chain(content), &mut writer)?;
        writer.flush()?;
        drop(writer);
        Ok(Self { start: Vec::new(), file: Some(file), length })
    }

    /// Writes in place, which keeps the file's mode, links, attributes and watchers. The steps that can fail
    /// for lack of room come first and are undone, and so is `prepare`'s failure.
    pub fn replace(self, target: &File, prepare: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let old_length = target.metadata()?.len();
        let overlap = old_length.min(self.length);
        let ready = fill_holes(target, overlap)
            .and_then(|()| self.move_to(target, overlap..self.length))
            .and_then(|()| prepare());
        if ready.is_err() && self.length > old_length {
            let _ = target.set_len(old_length);
        }
        ready?;
        self.move_to(target, 0..overlap)?;
        if self.length < old_length { target.set_len(self.length) } else { Ok(()) }
    }

    fn move_to(&self, target: &File, range: Range<u64>) -> io::Result<()> {
        let Some(file) = &self.file else {
            return target.write_all_at(&self.start[range.start as usize..range.end as usize], range.start);
        };
        let (mut buffer, mut offset) = (vec![0; CHUNK_BYTES], range.start);
        while offset < range.end {
            // Pieces end on whole blocks, as only those can be given back.
            let end = (offset + 1).next_multiple_of(CHUNK_BYTES as u64).min(range.end);
            let piece = &mut buffer[..(end - offset) as usize];
            file.read_exact_at(piece, offset)?;
            // Without this, the upload takes its room twice for a moment.
            let _ =
                fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, end - offset);
            target.write_all_at(piece, offset)?;
            offset = end;
        }
        Ok(())
    }
}

/// gVisor has no `O_TMPFILE`.
fn unnamed_file_beside(path: &Path) -> io::Result<File> {
    let name = name_beside(path);
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&name)?;
    fs::remove_file(name).map(|()| file)
}

/// A sparse file needs room to be overwritten. Not every file system can set room aside.
fn fill_holes(file: &File, length: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, 0, length) {
        Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Has `make` make an entry, and puts that in the place of whatever is at `path`. A folder goes only if it is empty.
pub(super) fn put_in_place(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let Ok(old) = fs::symlink_metadata(path) else { return make(path) };
    let new = name_beside(path);
    let placed = make(&new)
        .and_then(|()| if old.is_dir() { fs::remove_dir(path) } else { Ok(()) })
        .and_then(|()| new_file::rename(&new, path));
    // The new name is also left if both were names of one file.
    let _ = fs::remove_file(&new);
    placed
}
