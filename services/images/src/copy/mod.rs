//! A build's `COPY`, as one tar made from another. Nothing here touches a disk, and every tar is untrusted.

mod pattern;
#[cfg(test)]
mod tests;
mod walk;

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use sandfleet_events::Digest;
use tar::{Builder, EntryType, Header};

use crate::hashing::Hashing;
pub use pattern::{NamePattern, PathPattern};
use walk::{Item, Kind, Leaves, walk};

/// Refuses a tar that could write outside its folder. The digest stands for its names, modes, links and bytes.
pub fn content_digest(tar: impl Read + Send) -> anyhow::Result<Digest> {
    let mut sum = Hashing::new(io::sink());
    walk(tar, |item, content| {
        let (letter, target) = match &item.kind {
            Kind::Folder => ('d', Path::new("")),
            Kind::File => ('f', Path::new("")),
            Kind::Symlink(target) => ('l', target.as_path()),
            Kind::HardLink(target) => ('h', target.as_path()),
        };
        let [path, target] = [item.path.as_path(), target].map(|path| path.as_os_str().as_bytes());
        write!(sum, "{letter} {} {} {} {};", item.mode, path.len(), target.len(), item.size)?;
        sum.write_all(&[path, target].concat())?;
        Ok(io::copy(content, &mut sum).map(drop)?)
    })?;
    Ok(sum.digest())
}

/// Whether `pattern` names more than one file or folder of the tar.
pub fn matches_several(tar: impl Read + Send, pattern: &PathPattern) -> anyhow::Result<bool> {
    let mut first = None;
    let mut has_another = false;
    walk(tar, |item, _| {
        if let Some((matched, _)) = pattern.split(&item.path) {
            has_another |= *first.get_or_insert_with(|| matched.clone()) != matched;
        }
        Ok(())
    })?;
    Ok(has_another)
}

/// Where copied files go, and as whose.
#[derive(Clone)]
pub struct Placement {
    /// Absolute, and with no `..`.
    pub to: PathBuf,
    /// A file goes into `to`, and does not become it.
    pub is_folder: bool,
    /// `to` was not there, so it takes the mode of a folder that is copied.
    pub is_new: bool,
    /// With none, each keeps its own.
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
}

impl Placement {
    /// From the root. `matched` is what the pattern has named, and `rest` the way from there to the item.
    fn path_of(&self, item: &Item, matched: &Path, rest: &Path) -> Option<PathBuf> {
        let to = self.to.strip_prefix("/").ok()?;
        match (rest.file_name(), &item.kind) {
            (Some(_), _) => Some(to.join(rest)),
            (None, Kind::Folder) => (self.is_new && matched.file_name().is_some()).then(|| to.to_owned()),
            (None, _) if self.is_folder => Some(to.join(matched.file_name()?)),
            (None, _) => Some(to.to_owned()),
        }
    }
}

/// Writes what `pattern` names in `tar` as a tar to unpack at the root. False if it names nothing.
pub fn place(
    tar: impl Read + Send,
    pattern: &PathPattern,
    placement: &Placement,
    mut out: impl Write,
) -> anyhow::Result<bool> {
    // Dropping the builder would end the tar, and one that has failed must not look whole.
    let mut builder = ManuallyDrop::new(Builder::new(&mut out));
    let mut leaves = Leaves::default();
    let mut has_matched = false;
    // Several folders may be copied into one, so a later file may have replaced the one that a hard link names.
    let mut origins = HashMap::new();
    walk(tar, |item, content| {
        let Some((matched, rest)) = pattern.split(&item.path) else { return Ok(()) };
        has_matched = true;
        let Some(path) = placement.path_of(item, &matched, &rest) else { return Ok(()) };
        leaves.add(&path, &item.kind)?;
        let (uid, gid) = placement.owner.map_or(item.owner, |(uid, gid)| (uid.into(), gid.into()));
        let mut header = Header::new_gnu();
        header.set_mode(placement.mode.unwrap_or(item.mode));
        header.set_uid(uid);
        header.set_gid(gid);
        header.set_mtime(item.modified);
        header.set_size(item.size);
        let target = match &item.kind {
            Kind::Folder => {
                header.set_entry_type(EntryType::Directory);
                None
            }
            Kind::File => {
                header.set_entry_type(EntryType::Regular);
                None
            }
            Kind::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                // The library would tidy a short target, and a link's text is its content.
                header.set_link_name_literal(target.as_os_str().as_bytes()).is_err().then(|| target.clone())
            }
            Kind::HardLink(target) => {
                header.set_entry_type(EntryType::Link);
                let placed =
                    pattern.split(target).and_then(|(top, rest)| placement.path_of(item, &top, &rest));
                let placed =
                    placed.filter(|placed| origins.get(&leaves.hash(placed)) == Some(&leaves.hash(target)));
                Some(placed.context("it is a hard link to a file that is not copied with it")?)
            }
        };
        origins.insert(leaves.hash(&path), leaves.hash(&item.path));
        match target {
            Some(target) => Ok(builder.append_link(&mut header, path, target)?),
            None => Ok(builder.append_data(&mut header, path, content)?),
        }
    })?;
    builder.finish()?;
    builder.get_mut().flush()?;
    Ok(has_matched)
}
