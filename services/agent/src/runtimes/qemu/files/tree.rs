//! The export as a machine sees it: which node a name is, what its attributes are, and its descriptor.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, OFlags, Statx, StatxAttributes, StatxFlags, StatxTimestamp, statx};
use rustix::io::Errno;
use sandfleet_guest_protocol::machine::{HANDOVER_FOLDER, ROOT_FOLDER, SLOTS_FOLDER};

use super::extended;
use super::listings::hash;
use super::nodes::{Identity, Node, Nodes, OpenFile, Place, Zone};
use super::protocol::{Attributes, Entry, Outcome, ROOT_NODE, Time, numbers};

const SET_ID_BITS: u32 = libc::S_ISUID | libc::S_ISGID;
const FOR_EVER_SECONDS: u64 = 1 << 25;
const SYSTEM_SECONDS: u64 = 60;
/// JavaScript holds no wider number.
const INODE_BITS: u32 = 53;

pub(super) struct Tree {
    pub export: OwnedFd,
    pub nodes: Nodes,
    /// A restored disk gives its inodes out anew, and those must not look like the ones that the machine remembers.
    pub restores: u64,
}

/// A file as the host has it, with its type and device as the machine is to see them.
pub(super) struct Found {
    pub status: Statx,
    pub kind: u32,
    device: u32,
}

fn time(stamp: StatxTimestamp) -> Time {
    (stamp.tv_sec, stamp.tv_nsec)
}

/// With an empty `name`, of `from` itself.
pub(super) fn status_of(from: impl AsFd, name: &[u8]) -> Outcome<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    statx(from, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub(super) fn identity_of(status: &Statx) -> Identity {
    let device = [status.stx_dev_major, status.stx_dev_minor];
    Identity { device, inode: status.stx_ino, born: time(status.stx_btime) }
}

fn kind_of(status: &Statx) -> u32 {
    u32::from(status.stx_mode) & libc::S_IFMT
}

pub(super) fn find(folder: impl AsFd, name: &[u8]) -> Outcome<Found> {
    let status = status_of(&folder, name)?;
    let may_be_device = kind_of(&status) == libc::S_IFREG && status.stx_size == 0;
    let device = may_be_device.then(|| extended::device_at(&folder, name)).flatten();
    let (kind, device) = device.unwrap_or((kind_of(&status), 0));
    Ok(Found { status, kind, device })
}

impl Zone {
    /// For how long the machine may believe what a name leads to.
    pub fn seconds(self) -> u64 {
        match self {
            Self::Own => FOR_EVER_SECONDS,
            Self::System => SYSTEM_SECONDS,
            Self::Shared | Self::Handover => 0,
        }
    }
}

impl Node {
    /// On the host it is a file or a folder, and so can be opened.
    pub fn is_plain(&self) -> bool {
        matches!(self.kind, libc::S_IFREG | libc::S_IFDIR) || extended::is_device(self.kind)
    }

    /// Another name can lead to the file, through which it changes with no word to this node.
    pub fn has_other_writers(&self, attributes: &Attributes) -> bool {
        self.zone == Zone::Shared
            || (self.zone == Zone::Own && self.kind != libc::S_IFDIR && attributes.links > 1)
    }

    pub fn seconds_for(&self, attributes: &Attributes) -> u64 {
        // The host clears these bits at a write, and does not say so.
        let has_set_id = self.kind == libc::S_IFREG && attributes.mode & SET_ID_BITS != 0;
        if has_set_id || self.has_other_writers(attributes) { 0 } else { self.zone.seconds() }
    }

    fn attributes(&self, status: &Statx) -> Attributes {
        // The owners of the worker's files are none of the sandbox's, and nobody is to become one by running a program.
        let is_workers = self.zone == Zone::System;
        let permissions = u32::from(status.stx_mode) & if is_workers { 0o1777 } else { 0o7777 };
        let [uid, gid] = if is_workers { [0, 0] } else { [status.stx_uid, status.stx_gid] };
        Attributes {
            inode: self.inode,
            size: status.stx_size,
            blocks: status.stx_blocks,
            accessed: time(status.stx_atime),
            modified: time(status.stx_mtime),
            changed: time(status.stx_ctime),
            mode: self.kind | permissions,
            links: status.stx_nlink,
            uid,
            gid,
            device: self.device,
        }
    }

    /// On this error the machine looks the name up again.
    fn check(&mut self, status: &Statx) -> Outcome<()> {
        let is_of_its_kind = kind_of(status) == self.kind
            || (extended::is_device(self.kind) && kind_of(status) == libc::S_IFREG);
        if !is_of_its_kind || !self.is_still(identity_of(status)) {
            return Err(Errno::STALE);
        }
        self.identity = Some(identity_of(status));
        Ok(())
    }
}

impl Tree {
    pub fn folder(&self, id: u64) -> Outcome<OwnedFd> {
        self.nodes.open(&self.export, id, OFlags::PATH | OFlags::DIRECTORY)
    }

    /// The export has several file systems, and the machine sees one.
    pub fn inode_for(&self, status: &Statx) -> u64 {
        let whose = numbers(&[status.stx_ino, self.restores], &[status.stx_dev_major, status.stx_dev_minor]);
        (hash(&whose) >> (u64::BITS - INODE_BITS)).max(ROOT_NODE + 1)
    }

    fn zone_at(&self, place: &Place, status: &Statx) -> Outcome<Zone> {
        Ok(match (self.nodes.get(place.parent)?.zone, str::from_utf8(&place.name)) {
            (Zone::Own, _) if status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => Zone::System,
            (zone, _) if place.parent != ROOT_NODE => zone,
            (_, Ok(ROOT_FOLDER)) => Zone::Own,
            (_, Ok(HANDOVER_FOLDER)) => Zone::Handover,
            (_, Ok(name)) if SLOTS_FOLDER.split('/').next() == Some(name) => Zone::Shared,
            _ => Zone::System,
        })
    }

    /// The machine counts this as a lookup of the node.
    pub fn enter(&mut self, place: Place, Found { status, kind, device }: Found) -> Outcome<Entry> {
        let (zone, identity) = (self.zone_at(&place, &status)?, identity_of(&status));
        let is_same = |node: &Node| {
            // The machine never reads a link twice, and after a restore nobody knows whether it is the one that it was.
            let is_doubtful = kind == libc::S_IFLNK && zone != Zone::Own && node.identity.is_none();
            (node.zone, node.kind, node.device) == (zone, kind, device)
                && node.is_still(identity)
                && !is_doubtful
        };
        let known = self.nodes.at(&place).filter(|&id| self.nodes.get(id).is_ok_and(is_same));
        let inode = self.inode_for(&status);
        let id = known.unwrap_or_else(|| self.nodes.add(place, Node::new(zone, kind, inode, device)));
        self.nodes.count_lookup(id);
        let node = self.nodes.get_mut(id)?;
        node.identity = Some(identity);
        let attributes = node.attributes(&status);
        let attribute_seconds = node.seconds_for(&attributes);
        Ok(Entry { node: id, name_seconds: zone.seconds(), attribute_seconds, attributes })
    }

    pub fn attributes(&mut self, id: u64) -> Outcome<Attributes> {
        let node = self.nodes.get(id)?;
        if let Some(open) = &node.open {
            return Ok(node.attributes(&status_of(&open.file, b"")?));
        }
        if let Some(last) = &node.last {
            return Ok(Attributes { links: 0, ..Attributes::clone(last) });
        }
        let status = status_of(self.nodes.open(&self.export, id, OFlags::PATH)?, b"")?;
        let node = self.nodes.get_mut(id)?;
        node.check(&status)?;
        Ok(node.attributes(&status))
    }

    /// Opens it if need be, until the node is [settled](Self::settle).
    pub fn file(&mut self, id: u64, writes: bool) -> Outcome<&File> {
        let node = self.nodes.get(id)?;
        if !node.open.as_ref().is_some_and(|open| open.is_writable || !writes) {
            self.reopen(id, writes)?;
        }
        self.nodes.get(id)?.open.as_ref().map(|open| &open.file).ok_or(Errno::BADF)
    }

    fn reopen(&mut self, id: u64, is_writable: bool) -> Outcome<()> {
        if !self.nodes.get(id)?.is_plain() {
            return Err(Errno::PERM);
        }
        let file =
            self.nodes.open(&self.export, id, if is_writable { OFlags::RDWR } else { OFlags::RDONLY })?;
        let node = self.nodes.get_mut(id)?;
        node.check(&status_of(&file, b"")?)?;
        node.open = Some(OpenFile { file: file.into(), is_writable });
        Ok(())
    }

    /// Keeps no more open than the machine has. A volume cannot turn read-only while a file is open for writing.
    pub fn settle(&mut self, id: u64) {
        let Ok(node) = self.nodes.get_mut(id) else { return };
        if !node.is_open() {
            node.open = None;
        } else if node.zone == Zone::Shared
            && node.writers == 0
            && node.open.as_ref().is_some_and(|it| it.is_writable)
        {
            // A file with no name stays as it is.
            let _ = self.reopen(id, false);
        }
    }

    /// Has `remove` take a name away, and keeps what the machine may still ask of its file.
    pub fn unname(&mut self, place: Place, remove: impl FnOnce() -> Outcome<()>) -> Outcome<()> {
        let Some(id) = self.nodes.at(&place) else { return remove() };
        let node = self.nodes.get(id)?;
        let (is_open, writes) = (node.is_open(), node.writers > 0);
        if is_open {
            let _ = self.file(id, writes);
        }
        let last = self.attributes(id).ok();
        remove()?;
        self.nodes.get_mut(id)?.last = last.map(Box::new);
        self.nodes.put(None, place);
        Ok(())
    }
}
