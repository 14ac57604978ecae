//! The files that a machine knows, by the numbers that it knows them by.
//!
//! A node is a name in its parent, and no descriptor or inode of the host's. So it means the same after a restore on
//! another worker, and it keeps no volume busy. Two names of one file are two nodes.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::protocol::{Attributes, Outcome, ROOT_NODE, Time};

/// Less than the kernel takes at once.
const MAX_PATH_BYTES: usize = 3000;
/// Others can rearrange a volume, after which its nodes can seem to lie in each other.
const MAX_DEPTH: usize = 4096;

/// Who else changes a file, which decides what the machine may cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Zone {
    /// The sandbox's root: nobody else.
    Own,
    /// Its volumes: other sandboxes, at any time.
    Shared,
    /// The worker's read-only files: an upgrade.
    System,
    /// The lease, the output and the like: the agent.
    Handover,
}

/// Tells a file from one that has taken its name, even if that has also taken its inode.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    pub device: [u32; 2],
    pub inode: u64,
    pub born: Time,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Place {
    pub parent: u64,
    pub name: ByteBuf,
}

impl Place {
    pub fn new(parent: u64, name: &[u8]) -> Self {
        Self { parent, name: ByteBuf::from(name) }
    }
}

pub(super) struct OpenFile {
    pub file: File,
    pub is_writable: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Node {
    /// None for the root, and once the name is gone.
    place: Option<Place>,
    pub zone: Zone,
    /// The bits of a mode that give a file's type. These three are as the machine sees them.
    pub kind: u32,
    pub inode: u64,
    pub device: u32,
    lookups: u64,
    /// A folder stays while any node is in it, so that those keep their numbers.
    children: u64,
    /// How often the machine has the file open.
    pub readers: u32,
    pub writers: u32,
    /// As they were when the name went.
    pub last: Option<Box<Attributes>>,
    /// None after a restore, until the file is seen.
    #[serde(skip)]
    pub identity: Option<Identity>,
    /// All of the machine's handles share it.
    #[serde(skip)]
    pub open: Option<OpenFile>,
    /// The size and the time of the content that the machine may have cached.
    #[serde(skip)]
    pub cached: Option<(u64, Time)>,
}

impl Node {
    pub fn new(zone: Zone, kind: u32, inode: u64, device: u32) -> Self {
        Self {
            place: None,
            zone,
            kind,
            inode,
            device,
            lookups: 0,
            children: 0,
            readers: 0,
            writers: 0,
            last: None,
            identity: None,
            open: None,
            cached: None,
        }
    }

    pub fn place(&self) -> Option<&Place> {
        self.place.as_ref()
    }

    pub fn is_open(&self) -> bool {
        self.readers > 0 || self.writers > 0
    }

    /// Only the sandbox changes its root, where a file gets another inode when it is copied up from the image.
    pub fn is_still(&self, identity: Identity) -> bool {
        self.zone == Zone::Own
            || self.kind == libc::S_IFDIR
            || self.identity.is_none_or(|own| own == identity)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Nodes {
    all: HashMap<u64, Node>,
    /// No number is used twice.
    last_id: u64,
    #[serde(skip)]
    by_place: HashMap<Place, u64>,
}

impl Nodes {
    pub fn new() -> Self {
        let root = Node::new(Zone::System, libc::S_IFDIR, ROOT_NODE, 0);
        Self { all: HashMap::from([(ROOT_NODE, root)]), last_id: ROOT_NODE, by_place: HashMap::new() }
    }

    /// For nodes that were saved.
    pub fn index(&mut self) {
        self.by_place = self.all.iter().filter_map(|(&id, node)| Some((node.place.clone()?, id))).collect();
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Node)> {
        self.all.iter().map(|(&id, node)| (id, node))
    }

    pub fn get(&self, id: u64) -> Outcome<&Node> {
        self.all.get(&id).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: u64) -> Outcome<&mut Node> {
        self.all.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn at(&self, place: &Place) -> Option<u64> {
        self.by_place.get(place).copied()
    }

    pub fn add(&mut self, place: Place, node: Node) -> u64 {
        self.last_id += 1;
        self.all.insert(self.last_id, node);
        self.put(Some(self.last_id), place);
        self.last_id
    }

    pub fn count_lookup(&mut self, id: u64) {
        self.all.entry(id).and_modify(|node| node.lookups = node.lookups.saturating_add(1));
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        self.all.entry(id).and_modify(|node| node.lookups = node.lookups.saturating_sub(lookups));
        self.drop_if_unused(id);
    }

    /// Whatever had that place loses its name.
    pub fn put(&mut self, id: Option<u64>, place: Place) {
        let replaced = self.take(&place);
        if let Some((id, node)) = id.and_then(|id| Some((id, self.all.get_mut(&id)?))) {
            node.place = Some(place.clone());
            self.all.entry(place.parent).and_modify(|parent| parent.children += 1);
            self.by_place.insert(place, id);
        }
        replaced.into_iter().for_each(|id| self.drop_if_unused(id));
    }

    /// Gives the node that had the place, which then has none.
    pub fn take(&mut self, place: &Place) -> Option<u64> {
        let id = self.by_place.remove(place)?;
        self.all.entry(id).and_modify(|node| node.place = None);
        self.all.entry(place.parent).and_modify(|parent| parent.children = parent.children.saturating_sub(1));
        Some(id)
    }

    fn drop_if_unused(&mut self, mut id: u64) {
        while id != ROOT_NODE && self.all.get(&id).is_some_and(|node| node.lookups == 0 && node.children == 0)
        {
            let Some(place) = self.all.remove(&id).and_then(|node| node.place) else { return };
            self.take(&place);
            id = place.parent;
        }
    }

    /// From the top down.
    pub fn names_to(&self, mut id: u64) -> Outcome<Vec<&[u8]>> {
        let mut names = Vec::new();
        while id != ROOT_NODE {
            let place = self.get(id)?.place.as_ref().ok_or(Errno::NOENT)?;
            if names.len() == MAX_DEPTH {
                return Err(Errno::LOOP);
            }
            names.push(&place.name[..]);
            id = place.parent;
        }
        names.reverse();
        Ok(names)
    }

    /// Follows no link, and never waits for a pipe that has taken a file's place.
    pub fn open(&self, export: &OwnedFd, id: u64, flags: OFlags) -> Outcome<OwnedFd> {
        let open = |from: &Option<OwnedFd>, path: &[u8], flags: OFlags| {
            let from = from.as_ref().unwrap_or(export).as_fd();
            let waiting = if flags.contains(OFlags::PATH) { OFlags::empty() } else { OFlags::NONBLOCK };
            let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
            openat2(from, path, flags | waiting | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty(), resolve)
        };
        let (mut from, mut path) = (None, b".".to_vec());
        for name in self.names_to(id)? {
            if path.len() > MAX_PATH_BYTES {
                from = Some(open(&from, &path, OFlags::PATH | OFlags::DIRECTORY)?);
                path.truncate(1);
            }
            path.push(b'/');
            path.extend_from_slice(name);
        }
        open(&from, &path, flags)
    }
}
