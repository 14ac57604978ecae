//! An image's name in a registry, as Docker reads it: `[HOST[:PORT]/]PATH[:TAG][@sha256:DIGEST]`.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use anyhow::{Context, ensure};
use sandfleet_events::{Digest, RegistryLogin};
use url::{Host, Url};

use super::credentials::{DOCKER_HUB, login_for};
use super::oci::parse_digest;

const DOCKER_HUB_API: &str = "registry-1.docker.io";
const MAX_BYTES: usize = 512;
/// Where a sandbox reaches its worker's `127.0.0.1`, if the operator has opened that.
pub(super) const WORKERS_LOOPBACK: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 2);

#[derive(Clone, Debug)]
pub struct Reference {
    /// With any port, as it was written.
    pub host: String,
    /// Up to and with `/v2/`.
    pub(super) api: Url,
    pub(super) repository: String,
    pub(super) tag: Option<String>,
    pub(super) digest: Option<Digest>,
}

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// For a sandbox, whose own loopback has no registry.
pub(super) fn is_on_worker(url: &Url) -> bool {
    is_loopback(url) || url.host() == Some(Host::Ipv4(WORKERS_LOOPBACK))
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    /// A registry on loopback is spoken to in plain HTTP, unless `https://` stands before it.
    fn from_str(text: &str) -> anyhow::Result<Self> {
        const MALFORMED: &str = "it is no reference such as python:3.12 or HOST/team/app:v1";
        let (scheme, text) = text.split_once("://").unwrap_or(("docker", text));
        ensure!(["docker", "https"].contains(&scheme) && text.len() <= MAX_BYTES, MALFORMED);
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (host, path) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));
        let host = if host == "index.docker.io" { DOCKER_HUB } else { host };
        let (path, tag) = path.split_once(':').map_or((path, None), |(path, tag)| (path, Some(tag)));

        let is_made_of = |text: &str, marks: &[u8]| {
            text.starts_with(|first: char| first.is_ascii_alphanumeric() || "_[".contains(first))
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(&byte))
        };
        let is_sound = is_made_of(host, b".-:[]")
            && path.split('/').chain(tag).all(|part| is_made_of(part, b"._-"))
            && path == path.to_ascii_lowercase();
        ensure!(is_sound, MALFORMED);

        let is_hub = host == DOCKER_HUB;
        let address = if is_hub { DOCKER_HUB_API } else { host };
        let api = |scheme: &str| Url::parse(&format!("{scheme}://{address}/v2/")).context(MALFORMED);
        Ok(Self {
            host: host.to_owned(),
            api: api(if scheme != "https" && is_loopback(&api("https")?) { "http" } else { "https" })?,
            repository: if is_hub && !path.contains('/') {
                format!("library/{path}")
            } else {
                path.to_owned()
            },
            tag: tag.map(str::to_owned),
            digest: digest.map(parse_digest).transpose()?,
        })
    }
}

/// In full, so that two ways to write one name give the same text.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.api.scheme() == "https" && is_loopback(&self.api) { "https://" } else { "" };
        match self.digest {
            Some(digest) => write!(f, "{scheme}{}", self.pinned(digest)),
            None => {
                let tag = self.tag.as_deref().unwrap_or("latest");
                write!(f, "{scheme}{}/{}:{tag}", self.host, self.repository)
            }
        }
    }
}

/// The templates that stand in for an image, as `NAME` or `NAME:TAG`, by preference. A reference that names a host or
/// a digest means that very image, and has none.
pub fn stand_ins(reference: &str) -> Vec<String> {
    let (path, tag) = reference.split_once(':').map_or((reference, None), |(path, tag)| (path, Some(tag)));
    let names_host = reference
        .split_once('/')
        .is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost");
    if names_host || reference.contains('@') {
        return Vec::new();
    }
    let as_name = |text: &str| text.replace(['/', ':', '.'], "-");
    let mut names = Vec::new();
    if let Some(tag) = tag {
        names.extend([format!("{}:{tag}", as_name(path)), as_name(reference)]);
    }
    if tag.is_none_or(|tag| tag == "latest") {
        names.push(as_name(path));
        names.extend((path == "e2bdev/base").then(|| "base".to_owned()));
    }
    names
}

impl Reference {
    /// What `docker login` has left on this machine for the registry.
    pub fn docker_login(&self) -> anyhow::Result<Option<RegistryLogin>> {
        login_for(&self.host)
    }

    /// The same image at `mirror`, which is `http[s]://HOST[:PORT][/PREFIX]`.
    pub(super) fn at_mirror(&self, mirror: &str) -> anyhow::Result<Self> {
        let mirror = Url::parse(mirror).context("the registry's mirror in images.mirrors is no URL")?;
        let repository = format!("{}/{}", mirror.path().trim_matches('/'), self.repository);
        Ok(Self {
            host: mirror.authority().to_owned(),
            api: mirror.join("/v2/")?,
            repository: repository.trim_start_matches('/').to_owned(),
            ..self.clone()
        })
    }

    /// In full, and with what its tag stood for.
    pub fn pinned(&self, digest: Digest) -> String {
        let tag = self.tag.as_ref().map(|tag| format!(":{tag}")).unwrap_or_default();
        format!("{}/{}{tag}@sha256:{digest}", self.host, self.repository)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_stands_in_only_for_a_plain_name_with_its_own_tag() {
        assert_eq!(stand_ins("ubuntu:22.04"), ["ubuntu:22.04", "ubuntu-22-04"]);
        assert_eq!(stand_ins("e2bdev/base"), ["e2bdev-base", "base"]);
        assert_eq!(stand_ins("App:latest"), ["App:latest", "App-latest", "App"]);
        for exact in ["docker.io/ubuntu", "localhost/a", "localhost:5000/a", "a@sha256:00"] {
            assert_eq!(stand_ins(exact), [""; 0], "{exact}");
        }
    }

    #[test]
    fn a_mirror_keeps_the_path_under_its_prefix() {
        let reference: Reference = "python".parse().unwrap();
        assert_eq!(reference.to_string(), "docker.io/library/python:latest");
        let mirrored = reference.at_mirror("http://10.0.0.1:5000/hub/").unwrap();
        let url = format!("{}{}", mirrored.api, mirrored.repository);
        assert_eq!(url, "http://10.0.0.1:5000/v2/hub/library/python");
    }

    #[test]
    fn a_reference_is_read_as_docker_reads_it_and_only_loopback_is_plain() {
        for (text, url) in [
            ("python:3.12", "https://registry-1.docker.io/v2/library/python"),
            ("docker://team/app", "https://registry-1.docker.io/v2/team/app"),
            ("registry.example:5000/a/b/c:V1", "https://registry.example:5000/v2/a/b/c"),
            ("localhost.example/app", "https://localhost.example/v2/app"),
            ("localhost/app", "http://localhost/v2/app"),
            ("[::1]:5000/app", "http://[::1]:5000/v2/app"),
            ("https://127.0.0.1:5000/app", "https://127.0.0.1:5000/v2/app"),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!(format!("{}{}", reference.api, reference.repository), url);
        }
        for text in
            ["", "App", "a b", "a:", "a/../b", "a?b", "h.example:x/a", "a@md5:00", "http://h.example/a"]
        {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
