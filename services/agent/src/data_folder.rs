//! A data folder is closed to other users, and serves one process at a time.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;

pub const LOCK_FILE: &str = "lock";
const ATTEMPTS: u32 = 100;
const PAUSE: Duration = Duration::from_millis(20);

pub fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The context for a failure to read or write in it.
pub fn cannot_use(folder: &Path) -> String {
    format!("cannot use the data folder {}: choose another with --data", folder.display())
}

/// Creates and locks it, until the file is dropped. `kind` and `fix` are for the message if it is taken.
pub fn take_folder(folder: &Path, kind: &str, fix: &str) -> anyhow::Result<File> {
    let lock = create_private(folder).and_then(|()| lock(folder)).with_context(|| cannot_use(folder))?;
    lock.with_context(|| format!("another {kind} is using {}: {fix}", folder.display()))
}

/// It waits up to 2 s, because a child that a killed holder had just forked keeps the lock until it execs.
fn lock(folder: &Path) -> io::Result<Option<File>> {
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
