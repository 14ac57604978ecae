//! Has CRIU dump a frozen sandbox. CRIU holds the processes by ptrace while it thaws the cgroup, and freezes that again
//! before it lets them go.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::rpc::{DUMP, Options};
use super::worker::{FILE_KEYS, Worker};
use super::{sharing, terminals, volumes};
use crate::cgroups::Cgroup;
use crate::runtime::SaveError;
use crate::runtimes::process::pagemap::pid_namespace_of;
use crate::runtimes::process::{Dump, GUEST_FILES, SavedMount, tracer};
use crate::runtimes::runc::{mounts, users};

/// For each file that is open and has no name any more. Its contents go into the dump.
const MAX_DELETED_FILE_BYTES: u32 = 1 << 30;
const WATCH_INTERVAL: Duration = Duration::from_millis(5);
const DISK_FULL: &str = "No space left on device";
const DELETED: &str = " (deleted)";

pub(super) fn run(dump: &Dump) -> Result<(), SaveError> {
    if !dump.spec.needs_image() {
        check_host_files(dump).map_err(SaveError::Memory)?;
    }
    sharing::check(dump)?;
    let keys = keys_of_guest_files(dump)?;
    let mounts = mounts::external(&dump.spec).into_iter();
    let mounts = mounts.map(|mount| format!("mnt[{0}]:{0}", mount.mount_point.display()));
    let saved_volumes = SavedMount::all_in(&dump.into)?;
    let mounts = mounts.chain(saved_volumes.iter().map(volumes::key_for_dump));
    let switch = dump.cgroup.switch().context("its cgroup has no freezer")?;
    let options = Options {
        pid: Some(dump.pid),
        leave_running: true,
        freeze_cgroup: switch.path.parent().map(|folder| folder.display().to_string()),
        external: mounts.chain(keys.keys().cloned()).chain([terminals::external_key()?]).collect(),
        ghost_limit: Some(MAX_DELETED_FILE_BYTES),
        // Files get other inodes in a restore, so what inotify watches must be found by its path.
        force_irmap: true,
        irmap_scan_paths: folders_to_search(dump.pid)?,
        // A client whose connection has not been accepted yet tries again.
        tcp_skip_in_flight: true,
        ..Options::common()
    };
    let (mut worker, descriptors) = Worker::new(&dump.folder, &dump.into, users::owner_of(dump.pid)?)?;
    let mut command = Worker::command()?;
    dump.prepare(&mut command, descriptors)?;
    worker.configure(&mut command);
    let mut criu = command.spawn().context("cannot run criu")?;
    // The command holds CRIU's end of the socket, which must close if CRIU dies.
    drop(command);
    let dumped =
        worker.begin(DUMP, options).and_then(|()| wait_for_dump(&mut worker, criu.id(), &dump.cgroup));
    if dumped.as_ref().is_err_and(|error| error.is::<io::Error>()) {
        let _ = criu.kill();
    }
    drop(worker);
    criu.wait()?;
    let rewritten = dumped.and_then(|()| terminals::rewrite(&dump.into));
    match rewritten.and_then(|()| volumes::drop_checks(&dump.into, &saved_volumes)) {
        Ok(()) => {
            Ok(fs::write(dump.into.join(FILE_KEYS), serde_json::to_vec(&keys).map_err(io::Error::from)?)?)
        }
        Err(error) if error.to_string().contains(DISK_FULL) => Err(SaveError::Other(error)),
        Err(error) => Err(SaveError::Memory(error)),
    }
}

fn wait_for_dump(worker: &mut Worker, criu_pid: u32, cgroup: &Cgroup) -> anyhow::Result<()> {
    std::thread::scope(|scope| {
        let (_dumping, done) = mpsc::channel::<()>();
        std::thread::Builder::new().spawn_scoped(scope, move || {
            while done.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                tracer::unblock(cgroup, criu_pid);
            }
        })?;
        worker.until_done()
    })
}

/// CRIU knows a file outside the sandbox by the mount that it was opened on, and its inode.
fn keys_of_guest_files(dump: &Dump) -> io::Result<BTreeMap<String, &'static str>> {
    let identify = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let files = GUEST_FILES.map(|name| (identify(&dump.folder.path().join(name)), name));
    let mut keys = BTreeMap::new();
    for entry in fs::read_dir(format!("/proc/{}/fd", dump.pid))? {
        let entry = entry?;
        let open = identify(&entry.path());
        if let Some(&(Some((_, inode)), name)) = files.iter().find(|(file, _)| *file == open) {
            let info =
                fs::read_to_string(format!("/proc/{}/fdinfo/{}", dump.pid, entry.file_name().display()))?;
            let mount =
                info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse::<u32>().ok());
            keys.insert(format!("file[{:x}:{inode:x}]", mount.ok_or(io::ErrorKind::InvalidData)?), name);
        }
    }
    Ok(keys)
}

/// CRIU searches them in order, and only for a file that inotify watches. Few watch the system's own.
fn folders_to_search(pid: i32) -> io::Result<Vec<String>> {
    const MOST: usize = 256;
    let entries = fs::read_dir(format!("/proc/{pid}/root"))?.flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut names: Vec<_> =
        names.filter(|name| !["proc", "sys"].contains(&name.as_str())).take(MOST).collect();
    names.sort_by_key(|name| name == "usr");
    Ok(names.iter().map(|name| format!("/{name}")).collect())
}

/// CRIU would dump a library that an upgrade of the host has replaced, and then find no place to restore it.
fn check_host_files(dump: &Dump) -> anyhow::Result<()> {
    let namespace = |pid: i32| pid_namespace_of(pid).ok();
    let own = namespace(dump.pid);
    for pid in dump.cgroup.members().into_iter().filter(|&pid| namespace(pid) == own) {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let mut deleted = maps.lines().filter_map(|line| line.strip_suffix(DELETED)?.split_once(" /usr/"));
        if let Some((_, path)) = deleted.next() {
            return Err(anyhow!(
                "a process uses /usr/{path}, which its worker has replaced: restart that process"
            ));
        }
    }
    Ok(())
}
