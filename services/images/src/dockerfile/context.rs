//! The folder that a Dockerfile copies from. Nothing outside it is read, and nothing that it ignores.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, bail, ensure};
use sandfleet_events::{excerpt, text};

use super::ignore::Ignore;
use super::upload::{Content, Entries, Upload};
use crate::compression::decompress;
use crate::copy::PathPattern;
use crate::limits::MAX_ENTRIES;

const IGNORE_FILE: &str = ".dockerignore";
const TAR_MAGIC_AT: usize = 257;

/// A source of `COPY` or `ADD`.
pub(super) enum Local {
    Path(String),
    Document { name: String, content: String },
}

pub(super) struct Context {
    root: PathBuf,
    ignore: Ignore,
}

fn is_tar(file: &Path) -> anyhow::Result<bool> {
    let mut start = Vec::new();
    let is_read =
        decompress(fs::File::open(file)?).and_then(|tar| tar.take(512).read_to_end(&mut start)).is_ok();
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_packed_otherwise = start.starts_with(b"BZh") || start.starts_with(b"\xfd7zXZ");
    if is_packed_otherwise && [".tar", ".tbz", ".txz"].iter().any(|part| name.contains(part)) {
        bail!("ADD of a tar with bzip2 or xz is not supported: use gzip or zstd, or COPY it and RUN tar");
    }
    Ok(is_read && start.get(TAR_MAGIC_AT..).is_some_and(|magic| magic.starts_with(b"ustar")))
}

impl Context {
    /// A Dockerfile's own `NAME.dockerignore` takes the place of the folder's.
    pub fn open(folder: &Path, dockerfile: &Path) -> anyhow::Result<Self> {
        let root = folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
        ensure!(root.is_dir(), "{} is no folder: name one, and the Dockerfile with --file", folder.display());
        let mut own = dockerfile.as_os_str().to_owned();
        own.push(IGNORE_FILE);
        let Some(file) = [own.into(), root.join(IGNORE_FILE)].into_iter().find(|file| file.is_file()) else {
            return Ok(Self { root, ignore: Ignore::default() });
        };
        let reading = || Ignore::parse(&text::decode_lossy(&fs::read(&file)?));
        Ok(Self { root, ignore: reading().with_context(|| format!("cannot read {}", file.display()))? })
    }

    /// The uploads for one instruction, in order. Each is laid out as its files are to lie in the destination. With
    /// `unpacks`, a tar is an upload by itself.
    pub fn select(&self, sources: &[Local], unpacks: bool) -> anyhow::Result<Vec<Upload>> {
        let mut uploads = Vec::new();
        let mut entries = Entries::new();
        // Of the files and folders that `entries` were named by.
        let (mut files, mut folders) = (0, 0);
        for source in sources {
            let text = match source {
                Local::Path(text) => text,
                Local::Document { name, content } => {
                    let name = Path::new(name)
                        .file_name()
                        .context("a here-document has no file's name: rename it")?;
                    entries.insert(name.into(), Content::Text(content.clone()));
                    files += 1;
                    continue;
                }
            };
            let pattern = PathPattern::new(text);
            let before = (files, folders, uploads.len());
            for named in self.matches(&pattern)? {
                let Some(real) = self.follow(&named)? else { continue };
                let full = self.root.join(&real);
                if full.is_dir() {
                    let has_any = self.add_folder(&real, &mut entries)?;
                    folders += usize::from(has_any || !self.ignore.has(&real));
                } else if self.ignore.has(&real) || !full.is_file() {
                } else if unpacks && is_tar(&full)? {
                    if !entries.is_empty() {
                        uploads.push(Upload::of_entries(std::mem::take(&mut entries), false)?);
                    }
                    uploads.push(Upload::of_tar(full)?);
                } else {
                    entries.insert(named.file_name().unwrap_or_default().into(), Content::Path(full));
                    files += 1;
                }
            }
            ensure!(
                pattern.has_wildcard() || before != (files, folders, uploads.len()),
                "{} is not in {}: check its name, and {IGNORE_FILE}",
                excerpt(text),
                self.root.display()
            );
        }
        if !entries.is_empty() || (uploads.is_empty() && folders > 0) {
            uploads.push(Upload::of_entries(entries, (files, folders) == (1, 0))?);
        }
        Ok(uploads)
    }

    /// From the root, in the order of their names. They may not exist.
    fn matches(&self, pattern: &PathPattern) -> anyhow::Result<Vec<PathBuf>> {
        let mut paths = vec![PathBuf::new()];
        for name in &pattern.0 {
            if !name.has_wildcard() {
                paths.iter_mut().for_each(|path| path.push(&name.text));
                continue;
            }
            for folder in std::mem::take(&mut paths) {
                if let Some(real) = self.follow(&folder)?.filter(|real| self.root.join(real).is_dir()) {
                    let names = self.list(&real)?.into_keys().filter(|found| name.matches(found.as_os_str()));
                    paths.extend(names.map(|found| folder.join(found)));
                }
            }
        }
        Ok(paths)
    }

    /// Where a path's links lead, from the root. None if nothing is there, or the link itself is ignored.
    fn follow(&self, path: &Path) -> anyhow::Result<Option<PathBuf>> {
        let Ok(real) = self.root.join(path).canonicalize() else { return Ok(None) };
        let inside = real.strip_prefix(&self.root).ok();
        if inside != Some(path) && self.ignore.has(path) {
            return Ok(None);
        }
        let inside = inside.filter(|path| path.components().all(|part| matches!(part, Component::Normal(_))));
        let leaves = || {
            format!(
                "{} is a link that leads out of {}: copy its files in",
                path.display(),
                self.root.display()
            )
        };
        Ok(Some(inside.with_context(leaves)?.to_owned()))
    }

    fn list(&self, folder: &Path) -> anyhow::Result<BTreeMap<PathBuf, fs::FileType>> {
        let folder = self.root.join(folder);
        let named = |entry: fs::DirEntry| Ok((entry.file_name().into(), entry.file_type()?));
        let listed =
            fs::read_dir(&folder).and_then(|entries| entries.map(|entry| entry.and_then(named)).collect());
        listed.with_context(|| format!("cannot read {}", folder.display()))
    }

    /// Adds its content, in which links stay links. False if it has none.
    fn add_folder(&self, top: &Path, entries: &mut Entries) -> anyhow::Result<bool> {
        let mut has_any = false;
        let mut unread = vec![PathBuf::new()];
        while let Some(folder) = unread.pop() {
            let in_context = top.join(&folder).components().collect::<PathBuf>();
            if self.ignore.has(&in_context) && !self.ignore.may_spare_some_of(&in_context) {
                continue;
            }
            for (name, kind) in self.list(&in_context)? {
                let path = in_context.join(&name);
                unread.extend(kind.is_dir().then(|| folder.join(&name)));
                if (kind.is_dir() || kind.is_file() || kind.is_symlink()) && !self.ignore.has(&path) {
                    entries.insert(folder.join(name), Content::Path(self.root.join(path)));
                    has_any = true;
                }
            }
            ensure!(
                entries.len() as u64 <= MAX_ENTRIES,
                "it copies over {MAX_ENTRIES} files: use {IGNORE_FILE}"
            );
        }
        Ok(has_any)
    }
}
