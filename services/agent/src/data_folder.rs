//! A data folder is closed to other users, and serves one process at a time.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use backon::BlockingRetryable;
use sandfleet_bus::internal::retry_policy;

pub const LOCK_FILE: &str = "lock";
/// A child that a killed holder had just forked keeps the lock until it execs.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(20);

pub fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The context for a failure to read or write in the folder.
pub fn cannot_use(folder: &Path) -> String {
    format!("cannot use the data folder {}: choose another with --data", folder.display())
}

/// Creates the folder, and locks it until the file is dropped. `kind` and `fix` are for the message if it is taken.
pub fn take_folder(folder: &Path, kind: &str, fix: &str) -> anyhow::Result<File> {
    let lock = create_private(folder).and_then(|()| lock(folder)).with_context(|| cannot_use(folder))?;
    lock.with_context(|| format!("another {kind} is using {}: {fix}", folder.display()))
}

/// None if another process keeps the lock.
fn lock(folder: &Path) -> io::Result<Option<File>> {
    let file = File::create(folder.join(LOCK_FILE))?;
    let policy = retry_policy(LOCK_RETRY_DELAY, LOCK_RETRY_DELAY).with_total_delay(Some(LOCK_TIMEOUT));
    let locked =
        (|| file.try_lock()).retry(policy).when(|error| matches!(error, TryLockError::WouldBlock)).call();
    match locked {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
