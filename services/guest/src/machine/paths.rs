//! How the supervisor reaches files: by path until it has entered the sandbox's root, and then by folders that it holds.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, openat};
use sandfleet_guest_protocol::machine::EXPORT;

pub(super) fn exported(name: &str) -> PathBuf {
    Path::new(EXPORT).join(name)
}

pub(super) fn open_in(folder: &File, name: &str, access: OFlags) -> io::Result<File> {
    Ok(openat(folder, name, access | OFlags::CLOEXEC, Mode::empty())?.into())
}
