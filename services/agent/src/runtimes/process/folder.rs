//! A sandbox's folder on the host: all that a later run of the agent needs to adopt it.
//!
//! Nothing is synced, because no sandbox outlives its machine.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use sandfleet_events::agent::DEFAULT_MAX_OUTAGE;
use sandfleet_events::{Digest, Driver, Timestamp, Uid};
use sandfleet_guest_protocol::handover::{LEASE_FILE, OUTCOME_FILE, OUTPUT_FILE, Outcome};
use sandfleet_guest_protocol::lease;
use sandfleet_guest_protocol::tail::{Tail, set_follower};
use serde::{Deserialize, Serialize};

use crate::cgroups::Cgroup;
use crate::data_folder::create_private;
use crate::lease::Lease;
use crate::runtime::{Allocation, BootSpec};

/// In the data folder. Each sandbox's folder in it is named by the sandbox's uid.
pub(super) const ACTIVE_FOLDER: &str = "sandboxes";
/// Likewise for the sandboxes that are not activated yet, which have random names.
pub(super) const PREPARED_FOLDER: &str = "blanks";

const RECORD: &str = "sandbox.json";
/// Made once the sandbox is activated, so that damage to one file does not cost it its life.
const RECORD_COPY: &str = "sandbox.copy.json";
const READINGS: &str = "readings";
/// bubblewrap writes the guest's pid here before it lets the guest run, so none runs unrecorded. It is a file
/// and not a pipe, because a write to a dead agent would kill bubblewrap and strand its child.
const INFO: &str = "bwrap.json";
/// The same from the other runtimes, as a bare number.
const PID: &str = "pid";
const KEEPER: &str = "keeper";
const LEASE: &str = LEASE_FILE;
const OUTPUT: &str = OUTPUT_FILE;
const OUTCOME: &str = OUTCOME_FILE;
/// The guest's standard input and output. They have names so that the agent's next run can open them again.
pub(crate) const TO_GUEST: &str = "to-guest";
pub(crate) const FROM_GUEST: &str = "from-guest";
/// What a guest has open in its folder.
pub(crate) const GUEST_FILES: [&str; 5] = [LEASE, OUTPUT, OUTCOME, TO_GUEST, FROM_GUEST];
/// It is there while a sandbox that was activated frozen has not been thawed.
const NEVER_RAN: &str = "never-ran";
const DISK: &str = "disk";
/// The path of the loop device of the disk.
const DEVICE: &str = "device";
const OUTPUT_BYTES: u64 = 68 << 10;
const OUTCOME_BYTES: u64 = 4 << 10;
const MAX_OUTCOME_BYTES: u64 = 1 << 20;

/// Written before any process or cgroup is made, so that none can be forgotten.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    /// None until the sandbox is activated.
    #[serde(rename = "tag")]
    pub allocation: Option<Allocation>,
    #[serde(rename = "blank")]
    pub spec: BootSpec,
    pub runtime: Driver,
    pub cgroup: Option<Cgroup>,
    /// Among the `GuestPrograms`. None if the guest runs a program that only it has, and so cannot be restored.
    #[serde(default)]
    pub guest: Option<Digest>,
    /// Whether the guest's memory was restored.
    #[serde(default)]
    pub is_restored: bool,
    /// Left out until it is true, since a record only grows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_uplink: bool,
}

impl Record {
    pub fn new(spec: BootSpec, runtime: Driver, cgroup: Option<Cgroup>) -> Self {
        Self { allocation: None, spec, runtime, cgroup, guest: None, is_restored: false, has_uplink: false }
    }
}

#[derive(Clone)]
pub(crate) struct Folder(PathBuf);

/// What must go on working while the agent is dead, or the guest is frozen or killed.
pub(super) struct GuestFiles {
    pub lease: File,
    pub output: File,
    pub outcome: File,
}

/// What a keeper gets.
pub(super) struct KeeperFiles {
    /// The keeper stays for as long as this file has a name.
    pub marker: File,
    pub files: GuestFiles,
}

/// To open a pipe would otherwise wait for its writer.
fn is_locked(path: &Path) -> bool {
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    opened.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// A sandbox with a kernel of its own can make its guest's files as large as it likes.
fn copy_bounded(from: &Path, mut to: File) -> io::Result<()> {
    io::copy(&mut File::open(from)?.take(OUTPUT_BYTES), &mut to).map(drop)
}

impl Folder {
    pub fn new(root: &Path, uid: Uid) -> Self {
        Self(root.join(uid.to_string()))
    }

    pub fn all_in(root: &Path) -> io::Result<Vec<Self>> {
        let entries = match fs::read_dir(root) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let names: Vec<_> = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
        Ok(names
            .iter()
            .filter_map(|name| name.to_str()?.parse().ok())
            .map(|uid| Self::new(root, uid))
            .collect())
    }

    pub(super) fn create(&self, record: &Record) -> io::Result<GuestFiles> {
        create_private(&self.0)?;
        // A restore of memory needs these to have the modes and sizes that they had.
        let create = |name| {
            File::options().read(true).write(true).create_new(true).mode(0o600).open(self.0.join(name))
        };
        create(LEASE)?.set_len(lease::FILE_BYTES)?;
        self.write_record(record)?;
        let (outcome, output) = (create(OUTCOME)?, create(OUTPUT)?);
        outcome.try_lock()?;
        output.set_len(OUTPUT_BYTES)?;
        self.allocate_results()?;
        Ok(GuestFiles { lease: File::open(self.0.join(LEASE))?, output, outcome })
    }

    /// Gives the output and the exit code their space ahead of time, so that a full disk loses neither.
    pub fn allocate_results(&self) -> io::Result<()> {
        [(OUTPUT, OUTPUT_BYTES), (OUTCOME, OUTCOME_BYTES)].into_iter().try_for_each(|(name, bytes)| {
            let file = File::options().write(true).open(self.0.join(name))?;
            match fallocate(file, FallocateFlags::KEEP_SIZE, 0, bytes) {
                Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
                Err(error) => Err(error.into()),
            }
        })
    }

    /// For a guest that opens its files itself.
    pub fn give_guest_files_to(&self, host_user: u32) -> io::Result<()> {
        GUEST_FILES.iter().try_for_each(|name| chown(self.0.join(name), Some(host_user), Some(host_user)))
    }

    /// The guest writes these at offsets that it keeps in its memory.
    pub(super) fn save_results(&self, memory: &Path) -> io::Result<()> {
        [OUTPUT, OUTCOME]
            .into_iter()
            .try_for_each(|name| copy_bounded(&self.0.join(name), File::create(memory.join(name))?))
    }

    /// Until it is activated, a restored guest has a lease that asks nothing of it.
    pub(super) fn prepare_restore(&self, memory: &Path) -> io::Result<()> {
        let open = |name| File::options().write(true).open(self.0.join(name));
        [OUTPUT, OUTCOME].into_iter().try_for_each(|name| copy_bounded(&memory.join(name), open(name)?))?;
        lease::write_new_restore_id(&open(LEASE)?)
    }

    /// A dump of memory holds this lock, since nobody else may use the freezer meanwhile. It can outlast the agent.
    pub(super) fn lock_for_dump(&self) -> io::Result<File> {
        let file = File::open(self.0.join(LEASE))?;
        file.lock().map(|()| file)
    }

    pub(super) fn is_being_dumped(&self) -> bool {
        is_locked(&self.0.join(LEASE))
    }

    pub(super) fn mark_never_ran(&self) -> io::Result<()> {
        File::create(self.0.join(NEVER_RAN)).map(drop)
    }

    pub(super) fn never_ran(&self) -> bool {
        self.0.join(NEVER_RAN).exists()
    }

    pub(super) fn mark_ran(&self) -> io::Result<()> {
        match fs::remove_file(self.0.join(NEVER_RAN)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    pub fn create_info(&self) -> io::Result<File> {
        File::create(self.0.join(INFO))
    }

    pub fn pid_path(&self) -> PathBuf {
        self.0.join(PID)
    }

    pub fn create_disk(&self) -> io::Result<File> {
        File::create_new(self.0.join(DISK))
    }

    pub fn has_disk(&self) -> bool {
        self.0.join(DISK).exists()
    }

    pub fn open_disk(&self) -> io::Result<File> {
        File::options().write(true).open(self.0.join(DISK))
    }

    /// The readings of an earlier monitor are kept.
    pub fn create_readings(&self) -> io::Result<File> {
        File::options().read(true).write(true).create(true).truncate(false).open(self.0.join(READINGS))
    }

    pub fn open_readings(&self) -> io::Result<File> {
        File::open(self.0.join(READINGS))
    }

    pub fn write_device(&self, device: &Path) -> io::Result<()> {
        fs::write(self.0.join(DEVICE), device.as_os_str().as_encoded_bytes())
    }

    pub fn read_device(&self) -> Option<PathBuf> {
        fs::read_to_string(self.0.join(DEVICE)).ok().map(PathBuf::from)
    }

    /// Dismisses any earlier keeper.
    pub(super) fn open_for_keeper(&self) -> io::Result<KeeperFiles> {
        self.dismiss_keeper();
        let open = |name| File::options().write(true).open(self.0.join(name));
        let files = GuestFiles {
            lease: File::open(self.0.join(LEASE))?,
            output: open(OUTPUT)?,
            outcome: open(OUTCOME)?,
        };
        Ok(KeeperFiles { marker: File::create(self.0.join(KEEPER))?, files })
    }

    pub fn dismiss_keeper(&self) {
        let _ = fs::remove_file(self.0.join(KEEPER));
    }

    pub fn move_to(&mut self, destination: Self) -> io::Result<()> {
        fs::rename(&self.0, &destination.0)?;
        *self = destination;
        Ok(())
    }

    /// A record only grows, so it is written in place. Truncating it would make ext4 write it out at once.
    pub(super) fn write_record(&self, record: &Record) -> io::Result<()> {
        let mut file = File::options().write(true).create(true).truncate(false).open(self.0.join(RECORD))?;
        let json = serde_json::to_vec(record)?;
        file.write_all(&json)?;
        if record.allocation.is_some() { fs::write(self.0.join(RECORD_COPY), json) } else { Ok(()) }
    }

    pub(super) fn read_record(&self) -> io::Result<Record> {
        let read = |name| io::Result::Ok(serde_json::from_slice(&fs::read(self.0.join(name))?)?);
        read(RECORD).or_else(|error| read(RECORD_COPY).map_err(|_| error))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn read_pid(&self) -> Option<i32> {
        let Ok(info) = fs::read(self.0.join(INFO)) else {
            return fs::read_to_string(self.0.join(PID)).ok()?.trim().parse().ok();
        };
        let info: serde_json::Value = serde_json::from_slice(&info).ok()?;
        info["child-pid"].as_i64()?.try_into().ok()
    }

    pub fn write_lease(&self, lease: Lease) -> io::Result<()> {
        let file = File::options().write(true).open(self.0.join(LEASE))?;
        lease::Lease {
            version: lease.version,
            deadline_millis: lease.deadline.as_millis(),
            is_paused: lease.is_paused,
            is_frozen: lease.is_frozen(),
            runs_until: lease.runs_until,
            kept_until: lease.kept_until,
        }
        .write(&file)
    }

    pub fn read_lease(&self) -> io::Result<Lease> {
        let file = File::open(self.0.join(LEASE))?;
        let lease = match lease::Lease::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                lease::Lease::read_revision_1(&file, DEFAULT_MAX_OUTAGE)?
            }
            read => read?,
        };
        Ok(Lease {
            version: lease.version,
            deadline: Timestamp::from_millis(lease.deadline_millis),
            is_paused: lease.is_paused,
            is_lapsed: lease.is_frozen && !lease.is_paused,
            runs_until: lease.runs_until,
            kept_until: lease.kept_until,
        })
    }

    /// A pid can be reused, but only the guest holds one of these locks.
    pub fn has_living_guest(&self) -> bool {
        [OUTCOME, TO_GUEST].into_iter().any(|name| is_locked(&self.0.join(name)))
    }

    /// A sandbox with a kernel of its own may have written after it.
    pub fn read_outcome(&self) -> Option<Outcome> {
        let file = io::BufReader::new(File::open(self.0.join(OUTCOME)).ok()?.take(MAX_OUTCOME_BYTES));
        serde_json::Deserializer::from_reader(file).into_iter().next()?.ok()
    }

    /// For a sandbox that the agent is about to end.
    pub fn write_outcome(&self, outcome: &Outcome) -> io::Result<()> {
        File::options().write(true).open(self.0.join(OUTCOME))?.write_all(&serde_json::to_vec(outcome)?)
    }

    pub fn read_output(&self) -> io::Result<Tail> {
        Tail::read(&File::open(self.0.join(OUTPUT))?)
    }

    pub fn keep_output_from(&self, offset: Option<u64>) -> io::Result<()> {
        set_follower(&File::options().write(true).open(self.0.join(OUTPUT))?, offset)
    }

    pub fn remove(&self) {
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove {}: {error}", self.0.display())
            }
            _ => {}
        }
    }
}
