//! A volume's files, for callers with no sandbox. Everything here blocks.
//!
//! The agent may be root, and sandboxes change the files meanwhile. So the kernel resolves each path beneath the
//! volume's top, and whatever follows acts on the descriptor, or on one plain name in an open folder.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, chmod, fstat, fsync, linkat, mkdirat, openat2,
    readlinkat, renameat, statat,
};
use rustix::io::Errno;
use sandfleet_bus::internal::VolumeListing;
use sandfleet_events::{EntryAttributes, EntryKind, Fields, Timestamp, Uid, VolumeEntry};
use sandfleet_guest_protocol::handover::USER_ID;

use super::owners::Owners;
use super::tree::{self, has_gone, names_in, open_folder, path_of};
use super::volume::{UPLOADS, Volume};

pub(super) const MAX_PATH_DEPTH: usize = 128;
/// The kernel gives up on a path if anything is renamed while it resolves a `..` in a link.
const RESOLVE_ATTEMPTS: usize = 32;
/// In one folder. They are all in memory while they are sorted.
const MAX_NAMES: usize = 1_000_000;
/// With every byte escaped, a page still fits a frame.
const MAX_PAGE_TEXT_BYTES: usize = 200 << 10;
/// An upload that has not been written for this long was left by an agent that died.
const ABANDONED_AFTER: Duration = Duration::from_hours(1);
const FILE_MODE: u32 = 0o644;
const FOLDER_MODE: u32 = 0o755;

fn invalid(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, why)
}

/// From the volume's top, which is the empty path.
pub(super) fn relative(text: &str) -> io::Result<PathBuf> {
    let mut path = PathBuf::new();
    for part in Path::new(text).components() {
        match part {
            Component::Normal(name) => path.push(name),
            Component::ParentDir if !path.pop() => return Err(Errno::XDEV.into()),
            _ => {}
        }
    }
    if path.iter().count() > MAX_PATH_DEPTH {
        return Err(invalid("it is over 128 folders deep: use a shorter path"));
    }
    Ok(path)
}

pub(super) struct Files {
    top: OwnedFd,
    owners: Owners,
}

/// A file that gets its name in the volume only once it is whole. Dropping it blocks.
pub(super) struct Upload {
    pub file: File,
    path: PathBuf,
}

impl Drop for Upload {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Upload {
    pub fn begin(volume: &Volume) -> io::Result<Self> {
        let folder = volume.folder().join(UPLOADS);
        for other in fs::read_dir(&folder)?.flatten() {
            let written_at = other.metadata().and_then(|metadata| metadata.modified());
            if written_at.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
                let _ = fs::remove_file(other.path());
            }
        }
        let path = folder.join(Uid(rand::random()).to_string());
        Ok(Self { file: File::create_new(&path)?, path })
    }
}

impl Files {
    pub fn of(volume: &Volume) -> io::Result<Self> {
        Ok(Self { top: volume.open_files()?, owners: volume.shared.owners })
    }

    fn resolve(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let rules = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        let open =
            || openat2(&self.top, Path::new(".").join(path), flags | OFlags::CLOEXEC, Mode::empty(), rules);
        let mut attempts = std::iter::repeat_with(open).take(RESOLVE_ATTEMPTS);
        Ok(attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))?)
    }

    /// The folder that has the entry, and its name there.
    fn place_of<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = split(path)?;
        Ok((self.resolve(parent, OFlags::DIRECTORY)?, name))
    }

    fn describe(&self, path: &Path, stat: &Stat, target: Option<String>) -> VolumeEntry {
        let time = |seconds: i64, nanos: u64| {
            Timestamp::from_millis(
                u64::try_from(seconds).unwrap_or(0).saturating_mul(1000).saturating_add(nanos / 1_000_000),
            )
        };
        Fields::<VolumeEntry> {
            path: format!("/{}", path.display()),
            kind: match FileType::from_raw_mode(stat.st_mode) {
                FileType::RegularFile => EntryKind::File,
                FileType::Directory => EntryKind::Folder,
                FileType::Symlink => EntryKind::Link,
                _ => EntryKind::Other,
            },
            bytes: stat.st_size.unsigned_abs(),
            mode: stat.st_mode & 0o7777,
            uid: self.owners.in_sandbox(stat.st_uid),
            gid: self.owners.in_sandbox(stat.st_gid),
            accessed_at: time(stat.st_atime, stat.st_atime_nsec),
            modified_at: time(stat.st_mtime, stat.st_mtime_nsec),
            changed_at: time(stat.st_ctime, stat.st_ctime_nsec),
            target,
        }
        .into()
    }

    fn describe_in(&self, folder: impl AsFd, name: &OsStr, path: &Path) -> Result<VolumeEntry, Errno> {
        let stat = statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH)?;
        let is_link = FileType::from_raw_mode(stat.st_mode) == FileType::Symlink;
        let target = is_link.then(|| readlinkat(&folder, name, Vec::new())).transpose()?;
        Ok(self.describe(path, &stat, target.map(|target| target.to_string_lossy().into_owned())))
    }

    /// Of a link itself.
    pub fn stat(&self, path: &Path) -> io::Result<VolumeEntry> {
        Ok(self.describe_in(self.resolve(path, OFlags::PATH | OFlags::NOFOLLOW)?, OsStr::new(""), path)?)
    }

    /// Even to open a pipe or a device has effects, so the kind is checked first.
    pub fn open(&self, path: &Path) -> io::Result<(VolumeEntry, File)> {
        let found = self.resolve(path, OFlags::PATH)?;
        check_is_file(&fstat(&found)?)?;
        let file = File::open(path_of(&found))?;
        Ok((self.describe(path, &fstat(&file)?, None), file))
    }

    /// A link inside the volume is followed.
    pub fn change(&self, path: &Path, attributes: EntryAttributes) -> io::Result<VolumeEntry> {
        let found = self.resolve(path, OFlags::PATH)?;
        self.label(&found, attributes)?;
        Ok(self.describe(path, &fstat(&found)?, None))
    }

    fn label(&self, file: impl AsFd, attributes: EntryAttributes) -> io::Result<()> {
        self.owners.give(&file, attributes.uid, attributes.gid)?;
        attributes.mode.map_or(Ok(()), |mode| Ok(chmod(path_of(&file), Mode::from_raw_mode(mode))?))
    }

    /// How many of `path` and the folders above it are still to be made.
    pub fn count_missing(&self, path: &Path) -> io::Result<u64> {
        let mut missing = 0;
        for folder in path.ancestors() {
            match self.resolve(folder, OFlags::PATH | OFlags::DIRECTORY) {
                Err(error) if error.kind() == ErrorKind::NotFound => missing += 1,
                found => return found.map(|_| missing),
            }
        }
        Ok(missing)
    }

    /// With `parents` it may exist. Those above it get its owner.
    pub fn make_folder(
        &self,
        path: &Path,
        attributes: EntryAttributes,
        parents: bool,
    ) -> io::Result<OwnedFd> {
        match self.resolve(path, OFlags::DIRECTORY) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Ok(_) if !parents => return Err(Errno::EXIST.into()),
            found => return found,
        }
        let (above, name) = split(path)?;
        let above = match parents {
            true => self.make_folder(above, owner_of(attributes), true)?,
            false => self.resolve(above, OFlags::DIRECTORY)?,
        };
        match mkdirat(&above, name, Mode::RWXU) {
            Err(Errno::EXIST) if parents => return self.resolve(path, OFlags::DIRECTORY),
            made => made?,
        }
        let folder = open_folder(&above, name)?;
        self.label(&folder, or_else(attributes, USER_ID, USER_ID, FOLDER_MODE))?;
        Ok(folder)
    }

    /// The file that a write would replace, if there is one.
    pub fn replaced(&self, path: &Path, overwrites: bool) -> io::Result<Option<Stat>> {
        let stat = match self.resolve(path, OFlags::PATH | OFlags::NOFOLLOW) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => fstat(found?)?,
        };
        check_is_file(&stat)?;
        if overwrites { Ok(Some(stat)) } else { Err(Errno::EXIST.into()) }
    }

    /// Readers see the old file or the new one, and never a part.
    pub fn finish(
        &self,
        upload: &Upload,
        path: &Path,
        attributes: EntryAttributes,
        overwrites: bool,
    ) -> io::Result<VolumeEntry> {
        let whole = match self.replaced(path, overwrites)?.map(|old| self.describe(path, &old, None)) {
            Some(old) => or_else(attributes, old.uid, old.gid, old.mode & 0o777),
            None => or_else(attributes, USER_ID, USER_ID, FILE_MODE),
        };
        self.label(&upload.file, whole)?;
        upload.file.sync_all()?;
        let (above, name) = split(path)?;
        let above = self.make_folder(above, owner_of(attributes), true)?;
        match overwrites {
            true => renameat(CWD, &upload.path, &above, name)?,
            // NFS has no rename that replaces nothing.
            false => linkat(CWD, &upload.path, &above, name, AtFlags::empty())?,
        }
        fsync(&above)?;
        Ok(self.describe(path, &fstat(&upload.file)?, None))
    }

    pub fn delete(&self, path: &Path) -> io::Result<()> {
        let (above, name) = self.place_of(path)?;
        tree::remove(above.as_fd(), name)
    }

    /// At most `most` entries, from the one that follows `after`.
    pub fn list(
        &self,
        path: &Path,
        depth: u32,
        after: Option<&Path>,
        most: usize,
    ) -> io::Result<VolumeListing> {
        let mut page = Lister { files: self, after, most, listing: VolumeListing::default(), text_bytes: 0 };
        page.add(&self.resolve(path, OFlags::DIRECTORY)?, path, (depth as usize).min(MAX_PATH_DEPTH))?;
        Ok(page.listing)
    }
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent()
        .zip(path.file_name())
        .ok_or_else(|| invalid("it is the top of the volume: name a path in it"))
}

fn check_is_file(stat: &Stat) -> io::Result<()> {
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Ok(()),
        FileType::Directory => Err(invalid("it is a folder: name a file in it")),
        FileType::Symlink => Err(invalid("it is a link: name its target, or delete it first")),
        _ => Err(invalid("it is a pipe, a socket or a device: use a sandbox for those")),
    }
}

fn owner_of(mut attributes: EntryAttributes) -> EntryAttributes {
    attributes.mode = None;
    attributes
}

fn or_else(mut attributes: EntryAttributes, uid: u32, gid: u32, mode: u32) -> EntryAttributes {
    attributes.uid.get_or_insert(uid);
    attributes.gid.get_or_insert(gid);
    attributes.mode.get_or_insert(mode);
    attributes
}

struct Lister<'a> {
    files: &'a Files,
    after: Option<&'a Path>,
    most: usize,
    listing: VolumeListing,
    text_bytes: usize,
}

impl Lister<'_> {
    fn add(&mut self, folder: &OwnedFd, path: &Path, depth: usize) -> io::Result<()> {
        let names = names_in(folder)?.take(MAX_NAMES + 1);
        // A page's end comes back as text, so the order is that of the text.
        let names = names.map(|name| name.map(|name| (path.join(&*name.to_string_lossy()), name)));
        let mut names = names.collect::<Result<Vec<_>, _>>()?;
        if names.len() > MAX_NAMES {
            return Err(invalid("a folder has over a million entries: use a sandbox for it"));
        }
        names.retain(|(path, _)| {
            self.after.is_none_or(|after| after < path.as_path() || after.starts_with(path))
        });
        names.sort_unstable();
        for (path, name) in names {
            let name = std::os::unix::ffi::OsStrExt::from_bytes(name.to_bytes());
            let entry = match self.files.describe_in(folder, name, &path) {
                Err(error) if has_gone(error) => continue,
                entry => entry?,
            };
            let is_entered = entry.kind == EntryKind::Folder && depth > 1;
            if self.after.is_none_or(|after| after < path.as_path()) {
                if self.listing.entries.len() >= self.most || self.text_bytes > MAX_PAGE_TEXT_BYTES {
                    self.listing.has_more = true;
                    break;
                }
                self.text_bytes += entry.path.len() + entry.target.as_ref().map_or(0, String::len);
                self.listing.entries.push(entry);
            }
            match is_entered.then(|| open_folder(folder, name)) {
                Some(Err(error)) if has_gone(error) => {}
                Some(inner) => self.add(&inner?, &path, depth - 1)?,
                None => {}
            }
            if self.listing.has_more {
                break;
            }
        }
        Ok(())
    }
}
