//! Remembers on the shared file system which volumes have been removed lately.
//!
//! A volume's folder is made at its first use, so a call or a start that has raced with the deletion would make it
//! again. Whoever removes a folder first leaves a tombstone, and whoever makes one then looks for that. So in any order,
//! and on any two workers, one of them removes it. All of this blocks.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use sandfleet_events::Uid;

use crate::data_folder::create_private;

const FOLDER: &str = "deleted";
/// Longer than any call or start can be under way.
const KEPT_FOR: Duration = Duration::from_hours(1);

pub(super) struct Tombstones {
    folder: PathBuf,
    pruned_at: Mutex<Option<Instant>>,
}

impl Tombstones {
    pub fn in_store(store: &Path) -> Self {
        Self { folder: store.join(FOLDER), pruned_at: Mutex::default() }
    }

    pub fn has(&self, volume: Uid) -> io::Result<bool> {
        self.folder.join(volume.to_string()).try_exists()
    }

    pub fn add(&self, volume: Uid) -> io::Result<()> {
        create_private(&self.folder)?;
        // It is the file system's own clock that dates the others.
        let now = File::create(self.folder.join(volume.to_string()))?.metadata()?.modified()?;
        if self.is_pruning_due() {
            self.prune(now);
        }
        Ok(())
    }

    fn is_pruning_due(&self) -> bool {
        let mut pruned_at = self.pruned_at.lock().expect("nothing panics under this lock");
        let is_due = pruned_at.is_none_or(|at| at.elapsed() >= KEPT_FOR);
        if is_due {
            *pruned_at = Some(Instant::now());
        }
        is_due
    }

    fn prune(&self, now: SystemTime) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let made_at = entry.metadata().and_then(|file| file.modified());
            if made_at.is_ok_and(|at| now.duration_since(at).is_ok_and(|age| age > KEPT_FOR)) {
                // Another worker may have been quicker.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
