//! The folder that is being filled, and the only code that resolves a layer's paths.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec};
use rustix::io::Errno;

use super::attributes::{Attributes, set_time};

const AS_FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
/// What an entry takes on a disk besides its content, roughly.
const ENTRY_BYTES: u64 = 4096;
/// Removal recurses.
const MAX_DEPTH: usize = 256;
/// The kernel gives up on a path if anything on the machine is renamed or mounted meanwhile.
const ATTEMPTS: usize = 64;

/// For all the layers of one folder together.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub bytes: u64,
    pub entries: u64,
}

pub(super) struct Budget {
    limits: Limits,
    pub bytes: u64,
    entries: u64,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, bytes: 0, entries: 0 }
    }

    pub fn visit(&mut self) -> anyhow::Result<()> {
        self.entries += 1;
        ensure!(self.entries <= self.limits.entries, "it has over {} files", self.limits.entries);
        Ok(())
    }

    pub fn spend(&mut self, content: u64) -> anyhow::Result<()> {
        self.bytes = self.bytes.saturating_add(content).saturating_add(ENTRY_BYTES);
        let most = self.limits.bytes;
        ensure!(self.bytes <= most, "it unpacks to more than the {} MiB that there is room for", most >> 20);
        self.visit()
    }
}

pub(super) struct Tree {
    root: OwnedFd,
    /// Entries mostly come folder by folder.
    current: Option<(PathBuf, Folder)>,
}

pub(super) struct Folder {
    pub fd: OwnedFd,
    /// On the host, with no link in it.
    pub path: PathBuf,
    /// The folder's time, to be put back once its entries are made.
    modified: Timespec,
}

impl Tree {
    pub fn create(folder: &Path) -> anyhow::Result<Self> {
        std::fs::create_dir(folder)?;
        let root = fs::open(folder, AS_FOLDER, Mode::empty())?;
        let given = Attributes::of_unnamed_folder().give_to(&root);
        given.context("cannot give files to a sandbox's users: run the agent as root")?;
        Ok(Self { root, current: None })
    }

    pub fn root(&self) -> &OwnedFd {
        &self.root
    }

    fn resolve(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let path = Path::new(".").join(path);
        let how = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
        let mut attempts =
            (0..ATTEMPTS).map(|_| fs::openat2(&self.root, &path, AS_FOLDER, Mode::empty(), how));
        attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    }

    /// The folder that holds `path`, and its name there.
    pub fn find(&self, path: &Path) -> anyhow::Result<(OwnedFd, OsString)> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it links to the root")?;
        Ok((self.resolve(parent).context("its target is not in the image")?, name.to_owned()))
    }

    /// Makes whatever folders are missing.
    pub fn enter(&mut self, path: &Path, budget: &mut Budget) -> anyhow::Result<&Folder> {
        let current = match self.current.take_if(|(current, _)| current == path) {
            Some(current) => current,
            None => {
                self.leave()?;
                (path.to_owned(), self.open_or_make(path, budget)?)
            }
        };
        Ok(&self.current.insert(current).1)
    }

    pub fn leave(&mut self) -> io::Result<()> {
        self.current.take().map_or(Ok(()), |(_, folder)| set_time(&folder.fd, folder.modified))
    }

    fn open_or_make(&self, path: &Path, budget: &mut Budget) -> anyhow::Result<Folder> {
        match self.resolve(path) {
            Err(Errno::NOENT) => {}
            found => return Folder::of(found.context("its folder cannot be opened")?),
        }
        let mut folder = Folder::of(self.root.try_clone()?)?;
        let mut reached = PathBuf::new();
        for name in path {
            reached.push(name);
            if matches!(self.resolve(&reached), Err(Errno::NOENT)) {
                budget.spend(0)?;
                fs::mkdirat(&folder.fd, name, Mode::RWXU).context("its folder is a link to nothing")?;
                Attributes::of_unnamed_folder().give_to(folder.open(name)?)?;
            }
            folder = Folder::of(self.resolve(&reached)?)?;
        }
        Ok(folder)
    }
}

impl Folder {
    fn of(fd: OwnedFd) -> anyhow::Result<Self> {
        let path = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
        ensure!(path.iter().count() <= MAX_DEPTH, "it lies more than {MAX_DEPTH} folders deep");
        let stat = fs::fstat(&fd)?;
        let modified = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec.try_into()? };
        Ok(Self { modified, fd, path })
    }

    fn open(&self, name: &OsStr) -> rustix::io::Result<OwnedFd> {
        fs::openat(&self.fd, name, AS_FOLDER | OFlags::NOFOLLOW, Mode::empty())
    }

    /// One that is there keeps what it holds. Anything else there is replaced.
    pub fn make_folder(&self, name: &OsStr) -> io::Result<OwnedFd> {
        let found = fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW);
        if !found.is_ok_and(|found| FileType::from_raw_mode(found.st_mode) == FileType::Directory) {
            self.remove(name)?;
            fs::mkdirat(&self.fd, name, Mode::RWXU)?;
        }
        Ok(self.open(name)?)
    }

    pub fn remove(&self, name: &OsStr) -> io::Result<()> {
        match fs::unlinkat(&self.fd, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(Errno::ISDIR) => std::fs::remove_dir_all(self.path.join(name)),
            Err(error) => Err(error.into()),
        }
    }
}
