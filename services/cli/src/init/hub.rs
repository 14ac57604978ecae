//! What ties a region to its hub.

use std::io::Read;
use std::path::Path;

use anyhow::Context;
use sandfleet_events::{Encoding, text};
use serde::{Deserialize, Serialize};

use super::hosts::Host;

pub(super) const LINK_FILE: &str = "link.json";
const MAX_LINK_BYTES: u64 = 1 << 20;

/// `init --as-hub` writes it, and `init --hub` reads it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Link {
    /// Where regions connect.
    pub addresses: Vec<String>,
    pub password: String,
    /// The hub's authority, in PEM.
    pub certificate: String,
    /// The first token of each new region, so that one serves them all.
    pub admin_token: String,
}

impl Link {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let path = if path.is_dir() { path.join(LINK_FILE) } else { path.to_owned() };
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(&path).and_then(|file| file.take(MAX_LINK_BYTES).read_to_end(&mut bytes));
        read.with_context(|| format!("--hub needs the folder that `sandfleet init --as-hub` wrote, or its {LINK_FILE}, and cannot read {}", path.display()))?;
        let link = text::decode(&bytes).ok().and_then(|text| Encoding::Json.decode(text.as_bytes()).ok());
        let link = link.filter(Self::is_plain);
        link.with_context(|| {
            format!(
                "{} is not the {LINK_FILE} that `sandfleet init --as-hub` writes: copy it again",
                path.display()
            )
        })
    }

    /// A link's parts go into configs and scripts.
    fn is_plain(&self) -> bool {
        let is_word =
            |text: &String| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let is_host = |text: &String| Host::parse(text, 0).is_ok_and(|host| host.to_string() == *text);
        [&self.password, &self.admin_token].into_iter().all(is_word)
            && !self.addresses.is_empty()
            && self.addresses.iter().all(is_host)
    }
}
