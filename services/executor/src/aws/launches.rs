//! What the executor has asked EC2 for, kept on disk, since EC2's list can lag by minutes.
//!
//! A client token keeps a repeated launch from making a second instance only within one zone. So a machine's subnet is
//! written down before each launch, and the next try, even of a later executor, goes there first.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
use sandfleet_events::{GroupId, WorkerId};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// EC2's docs say to allow this long for a change to show.
const LIST_LAG: Duration = Duration::from_mins(5);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Launch {
    pub group: GroupId,
    /// None if the launch template decides.
    pub subnet: Option<String>,
    pub outcome: Outcome,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outcome {
    Unknown,
    Instance(String),
    /// An earlier try has made an instance, whose id was never heard.
    MadeEarlier,
}

struct Entry {
    launch: Launch,
    /// Until then the instance may exist, whatever the list says.
    believed_until: Instant,
}

pub(super) struct Launches {
    folder: PathBuf,
    entries: Mutex<BTreeMap<WorkerId, Entry>>,
}

impl Launches {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let mut entries = BTreeMap::new();
        for file in fs::read_dir(&folder)? {
            let file = file?;
            // A draft's name is no id.
            let Ok(id) = file.file_name().to_string_lossy().parse::<WorkerId>() else { continue };
            let Ok(launch) = serde_json::from_slice(&fs::read(file.path())?) else {
                tracing::warn!("{} is damaged, so EC2's list alone tells of it", file.path().display());
                continue;
            };
            let age = file.metadata()?.modified()?.elapsed().unwrap_or_default();
            entries
                .insert(id, Entry { launch, believed_until: Instant::now() + LIST_LAG.saturating_sub(age) });
        }
        Ok(Self { folder, entries: Mutex::new(entries) })
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<WorkerId, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: &WorkerId) -> Option<Launch> {
        self.entries().get(id).map(|entry| entry.launch.clone())
    }

    pub fn set(&self, id: &WorkerId, launch: Launch) -> anyhow::Result<()> {
        let text = serde_json::to_vec(&launch)?;
        self.entries().insert(id.clone(), Entry { launch, believed_until: Instant::now() + LIST_LAG });
        let write = || {
            let draft = self.folder.join(format!(".{id}"));
            let mut file = File::create(&draft)?;
            file.write_all(&text)?;
            file.sync_all()?;
            fs::rename(draft, self.folder.join(id.as_str()))?;
            File::open(&self.folder)?.sync_all()
        };
        write().with_context(|| format!("cannot write in {}", self.folder.display()))
    }

    pub fn forget(&self, id: &WorkerId) {
        self.entries().remove(id);
        self.remove_file(id);
    }

    /// One that stays is forgotten again after a restart.
    fn remove_file(&self, id: &WorkerId) {
        let _ = fs::remove_file(self.folder.join(id.as_str()));
    }

    /// Takes note of a whole list. Gives the machines that it lacks, though EC2 has lately said that they exist.
    pub fn missing_from(&self, is_listed: impl Fn(&WorkerId) -> bool) -> Vec<(WorkerId, GroupId)> {
        let now = Instant::now();
        let mut missing = Vec::new();
        self.entries().retain(|id, entry| {
            if is_listed(id) {
                entry.believed_until = now + LIST_LAG;
            } else if entry.believed_until <= now {
                self.remove_file(id);
                return false;
            } else if entry.launch.outcome != Outcome::Unknown {
                missing.push((id.clone(), entry.launch.group.clone()));
            }
            true
        });
        missing
    }
}
