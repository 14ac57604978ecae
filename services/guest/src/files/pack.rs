//! `GET /archive`

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::{self, BufReader, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use sandfleet_guest_protocol::RpcError;
use tar::{Builder, EntryType, Header};

use super::attributes::{self, PAX_PREFIX, USER_SPACE};
use super::walk::{Walk, is_out_of_reach, mount_points};
use super::{CHUNK_BYTES, Target, cannot, threads};
use crate::answer::{Answer, typed};
use crate::guard;

/// Past so many files with several names, each name gets a copy.
const MAX_LINKED_FILES: usize = 100_000;

pub(crate) async fn send_archive((user, query): Target) -> Result<Answer, RpcError> {
    let path = user.resolve(query.path.as_deref().unwrap_or_default());
    let path =
        threads::run(move || ensure_readable(&path).map_err(cannot("pack", &path)).map(|()| path)).await?;
    Ok(typed("application/x-tar", threads::produce(move |body| pack(&path, body).map(drop)).await?))
}

/// Once the archive has begun, a refusal can no longer say why.
fn ensure_readable(path: &Path) -> io::Result<()> {
    guard::check(path)?;
    match fs::symlink_metadata(path)?.file_type() {
        kind if kind.is_dir() => fs::read_dir(path).map(drop),
        kind if kind.is_symlink() => Ok(()),
        _ => guard::open(path, OFlags::RDONLY).map(drop),
    }
}

/// Returns how many entries it left out: mount points, pipes, sockets, devices and what is out of reach.
pub(super) fn pack(path: &Path, archive: &mut dyn Write) -> io::Result<usize> {
    // Dropping the builder would end the archive, and one that has failed must not look whole.
    let mut builder = ManuallyDrop::new(Builder::new(archive));
    let mut packer = Packer { builder: &mut builder, linked: HashMap::new() };
    let (top, found) = (Path::new(path.file_name().unwrap_or_default()), fs::symlink_metadata(path)?);
    let mut left_out = usize::from(path.parent().is_some() && !packer.add(path, top, &found)?);
    if found.is_dir() {
        let (mut walk, mount_points) = (Walk::of_folder(path)?, mount_points()?);
        while let Some((name, found)) = walk.next() {
            let real = walk.root().join(&name);
            let is_whole = match found {
                _ if mount_points.contains(&real) => false,
                Err(error) if is_out_of_reach(&error) => false,
                Err(error) => return Err(error),
                Ok(found) => {
                    packer.add(&real, &top.join(&name), &found)?
                        && (!found.is_dir() || walk.enter_if_possible(&name)?)
                }
            };
            left_out += usize::from(!is_whole);
        }
    }
    builder.finish()?;
    Ok(left_out)
}

struct Packer<'a, W: Write> {
    builder: &'a mut Builder<W>,
    /// The first name of each file that has several, by device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<'_, W> {
    /// False if the entry is left out.
    fn add(&mut self, path: &Path, name: &Path, found: &Metadata) -> io::Result<bool> {
        let added = match found.file_type() {
            kind if kind.is_dir() => self.add_attributes(path).and_then(|()| {
                self.builder.append_data(&mut header(found, EntryType::Directory), name, io::empty())
            }),
            kind if kind.is_symlink() => {
                fs::read_link(path).and_then(|target| self.add_symlink(name, &target, found))
            }
            kind if kind.is_file() => return self.add_file(path, name, found),
            _ => return Ok(false),
        };
        added.map(|()| true).or_else(left_out)
    }

    fn add_symlink(&mut self, name: &Path, target: &Path, found: &Metadata) -> io::Result<()> {
        let mut header = header(found, EntryType::Symlink);
        // The library would tidy a short target, and a link's text is its content.
        match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
            Ok(()) => self.builder.append_data(&mut header, name, io::empty()),
            Err(_) => self.builder.append_link(&mut header, name, target),
        }
    }

    fn add_file(&mut self, path: &Path, name: &Path, found: &Metadata) -> io::Result<bool> {
        let identity = (found.dev(), found.ino());
        if let Some(first) = self.linked.get(&identity).filter(|_| found.nlink() > 1) {
            return self.builder.append_link(&mut header(found, EntryType::Link), name, first).map(|()| true);
        }
        let file = match guard::open_unfollowed(path, OFlags::RDONLY) {
            Ok(file) => file,
            Err(error) => return left_out(error),
        };
        if found.nlink() > 1 && self.linked.len() < MAX_LINKED_FILES {
            self.linked.insert(identity, name.to_owned());
        }
        self.add_attributes(path)?;
        let (mut header, size) = (header(found, EntryType::Regular), file.metadata()?.len());
        header.set_size(size);
        // A command may be changing the file, and the entry must be as long as its header says.
        let content = BufReader::with_capacity(CHUNK_BYTES, file).chain(io::repeat(0)).take(size);
        self.builder.append_data(&mut header, name, content).map(|()| true)
    }

    fn add_attributes(&mut self, path: &Path) -> io::Result<()> {
        let attributes = attributes::read(path, USER_SPACE).into_iter();
        // The library's reader takes a line break for the end of a record.
        let attributes =
            attributes.filter(|(name, value)| !name.contains(['\n', '=']) && !value.contains(&b'\n'));
        let records: Vec<_> =
            attributes.map(|(name, value)| (format!("{PAX_PREFIX}{name}"), value)).collect();
        if records.is_empty() {
            return Ok(());
        }
        self.builder
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))
    }
}

fn left_out(error: io::Error) -> io::Result<bool> {
    if is_out_of_reach(&error) { Ok(false) } else { Err(error) }
}

fn header(found: &Metadata, kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(found.mode() & 0o7777);
    header.set_uid(found.uid().into());
    header.set_gid(found.gid().into());
    header.set_mtime(found.mtime().try_into().unwrap_or(0));
    header.set_size(0);
    header
}
