//! The guest's program, with the host's loader and libraries, so that it runs in an image that has another libc or none.
//!
//! Saved memory has these files mapped, and an upgrade replaces them. So each build has a folder, named by the digest
//! of its *bundle*: the program, followed by the other files, an index of those as JSON, and the length of that index.
//! A loader ignores what follows a program, so the bundle is both what runs and what is stored with a checkpoint.

use std::fs::{self, File, FileTimes};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use anyhow::{Context, ensure};
use sandfleet_events::Digest;

use super::folder::{ACTIVE_FOLDER, Folder};
use crate::child::OWN_PROGRAM;

/// In the data folder.
const FOLDER: &str = "guests";
const LOADER: &str = "ld.so";
const PROGRAM: &str = "sandfleet";
/// No option keeps the loader from reading this, and an image's own would put its code into the guest. So the
/// copy gets another path of the same length, at which there is nothing.
const PRELOAD_LIST: &[u8; 18] = b"/etc/ld.so.preload";
const NO_PRELOAD_LIST: &[u8; 18] = b"/dev/.sandfleet/no";

/// The agent's own bundle, once it is in that data folder. Whoever writes a bundle holds this lock.
static OWN: Mutex<Option<(PathBuf, Digest)>> = Mutex::new(None);

/// The name and the length of each file after the program.
type Index = Vec<(String, usize)>;

#[derive(Clone)]
pub(crate) struct GuestPrograms {
    data: PathBuf,
}

impl GuestPrograms {
    pub fn new(data: &Path) -> Self {
        Self { data: data.to_owned() }
    }

    pub(super) fn folder(&self, digest: Digest) -> PathBuf {
        self.data.join(FOLDER).join(digest.to_string())
    }

    /// The bundle.
    pub fn path(&self, digest: Digest) -> PathBuf {
        self.folder(digest).join(PROGRAM)
    }

    pub fn has(&self, digest: Digest) -> bool {
        self.path(digest).exists()
    }

    /// For the bundle of another build, which is kept until the agent next starts with no sandbox of it. This blocks.
    pub fn add(&self, digest: Digest, mut verified: File) -> anyhow::Result<()> {
        let _turn = OWN.lock().expect("nothing panics under this lock");
        if self.has(digest) {
            return Ok(());
        }
        let mut bundle = Vec::new();
        verified.rewind()?;
        verified.read_to_end(&mut bundle)?;
        self.install(digest, &bundle)
    }

    /// The first call also removes the bundles that no sandbox runs. This blocks.
    pub(super) fn install_own(&self) -> anyhow::Result<Digest> {
        let mut own = OWN.lock().expect("nothing panics under this lock");
        if let Some((_, digest)) = own.as_ref().filter(|(data, _)| *data == self.data) {
            return Ok(*digest);
        }
        let bundle = own_bundle().context("cannot read the guest's program")?;
        let digest = Digest::of(&[&bundle]);
        self.remove_unused()?;
        if !self.has(digest) {
            self.install(digest, &bundle)?;
        }
        *own = Some((self.data.clone(), digest));
        Ok(digest)
    }

    /// Nothing is synced, so a bundle is trusted only while a sandbox shows that the machine has not gone down.
    fn remove_unused(&self) -> anyhow::Result<()> {
        let sandboxes = Folder::all_in(&self.data.join(ACTIVE_FOLDER))?;
        let digests = sandboxes.iter().filter_map(|sandbox| sandbox.read_record().ok()?.guest);
        let used: Vec<_> = digests.map(|digest| self.folder(digest)).collect();
        for entry in fs::read_dir(self.data.join(FOLDER)).into_iter().flatten().flatten() {
            if !used.contains(&entry.path()) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    fn install(&self, digest: Digest, bundle: &[u8]) -> anyhow::Result<()> {
        let (folder, files) =
            (self.folder(digest), files_in(bundle).context("the guest's program is damaged")?);
        let unfinished = folder.with_extension("new");
        let write = || {
            fs::create_dir_all(&unfinished)?;
            fs::set_permissions(&unfinished, PermissionsExt::from_mode(0o755))?;
            for (name, bytes) in files {
                let mut file = File::create(unfinished.join(name))?;
                file.write_all(bytes)?;
                file.set_permissions(PermissionsExt::from_mode(0o555))?;
                // gVisor restores a mapping only of a file that has the time that it had.
                file.set_times(FileTimes::new().set_modified(UNIX_EPOCH))?;
            }
            fs::rename(&unfinished, &folder)
        };
        let written = write().inspect_err(|_| drop(fs::remove_dir_all(&unfinished)));
        written.with_context(|| format!("cannot write {}", folder.display()))
    }

    /// What starts the guest in a sandbox that sees `folder` at `mount_point`.
    pub fn command(folder: &Path, mount_point: &str) -> Vec<String> {
        let (loader, program) = (format!("{mount_point}/{LOADER}"), format!("{mount_point}/{PROGRAM}"));
        let words = [&loader, "--inhibit-cache", "--library-path", mount_point, &program, "guest"];
        let first = if folder.join(LOADER).exists() { 0 } else { words.len() - 2 };
        words[first..].iter().map(|&word| word.to_owned()).collect()
    }
}

fn own_bundle() -> anyhow::Result<Vec<u8>> {
    // This is all that `ldd` does. A static program prints its version instead.
    let listing = Command::new(OWN_PROGRAM)
        .arg("--version")
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .env_remove("LD_PRELOAD")
        .output()?;
    let (mut bundle, mut index) = (read_loaded_part(File::open(OWN_PROGRAM)?)?, Index::new());
    for (name, path) in String::from_utf8_lossy(&listing.stdout).lines().filter_map(read_line) {
        let mut bytes = fs::read(path).with_context(|| format!("cannot read {path}"))?;
        while name == LOADER
            && let Some(start) = bytes.windows(PRELOAD_LIST.len()).position(|part| part == PRELOAD_LIST)
        {
            bytes[start..][..PRELOAD_LIST.len()].copy_from_slice(NO_PRELOAD_LIST);
        }
        index.push((name.to_owned(), bytes.len()));
        bundle.extend_from_slice(&bytes);
    }
    let index = serde_json::to_vec(&index)?;
    bundle.extend_from_slice(&index);
    bundle.extend_from_slice(&u32::try_from(index.len())?.to_le_bytes());
    Ok(bundle)
}

/// The name that a copy must have, and the path of the original.
fn read_line(line: &str) -> Option<(&str, &str)> {
    let (line, _address) = line.trim().rsplit_once(" (")?;
    let (name, path) = line.split_once(" => ").unwrap_or((line, line));
    path.starts_with('/').then_some((if name.starts_with('/') { LOADER } else { name }, path))
}

/// A 64-bit ELF file up to the end of its last segment. Only symbols and debugging data follow. See elf(5).
fn read_loaded_part(mut program: File) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Read::by_ref(&mut program).take(4096).read_to_end(&mut bytes)?;
    let number = |at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let end_of_segments = || {
        let (table, count) = (usize::try_from(number(32)?).ok()?, usize::from(number(56)? as u16));
        let mut segments = (0..count).map(|place| table + place * size_of::<libc::Elf64_Phdr>());
        segments.try_fold(0, |end: u64, at| Some(end.max(number(at + 8)? + number(at + 32)?)))
    };
    let end = end_of_segments().context("it is no 64-bit ELF file")?;
    let rest = end.saturating_sub(bytes.len() as u64);
    bytes.reserve(usize::try_from(end + end / 8)?);
    ensure!(program.take(rest).read_to_end(&mut bytes)? as u64 == rest, "it is cut short");
    Ok(bytes)
}

/// Each file of a bundle's folder, by name.
fn files_in(bundle: &[u8]) -> Option<Vec<(String, &[u8])>> {
    let (rest, length) = bundle.split_last_chunk()?;
    let (mut rest, index) = rest.split_at(rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?);
    let mut files = vec![(PROGRAM.to_owned(), bundle)];
    for (name, length) in serde_json::from_slice::<Index>(index).ok()?.into_iter().rev() {
        let bytes = rest.split_off(rest.len().checked_sub(length)?..)?;
        files.push((Some(name).filter(|name| !name.contains('/'))?, bytes));
    }
    Some(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_brings_its_libraries_and_cannot_write_outside_its_folder() {
        let bundle =
            |index: &str| [b"programLDlibc", index.as_bytes(), &(index.len() as u32).to_le_bytes()].concat();
        let (data, digest) = (tempfile::tempdir().unwrap(), Digest::default());
        let guests = GuestPrograms::new(data.path());
        for bad in [r#"[["../ld.so",2]]"#, r#"[["ld.so",99]]"#, "{"] {
            assert!(guests.install(digest, &bundle(bad)).is_err() && !guests.has(digest), "{bad}");
        }
        let good = bundle(r#"[["ld.so",2],["libc.so",4]]"#);
        guests.install(digest, &good).unwrap();
        let read = |name| fs::read(guests.folder(digest).join(name)).unwrap();
        assert_eq!([LOADER, "libc.so", PROGRAM].map(read), [b"LD".to_vec(), b"libc".to_vec(), good]);

        guests.remove_unused().unwrap();
        assert!(!guests.has(digest));
    }
}
