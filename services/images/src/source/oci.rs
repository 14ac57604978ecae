//! OCI's indexes, manifests and configurations, and Docker's, which have the same fields.

use std::fmt;
use std::io::Read;
use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};
use sandfleet_events::{Digest, Image, Layer, excerpt};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Store;
use crate::MAX_LAYERS;

pub(super) const INDEX: &str = "index.json";
/// As registries bound a manifest.
const MAX_JSON_BYTES: u64 = 4 << 20;
const MAX_NESTED_INDEXES: usize = 4;

/// Written `linux/amd64`. The default is this machine's.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Platform {
    os: String,
    architecture: String,
}

impl Default for Platform {
    fn default() -> Self {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Self { os: "linux".to_owned(), architecture: architecture.to_owned() }
    }
}

impl FromStr for Platform {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_word = |word: &&str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let architecture =
            text.strip_prefix("linux/").filter(is_word).ok_or("write linux/amd64 or linux/arm64")?;
        Ok(Self { architecture: architecture.to_owned(), ..Self::default() })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)
    }
}

/// An index if it has `manifests`, and otherwise a manifest.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Descriptor {
    #[serde(rename = "mediaType", default)]
    media_type: String,
    digest: String,
    size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
pub(super) struct Configuration {
    os: Option<String>,
    architecture: Option<String>,
    config: Option<Defaults>,
    pub rootfs: Option<RootFs>,
}

#[derive(Deserialize)]
pub(super) struct RootFs {
    /// The digests of the layers when they are not compressed.
    pub diff_ids: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Defaults {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
}

pub(super) fn blob_path(digest: Digest) -> String {
    format!("blobs/sha256/{digest}")
}

pub(super) fn parse_digest(text: &str) -> anyhow::Result<Digest> {
    let digest = text.strip_prefix("sha256:").and_then(|digits| digits.parse().ok());
    digest.with_context(|| {
        format!("{} is not a digest: it is sha256: and 64 hexadecimal digits", excerpt(text))
    })
}

pub(super) fn read_small(reader: impl Read) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_JSON_BYTES, "one of its JSON files is over 4 MiB");
    Ok(bytes)
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> anyhow::Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| anyhow!("its {what} is malformed: {}", excerpt(&error.to_string())))
}

pub(super) fn verified(digest: Digest, reader: impl Read) -> anyhow::Result<Vec<u8>> {
    let json = read_small(reader)?;
    ensure!(
        Digest::of(&[&json]) == digest,
        "sha256:{digest} does not have that digest: its source is damaged"
    );
    Ok(json)
}

/// Follows `top`, an index or a manifest, down to the image for the platform.
pub(super) fn resolve(store: &dyn Store, top: &[u8], platform: &Platform) -> anyhow::Result<Image> {
    let mut document: Document = parse("manifest", top)?;
    for _ in 0..MAX_NESTED_INDEXES {
        let Some(manifests) = &document.manifests else { break };
        let digest = parse_digest(&choose(manifests, platform)?.digest)?;
        document = parse("manifest", &verified(digest, store.manifest(digest)?)?)?;
    }
    let (Some(config), Some(layers)) = (document.config, document.layers) else {
        bail!("it has no manifest of OCI's or of Docker's schema 2: push or save it with a recent tool");
    };
    let layers = layers.iter().map(Descriptor::layer).collect::<anyhow::Result<_>>()?;
    let digest = parse_digest(&config.digest)?;
    parse::<Configuration>("configuration", &verified(digest, store.blob(digest)?)?)?.image(layers, platform)
}

fn choose<'a>(manifests: &'a [Descriptor], wanted: &Platform) -> anyhow::Result<&'a Descriptor> {
    if let Some(found) = manifests.iter().find(|manifest| manifest.platform.as_ref() == Some(wanted)) {
        return Ok(found);
    }
    let mut unmarked = manifests.iter().filter(|manifest| manifest.platform.is_none());
    let Some(first) = unmarked.next() else {
        let offered = manifests.iter().filter_map(|manifest| Some(manifest.platform.as_ref()?.to_string()));
        let offered =
            offered.filter(|platform| platform.starts_with("linux/")).collect::<Vec<_>>().join(", ");
        bail!(
            "it is not built for {wanted}, but for {}: pass --platform, as your workers are",
            excerpt(&offered)
        );
    };
    ensure!(unmarked.all(|other| other.digest == first.digest), "it holds several images: save one alone");
    Ok(first)
}

impl Descriptor {
    fn layer(&self) -> anyhow::Result<Layer> {
        let kind = &self.media_type;
        ensure!(
            ["tar", "tar.gzip", "tar+gzip", "tar+zstd"].iter().any(|end| kind.ends_with(end)),
            "it has a layer of type {}, which is no tar file: name an image of a container",
            excerpt(kind)
        );
        Ok(Layer::new(parse_digest(&self.digest)?, self.size))
    }
}

impl Configuration {
    pub fn image(self, layers: Vec<Layer>, wanted: &Platform) -> anyhow::Result<Image> {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let platform = Platform {
            os: given(self.os).unwrap_or_else(|| wanted.os.clone()),
            architecture: given(self.architecture).unwrap_or_else(|| wanted.architecture.clone()),
        };
        ensure!(
            platform == *wanted,
            "it is built for {}, not {wanted}: pass --platform, as your workers are",
            excerpt(&platform.to_string())
        );
        ensure!(
            (1..=MAX_LAYERS).contains(&layers.len()),
            "it has {} layers: use 1 to {MAX_LAYERS}",
            layers.len()
        );
        let (Defaults { env, user, working_dir }, mut image) =
            (self.config.unwrap_or_default(), Image::default());
        let pairs = env.iter().flatten().filter_map(|pair| pair.split_once('='));
        image.env = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        (image.layers, image.user, image.workdir) = (layers, given(user), given(working_dir));
        Ok(image)
    }
}
