//! Measures and removes trees of files that sandboxes may be changing. Neither follows a link. Both block.

use std::collections::HashSet;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, chmod, openat, renameat, statat, unlinkat};
use rustix::io::Errno;
use sandfleet_events::Uid;

/// Each level holds descriptors and some stack.
const MAX_DEPTH: usize = 256;
const BLOCK_BYTES: u64 = 4096;
/// What a tree measures that is too deep, or has a folder that is closed to the agent.
pub(super) const UNKNOWN_BYTES: u64 = u64::MAX;

/// What a file of this length counts as. An empty one counts too, which bounds their number.
pub(crate) fn cost_of(bytes: u64) -> u64 {
    bytes.div_ceil(BLOCK_BYTES).max(1).saturating_mul(BLOCK_BYTES)
}

pub(super) fn cost_on_disk(stat: &rustix::fs::Stat) -> u64 {
    cost_of(u64::try_from(stat.st_blocks).unwrap_or(0).saturating_mul(512))
}

/// Stands for a file that is open for its path alone.
pub(super) fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

pub(super) fn open_folder(parent: impl AsFd, name: impl rustix::path::Arg) -> Result<OwnedFd, Errno> {
    openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

pub(super) fn names_in(folder: impl AsFd) -> Result<impl Iterator<Item = Result<CString, Errno>>, Errno> {
    let names = Dir::read_from(folder)?.map(|entry| Ok(entry?.file_name().to_owned()));
    Ok(names.filter(|name: &Result<CString, Errno>| {
        !name.as_ref().is_ok_and(|name| [c".", c".."].contains(&&**name))
    }))
}

/// Whether an entry was removed or replaced after it was listed.
pub(super) fn has_gone(error: Errno) -> bool {
    matches!(error, Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::STALE)
}

/// What all that is in `folder` takes. A file with several names counts once.
pub(super) fn measure(folder: BorrowedFd<'_>) -> io::Result<u64> {
    match add_up(folder, 0, &mut HashSet::new()) {
        Err(Errno::ACCESS | Errno::NAMETOOLONG) => Ok(UNKNOWN_BYTES),
        bytes => Ok(bytes?),
    }
}

fn add_up(folder: BorrowedFd<'_>, depth: usize, linked: &mut HashSet<u64>) -> Result<u64, Errno> {
    if depth > MAX_DEPTH {
        return Err(Errno::NAMETOOLONG);
    }
    let mut total = 0_u64;
    for name in names_in(folder)? {
        let name = name?;
        let bytes = statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW).and_then(|stat| {
            if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
                let inside = add_up(open_folder(folder, &name)?.as_fd(), depth + 1, linked)?;
                return Ok(inside.saturating_add(cost_on_disk(&stat)));
            }
            Ok(if stat.st_nlink > 1 && !linked.insert(stat.st_ino) { 0 } else { cost_on_disk(&stat) })
        });
        match bytes {
            Err(error) if has_gone(error) => {}
            bytes => total = total.saturating_add(bytes?),
        }
    }
    Ok(total)
}

/// Removes a file, a link, or a folder with all that is in it, however deep.
pub(super) fn remove(parent: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    let Some(top) = unlink_or_open(parent, name)? else { return Ok(()) };
    while empty(top.as_fd(), top.as_fd(), 0)? {}
    Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// Gives a folder, which is still to be emptied.
fn unlink_or_open(parent: BorrowedFd<'_>, name: &OsStr) -> Result<Option<OwnedFd>, Errno> {
    match unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        unlinked => return unlinked.map(|()| None),
    }
    if !rustix::process::geteuid().is_root() {
        // Its sandboxes are the agent's own user, and can close a folder to it.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = openat(parent, name, flags, Mode::empty())?;
        chmod(path_of(&folder), Mode::RWXU)?;
    }
    open_folder(parent, name).map(Some)
}

/// True if a folder lay too deep, and has been moved into `top` for another round.
fn empty(folder: BorrowedFd<'_>, top: BorrowedFd<'_>, depth: usize) -> Result<bool, Errno> {
    let mut has_moved = false;
    for name in names_in(folder)? {
        let name = name?;
        let name = OsStr::from_bytes(name.to_bytes());
        let removed = unlink_or_open(folder, name).and_then(|inner| match inner {
            None => Ok(false),
            Some(_) if depth == MAX_DEPTH => {
                renameat(folder, name, top, Uid(rand::random()).to_string()).map(|()| true)
            }
            Some(inner) => {
                let has_moved = empty(inner.as_fd(), top, depth + 1)?;
                unlinkat(folder, name, AtFlags::REMOVEDIR).map(|()| has_moved)
            }
        });
        match removed {
            Err(error) if has_gone(error) => {}
            removed => has_moved |= removed?,
        }
    }
    Ok(has_moved)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_tree_too_deep_to_measure_is_still_removed_and_no_link_is_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let (tree, outside) = (scratch.path().join("tree"), scratch.path().join("outside"));
        fs::create_dir_all(&tree).unwrap();
        fs::create_dir_all(&outside).unwrap();
        fs::write(outside.join("kept"), [1; 100_000]).unwrap();
        symlink(&outside, tree.join("link")).unwrap();
        fs::write(tree.join("file"), [1; 8192]).unwrap();
        fs::hard_link(tree.join("file"), tree.join("twin")).unwrap();
        let size = || measure(File::open(&tree).unwrap().as_fd()).unwrap();
        assert_eq!(size(), 3 * BLOCK_BYTES);

        fs::create_dir_all(tree.join("a/".repeat(3 * MAX_DEPTH))).unwrap();
        assert_eq!(size(), UNKNOWN_BYTES);
        remove(File::open(scratch.path()).unwrap().as_fd(), "tree".as_ref()).unwrap();
        assert!(!tree.exists() && outside.join("kept").exists());
    }
}
