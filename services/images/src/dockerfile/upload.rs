//! The files of one `COPY`, as a tar. Its hash takes no packing, so files that the region has cost only a read.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use sandfleet_events::Digest;
use tar::{Builder, EntryType, Header};

use crate::compression::compress;
use crate::hashing::Hashing;

pub(super) enum Content {
    /// A file, a folder or a link on this machine.
    Path(PathBuf),
    Text(String),
}

/// By their names in the tar.
pub(super) type Entries = BTreeMap<PathBuf, Content>;

enum Files {
    Entries { entries: Entries, is_one_file: bool },
    Tar(PathBuf),
}

pub struct Upload {
    pub hash: Digest,
    files: Files,
}

fn append(tar: &mut Builder<impl Write>, name: &Path, content: &Content) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    let path = match content {
        Content::Path(path) => path,
        Content::Text(text) => {
            header.set_mode(0o644);
            header.set_mtime(0);
            header.set_size(text.len() as u64);
            return tar.append_data(&mut header, name, text.as_bytes());
        }
    };
    let found = fs::symlink_metadata(path)?;
    header.set_mode(found.mode() & 0o7777);
    header.set_mtime(found.mtime().try_into().unwrap_or_default());
    if found.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        tar.append_link(&mut header, name, fs::read_link(path)?)
    } else if found.is_dir() {
        header.set_entry_type(EntryType::Directory);
        tar.append_data(&mut header, name, io::empty())
    } else {
        header.set_size(found.len());
        tar.append_data(&mut header, name, File::open(path)?.take(found.len()))
    }
}

impl Files {
    /// Gives the digest of what it wrote.
    fn write(&self, out: impl Write) -> anyhow::Result<Digest> {
        let mut out = Hashing::new(out);
        match self {
            Self::Tar(path) => {
                let copied = File::open(path).and_then(|mut tar| io::copy(&mut tar, &mut out));
                copied.with_context(|| format!("cannot read {}", path.display()))?;
            }
            Self::Entries { entries, .. } => {
                let mut tar = Builder::new(&mut out);
                for (name, content) in entries {
                    append(&mut tar, name, content)
                        .with_context(|| format!("cannot read {}", name.display()))?;
                }
                tar.finish()?;
            }
        }
        Ok(out.digest())
    }
}

impl Upload {
    fn of(files: Files) -> anyhow::Result<Self> {
        Ok(Self { hash: files.write(io::sink())?, files })
    }

    pub(super) fn of_entries(entries: Entries, is_one_file: bool) -> anyhow::Result<Self> {
        Self::of(Files::Entries { entries, is_one_file })
    }

    pub(super) fn of_tar(path: PathBuf) -> anyhow::Result<Self> {
        Self::of(Files::Tar(path))
    }

    /// The pattern for it, if the instruction names one file, which may then get another name.
    pub(super) fn only_file(&self) -> Option<String> {
        let Files::Entries { entries, is_one_file: true } = &self.files else { return None };
        Some(entries.keys().next()?.to_str().unwrap_or("*").to_owned())
    }

    /// A temporary file with the tar, from its start.
    pub fn pack(&self) -> anyhow::Result<File> {
        let mut file = tempfile::tempfile().context("cannot make a temporary file: set TMPDIR")?;
        let write = |out: &mut dyn Write| {
            ensure!(self.files.write(out)? == self.hash, "a file changed while it was read: build again");
            Ok(())
        };
        match self.files {
            Files::Tar(_) => write(&mut file)?,
            Files::Entries { .. } => drop(compress(&file, write)?),
        }
        file.rewind()?;
        Ok(file)
    }
}
