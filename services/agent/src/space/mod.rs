//! The space on the data folder's file system, and who may have it.
//!
//! The agent keeps a reserve. Each sandbox's disk is promised a little free space, and borrows more from what the
//! worker can spare. All of that is allocated on the host, so no other writer can take it.

mod ballast;
mod free;
mod shares;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, ensure};
use backon::Retryable;
use sandfleet_bus::internal::retry_policy;
use tokio::sync::watch;
use tokio::time::sleep;

pub(crate) use ballast::release_ballast_if_full;
use free::{MIB, free_bytes_in};
use shares::{Pool, Tally, slots_to_offer};
pub(crate) use shares::{Resize, Usage};

use crate::data_folder::cannot_use;
use crate::metrics::METRICS;

/// A sandbox's folder, with the output of its main command.
const FOLDER_BYTES: u64 = 256 << 10;
/// What a sandbox with no disk must leave free. Such a sandbox writes next to nothing, so it may use most of the reserve.
const FOLDER_MARGIN_BYTES: u64 = 4 * MIB;
/// Where the data folder is in memory, what a disk borrows is memory too.
const MOST_LENT_IN_MEMORY: u64 = 256 * MIB;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a start waits for other disks to give back what they have borrowed, or to be removed.
const ADMIT_TIMEOUT: Duration = Duration::from_secs(5);
const ADMIT_RETRY_DELAY: Duration = Duration::from_millis(20);

pub(crate) struct Space {
    folder: PathBuf,
    total_bytes: u64,
    reserve_bytes: u64,
    /// The free space that no disk is asked to give back.
    promised_bytes: u64,
    most_lent_bytes: u64,
    /// The sum of all accounts.
    tally: Mutex<Tally>,
    slots: watch::Sender<u32>,
}

/// What it takes to start one sandbox.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    /// None if the sandbox's files are in memory.
    pub disk_mib: Option<u32>,
    bytes: u64,
    margin_bytes: u64,
}

impl Need {
    /// For a sandbox whose disk starts with this much in it.
    pub fn with_files(self, bytes: u64) -> Self {
        Self { bytes: self.bytes.saturating_add(bytes), ..self }
    }
}

/// One sandbox's part of the space. Drop it once the sandbox's folder has gone.
pub(crate) struct Account {
    space: Arc<Space>,
    most_lent_bytes: u64,
    own: Mutex<Tally>,
}

fn locked(tally: &Mutex<Tally>) -> MutexGuard<'_, Tally> {
    tally.lock().expect("nothing panics under this lock")
}

impl Space {
    /// With no `min_disk_mib`, the promise goes by the size of the file system.
    pub fn open(folder: &Path, min_disk_mib: Option<u32>) -> anyhow::Result<Arc<Self>> {
        let disk = rustix::fs::statfs(folder).with_context(|| cannot_use(folder))?;
        let total_bytes = disk.f_blocks.saturating_mul(u64::try_from(disk.f_frsize)?);
        let usual_promise = (total_bytes / 64).clamp(16 * MIB, 64 * MIB);
        Ok(Arc::new(Self {
            folder: std::path::absolute(folder)?,
            total_bytes,
            reserve_bytes: (total_bytes / 20).clamp(16 * MIB, 1024 * MIB),
            promised_bytes: min_disk_mib.map_or(usual_promise, |mib| u64::from(mib) * MIB),
            most_lent_bytes: if disk.f_type == libc::TMPFS_MAGIC { MOST_LENT_IN_MEMORY } else { u64::MAX },
            tally: Mutex::default(),
            slots: watch::Sender::new(u32::MAX),
        }))
    }

    /// A file system that cannot be asked counts as full.
    fn free_bytes(&self) -> u64 {
        free_bytes_in(&self.folder).unwrap_or(0)
    }

    fn pool(&self, tally: Tally, margin_bytes: u64) -> Pool {
        Pool { free_bytes: self.free_bytes(), margin_bytes, promised_bytes: self.promised_bytes, tally }
    }

    /// What images may take now, without touching the reserve.
    pub fn spare_bytes(&self) -> u64 {
        self.pool(*locked(&self.tally), self.reserve_bytes).spare_bytes()
    }

    /// How much of the unused images should go, so that sandboxes have room to start and to grow.
    pub fn shortfall_bytes(&self) -> u64 {
        let pool = self.pool(*locked(&self.tally), self.reserve_bytes);
        (self.total_bytes / 8).min(4096 * MIB).saturating_sub(pool.bytes())
    }

    /// A disk is no larger than the file system that holds it.
    pub fn need(&self, disk_mib: Option<u32>) -> Need {
        let Some(asked_mib) = disk_mib else {
            return Need { disk_mib, bytes: FOLDER_BYTES, margin_bytes: FOLDER_MARGIN_BYTES };
        };
        let disk_mib = asked_mib.min(u32::try_from(self.total_bytes / MIB).unwrap_or(u32::MAX)).max(1);
        let size = u64::from(disk_mib) * MIB;
        // ext4's tables of inodes, and the blocks that it keeps for itself.
        let overhead = size / 64 + (size / 40).min(48 * MIB);
        let bytes = FOLDER_BYTES + (overhead + self.promised_bytes).min(size);
        Need { disk_mib: Some(disk_mib), bytes, margin_bytes: self.reserve_bytes }
    }

    /// How many more such sandboxes there is room for.
    pub fn room_for(&self, need: Need) -> u32 {
        let pool = self.pool(*locked(&self.tally), need.margin_bytes);
        u32::try_from(pool.bytes() / need.bytes).unwrap_or(u32::MAX)
    }

    /// For a sandbox that runs already.
    pub fn enter(self: &Arc<Self>, has_disk: bool, may_borrow: bool) -> Account {
        let most_lent_bytes = if may_borrow { self.most_lent_bytes } else { 0 };
        let account = Account { space: Arc::clone(self), most_lent_bytes, own: Mutex::default() };
        account.change(|own, _| *own = Tally { sandboxes: 1, disks: has_disk.into(), ..Tally::default() });
        account
    }

    /// Sets aside what a new sandbox needs, until [`Account::settle`].
    pub async fn admit(self: &Arc<Self>, need: Need, may_borrow: bool) -> anyhow::Result<Account> {
        let account = self.enter(need.disk_mib.is_some(), may_borrow);
        account.change(|own, _| own.awaited_bytes = need.bytes);
        let set_aside = || async {
            ensure!(
                account.set_aside_within(need.bytes, need.margin_bytes),
                "it needs {} MiB of the worker's disk, which has {} MiB to spare: free some in {}",
                need.bytes.div_ceil(MIB),
                self.spare_bytes() / MIB,
                self.folder.display()
            );
            Ok(())
        };
        let policy = retry_policy(ADMIT_RETRY_DELAY, ADMIT_RETRY_DELAY).with_total_delay(Some(ADMIT_TIMEOUT));
        set_aside.retry(policy).await?;
        Ok(account)
    }

    /// How many sandboxes the worker can hold, as far as its disk goes. Warm ones are among them.
    pub fn slots(&self) -> watch::Receiver<u32> {
        self.slots.subscribe()
    }

    /// Keeps [`Self::slots`] true from now on, for sandboxes that each have this `need`.
    pub fn offer_slots(self: &Arc<Self>, need: Need) {
        let mut was_full = self.check(need, false);
        let space = Arc::clone(self);
        tokio::spawn(async move {
            loop {
                sleep(CHECK_INTERVAL).await;
                was_full = space.check(need, was_full);
            }
        });
    }

    /// Says whether the disk is full.
    fn check(&self, need: Need, was_full: bool) -> bool {
        let held = locked(&self.tally).sandboxes;
        let room = self.room_for(need);
        self.slots.send_if_modified(|slots| {
            let offered = slots_to_offer(*slots, held, room);
            std::mem::replace(slots, offered) != offered
        });
        METRICS.disk_room.set(room.into());
        let folder = self.folder.display();
        match (was_full, room) {
            (false, 0) => {
                tracing::warn!("the disk of {folder} is full, so the worker takes no more sandboxes")
            }
            (true, 1..) => tracing::info!("the disk of {folder} has room for sandboxes again"),
            _ => {}
        }
        ballast::keep(&self.folder, self.free_bytes());
        room == 0
    }
}

impl Account {
    /// `change` gets this account, and the sum of the others.
    fn change<T>(&self, change: impl FnOnce(&mut Tally, Tally) -> T) -> T {
        let (mut all, mut own) = (locked(&self.space.tally), locked(&self.own));
        let others = *all - *own;
        let outcome = change(&mut own, others);
        *all = others + *own;
        outcome
    }

    /// Half of the margin is for starts that were on their way while the disk filled.
    fn set_aside_within(&self, bytes: u64, margin_bytes: u64) -> bool {
        self.change(|own, others| {
            let fits =
                bytes == 0 || bytes + others.set_aside_bytes + margin_bytes / 2 <= self.space.free_bytes();
            if fits {
                own.set_aside_bytes = bytes;
                own.awaited_bytes = 0;
            }
            fits
        })
    }

    /// Whether the host has these bytes. If so, no other account takes them before [`Self::settle`].
    pub fn set_aside(&self, bytes: u64) -> bool {
        self.set_aside_within(bytes, self.space.reserve_bytes)
    }

    /// What was set aside is allocated now, and the sandbox's disk has this much free.
    pub fn settle(&self, free_bytes: u64) {
        self.change(|own, _| {
            own.set_aside_bytes = 0;
            own.lent_bytes = free_bytes.saturating_sub(self.space.promised_bytes);
        });
    }

    pub fn promised_bytes(&self) -> u64 {
        self.space.promised_bytes
    }

    /// The free space that the disk should have.
    pub fn wanted_bytes(&self, usage: Usage) -> u64 {
        let pool = self.space.pool(*locked(&self.space.tally), self.space.reserve_bytes);
        pool.wanted_bytes(usage, self.most_lent_bytes)
    }

    /// How the disk's free space should change. What it is to grow by is set aside.
    pub fn plan(&self, usage: Usage) -> Option<Resize> {
        self.settle(usage.free_bytes);
        self.change(|own, others| {
            own.writers = usage.is_writing.into();
            let pool = self.space.pool(others + *own, self.space.reserve_bytes);
            let resize = pool.resize(usage, self.most_lent_bytes);
            if let Some(Resize::Grow(bytes)) = resize {
                own.set_aside_bytes = bytes;
            }
            resize
        })
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.change(|own, _| *own = Tally::default());
    }
}
