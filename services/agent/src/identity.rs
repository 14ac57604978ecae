//! Who this agent is. That is kept in the data folder, which one agent at a time may use.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, bail};
use sandfleet_events::{Epoch, InstanceId, TokenId, Uid, WorkerId};
use serde::{Deserialize, Serialize};

use crate::data_folder::{cannot_use, take_folder};

/// The format of the whole data folder.
const FORMAT: u32 = 2;
const FILE_NAME: &str = "identity.json";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    id: WorkerId,
    instance: InstanceId,
    /// The highest of any of the agent's workers.
    epoch: Epoch,
    /// The token for NATS, and while the agent joins again, the one before.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tokens: Vec<OwnToken>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    boot: Option<Boot>,
}

/// The agent's own token. It is saved before it is sent, so that a crash cannot lose a token that the server has accepted.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OwnToken {
    pub secret: String,
    pub joined_with: TokenId,
    pub is_accepted: bool,
}

/// The machine's present boot. Files that are not synced are whole only from then on.
#[derive(Serialize, Deserialize)]
struct Boot {
    id: String,
    first_epoch: Epoch,
}

pub(crate) struct Identity {
    folder: PathBuf,
    stored: Mutex<Stored>,
    _lock: File,
}

impl Identity {
    pub fn open(folder: &Path, id: Option<WorkerId>) -> anyhow::Result<Self> {
        let lock = take_folder(folder, "agent", "give this one its own --data")?;
        let path = folder.join(FILE_NAME);
        let stored = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).with_context(|| {
                format!("{} is damaged: delete it to join as a new instance", path.display())
            })?,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let id = id.clone().map_or_else(host_name, Ok)?;
                Stored {
                    format: FORMAT,
                    id,
                    instance: Uid(rand::random()).into(),
                    epoch: Epoch::default(),
                    tokens: Vec::new(),
                    boot: None,
                }
            }
            Err(error) => return Err(error).with_context(|| cannot_use(folder)),
        };
        if stored.format > FORMAT {
            bail!(
                "{} has format {}, from a later release: upgrade sandfleet",
                folder.display(),
                stored.format
            );
        }
        if let Some(id) = id.filter(|id| *id != stored.id) {
            bail!("{} belongs to worker {}: give worker {id} its own --data", folder.display(), stored.id);
        }
        // An earlier release would renew only half of a lease that this one has written.
        let mut stored = Stored { format: FORMAT, ..stored };
        let id = fs::read_to_string(BOOT_ID).map(|id| id.trim().to_owned()).ok();
        if stored.boot.as_ref().map(|boot| &boot.id) != id.as_ref() {
            stored.boot = id.map(|id| Boot { id, first_epoch: stored.epoch.next() });
        }
        let identity = Self { folder: folder.to_owned(), stored: Mutex::new(stored), _lock: lock };
        identity.save(&identity.stored())?;
        Ok(identity)
    }

    fn stored(&self) -> MutexGuard<'_, Stored> {
        self.stored.lock().expect("nothing panics under this lock")
    }

    pub fn id(&self) -> WorkerId {
        self.stored().id.clone()
    }

    pub fn instance(&self) -> InstanceId {
        self.stored().instance.clone()
    }

    pub fn epoch(&self) -> Epoch {
        self.stored().epoch
    }

    pub fn first_epoch_of_boot(&self) -> Option<Epoch> {
        self.stored().boot.as_ref().map(|boot| boot.first_epoch)
    }

    pub fn tokens(&self) -> Vec<OwnToken> {
        self.stored().tokens.clone()
    }

    pub fn keep_tokens(&self, tokens: Vec<OwnToken>) -> anyhow::Result<()> {
        let mut stored = self.stored();
        stored.tokens = tokens;
        self.save(&stored)
    }

    /// The epoch is on disk when this returns, so that no restart can reuse an epoch.
    pub fn raise_epoch(&self, epoch: Epoch) -> anyhow::Result<()> {
        let mut stored = self.stored();
        if epoch <= stored.epoch {
            return Ok(());
        }
        stored.epoch = epoch;
        self.save(&stored)
    }

    fn save(&self, stored: &Stored) -> anyhow::Result<()> {
        let (draft, path) = (self.folder.join("identity.new"), self.folder.join(FILE_NAME));
        let write = || {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&serde_json::to_vec(stored)?)?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.folder)?.sync_all()
        };
        // A full disk still has the block of the present file. JSON may end in spaces.
        let write_in_place = || {
            let (file, mut json) = (File::options().write(true).open(&path)?, serde_json::to_vec(stored)?);
            json.resize(json.len().max(file.metadata()?.len() as usize), b' ');
            file.write_all_at(&json, 0)?;
            file.sync_all()
        };
        let written = write().or_else(|error: std::io::Error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => write_in_place().map_err(|_| error),
            _ => Err(error),
        });
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}

fn host_name() -> anyhow::Result<WorkerId> {
    let name = rustix::system::uname().nodename().to_string_lossy().replace('.', "-");
    name.parse().context("the host's name cannot be the worker's id: pass --id")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(folder: &Path, id: &str) -> Result<Identity, String> {
        Identity::open(folder, id.parse().ok()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_folder_keeps_its_identity_and_serves_one_agent_of_one_id() {
        let folder = tempfile::tempdir().unwrap();
        let first = open(folder.path(), "w1").unwrap();
        first.raise_epoch(7.into()).unwrap();
        first.raise_epoch(3.into()).unwrap();
        assert!(open(folder.path(), "w1").err().unwrap().contains("another agent"));
        let instance = first.instance();
        drop(first);
        assert!(open(folder.path(), "w2").err().unwrap().contains("belongs to worker w1"));
        let again = open(folder.path(), "").unwrap();
        assert_eq!((again.id().as_str(), again.instance(), again.epoch()), ("w1", instance, 7.into()));
    }
}
