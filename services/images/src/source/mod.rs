//! Where an image comes from: a registry, an archive, an OCI layout or a root folder.

mod archive;
mod credentials;
mod defaults;
mod oci;
mod reference;
mod registry;
mod store;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::crypto::CryptoProvider;
use sandfleet_events::{Digest, Image, Layer, RegistryLogin, excerpt};

use crate::compression::compress;
use crate::hashing::Hashing;
use crate::pack::pack_root;
use archive::{Archive, Span};
pub use defaults::Defaults;
pub use oci::Platform;
pub use reference::{Reference, stand_ins};
use registry::{Caller, Registry};
use store::Store;

/// An image whose JSON has been read and verified. Its layers are read when they are asked for.
pub struct Source {
    pub image: Image,
    /// For people to read. That of a registry's image has its digest.
    pub name: String,
    /// Set for a root folder, or a tar of one, that does not look like one.
    pub lacks_programs: bool,
    /// What a root folder, or a tar of one, says of its template.
    pub defaults: Defaults,
    store: Box<dyn Store>,
}

struct Layout(PathBuf);

impl Store for Layout {
    fn blob(&self, digest: Digest) -> anyhow::Result<Box<dyn Read + Send>> {
        let path = self.0.join(oci::blob_path(digest));
        Ok(Box::new(File::open(&path).with_context(|| format!("cannot read {}", path.display()))?))
    }
}

/// An image of one layer.
impl Store for Span {
    fn blob(&self, _: Digest) -> anyhow::Result<Box<dyn Read + Send>> {
        Ok(Box::new(self.clone()))
    }
}

impl Source {
    /// What names a file or a folder is that. Anything else is a registry's reference.
    pub fn open(text: &str, platform: &Platform, crypto: Arc<CryptoProvider>) -> anyhow::Result<Self> {
        let path = Path::new(text);
        let looks_like_path = text.starts_with(['/', '.', '~'])
            || [".tar", ".tgz", ".gz", ".zst"].iter().any(|end| text.ends_with(end));
        let opened = match path.metadata() {
            Ok(found) if found.is_dir() => Self::of_folder(path, platform),
            Ok(_) => Self::of_archive(path, platform),
            Err(error) if looks_like_path => Err(error.into()),
            Err(_) => text
                .parse()
                .and_then(|reference: Reference| {
                    let registry = Registry::new(reference.clone(), Caller::Machine, crypto)?;
                    Self::of_registry(registry, &reference, platform)
                })
                .context("no file or folder has that name, so it was taken for a registry's"),
        };
        opened.with_context(|| format!("cannot read the image {}", excerpt(text)))
    }

    /// For a pull inside a sandbox. `mirror` is asked in place of the reference's registry.
    pub(crate) fn pull(
        reference: &Reference,
        mirror: Option<&str>,
        login: Option<RegistryLogin>,
        authorities: Vec<Vec<u8>>,
        crypto: Arc<CryptoProvider>,
    ) -> anyhow::Result<Self> {
        let mut asked = mirror.map_or_else(|| Ok(reference.clone()), |mirror| reference.at_mirror(mirror))?;
        if mirror.is_none() && asked.api.host() == Some(url::Host::Ipv4(reference::WORKERS_LOOPBACK)) {
            asked = asked.at_mirror(&format!("http://{}", asked.host))?;
        }
        let registry = Registry::new(asked, Caller::Sandbox { login, authorities }, crypto)?;
        Self::of_registry(registry, reference, &Platform::default())
    }

    /// The image is named by `reference`, though the registry may be a mirror.
    fn of_registry(registry: Registry, reference: &Reference, platform: &Platform) -> anyhow::Result<Self> {
        let top = registry.top_manifest()?;
        let image = oci::resolve(&registry, &top, platform)?;
        let name = reference.pinned(Digest::of(&[&top]));
        Ok(Self {
            image,
            name,
            lacks_programs: false,
            defaults: Defaults::default(),
            store: Box::new(registry),
        })
    }

    fn of_folder(folder: &Path, platform: &Platform) -> anyhow::Result<Self> {
        let name = std::path::absolute(folder)?.display().to_string();
        if folder.join("oci-layout").is_file() {
            let index = oci::read_small(File::open(folder.join(oci::INDEX)).context(oci::INDEX)?)?;
            let layout = Layout(folder.to_owned());
            return Ok(Self {
                image: oci::resolve(&layout, &index, platform)?,
                name,
                lacks_programs: false,
                defaults: Defaults::default(),
                store: Box::new(layout),
            });
        }
        ensure!(
            folder.read_dir()?.next().is_some(),
            "the folder is empty: name a root folder, or an OCI layout"
        );
        let file = tempfile::tempfile().context("cannot make a temporary file: set TMPDIR")?;
        let layer = compress(&file, |tar| pack_root(folder, tar)).map_err(|error| {
            let is_denied = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
            match error.downcast_ref().is_some_and(is_denied) {
                true => error.context("every file must be readable, so run this as root"),
                false => error,
            }
        })?;
        let defaults = Defaults::read(File::open(folder.join(defaults::PATH)).ok())?;
        Ok(Self {
            defaults,
            ..Self::of_one_layer(layer, Span::whole(file)?, name, |top| folder.join(top).exists())
        })
    }

    fn of_archive(path: &Path, platform: &Platform) -> anyhow::Result<Self> {
        let name = std::path::absolute(path)?.display().to_string();
        let stored = File::open(path)?;
        ensure!(stored.metadata()?.is_file(), "it is not a file: save it as one");
        let stored = Span::whole(stored)?;
        let mut archive = Archive::open(stored.clone())?;
        Ok(match archive.image(platform)? {
            Some(image) => Self {
                image,
                name,
                lacks_programs: false,
                defaults: Defaults::default(),
                store: Box::new(archive),
            },
            None => Self {
                defaults: Defaults::read(archive.file(defaults::PATH).ok())?,
                ..Self::of_one_layer(stored.measure()?, stored, name, |top| archive.has_files_under(top))
            },
        })
    }

    fn of_one_layer(layer: Layer, content: Span, name: String, has: impl Fn(&str) -> bool) -> Self {
        let mut image = Image::default();
        image.layers.push(layer);
        Self {
            image,
            name,
            lacks_programs: !has("bin") && !has("usr"),
            defaults: Defaults::default(),
            store: Box::new(content),
        }
    }

    /// The reader fails, in place of giving its last bytes, unless they all have the layer's digest.
    pub fn read(&self, layer: Layer) -> anyhow::Result<impl Read + Send + use<>> {
        Ok(Verified(Hashing::new(self.store.blob(layer.digest)?.take(layer.bytes)), layer))
    }
}

struct Verified<R>(Hashing<R>, Layer);

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let Layer { digest, bytes, .. } = self.1;
        let is_over = self.0.length() == bytes || (length == 0 && !buffer.is_empty());
        if is_over && (self.0.digest(), self.0.length()) != (digest, bytes) {
            let message = format!("layer {digest:.12} does not have its digest: its source is damaged");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(length)
    }
}
