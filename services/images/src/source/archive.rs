//! A tar file that holds an image, as OCI or `docker save` lays it out. It is read in place, and never unpacked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use sandfleet_events::{Digest, Image, Layer, excerpt};
use serde::Deserialize;

use super::oci::{self, Platform};
use super::store::Store;
use crate::compression::{decompress, is_compressed};
use crate::hashing::Hashing;
use crate::limits::MAX_LAYERS;

const DOCKER_MANIFEST: &str = "manifest.json";
/// No file of an image lies deeper, so the files of a root folder need not be remembered.
const MAX_DEPTH: usize = 3;
const MAX_NAMES: usize = 100_000;
const MAX_DECOMPRESSED_BYTES: u64 = 64 << 30;

/// A stretch of a file. Each clone has a position of its own.
#[derive(Clone)]
pub(super) struct Span {
    file: Arc<File>,
    position: u64,
    end: u64,
}

impl Span {
    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { end: file.metadata()?.len(), position: 0, file: Arc::new(file) })
    }

    pub fn measure(&self) -> io::Result<Layer> {
        let mut read = Hashing::new(self.clone());
        io::copy(&mut read, &mut io::sink())?;
        Ok(Layer::new(read.digest(), read.length()))
    }
}

impl Read for Span {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.end.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], self.position)?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for Span {
    /// The tar reader only ever skips ahead.
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(ahead) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.position = self.position.saturating_add_signed(ahead);
        Ok(self.position)
    }
}

pub(super) struct Archive {
    files: HashMap<PathBuf, Span>,
    /// `docker save` links the layers that are the same.
    links: HashMap<PathBuf, PathBuf>,
}

/// An entry of the manifest of `docker save`, which is no part of OCI.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    layers: Vec<PathBuf>,
}

fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => tidied.push(name),
            Component::ParentDir => _ = tidied.pop(),
            _ => {}
        }
    }
    tidied
}

impl Archive {
    pub fn open(mut whole: Span) -> anyhow::Result<Self> {
        if is_compressed(whole.clone())? {
            let mut plain = tempfile::tempfile().context("cannot make a temporary file: set TMPDIR")?;
            let bytes = io::copy(&mut decompress(whole)?.take(MAX_DECOMPRESSED_BYTES), &mut plain)?;
            ensure!(bytes < MAX_DECOMPRESSED_BYTES, "it is over 64 GiB");
            whole = Span::whole(plain)?;
        }
        let not_tar = |_| {
            anyhow!(
                "it is not a whole tar file, plain, gzip or zstd: make it with `docker save` or `skopeo copy`"
            )
        };
        let mut archive = Self { files: HashMap::new(), links: HashMap::new() };
        let mut tar = tar::Archive::new(whole.clone());
        let mut is_empty = true;
        for entry in tar.entries_with_seek()? {
            let entry = entry.map_err(not_tar)?;
            let name = tidy(&entry.path()?);
            let kind = entry.header().entry_type();
            let position = entry.raw_file_position();
            let end = position.saturating_add(entry.size());
            ensure!(end <= whole.end || kind.is_gnu_sparse(), "it is cut short: copy it again");
            is_empty = false;
            if name.iter().count() > MAX_DEPTH || archive.files.len() + archive.links.len() >= MAX_NAMES {
                continue;
            }
            if kind.is_file() {
                archive.files.insert(name, Span { position, end, ..whole.clone() });
            } else if let Some(target) = entry.link_name()? {
                let target = if kind.is_symlink() {
                    name.parent().unwrap_or(&name).join(target)
                } else {
                    target.into_owned()
                };
                archive.links.insert(name, tidy(&target));
            }
        }
        ensure!(!is_empty, "it holds no files");
        Ok(archive)
    }

    pub fn has_files_under(&self, top: &str) -> bool {
        self.files.keys().chain(self.links.keys()).any(|name| name.starts_with(top))
    }

    pub fn file(&self, name: impl AsRef<Path>) -> anyhow::Result<Span> {
        let name = tidy(name.as_ref());
        let found = self.files.get(self.links.get(&name).unwrap_or(&name)).cloned();
        found.with_context(|| format!("it lacks {}", excerpt(&name.to_string_lossy())))
    }

    /// None if it holds no image, and so is itself a root folder.
    pub fn image(&mut self, platform: &Platform) -> anyhow::Result<Option<Image>> {
        if let (Ok(_), Ok(index)) = (self.file("oci-layout"), self.file(oci::INDEX)) {
            let index = oci::read_small(index)?;
            // Docker 25 leaves an image that has no tag out of the index.
            if oci::lists_manifests(&index)? || self.file(DOCKER_MANIFEST).is_err() {
                return oci::resolve(self, &index, platform).map(Some);
            }
        }
        let Ok(manifest) = self.file(DOCKER_MANIFEST) else { return Ok(None) };
        let saved: Vec<Saved> = oci::parse(DOCKER_MANIFEST, &oci::read_small(manifest)?)?;
        let [saved] = &saved[..] else { bail!("it holds {} images: save one alone", saved.len()) };
        let config = oci::parse_configuration(&oci::read_small(self.file(&saved.config)?)?)?;
        let promised = config.rootfs().diff_ids();
        ensure!(
            promised.len() == saved.layers.len() && promised.len() <= MAX_LAYERS,
            "it has over {MAX_LAYERS} layers, or others than its configuration names"
        );
        let layers = saved.layers.iter().zip(promised).map(|(name, digest)| self.adopt(name, digest));
        let layers = layers.collect::<anyhow::Result<_>>()?;
        oci::image(&config, layers, platform).map(Some)
    }

    /// Checks a layer of `docker save` against its digest when plain, and gives it the name that OCI would.
    fn adopt(&mut self, name: &Path, promised: &str) -> anyhow::Result<Layer> {
        let content = self.file(name)?;
        let layer = content.measure()?;
        let mut plain = layer.digest;
        if is_compressed(content.clone())? {
            let mut read = Hashing::new(decompress(content.clone())?.take(MAX_DECOMPRESSED_BYTES));
            io::copy(&mut read, &mut io::sink())?;
            plain = read.digest();
        }
        ensure!(
            plain == oci::parse_digest(promised)?,
            "{promised} does not have that digest: its source is damaged"
        );
        self.files.insert(oci::blob_path(layer.digest).into(), content);
        Ok(layer)
    }
}

impl Store for Archive {
    fn blob(&self, digest: Digest) -> anyhow::Result<Box<dyn Read + Send>> {
        Ok(Box::new(self.file(oci::blob_path(digest))?))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_that_docker_saved_without_a_tag_is_read_though_the_index_is_empty() {
        let layer = Layer::new(Digest::of(&[b"{}"]), 2);
        for manifests in [json!(null), json!([])] {
            let mut tar = tar::Builder::new(tempfile::tempfile().unwrap());
            for (name, content) in [
                ("oci-layout", json!({})),
                (oci::INDEX, json!({"schemaVersion": 2, "manifests": manifests})),
                (DOCKER_MANIFEST, json!([{"Config": "config", "RepoTags": null, "Layers": ["layer"]}])),
                ("config", json!({"rootfs": {"diff_ids": [format!("sha256:{}", layer.digest)]}})),
                ("layer", json!({})),
            ] {
                let content = content.to_string();
                let mut header = tar::Header::new_gnu();
                header.set_size(content.len() as u64);
                tar.append_data(&mut header, name, content.as_bytes()).unwrap();
            }
            let mut archive = Archive::open(Span::whole(tar.into_inner().unwrap()).unwrap()).unwrap();
            assert_eq!(archive.image(&Platform::default()).unwrap().unwrap().layers, [layer]);
        }
    }
}
