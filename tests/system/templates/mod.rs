//! Templates: where their images come from, how they are stored, and snapshots and forks.

mod collector;
mod copies;
mod dockerfiles;
mod e2b;
mod pulls;
pub mod registry;
mod sources;

use std::path::Path;

use sandfleet_events::Digest;

use crate::harness::{Cluster, outcome};

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    (0..length.div_ceil(32)).flat_map(|_| rand::random::<[u8; 32]>()).take(length).collect()
}

fn digest(bytes: &[u8]) -> String {
    Digest::of(&[bytes]).to_string()
}

fn tar(files: &[(impl AsRef<Path>, impl AsRef<[u8]>)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(content.as_ref().len() as u64);
        tar.append_data(&mut header, name, content.as_ref()).unwrap();
    }
    tar.into_inner().unwrap()
}

impl Cluster {
    /// The template, and what the command said on the way.
    async fn add_template(&self, words: &str) -> (serde_json::Value, String) {
        let (code, stdout, stderr) = outcome(&mut self.cli(&format!("--json template add {words}"))).await;
        assert_eq!(code, 0, "{stderr}");
        (serde_json::from_str(&stdout).unwrap(), stderr)
    }

    async fn stored_bytes(&self) -> u64 {
        self.bus().await.blob_bytes().await.unwrap()
    }
}
