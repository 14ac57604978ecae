//! Reports changes in a folder, through inotify.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{AtFlags, CWD, StatxFlags, statfs, statx};
use rustix::io::Errno;
use sandfleet_guest_protocol::filesystem::{Change, ChangeKind, Watch};
use sandfleet_guest_protocol::{RpcCode, RpcError};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::staging::is_staging;
use super::walk::{Walk, is_out_of_reach};
use super::{cannot, entry, threads};
use crate::descriptor::Descriptor;
use crate::users::{Accounts, User};

const MAX_WATCHERS: usize = 64;
static WATCHERS: Semaphore = Semaphore::const_new(MAX_WATCHERS);
/// For one watcher.
const MAX_FOLDERS: usize = 65_536;
/// In folders that appear at one time. They are gone through in the guest's loop, which must not be held up long.
const MAX_NEW_ENTRIES: usize = 100_000;
const READ_BYTES: usize = 8 << 10;
/// NFS, SMB, CIFS, SMB2 and FUSE.
const NETWORK_FILE_SYSTEMS: [u32; 5] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546];
const KINDS: [(ReadFlags, ChangeKind); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), ChangeKind::Create),
    (ReadFlags::MODIFY, ChangeKind::Write),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), ChangeKind::Remove),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), ChangeKind::Rename),
    (ReadFlags::ATTRIB, ChangeKind::Chmod),
];

pub(super) struct Watcher {
    tree: RefCell<Tree>,
    queue: Descriptor,
    _place: SemaphorePermit<'static>,
}

struct Tree {
    queue: OwnedFd,
    root: PathBuf,
    options: Watch,
    /// From the root, by inotify's number for each.
    folders: HashMap<i32, PathBuf>,
}

pub(super) fn lost() -> RpcError {
    RpcError::new(
        RpcCode::ResourceExhausted,
        "changes were lost, as they came faster than they were read: list the folder again",
    )
}

impl Watcher {
    pub async fn open(options: Watch, user: &User) -> Result<Self, RpcError> {
        let place = WATCHERS.try_acquire().map_err(|_| {
            RpcError::new(
                RpcCode::ResourceExhausted,
                format!("the sandbox has {MAX_WATCHERS} watchers: stop one first"),
            )
        })?;
        let root = user.resolve(&options.path);
        let tree =
            threads::run(move || Tree::open(root.clone(), options).map_err(cannot("watch", &root))).await?;
        let queue = tree.queue.try_clone().and_then(Descriptor::new).map_err(cannot("watch", &tree.root))?;
        Ok(Self { tree: RefCell::new(tree), queue, _place: place })
    }

    /// Some of the changes that wait. None if none do.
    pub fn take(&self) -> Option<Result<Vec<Change>, RpcError>> {
        self.tree.borrow_mut().read().transpose()
    }

    /// Safe to cancel.
    pub async fn next(&self) -> Result<Vec<Change>, RpcError> {
        // A batch can be long work, so others have their turn between two.
        tokio::task::yield_now().await;
        let taken =
            self.queue.when_readable(|| self.take().ok_or_else(|| ErrorKind::WouldBlock.into())).await;
        taken.map_err(|error| RpcError::new(RpcCode::Internal, error.to_string()))?
    }
}

/// A machine's root is FUSE too, but nothing outside the sandbox changes it.
fn is_on_network_mount(path: &Path) -> io::Result<bool> {
    let mount_of = |path: &Path| {
        let found = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok()?;
        (found.stx_mask & StatxFlags::MNT_ID.bits() != 0).then_some(found.stx_mnt_id)
    };
    let is_on_root = || mount_of(path).is_some_and(|mount| Some(mount) == mount_of(Path::new("/")));
    Ok(NETWORK_FILE_SYSTEMS.contains(&(statfs(path)?.f_type as u32)) && !is_on_root())
}

impl Tree {
    fn open(root: PathBuf, options: Watch) -> io::Result<Self> {
        let walk = Walk::of_folder(&root)?;
        if !options.allow_network_mounts && is_on_network_mount(&root)? {
            return Err(io::Error::other(
                "it is on a network mount, where changes may go unseen: allow network mounts",
            ));
        }
        let queue =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|error| match error {
                Errno::MFILE => {
                    io::Error::other("the worker's fs.inotify.max_user_instances is used up: stop a watcher")
                }
                other => other.into(),
            })?;
        let mut tree = Self { queue, root, options, folders: HashMap::new() };
        tree.watch(Path::new(""))?;
        if tree.options.recursive {
            tree.watch_beneath(Path::new(""), walk, |_, _| Ok(()))?;
        }
        Ok(tree)
    }

    fn watch(&mut self, folder: &Path) -> io::Result<()> {
        if self.folders.len() >= MAX_FOLDERS {
            return Err(io::Error::other(format!("it has over {MAX_FOLDERS} folders: watch a part of it")));
        }
        let wanted = KINDS
            .iter()
            .fold(WatchFlags::ONLYDIR, |all, (flags, _)| all | WatchFlags::from_bits_retain(flags.bits()));
        let number =
            inotify::add_watch(&self.queue, self.root.join(folder), wanted).map_err(|error| match error {
                Errno::NOSPC => {
                    io::Error::other("the worker's fs.inotify.max_user_watches is used up: watch less")
                }
                other => other.into(),
            })?;
        self.folders.insert(number, folder.to_owned());
        Ok(())
    }

    /// Each folder is watched before it is read, so that nothing falls between the two. `found` is given each
    /// entry, and whether it is a file with contents.
    fn watch_beneath(
        &mut self,
        folder: &Path,
        mut walk: Walk,
        mut found: impl FnMut(PathBuf, bool) -> io::Result<()>,
    ) -> io::Result<()> {
        while let Some((name, metadata)) = walk.next() {
            let Ok(metadata) = metadata else { continue };
            if metadata.is_dir() {
                match self.watch(&folder.join(&name)) {
                    Err(error) if is_out_of_reach(&error) => {}
                    watched => drop(watched.and_then(|()| walk.enter_if_possible(&name))?),
                }
            }
            found(folder.join(name), metadata.is_file() && metadata.len() > 0)?;
        }
        Ok(())
    }

    fn read(&mut self) -> Result<Option<Vec<Change>>, RpcError> {
        let Some(events) = self.read_events() else { return Ok(None) };
        let (mut changes, mut allowance) = (Vec::new(), MAX_NEW_ENTRIES);
        let mut failure = None;
        for (number, flags, name) in events {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                failure = Some(lost());
            } else if flags.contains(ReadFlags::IGNORED) {
                self.folders.remove(&number);
            } else if let Err(error) = self.follow(number, flags, name, &mut changes, &mut allowance)
                && !is_out_of_reach(&error)
            {
                failure = Some(cannot("go on watching", &self.root)(error));
            }
        }
        let accounts = self.options.include_entry.then(Accounts::read);
        let describe = |(name, kind): (PathBuf, ChangeKind)| Change {
            entry: accounts
                .as_ref()
                .filter(|_| !matches!(kind, ChangeKind::Remove | ChangeKind::Rename))
                .and_then(|accounts| entry::look_up(&self.root.join(&name), accounts).ok().map(Box::new)),
            name: name.to_string_lossy().into_owned(),
            kind,
        };
        failure.map_or_else(|| Ok(Some(changes.into_iter().map(describe).collect())), Err)
    }

    fn read_events(&self) -> Option<Vec<(i32, ReadFlags, Option<PathBuf>)>> {
        let mut buffer = [MaybeUninit::uninit(); READ_BYTES];
        let (mut reader, mut events) = (inotify::Reader::new(&self.queue, &mut buffer), Vec::new());
        while events.is_empty() || !reader.is_buffer_empty() {
            let event = reader.next().ok()?;
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).into());
            events.push((event.wd(), event.events(), name));
        }
        Some(events)
    }

    fn follow(
        &mut self,
        number: i32,
        flags: ReadFlags,
        name: Option<PathBuf>,
        changes: &mut Vec<(PathBuf, ChangeKind)>,
        allowance: &mut usize,
    ) -> io::Result<()> {
        let kind = KINDS.iter().find(|(wanted, _)| flags.intersects(*wanted));
        let Some((folder, &(_, kind))) = self.folders.get(&number).zip(kind) else { return Ok(()) };
        let Some(path) = name.map(|name| folder.join(name)) else {
            // Of any other folder, its parent tells the same.
            changes.extend(folder.as_os_str().is_empty().then(|| (".".into(), kind)));
            return Ok(());
        };
        if is_staging(&path) {
            return Ok(());
        }
        changes.push((path.clone(), kind));
        match kind {
            _ if !(self.options.recursive && flags.contains(ReadFlags::ISDIR)) => {}
            ChangeKind::Rename => {
                for (number, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                    let _ = inotify::remove_watch(&self.queue, number);
                }
            }
            ChangeKind::Create => {
                self.watch(&path)?;
                self.watch_beneath(&path, Walk::of_folder(&self.root.join(&path))?, |name, has_contents| {
                    *allowance = allowance.checked_sub(1).ok_or_else(|| {
                        io::Error::other(format!(
                            "over {MAX_NEW_ENTRIES} entries came at once: watch it anew"
                        ))
                    })?;
                    // What was put in a new folder before it was watched is told now, and so perhaps twice.
                    if flags.contains(ReadFlags::CREATE) {
                        changes.push((name.clone(), ChangeKind::Create));
                        changes.extend(has_contents.then_some((name, ChangeKind::Write)));
                    }
                    Ok(())
                })?;
            }
            _ => {}
        }
        Ok(())
    }
}
