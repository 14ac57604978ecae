//! An image's name in a registry, as Docker reads it: `[HOST[:PORT]/]PATH[:TAG][@sha256:DIGEST]`.

use std::str::FromStr;

use anyhow::{Context, ensure};
use sandfleet_events::Digest;
use url::{Host, Url};

use super::oci::parse_digest;

pub(super) const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_API: &str = "registry-1.docker.io";
const MAX_BYTES: usize = 512;

#[derive(Debug)]
pub(super) struct Reference {
    /// With any port, as it was written.
    pub host: String,
    /// Up to and with `/v2/`.
    pub api: Url,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<Digest>,
}

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    /// A registry on loopback is spoken to in plain HTTP, unless `https://` stands before it.
    fn from_str(text: &str) -> anyhow::Result<Self> {
        const MALFORMED: &str =
            "it is no file or folder, and no reference such as python:3.12 or HOST/team/app:v1";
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

impl Reference {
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
