//! Describes a file.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use chrono::DateTime;
use sandfleet_guest_protocol::filesystem::{Entry, FileType};

use super::attributes::metadata_of;
use crate::users::Accounts;

/// The end of the year 9999, past which protobuf has no time.
const LAST_SECOND: i64 = 253_402_300_799;

pub(super) fn look_up(path: &Path, accounts: &Accounts) -> io::Result<Entry> {
    Ok(describe(path, &fs::symlink_metadata(path)?, accounts))
}

/// `own` is that of the path itself, and not of what it may link to.
pub(super) fn describe(path: &Path, own: &Metadata, accounts: &Accounts) -> Entry {
    let real = own.is_symlink().then(|| path.canonicalize().ok()).flatten();
    let target = real.as_ref().and_then(|real| fs::symlink_metadata(real).ok());
    let shown = target.as_ref().unwrap_or(own);
    let text = |path: &Path| path.to_string_lossy().into_owned();
    Entry {
        name: name_of(path),
        kind: match shown.file_type() {
            kind if kind.is_dir() => FileType::Directory,
            kind if kind.is_symlink() => FileType::Symlink,
            _ => FileType::File,
        },
        path: text(path),
        size: own.len().to_string(),
        mode: shown.mode() & 0o777,
        permissions: permissions(own.mode()),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_time: DateTime::from_timestamp(own.mtime().clamp(0, LAST_SECOND), own.mtime_nsec() as u32)
            .unwrap_or_default(),
        metadata: metadata_of(real.as_deref().unwrap_or(path)),
        symlink_target: real
            .or_else(|| own.is_symlink().then(|| fs::read_link(path).ok())?)
            .as_deref()
            .map(text),
    }
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

fn permissions(mode: u32) -> String {
    let mut text = String::from(match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'l',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 's',
        libc::S_IFCHR => 'c',
        libc::S_IFBLK => 'b',
        _ => '-',
    });
    for (shift, special_bit, special) in
        [(6, libc::S_ISUID, 's'), (3, libc::S_ISGID, 's'), (0, libc::S_ISVTX, 't')]
    {
        let has = |bit: u32| mode >> shift & bit != 0;
        text.push(if has(4) { 'r' } else { '-' });
        text.push(if has(2) { 'w' } else { '-' });
        text.push(match (mode & special_bit != 0, has(1)) {
            (true, true) => special,
            (true, false) => special.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn permissions_read_as_ls_shows_them() {
        let shown = [0o100_644, 0o041_777, 0o106_740, 0o010_600].map(super::permissions);
        assert_eq!(shown, ["-rw-r--r--", "drwxrwxrwt", "-rwsr-S---", "prw-------"]);
    }
}
