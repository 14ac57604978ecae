//! How much of the log this server knows to be archived, and so how much of it may be trimmed.

use std::sync::{Mutex, MutexGuard};

use sandfleet_events::frame::Head;

#[derive(Clone, Default)]
pub(crate) struct Progress {
    /// The sequence of the last archived frame, or 0 if none is known.
    pub sequence: u64,
    /// The head of the chain at that frame.
    pub head: Head,
    /// Why the latest try to archive more has failed.
    pub error: Option<String>,
}

#[derive(Default)]
pub(crate) struct Archived {
    progress: Mutex<Progress>,
    /// Held while a piece is written.
    pub writing: tokio::sync::Mutex<()>,
    /// Told of a trim that did not wait for the archive, which must then begin anew.
    pub skipped: tokio::sync::Notify,
}

impl Archived {
    pub fn lock(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().expect("nothing panics under this lock")
    }

    pub fn error(&self) -> Option<String> {
        self.lock().error.clone()
    }

    /// The last sequence up to which a trim is worth trying. While the archive fails, that is what it has already.
    pub fn trim_limit(&self) -> u64 {
        let progress = self.lock();
        if progress.error.is_some() { progress.sequence } else { u64::MAX }
    }
}
