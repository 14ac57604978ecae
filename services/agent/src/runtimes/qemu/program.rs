//! The QEMU that is installed: its version, and every file that it needs in its jail.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};

use crate::runtimes::oci::find;

const NAME: &str = "qemu-system-x86_64";
const PACKAGE: &str = "qemu-system-x86";
/// The first that maps a read-only file as private memory.
const LEAST_VERSION: u32 = 802;
const FIRMWARE: [&str; 3] = ["bios-256k.bin", "kvmvapic.bin", "linuxboot_dma.bin"];
/// Some builds before 10.0 have the emulator in a module.
const EMULATOR: &str = "accel-tcg-x86_64.so";
const MODULE_FOLDERS: [&str; 3] = ["/usr/lib/x86_64-linux-gnu/qemu", "/usr/lib64/qemu", "/usr/lib/qemu"];

/// In the jail.
pub(super) const PROGRAM_PATH: &str = "/qemu-system-x86_64";
pub(super) const LIBRARY_FOLDER: &str = "/lib";
pub(super) const FIRMWARE_FOLDER: &str = "/firmware";

pub(super) struct Program {
    /// Changes whenever the program does.
    pub identity: String,
    /// A hundred times the major version, and the minor.
    pub version: u32,
    pub files: Vec<Shown>,
}

/// A file of the host's, and its path in the jail.
#[derive(Debug, PartialEq)]
pub(super) struct Shown {
    pub source: PathBuf,
    pub target: PathBuf,
}

/// Changes when a file is replaced.
pub(super) fn identity_of(path: &Path) -> anyhow::Result<String> {
    let file = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(format!("{} {} {} {}", path.display(), file.ino(), file.len(), file.mtime()))
}

impl Program {
    /// The package can be upgraded while the agent runs.
    pub fn installed() -> anyhow::Result<Arc<Self>> {
        static LAST: Mutex<Option<Arc<Program>>> = Mutex::new(None);
        let path = find(NAME, PACKAGE)?;
        let identity = identity_of(&path)?;
        let mut last = LAST.lock().expect("nothing panics under this lock");
        if let Some(program) = last.as_ref().filter(|program| program.identity == identity) {
            return Ok(Arc::clone(program));
        }
        Ok(Arc::clone(last.insert(Arc::new(Self::examine(path, identity)?))))
    }

    fn examine(path: PathBuf, identity: String) -> anyhow::Result<Self> {
        let ask = |arguments: &[&str], variables: &[(&str, &str)]| {
            let said =
                Command::new(&path).args(arguments).env_clear().envs(variables.iter().copied()).output();
            let said = said.with_context(|| format!("cannot run {}", path.display()))?;
            anyhow::Ok(String::from_utf8_lossy(&said.stdout).into_owned())
        };
        let version = version_in(&ask(&["--version"], &[])?);
        let version = version.with_context(|| format!("`{NAME} --version` names no version"))?;
        ensure!(
            version >= LEAST_VERSION,
            "the driver qemu needs QEMU 8.2 or later, and {} is {}.{}: on Debian 12, install it from bookworm-backports",
            path.display(),
            version / 100,
            version % 100
        );
        // This is all that `ldd` does.
        let libraries = ask(&["--version"], &[("LD_TRACE_LOADED_OBJECTS", "1")])?;
        let mut files: Vec<_> = libraries.lines().filter_map(library_in).collect();
        let firmware_folders = ask(&["-L", "help"], &[])?;
        for name in FIRMWARE {
            let found = first_in(firmware_folders.lines(), name, FIRMWARE_FOLDER);
            files.push(
                found.with_context(|| format!("QEMU lacks {name}: install seabios and qemu-system-data"))?,
            );
        }
        files.extend(first_in(MODULE_FOLDERS.into_iter(), EMULATOR, LIBRARY_FOLDER));
        files.push(Shown { source: path, target: PROGRAM_PATH.into() });
        Ok(Self { identity, version, files })
    }
}

fn first_in<'a>(folders: impl Iterator<Item = &'a str>, name: &str, shown_in: &str) -> Option<Shown> {
    let source = folders.map(|folder| Path::new(folder).join(name)).find(|path| path.is_file())?;
    Some(Shown { source, target: Path::new(shown_in).join(name) })
}

fn version_in(said: &str) -> Option<u32> {
    let mut numbers = said.strip_prefix("QEMU emulator version ")?.split('.').map(str::parse::<u8>);
    Some(u32::from(numbers.next()?.ok()?) * 100 + u32::from(numbers.next()?.ok()?))
}

/// The loader is named by its whole path, and so keeps it.
fn library_in(line: &str) -> Option<Shown> {
    let (line, _address) = line.trim().rsplit_once(" (")?;
    let (name, path) = line.split_once(" => ").unwrap_or((line, line));
    path.starts_with('/').then(|| Shown { source: path.into(), target: Path::new(LIBRARY_FOLDER).join(name) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_qemu_and_its_loader_print() {
        assert_eq!(version_in("QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)\n"), Some(1000));
        assert_eq!(version_in("QEMU emulator version 7.2.19\n"), Some(702));
        assert_eq!(version_in("sh: not found"), None);

        let listing =
            "\tlinux-vdso.so.1 (0x1)\n\tlibz.so.1 => /opt/z/libz.so.1 (0x2)\n\t/lib64/ld.so.2 (0x3)\n";
        let shown = |source: &str, target: &str| Shown { source: source.into(), target: target.into() };
        assert_eq!(
            listing.lines().filter_map(library_in).collect::<Vec<_>>(),
            [shown("/opt/z/libz.so.1", "/lib/libz.so.1"), shown("/lib64/ld.so.2", "/lib64/ld.so.2")]
        );
    }
}
