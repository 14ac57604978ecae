//! Stops whatever writes in a volume that is over its size, so that the agent can make the mount read-only.
//!
//! The limit does not depend on this: the agent ends a sandbox that goes on writing.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};

use crate::users::act_as;

/// When the writers in each folder were last stopped. A sandbox has few volumes.
static STOPS: Mutex<BTreeMap<PathBuf, Instant>> = Mutex::new(BTreeMap::new());

fn stops() -> MutexGuard<'static, BTreeMap<PathBuf, Instant>> {
    STOPS.lock().expect("nothing panics under this lock")
}

pub(crate) fn stop(folder: &Path) -> io::Result<()> {
    stops().insert(folder.to_owned(), Instant::now());
    let folder = folder.canonicalize()?;
    for entry in fs::read_dir("/proc")?.flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        let Some((pid, owner)) = pid.filter(|pid| !pid.is_init()).zip(entry.metadata().ok()) else {
            continue;
        };
        // Root in a sandbox may trace nobody, so only a process's own user can see its files.
        if act_as(owner.uid(), owner.gid(), || writes_in(&entry.path(), &folder)).unwrap_or_default() {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
    Ok(())
}

fn writes_in(process: &Path, folder: &Path) -> bool {
    let read = |path: PathBuf| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let is_open_for_writing = |descriptor: fs::DirEntry| {
        fs::read_link(descriptor.path()).is_ok_and(|file| file.starts_with(folder))
            && has_write_access(&read(process.join("fdinfo").join(descriptor.file_name())))
    };
    fs::read_dir(process.join("fd")).into_iter().flatten().flatten().any(is_open_for_writing)
        || read(process.join("maps")).lines().any(|line| is_mapped_for_writing(line, folder))
}

fn has_write_access(fdinfo: &str) -> bool {
    let flags =
        fdinfo.lines().find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
    flags.is_some_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
}

fn is_mapped_for_writing(line: &str, folder: &Path) -> bool {
    let is_shared_and_writable = |access: &str| access.contains('w') && access.ends_with('s');
    line.split(' ').nth(1).is_some_and(is_shared_and_writable)
        && line.find('/').is_some_and(|start| Path::new(&line[start..]).starts_with(folder))
}

/// The content of an upload. It fails once the writers of its volume are stopped.
pub(crate) struct Stoppable<'a> {
    content: &'a mut dyn Read,
    path: &'a Path,
    began: Instant,
}

impl<'a> Stoppable<'a> {
    pub fn new(content: &'a mut dyn Read, path: &'a Path) -> Self {
        Self { content, path, began: Instant::now() }
    }
}

impl Read for Stoppable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if stops().iter().any(|(folder, at)| *at > self.began && self.path.starts_with(folder)) {
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, "its volume is full"));
        }
        self.content.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_can_change_a_file_counts_as_writing() {
        let access = ["0100000", "0102001", "02"]
            .map(|flags| has_write_access(&format!("pos:\t0\nflags:\t{flags}\n")));
        assert_eq!(access, [false, true, true]);
        let mapped = [("rw-s", "/data/a b"), ("rw-p", "/data/a"), ("r--s", "/data/a"), ("rw-s", "/data2/a")]
            .map(|(access, file)| format!("1000-2000 {access} 00000000 fe:00 12    {file}"))
            .map(|line| is_mapped_for_writing(&line, Path::new("/data")));
        assert_eq!(mapped, [true, false, false, false]);
    }
}
