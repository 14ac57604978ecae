//! One volume, as this worker sees it: its folder, and how full it is.
//!
//! A shared file system need have no quotas, so the size is found by walking the files. That takes time in proportion
//! to their number, and each walk is followed by a rest in proportion to its time.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

use sandfleet_events::{SandboxUid, TenantId, Uid, VolumePin};
use sandfleet_guest_protocol::handover::USER_ID;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::growth::Growth;
use super::owners::Owners;
use super::tombstones::Tombstones;
use super::tree;
use crate::data_folder::create_private;

/// In a volume's folder: what sandboxes mount. The folder itself is closed to all but the agent's user.
pub(crate) const FILES: &str = "files";
/// Beside it: uploads that are not whole yet.
pub(super) const UPLOADS: &str = "uploads";
/// At the top of the shared file system. It holds the uid that tells this one from any other.
pub(super) const STORE_ID: &str = "store-id";
/// Steps of calls that wait on the file system at once, for each volume, each tenant and all.
const STEPS_OF_VOLUME: usize = 8;
const STEPS_OF_TENANT: usize = 16;
const STEPS_OF_STORE: usize = 128;
/// Sandboxes have these apart from the calls, and from each other.
const WALKS_AT_ONCE: usize = 32;
const MOUNTS_AT_ONCE: usize = 32;
/// A rest after a walk lasts this many times as long: when the volume may have filled, before a call that writes, and
/// when nothing shows a change.
const SHORTEST_REST: u32 = 4;
const REST_OF_CALLS: u32 = 20;
const LONGEST_REST: u32 = 50;
const QUIET_INTERVAL: Duration = Duration::from_secs(2);

/// What the volumes of one file system have in common.
pub(super) struct Shared {
    pub folder: PathBuf,
    pub owners: Owners,
    growth: Growth,
    tombstones: Tombstones,
    steps: Arc<Semaphore>,
    /// Each lasts while a volume of its tenant is remembered.
    steps_of_tenants: Mutex<HashMap<TenantId, Weak<Semaphore>>>,
    walks: Arc<Semaphore>,
    mounts: Arc<Semaphore>,
}

impl Shared {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            owners: Owners::of_this_agent(),
            growth: Growth::new(folder.clone()),
            steps: Arc::new(Semaphore::new(STEPS_OF_STORE)),
            steps_of_tenants: Mutex::default(),
            walks: Arc::new(Semaphore::new(WALKS_AT_ONCE)),
            mounts: Arc::new(Semaphore::new(MOUNTS_AT_ONCE)),
            tombstones: Tombstones::in_store(&folder),
            folder,
        }
    }

    fn steps_of(&self, tenant: &TenantId) -> Arc<Semaphore> {
        let mut all = self.steps_of_tenants.lock().expect("nothing panics under this lock");
        all.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let new = Arc::new(Semaphore::new(STEPS_OF_TENANT));
            all.retain(|_, steps| steps.strong_count() > 0);
            all.insert(tenant.clone(), Arc::downgrade(&new));
            new
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the volume has been deleted, with its files")]
pub(super) struct Deleted;

/// Whom work on the file system is for, which decides the turns that it waits for.
#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Call,
    Guard,
    Mount,
}

pub(super) fn read_store_id(folder: &Path) -> io::Result<Uid> {
    fs::read_to_string(folder.join(STORE_ID))?.parse().map_err(io::Error::other)
}

pub(crate) struct Volume {
    pub pin: VolumePin,
    pub(super) shared: Arc<Shared>,
    steps: Arc<Semaphore>,
    /// Known from the first call on.
    steps_of_tenant: OnceLock<Arc<Semaphore>>,
    /// Held during a walk, which all who wait then share.
    last_walk: tokio::sync::Mutex<Option<Walk>>,
    counts: Mutex<Counts>,
}

#[derive(Clone, Copy)]
struct Walk {
    began: Instant,
    ended: Instant,
    /// Of the file system, when it began.
    growth: u64,
}

#[derive(Default)]
struct Counts {
    walked: u64,
    /// What calls have added since the last walk began.
    added: u64,
    /// What uploads under way have written.
    reserved: u64,
    /// Deleted files that each sandbox on this worker still has open, which no walk finds.
    unlinked: HashMap<SandboxUid, u64>,
}

impl Counts {
    fn used(&self) -> u64 {
        self.unlinked
            .values()
            .fold(self.walked.saturating_add(self.added), |sum, &bytes| sum.saturating_add(bytes))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Level {
    pub used_bytes: u64,
    pub limit_bytes: u64,
    pub walked_at: Instant,
}

impl Level {
    pub fn is_over(&self) -> bool {
        self.used_bytes > self.limit_bytes
    }

    /// The volume has a folder that could not be walked, and then counts as over its size.
    pub fn is_unknown(&self) -> bool {
        self.used_bytes == tree::UNKNOWN_BYTES
    }
}

/// Room for what one call writes. It is given back unless it is kept.
pub(super) struct Reservation {
    volume: Arc<Volume>,
    bytes: u64,
    /// Those of the file that the call replaces.
    freed_bytes: u64,
}

impl Volume {
    pub(super) fn new(pin: VolumePin, shared: Arc<Shared>) -> Self {
        let steps = Arc::new(Semaphore::new(STEPS_OF_VOLUME));
        Self {
            pin,
            shared,
            steps,
            steps_of_tenant: OnceLock::new(),
            last_walk: Default::default(),
            counts: Mutex::default(),
        }
    }

    pub(super) fn count_calls_against(&self, tenant: &TenantId) {
        self.steps_of_tenant.get_or_init(|| self.shared.steps_of(tenant));
    }

    pub fn folder(&self) -> PathBuf {
        self.shared.folder.join(self.pin.uid.to_string())
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().expect("nothing panics under this lock")
    }

    /// With these, a file system that hangs holds only so many threads.
    async fn take_turns(&self, lane: Lane) -> Vec<OwnedSemaphorePermit> {
        let limits = match lane {
            Lane::Call => [Some(&self.steps), self.steps_of_tenant.get(), Some(&self.shared.steps)],
            Lane::Guard => [None, None, Some(&self.shared.walks)],
            Lane::Mount => [None, None, Some(&self.shared.mounts)],
        };
        let limits: Vec<_> = limits.into_iter().flatten().cloned().collect();
        let mut turns = Vec::new();
        for limit in limits {
            turns.extend(limit.acquire_owned().await);
        }
        turns
    }

    /// Runs what waits on the file system.
    async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        turns: Vec<OwnedSemaphorePermit>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let volume = Arc::clone(self);
        spawn_blocking(move || (work(&volume), turns).0).await?
    }

    /// For a call.
    pub(super) async fn step<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.run(self.take_turns(Lane::Call).await, work).await
    }

    /// As a step, but no call holds it up.
    pub async fn inspect<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.run(self.take_turns(Lane::Guard).await, work).await
    }

    /// [`Self::make_folder`], for a sandbox that is to mount it.
    pub async fn ensure(self: &Arc<Self>, store: Option<Uid>) -> io::Result<()> {
        self.run(self.take_turns(Lane::Mount).await, move |volume| volume.make_folder(store)).await
    }

    /// Makes the volume's folder if this is its first use. `store` is the file system that is to have it. This blocks.
    pub(super) fn make_folder(&self, store: Option<Uid>) -> io::Result<()> {
        if self.folder().join(FILES).try_exists()? {
            return Ok(());
        }
        self.check_store(store)?;
        let created = self.create();
        if self.shared.tombstones.has(self.pin.uid)? {
            self.remove_folder()?;
            return Err(io::Error::other(Deleted));
        }
        created
    }

    /// This blocks.
    pub(super) fn remove(&self) -> io::Result<()> {
        let tombstones = &self.shared.tombstones;
        if tombstones.add(self.pin.uid).is_err() {
            // The file system may be full.
            self.remove_folder()?;
            tombstones.add(self.pin.uid)?;
        }
        self.remove_folder()
    }

    fn remove_folder(&self) -> io::Result<()> {
        match tree::remove(File::open(&self.shared.folder)?.as_fd(), self.pin.uid.to_string().as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// With its mount missing, the worker would write to its own disk, or take a volume for removed.
    pub(super) fn check_store(&self, wanted: Option<Uid>) -> io::Result<()> {
        let folder = &self.shared.folder;
        if read_store_id(folder).is_ok_and(|id| wanted.is_none_or(|wanted| wanted == id)) {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "{} is not the file system that has the region's volumes: mount that there, and restart the agent",
            folder.display()
        )))
    }

    /// Another worker may be doing the same, so the folder gets its name only once it is whole.
    fn create(&self) -> io::Result<()> {
        let draft = self.shared.folder.join(format!(".{}", Uid(rand::random())));
        let files = draft.join(FILES);
        let made = create_private(&draft.join(UPLOADS)).and_then(|()| {
            fs::create_dir(&files)?;
            // An image's user may have any id.
            fs::set_permissions(&files, Permissions::from_mode(0o777))?;
            self.shared.owners.give(File::open(&files)?, Some(USER_ID), Some(USER_ID))?;
            fs::rename(&draft, self.folder())
        });
        made.or_else(|error| {
            let _ = fs::remove_dir_all(&draft);
            if self.folder().join(FILES).is_dir() { Ok(()) } else { Err(error) }
        })
    }

    /// This blocks.
    pub(super) fn open_files(&self) -> io::Result<OwnedFd> {
        Ok(File::open(self.folder().join(FILES))?.into())
    }

    /// For one who asks often. The files are walked again if the file system has grown by what the volume had left.
    pub async fn level(self: &Arc<Self>) -> io::Result<Level> {
        let growth = self.shared.growth.bytes().await?;
        let room = self.pin.limit_bytes().saturating_sub(self.counts().used());
        self.walk_if(Lane::Guard, |last, took| {
            // Another caller may have walked with a later reading.
            let may_be_over = growth.saturating_sub(last.growth) >= room;
            let rest =
                if may_be_over { took * SHORTEST_REST } else { QUIET_INTERVAL.max(took * LONGEST_REST) };
            last.ended.elapsed() >= rest
        })
        .await
    }

    /// As of now.
    pub(super) async fn measure(self: &Arc<Self>) -> io::Result<Level> {
        let asked_at = Instant::now();
        self.walk_if(Lane::Call, |last, _| last.began < asked_at).await
    }

    async fn walk_if(
        self: &Arc<Self>,
        lane: Lane,
        is_due: impl FnOnce(Walk, Duration) -> bool,
    ) -> io::Result<Level> {
        // A call's turns come before the lock, or a tenant could keep its sandboxes' guards waiting behind its calls.
        let of_call = if lane == Lane::Call { Some(self.take_turns(lane).await) } else { None };
        let mut last = self.last_walk.lock().await;
        let walk = match last.filter(|last| !is_due(*last, last.ended - last.began)) {
            Some(recent) => recent,
            None => {
                let growth = self.shared.growth.bytes().await?;
                let turns = match of_call {
                    Some(turns) => turns,
                    None => self.take_turns(lane).await,
                };
                let walking = self.run(turns, move |volume| {
                    let (began, added) = (Instant::now(), volume.counts().added);
                    let walked = match volume.open_files() {
                        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => tree::UNKNOWN_BYTES,
                        files => tree::measure(files?.as_fd())?,
                    };
                    let mut counts = volume.counts();
                    counts.walked = walked;
                    counts.added = counts.added.saturating_sub(added);
                    Ok(Walk { began, ended: Instant::now(), growth })
                });
                *last.insert(walking.await?)
            }
        };
        Ok(Level {
            used_bytes: self.counts().used(),
            limit_bytes: self.pin.limit_bytes(),
            walked_at: walk.ended,
        })
    }

    pub fn set_unlinked(&self, sandbox: SandboxUid, bytes: u64) {
        let unlinked = &mut self.counts().unlinked;
        if bytes == 0 {
            unlinked.remove(&sandbox);
        } else {
            unlinked.insert(sandbox, bytes);
        }
    }

    pub(super) async fn reserve(self: &Arc<Self>, bytes: u64, freed_bytes: u64) -> io::Result<Reservation> {
        self.walk_if(Lane::Call, |last, took| last.ended.elapsed() >= took * REST_OF_CALLS).await?;
        let mut reservation = Reservation { volume: Arc::clone(self), bytes: 0, freed_bytes };
        reservation.grow_to(bytes).await.map(|()| reservation)
    }
}

impl Reservation {
    /// A refusal goes by a new walk, since files may have been removed.
    pub async fn grow_to(&mut self, bytes: u64) -> io::Result<()> {
        if self.try_grow_to(bytes) {
            return Ok(());
        }
        let level = self.volume.measure().await?;
        if self.try_grow_to(bytes) {
            return Ok(());
        }
        let size_mib = self.volume.pin.size_mib;
        let why = match level.is_unknown() {
            true => "has a folder that is closed to its worker, or over 256 deep: remove it".to_owned(),
            false => format!(
                "of {size_mib} MiB has {} bytes in use, and no room for this: remove files",
                level.used_bytes
            ),
        };
        Err(io::Error::new(io::ErrorKind::QuotaExceeded, format!("the volume {why}")))
    }

    fn try_grow_to(&mut self, bytes: u64) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let mut counts = self.volume.counts();
        let wanted = counts.used().saturating_add(counts.reserved).saturating_add(more);
        let fits = more == 0 || wanted.saturating_sub(self.freed_bytes) <= self.volume.pin.limit_bytes();
        if fits {
            counts.reserved += more;
            self.bytes += more;
        }
        fits
    }

    pub fn keep(mut self) {
        let mut counts = self.volume.counts();
        counts.reserved -= self.bytes;
        counts.added += std::mem::take(&mut self.bytes).saturating_sub(self.freed_bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.volume.counts().reserved -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use sandfleet_events::Fields;

    use super::*;

    fn store(folder: &Path) -> Arc<Shared> {
        fs::write(folder.join(STORE_ID), Uid(1).to_string()).unwrap();
        Arc::new(Shared::new(folder.to_owned()))
    }

    fn volume(store: &Arc<Shared>, tenant: &str, uid: u64) -> Arc<Volume> {
        let pin = Fields::<VolumePin> { uid: Uid(uid), size_mib: 1, store: None }.into();
        let volume = Volume::new(pin, Arc::clone(store));
        volume.count_calls_against(&tenant.parse().unwrap());
        Arc::new(volume)
    }

    #[tokio::test]
    async fn a_tenants_slow_calls_hold_up_no_other_tenants_and_no_mount() {
        let folder = tempfile::tempdir().unwrap();
        let store = store(folder.path());
        let volumes: Vec<_> = (0..2 * STEPS_OF_STORE as u64).map(|uid| volume(&store, "loud", uid)).collect();
        let try_turns =
            |volume: &Arc<Volume>| tokio::task::unconstrained(volume.take_turns(Lane::Call)).now_or_never();
        let slow_calls: Vec<_> = volumes.iter().filter_map(try_turns).collect();
        assert_eq!(slow_calls.len(), STEPS_OF_TENANT);
        assert!(try_turns(&volume(&store, "quiet", 1000)).is_some());

        let _of_other_tenants =
            store.steps.try_acquire_many((STEPS_OF_STORE - STEPS_OF_TENANT) as u32).unwrap();
        volumes[0].ensure(None).await.unwrap();
        assert!(!volumes[0].level().await.unwrap().is_over());
    }

    #[test]
    fn a_use_that_comes_after_the_removal_leaves_no_folder_on_any_worker() {
        let folder = tempfile::tempdir().unwrap();
        let [here, elsewhere] = [(); 2].map(|()| volume(&store(folder.path()), "a", 7));
        here.make_folder(None).unwrap();
        here.remove().unwrap();
        let refusal = elsewhere.make_folder(None).unwrap_err();
        assert!(refusal.downcast::<Deleted>().is_ok() && !here.folder().exists());
    }
}
