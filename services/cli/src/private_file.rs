//! Files that hold secrets.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use tempfile::NamedTempFile;

/// A secret starts with a letter, so that NATS's configuration reads it as text.
pub fn new_secret() -> String {
    format!("sf{}", hex::encode(rand::random::<[u8; 24]>()))
}

/// A file with mode 0600 that will take the place of `path` all at once, or not at all.
pub fn draft_for(path: &Path) -> std::io::Result<NamedTempFile> {
    NamedTempFile::new_in(
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")),
    )
}

pub fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let write = || {
        let mut draft = draft_for(path)?;
        writeln!(draft, "{}", text.trim_end())?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        anyhow::Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
