//! The shared file system: whether this worker can use it, and the volumes that it has used lately.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};
use sandfleet_events::{Uid, VOLUME_STORE_LABEL, VOLUMES_LABEL, VolumePin};
use sandfleet_guest_protocol::handover::USER_ID;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::volume::{STORE_ID, Shared, Volume, read_store_id};

/// In the data folder: the folder in which the agent has last found a store.
const LAST_STORE: &str = "volume-store";
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
/// Past so many, the sizes of those that nothing uses are forgotten.
const REMEMBERED_VOLUMES: usize = 4096;

pub(crate) struct Store {
    id: Uid,
    shared: Arc<Shared>,
    volumes: Mutex<HashMap<Uid, Arc<Volume>>>,
}

impl Store {
    /// An error says what the worker lacks. `data` is the agent's own folder.
    pub async fn open(folder: &Path, data: &Path) -> anyhow::Result<Self> {
        let (shared, data) = (Arc::new(Shared::new(std::path::absolute(folder)?)), data.to_owned());
        let opening = spawn_blocking(move || {
            let id = identify(&shared, &data)?;
            Ok(Self { id, shared, volumes: Mutex::default() })
        });
        timeout(OPEN_TIMEOUT, opening).await.context("the file system does not answer")??
    }

    pub fn labels(&self) -> [(String, String); 2] {
        [(VOLUMES_LABEL.to_owned(), true.to_string()), (VOLUME_STORE_LABEL.to_owned(), self.id.to_string())]
    }

    /// Its folder may not exist before [`Volume::ensure`].
    pub fn volume(&self, pin: VolumePin) -> Arc<Volume> {
        let mut volumes = self.volumes.lock().expect("nothing panics under this lock");
        if volumes.len() >= REMEMBERED_VOLUMES && !volumes.contains_key(&pin.uid) {
            volumes.retain(|_, volume| Arc::strong_count(volume) > 1);
        }
        let new = || Arc::new(Volume::new(pin, Arc::clone(&self.shared)));
        let volume = volumes.entry(pin.uid).or_insert_with(new);
        // The removal of a deleted volume does not name its size.
        if volume.pin.size_mib == pin.size_mib { Arc::clone(volume) } else { new() }
    }
}

/// The first agent to see a file system gives it its id.
fn identify(shared: &Shared, data: &Path) -> anyhow::Result<Uid> {
    let (folder, last_store) = (&shared.folder, data.join(LAST_STORE));
    let device = fs::metadata(folder).context("mount the shared file system there")?.dev();
    let name = folder.as_os_str().as_encoded_bytes();
    let is_new = !folder.join(STORE_ID).try_exists()?;
    if is_new && fs::read(&last_store).is_ok_and(|last| last == name) {
        bail!(
            "it has no {STORE_ID}, which it had before, so its file system seems not to be mounted: mount it, or \
             remove {} to begin with an empty one",
            last_store.display()
        );
    }
    if rustix::process::geteuid().is_root() {
        open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
            .context("the agent may not mount: under systemd, give its unit volumes.conf")?;
    }
    let draft = folder.join(format!(".{}", Uid(rand::random())));
    let tried = try_writing(shared, &draft, is_new);
    let _ = fs::remove_file(&draft);
    tried.context("the agent cannot make files there and give them away: export it with no_root_squash")?;
    if is_new && fs::metadata("/")?.dev() == device {
        tracing::info!(
            "{} is on this machine's own disk, so no other machine can have its volumes",
            folder.display()
        );
    }
    let id = read_store_id(folder).with_context(|| format!("cannot read its {STORE_ID}"))?;
    // The agent must start on a full disk too.
    let _ = fs::write(last_store, name);
    Ok(id)
}

fn try_writing(shared: &Shared, draft: &Path, is_new: bool) -> io::Result<()> {
    let mut file = File::create_new(draft)?;
    shared.owners.give(&file, Some(USER_ID), Some(USER_ID))?;
    if !is_new {
        return Ok(());
    }
    writeln!(file, "{}", Uid(rand::random()))?;
    file.sync_all()?;
    // A link replaces nothing, also on NFS.
    match fs::hard_link(draft, shared.folder.join(STORE_ID)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}
