//! A data folder is closed to other users, and serves one process at a time.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

pub const LOCK_FILE: &str = "lock";
const ATTEMPTS: u32 = 100;
const PAUSE: Duration = Duration::from_millis(20);

pub fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The lock lasts until the file is dropped. None if another process has it.
///
/// It waits up to 2 s, because a child that a killed holder had just forked keeps the lock until it execs.
pub fn lock_folder(folder: &Path) -> io::Result<Option<File>> {
    let file = File::create(folder.join(LOCK_FILE))?;
    for _ in 0..ATTEMPTS {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    Ok(None)
}
