//! Where an image's blobs and manifests are read from.

use std::io::Read;

use sandfleet_events::Digest;

/// Gives bytes by their digest, unverified.
pub(super) trait Store: Send + Sync {
    fn blob(&self, digest: Digest) -> anyhow::Result<Box<dyn Read + Send>>;

    fn manifest(&self, digest: Digest) -> anyhow::Result<Box<dyn Read + Send>> {
        self.blob(digest)
    }
}
