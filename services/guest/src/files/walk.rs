//! Goes through a tree depth first, in the order of names, and follows no link.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::is_missing;
use crate::guard;

/// In one folder. They are all in memory while they are sorted.
const MAX_NAMES: usize = 1_000_000;

/// Gives paths from the root. A walk goes into only those folders that it is told to [enter](Self::enter_if_possible).
pub(super) struct Walk {
    root: PathBuf,
    /// Each open folder, and the names still to come in it.
    open: Vec<(PathBuf, std::vec::IntoIter<OsString>)>,
}

impl Walk {
    pub fn of_folder(root: &Path) -> io::Result<Self> {
        guard::check(root)?;
        if !fs::metadata(root)?.is_dir() {
            return Err(io::Error::other("it is not a directory"));
        }
        let mut walk = Self { root: root.canonicalize()?, open: Vec::new() };
        walk.enter(Path::new(""))?;
        Ok(walk)
    }

    /// The root has no links in it.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The depth of the latest entry. The root's own entries are at 1.
    pub fn depth(&self) -> usize {
        self.open.len()
    }

    /// False if the folder is gone, or closed to the guest.
    pub fn enter_if_possible(&mut self, folder: &Path) -> io::Result<bool> {
        match self.enter(folder) {
            Err(error) if is_out_of_reach(&error) => Ok(false),
            entered => entered.map(|()| true),
        }
    }

    fn enter(&mut self, folder: &Path) -> io::Result<()> {
        let entries = fs::read_dir(self.root.join(folder))?.take(MAX_NAMES + 1);
        let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        if names.len() > MAX_NAMES {
            return Err(io::Error::other(format!(
                "a folder has over {MAX_NAMES} entries: use a command for it"
            )));
        }
        names.sort_unstable();
        self.open.push((folder.to_owned(), names.into_iter()));
        Ok(())
    }
}

impl Iterator for Walk {
    type Item = (PathBuf, io::Result<Metadata>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (folder, names) = self.open.last_mut()?;
            let Some(path) = names.next().map(|name| folder.join(name)) else {
                self.open.pop();
                continue;
            };
            let real = self.root.join(&path);
            if !guard::is_guests(&real) {
                return Some((path, fs::symlink_metadata(real)));
            }
        }
    }
}

/// Whether an entry has gone since it was listed, is closed to the guest, or lies deeper than a path can name.
pub(super) fn is_out_of_reach(error: &io::Error) -> bool {
    is_missing(error)
        || error.raw_os_error() == Some(libc::ESRCH)
        || matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidFilename)
}

/// Device numbers would not do: an overlay's files have those of its layers, and a bind mount may share one.
pub(super) fn mount_points() -> io::Result<HashSet<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let unescape = |path: &str| {
        path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
    };
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| Some(unescape(line.split(' ').nth(4)?).into()))
        .collect())
}
