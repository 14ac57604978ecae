//! Carries out a machine's file requests. Its kernel has checked the rights of its users, and the host's mounts decide
//! what the machine as a whole may change.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{
    self, AtFlags, FallocateFlags, FileType, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW,
    UTIME_OMIT, Uid, XattrFlags,
};
use rustix::io::{Errno, ReadWriteFlags, pread, pwritev2};

use super::extended;
use super::listings::{self, Listings};
use super::nodes::{Node, OpenFile, Place, Zone};
use super::protocol::{
    self, CACHE_FOLDER, Changes, DIRECT_IO, Entry, KEEP_CACHE, Operation, Outcome, ROOT_NODE, Time, numbers,
};
use super::tree::{Tree, find};

/// The files of the handover are on the worker's own disk.
const MAX_HANDOVER_BYTES: u64 = 1 << 20;
/// A file that changed more lately could change again, and keep its time.
const CLOCK_TICK: Duration = Duration::from_millis(50);
/// A handle says only how the file was opened.
const READER: u64 = 0;
const WRITER: u64 = 1;

pub(super) struct FileSystem {
    pub tree: Tree,
    listings: Listings,
}

fn nothing(outcome: Outcome<()>) -> Outcome<Vec<u8>> {
    outcome.map(|()| Vec::new())
}

fn timespec(time: Option<Option<Time>>) -> Timespec {
    match time {
        Some(Some((tv_sec, nanos))) => Timespec { tv_sec, tv_nsec: nanos.into() },
        Some(None) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
    }
}

fn is_settled((seconds, nanos): Time) -> bool {
    let changed = Duration::from_secs(seconds.try_into().unwrap_or(0))
        .saturating_add(Duration::from_nanos(nanos.into()));
    changed < UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(CLOCK_TICK)
}

impl FileSystem {
    pub fn new(tree: Tree) -> Self {
        Self { tree, listings: Listings::default() }
    }

    /// Gives the body of the reply.
    pub fn carry_out(&mut self, id: u64, operation: Operation<'_>) -> Outcome<Vec<u8>> {
        let outcome = self.dispatch(id, operation);
        self.tree.settle(id);
        outcome
    }

    fn dispatch(&mut self, id: u64, operation: Operation<'_>) -> Outcome<Vec<u8>> {
        let encode = |entry: Entry| entry.encode();
        match operation {
            Operation::Init { max_readahead, features } => Ok(protocol::init(max_readahead, features)),
            Operation::Lookup { name } => self.look_up(id, name),
            Operation::Forget(nodes) => {
                nodes.into_iter().for_each(|(id, lookups)| self.tree.nodes.forget(id, lookups));
                Ok(Vec::new())
            }
            Operation::GetAttributes => self.describe(id),
            Operation::SetAttributes(changes) => self.change(id, changes).and_then(|()| self.describe(id)),
            Operation::ReadLink => {
                let link = self.tree.nodes.open(&self.tree.export, id, OFlags::PATH)?;
                Ok(fs::readlinkat(link, "", Vec::new())?.into_bytes())
            }
            Operation::Symlink { name, target } => {
                self.make(id, name, |folder| fs::symlinkat(target, folder, name)).map(encode)
            }
            Operation::MakeNode { name, mode, device } => {
                let make = |folder: &OwnedFd| match extended::is_device(mode) {
                    true => extended::make_device(folder, name, mode, device),
                    false => {
                        fs::mknodat(folder, name, FileType::from_raw_mode(mode), Mode::from_raw_mode(mode), 0)
                    }
                };
                self.make(id, name, make).map(encode)
            }
            Operation::MakeFolder { name, mode } => {
                self.make(id, name, |folder| fs::mkdirat(folder, name, Mode::from_raw_mode(mode))).map(encode)
            }
            Operation::Remove { name, is_folder } => {
                let (folder, flags) = (
                    self.folder_to_change(id)?,
                    if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() },
                );
                nothing(self.tree.unname(Place::new(id, name), || fs::unlinkat(folder, name, flags)))
            }
            Operation::Rename { name, new_parent, new_name, flags } => {
                let flags = RenameFlags::from_bits_retain(flags);
                nothing(self.rename(Place::new(id, name), Place::new(new_parent, new_name), flags))
            }
            Operation::Link { source, name } => self.link(source, id, name).map(encode),
            Operation::Open { flags } => self.open(id, flags),
            Operation::Create { name, flags, mode } => self.create(id, name, flags, mode),
            Operation::Read { offset, size } => self.read(id, offset, size),
            Operation::Write { offset, appends, data } => self.write(id, offset, appends, data),
            Operation::Allocate { offset, length, mode } => {
                self.ensure_changeable(id)?;
                nothing(fs::fallocate(
                    self.tree.file(id, true)?,
                    FallocateFlags::from_bits_retain(mode),
                    offset,
                    length,
                ))
            }
            // No sandbox outlives its worker, and so only a volume has anything to gain.
            Operation::Sync if self.node(id)?.zone == Zone::Shared => {
                nothing(fs::fsync(self.tree.file(id, false)?))
            }
            Operation::Sync | Operation::ReleaseFolder => Ok(Vec::new()),
            Operation::Release { handle } => {
                let node = self.tree.nodes.get_mut(id)?;
                let count = if handle == WRITER { &mut node.writers } else { &mut node.readers };
                *count = count.saturating_sub(1);
                Ok(Vec::new())
            }
            Operation::StatFs => self.measure(id),
            Operation::SetXattr { name, value, flags } => {
                let (name, flags) = (extended::name_on_host(name)?, XattrFlags::from_bits_retain(flags));
                self.ensure_changeable(id)?;
                nothing(fs::fsetxattr(self.tree.file(id, false)?, &name[..], value, flags))
            }
            Operation::GetXattr { name, size } if self.has_xattrs(id)? => {
                extended::reply(extended::get(self.tree.file(id, false)?, name)?, size)
            }
            Operation::ListXattrs { size } if self.has_xattrs(id)? => {
                extended::reply(extended::list(self.tree.file(id, false)?)?, size)
            }
            Operation::RemoveXattr { name } if self.has_xattrs(id)? => {
                nothing(fs::fremovexattr(self.tree.file(id, false)?, &extended::name_on_host(name)?[..]))
            }
            Operation::GetXattr { .. } | Operation::RemoveXattr { .. } => Err(Errno::NODATA),
            Operation::ListXattrs { size } => extended::reply(Vec::new(), size),
            Operation::OpenFolder => {
                let is_own = self.node(id)?.zone == Zone::Own;
                Ok(protocol::opened(READER, if is_own { KEEP_CACHE | CACHE_FOLDER } else { 0 }))
            }
            Operation::ReadFolder { offset, size, with_entries } => self.list(id, offset, size, with_entries),
        }
    }

    fn node(&self, id: u64) -> Outcome<&Node> {
        self.tree.nodes.get(id)
    }

    fn ensure_changeable(&self, id: u64) -> Outcome<()> {
        if matches!(self.node(id)?.zone, Zone::Own | Zone::Shared) { Ok(()) } else { Err(Errno::ROFS) }
    }

    fn folder_to_change(&self, id: u64) -> Outcome<OwnedFd> {
        self.ensure_changeable(id).and_then(|()| self.tree.folder(id))
    }

    fn has_xattrs(&self, id: u64) -> Outcome<bool> {
        Ok(self.node(id)?.is_plain() && self.ensure_changeable(id).is_ok())
    }

    fn look_up(&mut self, parent: u64, name: &[u8]) -> Outcome<Vec<u8>> {
        let place = Place::new(parent, name);
        match find(self.tree.folder(parent)?, name) {
            Ok(found) => Ok(self.tree.enter(place, found)?.encode()),
            Err(Errno::NOENT) => {
                self.tree.nodes.put(None, place);
                Ok(protocol::no_entry(self.node(parent)?.zone.seconds()))
            }
            Err(error) => Err(error),
        }
    }

    fn describe(&mut self, id: u64) -> Outcome<Vec<u8>> {
        let attributes = self.tree.attributes(id)?;
        Ok(attributes.valid_for(self.node(id)?.seconds_for(&attributes)))
    }

    fn make(
        &mut self,
        parent: u64,
        name: &[u8],
        make: impl FnOnce(&OwnedFd) -> Outcome<()>,
    ) -> Outcome<Entry> {
        let (folder, place) = (self.folder_to_change(parent)?, Place::new(parent, name));
        make(&folder)?;
        // Another sandbox may have removed a file that had this name.
        self.tree.nodes.put(None, place.clone());
        self.tree.enter(place, find(&folder, name)?)
    }

    fn link(&mut self, source: u64, parent: u64, name: &[u8]) -> Outcome<Entry> {
        let (from, inode) =
            (self.node(source)?.place().cloned().ok_or(Errno::NOENT)?, self.node(source)?.inode);
        let from_folder = self.tree.folder(from.parent)?;
        let link = |folder: &OwnedFd| fs::linkat(from_folder, &from.name[..], folder, name, AtFlags::empty());
        let mut entry = self.make(parent, name, link)?;
        self.tree.nodes.get_mut(entry.node)?.inode = inode;
        entry.attributes.inode = inode;
        Ok(entry)
    }

    fn rename(&mut self, from: Place, to: Place, flags: RenameFlags) -> Outcome<()> {
        let [from_folder, to_folder] =
            [self.folder_to_change(from.parent)?, self.folder_to_change(to.parent)?];
        let on_host = flags.difference(RenameFlags::WHITEOUT);
        let rename = || fs::renameat_with(&from_folder, &from.name[..], &to_folder, &to.name[..], on_host);
        if flags.contains(RenameFlags::EXCHANGE) {
            rename()?;
        } else {
            self.tree.unname(to.clone(), rename)?;
        }
        let [moved, exchanged] = [&from, &to].map(|place| self.tree.nodes.take(place));
        self.tree.nodes.put(moved, to);
        self.tree.nodes.put(exchanged, from.clone());
        if flags.contains(RenameFlags::WHITEOUT) {
            extended::make_device(from_folder, &from.name, libc::S_IFCHR, 0)?;
        }
        Ok(())
    }

    fn change(&mut self, id: u64, Changes { mode, uid, gid, size, times }: Changes) -> Outcome<()> {
        self.ensure_changeable(id)?;
        let (uid, gid, mode) =
            (uid.map(Uid::from_raw), gid.map(Gid::from_raw), mode.map(Mode::from_raw_mode));
        let changes_owner = uid.is_some() || gid.is_some();
        let times = times
            .iter()
            .any(Option::is_some)
            .then(|| Timestamps { last_access: timespec(times[0]), last_modification: timespec(times[1]) });
        let node = self.node(id)?;
        if node.place().is_none() && node.open.is_none() {
            // Only the machine has it, as with a pipe that is open and has been removed.
            return Ok(());
        }
        if let Some(place) = node.place().filter(|_| !node.is_plain()) {
            let (folder, name, flags) =
                (self.tree.folder(place.parent)?, &place.name[..], AtFlags::SYMLINK_NOFOLLOW);
            changes_owner.then(|| fs::chownat(&folder, name, uid, gid, flags)).transpose()?;
            let mode = mode.filter(|_| node.kind != libc::S_IFLNK);
            mode.map(|mode| fs::chmodat(&folder, name, mode, AtFlags::empty())).transpose()?;
            return times.map_or(Ok(()), |times| fs::utimensat(&folder, name, &times, flags));
        }
        let file = self.tree.file(id, size.is_some())?;
        size.map(|size| fs::ftruncate(file, size)).transpose()?;
        changes_owner.then(|| fs::fchown(file, uid, gid)).transpose()?;
        mode.map(|mode| fs::fchmod(file, mode)).transpose()?;
        times.map_or(Ok(()), |times| fs::futimens(file, &times))
    }

    fn open(&mut self, id: u64, flags: i32) -> Outcome<Vec<u8>> {
        let writes = flags & libc::O_ACCMODE != libc::O_RDONLY;
        // On `STALE` the machine looks the name up again, and may then make the file.
        self.tree
            .file(id, writes)
            .map_err(|error| if error == Errno::NOENT { Errno::STALE } else { error })?;
        let attributes = self.tree.attributes(id)?;
        let node = self.tree.nodes.get_mut(id)?;
        let content = Some((attributes.size, attributes.changed)).filter(|_| is_settled(attributes.changed));
        let is_unchanged = std::mem::replace(&mut node.cached, content) == content && content.is_some();
        let only_appends = flags & (libc::O_ACCMODE | libc::O_APPEND) == libc::O_WRONLY | libc::O_APPEND;
        let caching = match node.zone {
            Zone::Handover => DIRECT_IO,
            // The machine cannot know where such a write lands.
            Zone::Shared if only_appends => DIRECT_IO,
            _ if is_unchanged || !node.has_other_writers(&attributes) => KEEP_CACHE,
            _ => 0,
        };
        let count = if writes { &mut node.writers } else { &mut node.readers };
        *count = count.saturating_add(1);
        Ok(protocol::opened(if writes { WRITER } else { READER }, caching))
    }

    fn create(&mut self, parent: u64, name: &[u8], flags: i32, mode: u32) -> Outcome<Vec<u8>> {
        let mut created = None;
        let entry = self.make(parent, name, |folder| {
            let new = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            created = Some(fs::openat(folder, name, new, Mode::from_raw_mode(mode))?);
            Ok(())
        });
        let entry = match entry {
            // Another sandbox has just made it.
            Err(Errno::EXIST) if flags & libc::O_EXCL == 0 => return Err(Errno::STALE),
            entry => entry?,
        };
        self.tree.nodes.get_mut(entry.node)?.open =
            created.map(|file| OpenFile { file: file.into(), is_writable: true });
        let opened = self.open(entry.node, flags);
        self.tree.settle(entry.node);
        Ok([entry.encode(), opened?].concat())
    }

    /// To the machine a short read is the end of the file.
    fn read(&mut self, id: u64, offset: u64, size: usize) -> Outcome<Vec<u8>> {
        let (file, mut data, mut filled) = (self.tree.file(id, false)?, vec![0_u8; size], 0);
        while filled < size {
            match pread(file, &mut data[filled..], offset.saturating_add(filled as u64))? {
                0 => break,
                count => filled += count,
            }
        }
        data.truncate(filled);
        Ok(data)
    }

    fn write(&mut self, id: u64, offset: u64, appends: bool, data: &[u8]) -> Outcome<Vec<u8>> {
        let zone = self.node(id)?.zone;
        let max_bytes = if zone == Zone::Handover { MAX_HANDOVER_BYTES } else { i64::MAX.cast_unsigned() };
        if offset.saturating_add(data.len() as u64) > max_bytes {
            return Err(Errno::FBIG);
        }
        let flags =
            if appends && zone == Zone::Shared { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        let written = pwritev2(self.tree.file(id, true)?, &[IoSlice::new(data)], offset, flags)?;
        Ok(numbers(&[], &[written as u32, 0]))
    }

    fn measure(&mut self, id: u64) -> Outcome<Vec<u8>> {
        let disk = match &self.node(id)?.open {
            Some(open) => fs::fstatvfs(&open.file),
            None => fs::fstatvfs(self.tree.nodes.open(&self.tree.export, id, OFlags::PATH)?),
        }?;
        let counts = [disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree];
        let sizes = [disk.f_bsize, disk.f_namemax, disk.f_frsize].map(|size| size as u32);
        Ok(numbers(&counts, &[&sizes[..], &[0; 7]].concat()))
    }

    fn list(&mut self, id: u64, offset: u64, size: usize, with_entries: bool) -> Outcome<Vec<u8>> {
        let folder = self.tree.folder(id)?;
        let listing = match self.listings.take(id).filter(|_| offset > 0) {
            Some(listing) => listing,
            None => listings::read(self.tree.nodes.open(&self.tree.export, id, OFlags::DIRECTORY)?)?,
        };
        let mut body = Vec::new();
        for (offset, name) in &listing[listing.partition_point(|(own, _)| *own <= offset)..] {
            if body.len() + protocol::folder_record_bytes(name, with_entries) > size {
                break;
            }
            let (entry, inode, mode) = if name == b"." || name == b".." {
                let parent = self.node(id)?.place().map_or(ROOT_NODE, |place| place.parent);
                (
                    protocol::no_entry(0),
                    self.node(if name == b"." { id } else { parent })?.inode,
                    libc::S_IFDIR,
                )
            } else {
                let (place, found) = match find(&folder, name) {
                    Err(Errno::NOENT) => continue,
                    found => (Place::new(id, name), found?),
                };
                if with_entries {
                    let entry = self.tree.enter(place, found)?;
                    (entry.encode(), entry.attributes.inode, entry.attributes.mode)
                } else {
                    let known = self.tree.nodes.at(&place).and_then(|id| self.node(id).ok());
                    (
                        Vec::new(),
                        known.map_or(self.tree.inode_for(&found.status), |node| node.inode),
                        found.kind,
                    )
                }
            };
            if with_entries {
                body.extend(entry);
            }
            body.extend(protocol::folder_record(name, *offset, inode, mode));
        }
        if !body.is_empty() {
            self.listings.keep(id, listing);
        }
        Ok(body)
    }
}
