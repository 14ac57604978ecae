//! Writes a folder as a tar. The same files always give the same bytes, and no link is ever followed.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use sandfleet_events::excerpt;
use tar::{Builder, EntryType, Header};

use crate::limits::MAX_ENTRIES;
use crate::owners::{OPAQUE, PAX_MODIFIED, PAX_XATTR, kept_xattr, sandbox_id};

/// These two leave room for the path of the folder that the layer is unpacked into.
const MAX_PATH_BYTES: usize = 3072;
const MAX_DEPTH: usize = 200;
/// Linux's bound on a value, and on the list of names.
const MAX_XATTR_BYTES: usize = 64 << 10;
/// For the paths of files that have several names, which are remembered.
const MAX_LINKED_BYTES: usize = 128 << 20;

/// A root folder, less its devices and sockets and what is mounted in it.
pub(crate) fn pack_root(folder: &Path, out: impl Write) -> anyhow::Result<()> {
    Packer::new(&[folder], out, Kind::Root, u64::MAX)?.pack()
}

/// The upper folder of a sandbox's overlay, with its whiteouts, and with owners as the sandbox sees them.
pub fn pack_upper(folder: &Path, out: impl Write, max_bytes: u64) -> anyhow::Result<()> {
    Packer::new(&[folder], out, Kind::Upper, max_bytes)?.pack()
}

/// Layers of an overlay, top first, as one that has the same effect on whatever lies beneath. All are on one file system.
pub fn pack_merged(layers: &[PathBuf], out: impl Write, max_bytes: u64) -> anyhow::Result<()> {
    Packer::new(layers, out, Kind::Upper, max_bytes)?.pack()
}

/// The root of a sandbox without an image, less what is mounted in it and what its user has made unreadable.
pub fn pack_bare(folder: &Path, out: impl Write, max_bytes: u64) -> anyhow::Result<()> {
    Packer::new(&[folder], out, Kind::Bare, max_bytes)?.pack()
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Root,
    Upper,
    Bare,
}

/// A name in a folder, with the places in [`Packer::roots`] of the layers that have it there, top first.
struct Name {
    name: OsString,
    layers: Vec<usize>,
}

/// The folders at one path that an overlay would show as one.
struct Merged {
    /// Each with its layer, top first.
    folders: Vec<(usize, OwnedFd)>,
    /// Nothing beneath the last shows.
    is_opaque: bool,
}

struct Packer<W: Write> {
    /// Never empty.
    roots: Vec<OwnedFd>,
    device: u64,
    tar: Builder<W>,
    kind: Kind,
    max_bytes: u64,
    bytes: u64,
    entries: u64,
    first_names: HashMap<u64, PathBuf>,
    linked_bytes: usize,
    scratch: Vec<u8>,
}

impl<W: Write> Packer<W> {
    fn new(folders: &[impl AsRef<Path>], out: W, kind: Kind, max_bytes: u64) -> anyhow::Result<Self> {
        let open = |folder: &Path| fs::open(folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let roots: Vec<_> = folders.iter().map(|folder| open(folder.as_ref())).collect::<Result<_, _>>()?;
        Ok(Self {
            device: fs::fstat(roots.first().context("there is no folder to pack")?)?.st_dev,
            roots,
            tar: Builder::new(out),
            kind,
            max_bytes,
            bytes: 0,
            entries: 0,
            first_names: HashMap::new(),
            linked_bytes: 0,
            scratch: vec![0; MAX_XATTR_BYTES],
        })
    }

    fn pack(mut self) -> anyhow::Result<()> {
        let about = |path: &Path| format!("cannot pack {}", excerpt(&path.to_string_lossy()));
        // Each open folder, with the names in it that are still to come.
        let root = Name { name: ".".into(), layers: (0..self.roots.len()).collect() };
        let mut folders = vec![(PathBuf::new(), vec![root])];
        while let Some((folder, names)) = folders.last_mut() {
            let Some(Name { name, layers }) = names.pop() else {
                folders.pop();
                continue;
            };
            let path = folder.join(name);
            let names = self.append(&path, &layers).with_context(|| about(&path))?;
            if !names.is_empty() {
                folders.push((path.strip_prefix(".").unwrap_or(&path).to_owned(), names));
            }
        }
        Ok(self.tar.into_inner()?.flush()?)
    }

    fn open(&self, layer: usize, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(fs::openat2(&self.roots[layer], path, flags, Mode::empty(), resolve)?)
    }

    fn open_if_allowed(&self, layer: usize, path: &Path, flags: OFlags) -> io::Result<Option<OwnedFd>> {
        match self.open(layer, path, flags) {
            Err(error) if self.kind == Kind::Bare && error.kind() == io::ErrorKind::PermissionDenied => {
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    /// For a folder, gives the names in it, last first.
    fn append(&mut self, path: &Path, layers: &[usize]) -> anyhow::Result<Vec<Name>> {
        let Some((&top, lower)) = layers.split_first() else { return Ok(Vec::new()) };
        ensure!(
            path.as_os_str().len() <= MAX_PATH_BYTES,
            "its path is over {MAX_PATH_BYTES} bytes: shorten it"
        );
        ensure!(path.iter().count() <= MAX_DEPTH, "it lies more than {MAX_DEPTH} folders deep: move it up");
        let Some(handle) = self.open_if_allowed(top, path, OFlags::PATH)? else { return Ok(Vec::new()) };
        let stat = fs::statat(&handle, "", AtFlags::EMPTY_PATH)?;
        if self.kind == Kind::Bare && stat.st_dev != self.device {
            return Ok(Vec::new());
        }
        let mut header = self.header(&stat);
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                let folder = self.open_if_allowed(top, path, OFlags::DIRECTORY)?;
                let Some(folder) = folder else {
                    self.append_empty(header, EntryType::Directory, path)?;
                    return Ok(Vec::new());
                };
                let mut merged =
                    Merged { is_opaque: self.is_opaque(path, &folder), folders: vec![(top, folder)] };
                self.merge_beneath(&mut merged, path, lower)?;
                self.append_xattrs(&merged.folders[0].1, merged.is_opaque)?;
                self.append_empty(header, EntryType::Directory, path)?;
                if stat.st_dev == self.device {
                    return self.names_in(merged);
                }
            }
            FileType::RegularFile => match self.first_name(path, &stat)? {
                Some(first) => self.append_link(header, EntryType::Link, path, first.as_os_str())?,
                None => {
                    let Some(file) = self.open_if_allowed(top, path, OFlags::NONBLOCK)? else {
                        self.first_names.remove(&stat.st_ino);
                        return Ok(Vec::new());
                    };
                    let size = stat.st_size.unsigned_abs();
                    self.bytes = self.bytes.saturating_add(size);
                    let max_mib = self.max_bytes >> 20;
                    ensure!(
                        self.bytes <= self.max_bytes,
                        "the files are over {max_mib} MiB, with their holes: remove some"
                    );
                    self.append_xattrs(&file, false)?;
                    header.set_size(size);
                    let mut content = File::from(file).take(size);
                    self.tar.append_data(&mut header, path, &mut content)?;
                    ensure!(content.limit() == 0, "it shrank while it was read: try again");
                }
            },
            FileType::Symlink => {
                let target = fs::readlinkat(&handle, "", Vec::new())?;
                self.append_link(header, EntryType::Symlink, path, OsStr::from_bytes(target.as_bytes()))?;
            }
            FileType::Fifo => self.append_empty(header, EntryType::Fifo, path)?,
            // A whiteout, or else a socket or a device, which is left out but must still hide what it hid.
            _ if self.kind == Kind::Upper => {
                header.set_device_major(0)?;
                header.set_device_minor(0)?;
                self.append_empty(header, EntryType::Char, path)?;
            }
            _ => {}
        }
        Ok(Vec::new())
    }

    fn header(&self, stat: &Stat) -> Header {
        let id = |id: u32| if self.kind == Kind::Root { id } else { sandbox_id(id) }.into();
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        header.set_size(0);
        header.set_mode(stat.st_mode & 0o7777);
        header.set_uid(id(stat.st_uid));
        header.set_gid(id(stat.st_gid));
        header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
        header
    }

    /// An overlay ignores the mark on its root.
    fn is_opaque(&self, path: &Path, folder: &OwnedFd) -> bool {
        let mut value = [0; 2];
        self.kind == Kind::Upper
            && path != Path::new(".")
            && fs::fgetxattr(folder, OPAQUE, &mut value[..]).is_ok_and(|length| value[..length] == *b"y")
    }

    fn merge_beneath(&self, merged: &mut Merged, path: &Path, layers: &[usize]) -> io::Result<()> {
        for &layer in layers {
            if merged.is_opaque {
                break;
            }
            // A file or a whiteout hides all that is beneath it, and the folder takes that over.
            merged.is_opaque = true;
            let stat = fs::statat(self.open(layer, path, OFlags::PATH)?, "", AtFlags::EMPTY_PATH)?;
            if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
                let folder = self.open(layer, path, OFlags::DIRECTORY)?;
                merged.is_opaque = self.is_opaque(path, &folder);
                merged.folders.push((layer, folder));
            }
        }
        Ok(())
    }

    fn names_in(&mut self, merged: Merged) -> anyhow::Result<Vec<Name>> {
        let mut names = BTreeMap::<OsString, Vec<usize>>::new();
        for (layer, folder) in merged.folders {
            for entry in Dir::new(folder)? {
                let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
                if name != "." && name != ".." {
                    let layers = names.entry(name).or_default();
                    self.entries += u64::from(layers.is_empty());
                    ensure!(self.entries <= MAX_ENTRIES, "there are over {MAX_ENTRIES} files: remove some");
                    layers.push(layer);
                }
            }
        }
        Ok(names.into_iter().rev().map(|(name, layers)| Name { name, layers }).collect())
    }

    /// The name under which the same file has been packed already.
    fn first_name(&mut self, path: &Path, stat: &Stat) -> anyhow::Result<Option<PathBuf>> {
        if stat.st_nlink < 2 || stat.st_dev != self.device {
            return Ok(None);
        }
        if let Some(first) = self.first_names.get(&stat.st_ino) {
            return Ok(Some(first.clone()));
        }
        self.linked_bytes += path.as_os_str().len();
        ensure!(self.linked_bytes <= MAX_LINKED_BYTES, "there are too many hard links: remove some");
        Ok(self.first_names.insert(stat.st_ino, path.to_owned()))
    }

    fn append_empty(&mut self, mut header: Header, kind: EntryType, path: &Path) -> io::Result<()> {
        header.set_entry_type(kind);
        self.tar.append_data(&mut header, path, io::empty())
    }

    fn append_link(
        &mut self,
        mut header: Header,
        kind: EntryType,
        path: &Path,
        to: &OsStr,
    ) -> io::Result<()> {
        header.set_entry_type(kind);
        // The library would tidy a short target, and a link's text is its content.
        match header.set_link_name_literal(to.as_bytes()) {
            Ok(()) => self.tar.append_data(&mut header, path, io::empty()),
            Err(_) => self.tar.append_link(&mut header, path, to),
        }
    }

    fn append_xattrs(&mut self, file: impl AsFd, is_opaque: bool) -> io::Result<()> {
        let length = match fs::flistxattr(&file, &mut self.scratch[..]) {
            Err(rustix::io::Errno::NOTSUP) => 0,
            length => length?,
        };
        let names =
            self.scratch[..length].split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
        let mut names: Vec<_> = names.filter(|name| !name.is_empty()).map(str::to_owned).collect();
        names.sort();
        let mut kept = Vec::new();
        for name in names {
            let length = fs::fgetxattr(&file, &name, &mut self.scratch[..])?;
            let value = &self.scratch[..length];
            let value = kept_xattr(&name, value, None);
            // The library's reader takes a line break for the end of an attribute.
            let is_readable = |value: &Vec<u8>| !value.contains(&b'\n') && !name.contains(['\n', '=']);
            kept.extend(value.filter(is_readable).map(|value| (format!("{PAX_XATTR}{name}"), value)));
        }
        if is_opaque {
            kept.push((format!("{PAX_XATTR}{OPAQUE}"), b"y".to_vec()));
            kept.sort();
        }
        // A header has only seconds. Build tools and editors take a file whose time has changed for a new one.
        let Stat { st_mtime: seconds, st_mtime_nsec: nanos, .. } = fs::fstat(&file)?;
        if self.kind != Kind::Root && seconds >= 0 && nanos != 0 {
            kept.push((PAX_MODIFIED.to_owned(), format!("{seconds}.{nanos:09}").into_bytes()));
        }
        self.tar.append_pax_extensions(kept.iter().map(|(name, value)| (name.as_str(), &value[..])))
    }
}
