//! Lets the guest run in an image that has another libc, or none: it brings the host's loader and libraries.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use anyhow::Context;
use sandfleet_guest_protocol::handover::PROGRAM_FD;

use crate::child::OWN_PROGRAM;

/// The folder of the guest's loader and libraries, in the data folder and on the stage.
pub(super) const FOLDER: &str = "guest";
/// Where a sandbox sees that folder. What is under `/dev` is in no snapshot.
pub(super) const MOUNT_POINT: &str = "/dev/.sandfleet";
const LOADER: &str = "ld.so";
const STATIC_PROGRAM: &str = "sandfleet";
/// No option keeps the loader from reading this, and an image's own would put its code into the guest. So the
/// copy gets another path of the same length, at which there is nothing.
const PRELOAD_LIST: &[u8; 18] = b"/etc/ld.so.preload";
const NO_PRELOAD_LIST: &[u8; 18] = b"/dev/.sandfleet/no";

/// Fills `folder`, and gives the command that starts the guest in a sandbox.
pub(super) fn install(folder: &Path) -> anyhow::Result<Vec<String>> {
    // runc and runsc share the folder.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, PermissionsExt::from_mode(0o755))?;
    // This is all that `ldd` does. A static program prints its version instead.
    let listing = Command::new(OWN_PROGRAM)
        .arg("--version")
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .env_remove("LD_PRELOAD")
        .output()?;
    let listing = String::from_utf8_lossy(&listing.stdout);
    let needed: Vec<_> = listing.lines().filter_map(read_line).collect();
    if needed.is_empty() {
        place(folder, STATIC_PROGRAM, &fs::read(OWN_PROGRAM)?)?;
        return Ok(vec![format!("{MOUNT_POINT}/{STATIC_PROGRAM}"), "guest".to_owned()]);
    }
    for (name, path) in needed {
        let mut bytes = fs::read(path).with_context(|| format!("cannot read {path}"))?;
        while name == LOADER
            && let Some(start) = bytes.windows(PRELOAD_LIST.len()).position(|part| part == PRELOAD_LIST)
        {
            bytes[start..][..PRELOAD_LIST.len()].copy_from_slice(NO_PRELOAD_LIST);
        }
        place(folder, name, &bytes)?;
    }
    let (loader, program) = (format!("{MOUNT_POINT}/{LOADER}"), format!("/proc/self/fd/{PROGRAM_FD}"));
    Ok([&loader, "--inhibit-cache", "--library-path", MOUNT_POINT, &program, "guest"]
        .map(str::to_owned)
        .into())
}

/// The name that a copy must have, and the path of the original.
fn read_line(line: &str) -> Option<(&str, &str)> {
    let (line, _address) = line.trim().rsplit_once(" (")?;
    let (name, path) = line.split_once(" => ").unwrap_or((line, line));
    path.starts_with('/').then_some((if name.starts_with('/') { LOADER } else { name }, path))
}

/// Guests that run go on with the file that they have.
fn place(folder: &Path, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
    let path = folder.join(name);
    let is_runnable = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o777 == 0o555);
    if is_runnable && fs::read(&path).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    let _ = fs::remove_file(&path);
    let placed = File::create_new(&path).and_then(|mut file| {
        file.write_all(bytes)?;
        file.set_permissions(PermissionsExt::from_mode(0o555))
    });
    placed.with_context(|| format!("cannot write {}", path.display()))
}
