//! Keeps file calls away from the guest itself.
//!
//! File calls run in its process, to which `/proc` shows its memory and its descriptors, and some of those are the
//! host's files. None is a folder, so only the last step of a path can lead out, and [`open`] never lets
//! the kernel follow that one.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC, fstatfs};

const MAX_LINKS: usize = 40;
/// These describe the sandbox and not the guest. `/proc/mounts` and `/proc/net` lead to them.
const HARMLESS: [&str; 3] = ["mounts", "mountinfo", "net"];

/// Whether a path without links is under the guest's folder in `/proc`, or under that of one of its threads.
pub(crate) fn is_guests(real: &Path) -> bool {
    let Ok(mut names) = real.strip_prefix("/proc").map(Path::iter) else { return false };
    names.next().is_some_and(|task| Path::new("/proc/self/task").join(task).exists())
        && !names.next().is_some_and(|name| HARMLESS.iter().any(|harmless| name == *harmless))
}

fn refusal() -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, "it belongs to the sandbox's guest: name another process")
}

/// Enough for calls that only look at names. A command could swap a link afterwards, so contents need [`open`].
pub(crate) fn check(path: &Path) -> io::Result<()> {
    let beside = path
        .parent()
        .zip(path.file_name())
        .and_then(|(parent, name)| Some(parent.canonicalize().ok()?.join(name)));
    let mut places = beside.into_iter().chain(path.canonicalize());
    if places.any(|real| is_guests(&real)) { Err(refusal()) } else { Ok(()) }
}

/// Opens only a regular file, and never waits for one.
pub(crate) fn open(path: &Path, access: OFlags) -> io::Result<File> {
    open_unfollowed(&follow(path)?, access)
}

/// Where the links at the end of `path` lead: to a regular file, or to nothing.
pub(crate) fn follow(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        match fs::symlink_metadata(&path) {
            Ok(metadata) if metadata.is_symlink() => {
                check(&path)?;
                let target = fs::read_link(&path)?;
                path.pop();
                path.push(target);
                continue;
            }
            // Even to open a pipe or a device has effects.
            Ok(metadata) => ensure_regular(&metadata)?,
            Err(_) => {}
        }
        return Ok(path);
    }
    Err(rustix::io::Errno::LOOP.into())
}

/// As [`open`], but a link is an error.
pub(crate) fn open_unfollowed(path: &Path, access: OFlags) -> io::Result<File> {
    let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o644))?);
    ensure_regular(&file.metadata()?)?;
    if fstatfs(&file)?.f_type == PROC_SUPER_MAGIC {
        let real = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        // A thread that has ended is no longer listed as the guest's, but its open `mem` still works.
        if !real.starts_with("/proc") || is_guests(&real) || !real.exists() {
            return Err(refusal());
        }
    }
    Ok(file)
}

fn ensure_regular(metadata: &Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::other("it is a directory: name a file in it")),
        _ => Err(io::Error::other("it is a pipe, a socket or a device: use a command for those")),
    }
}
