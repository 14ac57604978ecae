//! `PUT /archive`
//!
//! The `tar` crate only parses here. Its own unpacking sets modes through paths, where a command could
//! have put a link to one of the guest's descriptors.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{PermissionsExt, fchown, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use rustix::fs::{Mode, OFlags, XattrFlags, fsetxattr};
use sandfleet_guest_protocol::RpcError;
use tar::{Archive, Entry, EntryType};

use super::attributes::{PAX_PREFIX, USER_SPACE};
use super::new_file::NewFile;
use super::staging::put_in_place;
use super::walk::mount_points;
use super::{CHUNK_BYTES, Target, cannot, make_folders, threads};
use crate::answer::{Answer, empty};
use crate::guard;
use crate::request::Request;
use crate::users::{User, is_root};

/// For one entry's long names and attributes, which the parser holds in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// A bad `target` too is refused only once the body has been read.
pub(crate) async fn receive_archive(
    request: Request,
    target: Result<Target, RpcError>,
) -> Result<Answer, RpcError> {
    let receive = move |body: &mut dyn Read| {
        let (user, query) = target?;
        let folder = user.resolve(query.path.as_deref().unwrap_or_default());
        guard::check(&folder)
            .and_then(|()| make_folders(&folder, &user))
            .and_then(|()| unpack(body, &folder, &user, query.keep_owners))
            .map_err(cannot("unpack into", &folder))
    };
    threads::consume(request, receive).await.map(|()| empty(StatusCode::NO_CONTENT))
}

/// Pipes and devices are passed over. With `keep_owners` so is whatever is mounted in `folder`, which a
/// snapshot from another kind of sandbox may hold.
pub(super) fn unpack(
    archive: &mut dyn Read,
    folder: &Path,
    user: &User,
    keep_owners: bool,
) -> io::Result<()> {
    let root = folder.canonicalize()?;
    let mut mounted = if keep_owners { mount_points()? } else { HashSet::new() };
    mounted.retain(|point| !root.starts_with(point));
    let mut unpacker = Unpacker { root, user, keep_owners, unfinished: Vec::new() };
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(LimitedReader { archive, allowance: &allowance });
    for entry in archive.entries()? {
        // The parser's words may quote the bytes that it could not read.
        let mut entry = entry
            .map_err(|error| io::Error::other(format!("it is not a whole tar: {:?}", error.to_string())))?;
        allowance.set(u64::MAX);
        let name = entry.path()?.into_owned();
        let explain = |error: io::Error| io::Error::new(error.kind(), format!("{name:?}: {error}"));
        let path = unpacker.place(&name).map_err(explain)?;
        if path != unpacker.root && !path.ancestors().any(|place| mounted.contains(place)) {
            unpacker.add(&path, &mut entry).map_err(explain)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    unpacker.finish_folders(Path::new(""))?;
    // Only at its end does a compressed body show whether it is sound.
    io::copy(archive.into_inner().archive, &mut io::sink()).map(drop)
}

struct Unpacker<'a> {
    root: PathBuf,
    user: &'a User,
    keep_owners: bool,
    /// Folders that are still being filled, outermost first. Their modes may forbid that, so they come last.
    unfinished: Vec<(PathBuf, Properties)>,
}

struct Properties {
    owner: Option<(u32, u32)>,
    mode: u32,
    modified: Option<SystemTime>,
    attributes: Vec<(String, Vec<u8>)>,
}

impl Unpacker<'_> {
    /// Refuses a name that leads out of the root, by `..` or through a link.
    fn place(&self, name: &Path) -> io::Result<PathBuf> {
        let mut path = self.root.clone();
        path.extend(name.components().filter(|part| matches!(part, Component::Normal(_))));
        let real_parent = path.ancestors().skip(1).find_map(|folder| folder.canonicalize().ok());
        let is_inside = path == self.root || real_parent.is_some_and(|real| real.starts_with(&self.root));
        match is_inside && !name.components().any(|part| part == Component::ParentDir) {
            true => Ok(path),
            false => Err(io::Error::other("it leads out of the folder")),
        }
    }

    fn add(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        let is_file = matches!(kind, EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse);
        if !(is_file || kind.is_dir() || kind.is_symlink() || kind.is_hard_link()) {
            return Ok(());
        }
        self.finish_folders(path)?;
        super::make_parents(path, self.user)?;
        let properties = self.properties_of(entry)?;
        if kind.is_dir() {
            return self.add_folder(path, properties);
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let original = kind.is_hard_link().then(|| self.place(&target)).transpose()?;
        // A tar that was given one file twice links the second to the first.
        if original.as_deref() == Some(path) {
            return Ok(());
        }
        put_in_place(path, |path| {
            if let Some(original) = original {
                return fs::hard_link(original, path);
            }
            if kind.is_symlink() {
                symlink(target, path)?;
                return properties.owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)));
            }
            let new = NewFile::create(path)?;
            fill(&new.file, entry)?;
            properties.apply(&new.file)?;
            new.keep();
            Ok(())
        })
    }

    fn add_folder(&mut self, path: &Path, properties: Properties) -> io::Result<()> {
        if !path.is_dir() {
            clear(path)?;
            fs::create_dir(path)?;
        } else if !self.keep_owners || path.is_symlink() {
            // A copy into `/` must not make `/tmp` the user's.
            return Ok(());
        }
        self.unfinished.push((path.to_owned(), properties));
        Ok(())
    }

    /// All but those that `next` lies in.
    fn finish_folders(&mut self, next: &Path) -> io::Result<()> {
        while let Some((path, properties)) =
            self.unfinished.pop_if(|(folder, _)| next == folder || !next.starts_with(folder))
        {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            properties.apply(&rustix::fs::open(path, flags, Mode::empty())?.into())?;
        }
        Ok(())
    }

    fn properties_of(&self, entry: &mut Entry<impl Read>) -> io::Result<Properties> {
        let records = entry.pax_extensions()?.into_iter().flatten().flatten();
        let attributes = records.filter_map(|record| {
            let name =
                record.key().ok()?.strip_prefix(PAX_PREFIX).filter(|name| name.starts_with(USER_SPACE))?;
            Some((name.to_owned(), record.value_bytes().to_vec()))
        });
        let (attributes, header) = (attributes.collect(), entry.header());
        let id =
            |number: u64| u32::try_from(number).map(crate::root::owner_in_snapshot).map_err(io::Error::other);
        Ok(Properties {
            owner: match (is_root(), self.keep_owners) {
                (false, _) => None,
                (true, false) => Some((self.user.uid, self.user.gid)),
                (true, true) => Some((id(header.uid()?)?, id(header.gid()?)?)),
            },
            // Set-id bits were meant for the owner in the archive.
            mode: header.mode()? & if self.keep_owners { 0o7777 } else { 0o1777 },
            modified: header
                .mtime()
                .ok()
                .and_then(|seconds| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))),
            attributes,
        })
    }
}

impl Properties {
    fn apply(&self, file: &File) -> io::Result<()> {
        for (name, value) in &self.attributes {
            // Not every file system keeps them.
            let _ = fsetxattr(file, name, value, XattrFlags::empty());
        }
        // A change of owner clears set-id bits, so it comes before the mode.
        self.owner.map_or(Ok(()), |(uid, gid)| fchown(file, Some(uid), Some(gid)))?;
        file.set_permissions(Permissions::from_mode(self.mode))?;
        self.modified.map_or(Ok(()), |modified| file.set_modified(modified))
    }
}

/// Makes way for a folder.
fn clear(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn fill(file: &File, entry: &mut Entry<impl Read>) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(CHUNK_BYTES, file);
    match io::copy(entry, &mut writer)? == entry.size() {
        true => writer.flush(),
        false => Err(io::Error::other("the archive is cut short")),
    }
}

struct LimitedReader<'a> {
    archive: &'a mut dyn Read,
    allowance: &'a Cell<u64>,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.archive.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("an entry's header is over 1 MiB"))?);
        Ok(length)
    }
}
