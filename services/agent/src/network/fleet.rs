//! The addresses of the fleet's own machines, which are closed to sandboxes.
//!
//! The agent tells the servers of its machine, and keeps their list in a file. Uplinks read that file again whenever
//! it changes, so the list holds for sandboxes that run already, and while the agent or the servers are down.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, openat};
use sandfleet_bus::internal::{ADDRESS_INTERVAL, AddressFinder, AddressList, AddressReport, Bus, NatsUrl};
use sandfleet_events::{Uid, WorkerId};
use tokio::time::sleep;

pub(super) const FOLDER: &str = "network";
/// One address a line.
const FILE_NAME: &str = "fleet-addresses";
const REREAD_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// An uplink reads in it as a user of its own, through a descriptor. The data folder keeps others out.
pub(super) fn create_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))
}

fn parse(text: &str) -> BTreeSet<Ipv4Addr> {
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

/// An uplink's side.
pub(super) struct FleetList {
    folder: File,
    /// The inode and time of the file that was read last.
    version: Option<[i64; 3]>,
    next_look: Instant,
}

impl FleetList {
    pub fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self { folder: File::open(folder)?, version: None, next_look: Instant::now() })
    }

    /// Sorted. A file that cannot be read changes nothing.
    pub fn read_if_changed(&mut self) -> Option<Vec<Ipv4Addr>> {
        if Instant::now() < self.next_look {
            return None;
        }
        self.next_look = Instant::now() + REREAD_INTERVAL;
        let mut file = File::from(openat(&self.folder, FILE_NAME, OFlags::CLOEXEC, Mode::empty()).ok()?);
        let found = file.metadata().ok()?;
        let version = Some([found.ino().cast_signed(), found.mtime(), found.mtime_nsec()]);
        if self.version == version {
            return None;
        }
        let mut text = String::new();
        file.read_to_string(&mut text).ok()?;
        self.version = version;
        Some(parse(&text).into_iter().collect())
    }
}

/// The agent's side.
struct AddressUpdater {
    bus: Bus,
    worker: WorkerId,
    finder: AddressFinder,
    folder: PathBuf,
    addresses: BTreeSet<Ipv4Addr>,
    /// Of the last list that was whole.
    digest: Option<Uid>,
    is_saved: bool,
}

/// Returns once the servers have been asked, so that the first sandbox finds the list. It then goes on asking.
pub(crate) async fn follow_fleet(bus: &Bus, nats: &NatsUrl, worker: &WorkerId, data: &Path) {
    let folder = data.join(FOLDER);
    let mut updater = AddressUpdater {
        bus: bus.clone(),
        worker: worker.clone(),
        finder: AddressFinder::new(nats),
        addresses: parse(&fs::read_to_string(folder.join(FILE_NAME)).unwrap_or_default()),
        folder,
        digest: None,
        is_saved: true,
    };
    let mut is_answered = updater.ask().await;
    tokio::spawn(async move {
        loop {
            sleep(if is_answered { ADDRESS_INTERVAL } else { RETRY_DELAY }).await;
            is_answered = updater.ask().await;
        }
    });
}

impl AddressUpdater {
    async fn ask(&mut self) -> bool {
        let own = self.finder.find(&self.bus).await;
        let report = AddressReport { addresses: own.clone(), known: self.digest };
        let answer = self.bus.report_addresses(&self.worker, &report).await;
        let (before, is_answered) = (self.addresses.clone(), answer.is_some());
        if let Some(AddressList { addresses: Some(addresses), digest, is_whole }) = answer {
            // A server that has only just started has not heard of every machine.
            if is_whole {
                self.addresses.clear();
            }
            self.addresses.extend(addresses);
            self.digest = is_whole.then_some(digest);
        }
        self.addresses.extend(own);
        if self.addresses != before || !self.is_saved {
            let saved = self.save();
            if let Some(error) = saved.as_ref().err().filter(|_| self.is_saved) {
                tracing::warn!("cannot write the fleet's addresses in {}: {error}", self.folder.display());
            }
            self.is_saved = saved.is_ok();
        }
        is_answered
    }

    fn save(&self) -> io::Result<()> {
        let draft = self.folder.join("draft");
        create_folder(&self.folder)?;
        fs::write(&draft, self.addresses.iter().map(|address| format!("{address}\n")).collect::<String>())?;
        fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
        fs::rename(draft, self.folder.join(FILE_NAME))
    }
}
