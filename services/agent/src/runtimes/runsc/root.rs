//! The folder in which runsc keeps its state, one for each sandbox, and the version of runsc that made it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{fs, io};

use anyhow::Context;

use crate::runtimes::oci::find;
use crate::runtimes::process::Folder;

/// In the sandbox's folder.
const ROOT: &str = "runsc";
const VERSION: &str = "version";

struct Installed {
    /// The program's inode and time.
    identity: [i64; 2],
    version: String,
}

pub(super) fn of(folder: &Folder) -> PathBuf {
    folder.path().join(ROOT)
}

pub(super) fn create(folder: &Folder) -> anyhow::Result<PathBuf> {
    let (root, version) = (of(folder), installed_version()?);
    fs::create_dir(&root)?;
    fs::write(root.join(VERSION), version)?;
    Ok(root)
}

pub(super) fn version_in(root: &Path) -> io::Result<String> {
    fs::read_to_string(root.join(VERSION))
}

/// The package can be upgraded while the agent runs.
pub(super) fn installed_version() -> anyhow::Result<String> {
    static LAST: Mutex<Option<Installed>> = Mutex::new(None);
    let program = find("runsc", "runsc")?;
    let identity = program.metadata().map(|file| [file.ino().cast_signed(), file.mtime()])?;
    let mut last = LAST.lock().expect("nothing panics under this lock");
    if let Some(installed) = last.as_ref().filter(|installed| installed.identity == identity) {
        return Ok(installed.version.clone());
    }
    let said = Command::new(program).arg("--version").output().context("cannot run runsc")?.stdout;
    let said = String::from_utf8_lossy(&said);
    let version = said.lines().next().and_then(|line| line.strip_prefix("runsc version "));
    let version = version.context("`runsc --version` names no version")?.to_owned();
    *last = Some(Installed { identity, version: version.clone() });
    Ok(version)
}
