//! An entry's owner, mode, time and extended attributes, as they are on the host.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use tar::Entry;

use crate::owners::{FIRST_HOST_ID, NOBODY, OPAQUE, PAX_MODIFIED, PAX_XATTR, host_id, kept_xattr};

pub(super) struct Attributes {
    user: u32,
    group: u32,
    mode: u32,
    modified: Timespec,
    xattrs: Vec<(String, Vec<u8>)>,
}

fn times(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}

pub(super) fn set_time(file: impl AsFd, time: Timespec) -> io::Result<()> {
    Ok(fs::futimens(file, &times(time))?)
}

/// The fraction of the entry's time, if it has one of nine digits.
fn nanos_of(entry: &mut Entry<impl Read>) -> Option<u32> {
    let record = entry.pax_extensions().ok()??.flatten().find(|record| record.key() == Ok(PAX_MODIFIED))?;
    let (_, fraction) = record.value().ok()?.split_once('.')?;
    fraction.parse().ok().filter(|_| fraction.len() == 9)
}

impl Attributes {
    pub fn of_unnamed_folder() -> Self {
        Self {
            user: FIRST_HOST_ID,
            group: FIRST_HOST_ID,
            mode: 0o755,
            modified: Timespec::default(),
            xattrs: Vec::new(),
        }
    }

    pub fn of(entry: &mut Entry<impl Read>, is_snapshot: bool) -> io::Result<Self> {
        let nanos = if is_snapshot { nanos_of(entry).unwrap_or(0) } else { 0 };
        let header = entry.header();
        // Some tools leave numbers blank.
        let [user, group] = [header.uid(), header.gid()].map(|id| host_id(id.unwrap_or(0)));
        let usable_bits = if user.and(group).is_some() { 0o7777 } else { 0o1777 };
        let mode = header.mode().unwrap_or(0) & usable_bits;
        let seconds = header.mtime().unwrap_or(0).try_into().unwrap_or(0);
        let modified = Timespec { tv_sec: seconds, tv_nsec: nanos.into() };
        let may_be_opaque = is_snapshot && header.entry_type().is_dir();
        let records = entry.pax_extensions()?.into_iter().flatten().flatten();
        let xattrs = records.filter_map(|record| {
            let name = record.key().ok()?.strip_prefix(PAX_XATTR)?;
            let value = record.value_bytes();
            let is_opaque = may_be_opaque && name == OPAQUE && value == b"y";
            let value =
                if is_opaque { value.to_vec() } else { kept_xattr(name, value, Some(FIRST_HOST_ID))? };
            Some((name.to_owned(), value))
        });
        let [user, group] = [user, group].map(|id| id.unwrap_or(FIRST_HOST_ID + NOBODY));
        Ok(Self { user, group, mode, modified, xattrs: xattrs.collect() })
    }

    /// The owner goes first, since changing it clears the setuid bit and the capabilities.
    pub fn give_to(&self, file: impl AsFd) -> io::Result<()> {
        fs::fchown(&file, Some(Uid::from_raw(self.user)), Some(Gid::from_raw(self.group)))?;
        fs::fchmod(&file, Mode::from_raw_mode(self.mode))?;
        for (name, value) in &self.xattrs {
            match fs::fsetxattr(&file, name, value, XattrFlags::empty()) {
                // The image works without one that this file system, or this kind of file, cannot hold.
                Err(Errno::NOTSUP | Errno::PERM | Errno::RANGE | Errno::TOOBIG | Errno::NOSPC)
                    if name != OPAQUE => {}
                outcome => outcome?,
            }
        }
        set_time(file, self.modified)
    }

    pub fn give_to_link(&self, folder: impl AsFd, name: &OsStr) -> io::Result<()> {
        let user = Uid::from_raw(self.user);
        let group = Gid::from_raw(self.group);
        fs::chownat(&folder, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(fs::utimensat(&folder, name, &times(self.modified), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}
