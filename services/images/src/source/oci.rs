//! OCI's indexes, manifests and configurations, and Docker's, which have the same fields.

use std::fmt;
use std::io::Read;
use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};
use oci_spec::image::{Arch, Descriptor, ImageConfiguration, ImageManifest, Os};
use sandfleet_events::{Digest, Image, Layer, excerpt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::store::Store;
use crate::limits::MAX_LAYERS;

pub(super) const INDEX: &str = "index.json";
/// As registries bound a manifest.
const MAX_JSON_BYTES: u64 = 4 << 20;
const MAX_NESTED_INDEXES: usize = 4;

/// Written `linux/amd64`. The default is this machine's.
#[derive(Clone, Debug, PartialEq)]
pub struct Platform {
    os: Os,
    architecture: Arch,
}

impl Default for Platform {
    fn default() -> Self {
        Self { os: Os::Linux, architecture: Arch::default() }
    }
}

impl FromStr for Platform {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_word = |word: &&str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let architecture =
            text.strip_prefix("linux/").filter(is_word).ok_or("write linux/amd64 or linux/arm64")?;
        Ok(Self { os: Os::Linux, architecture: architecture.into() })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)
    }
}

/// An index's entry. Only the chosen one must be a whole descriptor, as in other readers.
#[derive(Deserialize)]
struct IndexEntry {
    digest: String,
    platform: Option<oci_spec::image::Platform>,
}

impl IndexEntry {
    fn platform(&self) -> Option<Platform> {
        let platform = self.platform.as_ref()?;
        Some(Platform { os: platform.os().clone(), architecture: platform.architecture().clone() })
    }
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

fn malformed(what: &str, error: &serde_json::Error) -> anyhow::Error {
    anyhow!("its {what} is malformed: {}", excerpt(&error.to_string()))
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> anyhow::Result<T> {
    serde_json::from_slice(json).map_err(|error| malformed(what, &error))
}

/// Image tools are written in Go, which takes a null or a missing field for an empty one. `oci-spec` refuses both,
/// so nulls are dropped, and `defaults` has the required fields that an image can do without.
fn typed<T: DeserializeOwned>(what: &str, mut document: Value, defaults: &Value) -> anyhow::Result<T> {
    fill_in(&mut document, defaults);
    serde_json::from_value(document).map_err(|error| malformed(what, &error))
}

fn fill_in(value: &mut Value, defaults: &Value) {
    let Value::Object(fields) = value else { return };
    fields.retain(|_, field| !field.is_null());
    for (name, default) in defaults.as_object().into_iter().flatten() {
        fields.entry(name).or_insert_with(|| default.clone());
    }
    fields.iter_mut().for_each(|(name, field)| fill_in(field, &defaults[name]));
}

/// Only the fields that sandfleet uses are read, so that no other can refuse an image: Docker takes a string for a `Cmd`.
pub(super) fn parse_configuration(json: &[u8]) -> anyhow::Result<ImageConfiguration> {
    let mut document: Map<String, Value> = parse("configuration", json)?;
    document.retain(|name, _| ["os", "architecture", "rootfs", "config"].contains(&name.as_str()));
    if let Some(Value::Object(config)) = document.get_mut("config") {
        config.retain(|name, _| ["Env", "User", "WorkingDir"].contains(&name.as_str()));
    }
    let defaults = json!({"os": "", "architecture": "", "rootfs": {"type": "layers", "diff_ids": []}});
    typed("configuration", document.into(), &defaults)
}

pub(super) fn verified(digest: Digest, reader: impl Read) -> anyhow::Result<Vec<u8>> {
    let json = read_small(reader)?;
    ensure!(
        Digest::of(&[&json]) == digest,
        "sha256:{digest} does not have that digest: its source is damaged"
    );
    Ok(json)
}

pub(super) fn lists_manifests(index: &[u8]) -> anyhow::Result<bool> {
    Ok(!parse::<Value>("index", index)?["manifests"][0].is_null())
}

/// Follows `top`, an index or a manifest, down to the image for the platform.
pub(super) fn resolve(store: &dyn Store, top: &[u8], platform: &Platform) -> anyhow::Result<Image> {
    let mut document: Value = parse("manifest", top)?;
    for _ in 0..MAX_NESTED_INDEXES {
        let Some(entries) = document.get_mut("manifests").filter(|entries| !entries.is_null()) else { break };
        let entries: Vec<IndexEntry> = typed("index", entries.take(), &Value::Null)?;
        let digest = parse_digest(&choose(&entries, platform)?.digest)?;
        document = parse("manifest", &verified(digest, store.manifest(digest)?)?)?;
    }
    ensure!(
        !document["config"].is_null() && !document["layers"].is_null(),
        "it has no manifest of OCI's or of Docker's schema 2: push or save it with a recent tool"
    );
    let manifest: ImageManifest =
        typed("manifest", document, &json!({"schemaVersion": 2, "config": {"mediaType": ""}}))?;
    let layers = manifest.layers().iter().map(layer).collect::<anyhow::Result<_>>()?;
    let digest = parse_digest(manifest.config().digest().as_ref())?;
    image(&parse_configuration(&verified(digest, store.blob(digest)?)?)?, layers, platform)
}

fn choose<'a>(entries: &'a [IndexEntry], wanted: &Platform) -> anyhow::Result<&'a IndexEntry> {
    if let Some(found) = entries.iter().find(|entry| entry.platform().as_ref() == Some(wanted)) {
        return Ok(found);
    }
    let mut unmarked = entries.iter().filter(|entry| entry.platform.is_none());
    let Some(first) = unmarked.next() else {
        let offered =
            entries.iter().filter_map(IndexEntry::platform).filter(|platform| platform.os == Os::Linux);
        let offered = offered.map(|platform| platform.to_string()).collect::<Vec<_>>().join(", ");
        bail!(
            "it is not built for {wanted}, but for {}: name an image for your workers, or with `template add` pass --platform",
            excerpt(&offered)
        );
    };
    ensure!(unmarked.all(|other| other.digest == first.digest), "it holds several images: save one alone");
    Ok(first)
}

/// The endings are those of OCI's media types and of Docker's.
fn layer(descriptor: &Descriptor) -> anyhow::Result<Layer> {
    let kind: &str = descriptor.media_type().as_ref();
    ensure!(
        ["tar", "tar.gzip", "tar+gzip", "tar+zstd"].iter().any(|end| kind.ends_with(end)),
        "it has a layer of type {}, which is no tar file: name an image of a container",
        excerpt(kind)
    );
    Ok(Layer::new(parse_digest(descriptor.digest().as_ref())?, descriptor.size()))
}

/// A configuration that names no platform suits any.
pub(super) fn image(
    configuration: &ImageConfiguration,
    layers: Vec<Layer>,
    wanted: &Platform,
) -> anyhow::Result<Image> {
    let os = Some(configuration.os()).filter(|&os| *os != Os::from(""));
    let architecture =
        Some(configuration.architecture()).filter(|&architecture| *architecture != Arch::from(""));
    let platform = Platform {
        os: os.unwrap_or(&wanted.os).clone(),
        architecture: architecture.unwrap_or(&wanted.architecture).clone(),
    };
    ensure!(
        platform == *wanted,
        "it is built for {}, not {wanted}: name an image for your workers, or with `template add` pass --platform",
        excerpt(&platform.to_string())
    );
    ensure!(
        (1..=MAX_LAYERS).contains(&layers.len()),
        "it has {} layers: use 1 to {MAX_LAYERS}",
        layers.len()
    );
    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let mut image = Image::default();
    image.layers = layers;
    if let Some(config) = configuration.config() {
        let pairs = config.env().iter().flatten().filter_map(|pair| pair.split_once('='));
        image.env = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        image.user = given(config.user());
        image.workdir = given(config.working_dir());
    }
    Ok(image)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[derive(Default)]
    struct Blobs(HashMap<Digest, Vec<u8>>);

    impl Store for Blobs {
        fn blob(&self, digest: Digest) -> anyhow::Result<Box<dyn Read + Send>> {
            Ok(Box::new(std::io::Cursor::new(self.0[&digest].clone())))
        }
    }

    impl Blobs {
        fn add(&mut self, kind: &str, content: &Value) -> Value {
            let bytes = content.to_string().into_bytes();
            let digest = Digest::of(&[&bytes]);
            let descriptor = json!({
                "mediaType": format!("application/vnd.docker.{kind}"),
                "digest": format!("sha256:{digest}"),
                "size": bytes.len(),
            });
            self.0.insert(digest, bytes);
            descriptor
        }
    }

    /// Through a manifest list with Docker's media types, which also has an attestation.
    fn read(configuration: &Value) -> anyhow::Result<Image> {
        let mut blobs = Blobs::default();
        let manifest = json!({
            "schemaVersion": 2,
            "config": blobs.add("container.image.v1+json", configuration),
            "layers": [blobs.add("image.rootfs.diff.tar.gzip", &json!("files"))],
            "annotations": null,
        });
        let mut ours = blobs.add("distribution.manifest.v2+json", &manifest);
        ours["platform"] = json!({"os": "linux", "architecture": "arm64", "variant": "v8"});
        let mut attestation = blobs.add("distribution.manifest.v2+json", &json!({}));
        attestation["platform"] = json!({"os": "unknown", "architecture": "unknown"});
        let list = json!({"schemaVersion": 2, "manifests": [attestation, ours]});
        resolve(&blobs, list.to_string().as_bytes(), &"linux/arm64".parse().unwrap())
    }

    #[test]
    fn nulls_and_dockers_own_fields_leave_an_image_as_it_is() {
        let mut expected = Image::default();
        expected.layers.push(Layer::new(Digest::of(&[b"\"files\""]), 7));
        for bare in
            [json!({}), json!({"os": "", "config": null, "rootfs": {"diff_ids": null}, "history": null})]
        {
            assert_eq!(read(&bare).unwrap(), expected);
        }
        let of_docker = json!({
            "architecture": "arm64", "os": "linux", "docker_version": "20.10.23", "container_config": {"Cmd": null},
            "config": {
                "Hostname": "", "User": "", "Env": ["A=b=c"], "Cmd": null, "Entrypoint": "sh", "OnBuild": null,
                "Labels": null, "Volumes": {"/data": null}, "ExposedPorts": {"80/tcp": {}}, "WorkingDir": "/app",
            },
            "history": [{"created": "2024-01-01T00:00:00Z", "empty_layer": true}, {"created": null}],
            "rootfs": {"type": "layers", "diff_ids": []},
        });
        expected.env = [("A".to_owned(), "b=c".to_owned())].into_iter().collect();
        expected.workdir = Some("/app".to_owned());
        assert_eq!(read(&of_docker).unwrap(), expected);
    }

    #[test]
    fn another_platform_or_a_wrong_type_is_refused() {
        let refusal = |configuration| read(&configuration).unwrap_err().to_string();
        assert!(refusal(json!({"os": "windows"})).contains("windows/arm64"));
        assert!(refusal(json!({"config": {"Env": 7}})).starts_with("its configuration is malformed"));
        assert!(refusal(json!(7)).starts_with("its configuration is malformed"));
    }
}
