//! Saves a machine and loads it again, as a migration from and to the agent.
//!
//! QEMU must be thawed to save. Its CPUs are stopped meanwhile, and stay so until the freezer releases them. Those of
//! a sandbox that is paused were stopped before the freeze.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustix::event::PollFlags;
use serde_json::json;

use super::accelerator::Accelerator;
use super::machine::{self, DEVICES_VERSION, Description, INCOMING_FD, SHOWN_AT, Shape};
use super::monitor::{ANSWER_TIMEOUT, Monitor, Pending, quote};
use super::program::Program;
use super::timed::Timed;
use super::{files, stream};
use crate::network::FrameHold;
use crate::runtime::SaveError;
use crate::runtimes::process::{Checkpointer, DUMP_TIMEOUT, Dump, Folder, Format, freeze};

const STEPS: &str = "qemu-steps";
const PAGES: &str = "qemu-pages";
/// In the machine's folder, for as long as a save takes.
const SOCKET: &str = "outgoing";
const BUFFER_BYTES: usize = 256 << 10;
/// A dump may come to the machine's memory, a part of that, and this much. Only a QEMU that has been broken into needs more.
const EXTRA_BYTES: u64 = 64 << 20;
const EXTRA_DIVISOR: u64 = 64;
/// In bytes a second. QEMU's default would spare a network.
const BANDWIDTH: u64 = 1 << 40;
/// A pause of the sandbox waits so long for QEMU, and then freezes it as it is.
const HALT_TIMEOUT: Duration = Duration::from_secs(3);
const MIGRATING: [&str; 5] = ["none", "setup", "active", "device", "cancelling"];

pub(super) struct Migration;

/// Where the machine's memory is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ram {
    InItsFile,
    InTheStream,
}

impl Checkpointer for Migration {
    /// A later QEMU loads what an earlier one has saved of the same board.
    fn format(&self) -> anyhow::Result<Format> {
        let name = format!("qemu-{DEVICES_VERSION}-{}", Accelerator::chosen()?.platform()?);
        Ok(Format { name, version: Program::installed()?.version })
    }

    fn dump(&self, dump: &Dump) -> Result<(), SaveError> {
        let description = Description::read(dump.folder.path())?;
        let own = self.format()?.name;
        if description.format != own {
            let started = description.format;
            return Err(SaveError::Memory(anyhow!("it runs as {started}, but its worker now has {own}")));
        }
        let frames = FrameHold::begin(dump.folder.path())?;
        let mut monitor = Monitor::open(&machine::folder_in(&dump.folder))?;
        let stopping = monitor.send("stop", json!({}))?;
        let mut held_files = None;
        let saved = save_thawed(dump, description.shape, &frames, &mut monitor, stopping, &mut held_files);
        let frozen = freeze(&dump.cgroup);
        drop((held_files, frames));
        saved?;
        frozen?;
        let report = files::report(&dump.folder);
        let (refused_forks, kills_for_memory) = (report.refused_forks, report.kills_for_memory);
        Ok(Description { refused_forks, kills_for_memory, ..description }.write(&dump.into)?)
    }

    /// The memory of a machine that was restored has no name.
    fn dumped_mappings(&self) -> fn(&str) -> bool {
        |name| name.is_empty() || name.trim_end_matches(" (deleted)").ends_with("/ram")
    }

    fn halt(&self, folder: &Folder) {
        let halt = |mut monitor: Monitor| {
            let stopping = monitor.send("stop", json!({}))?;
            monitor.receive_within(stopping, HALT_TIMEOUT)
        };
        if let Err(error) = Monitor::open(&machine::folder_in(folder)).and_then(halt) {
            tracing::warn!("cannot stop the machine in {}: {error:#}", folder.path().display());
        }
    }

    /// To a machine that runs, the command means nothing. A migration whose agent has died has failed by itself.
    fn release(&self, folder: &Folder) {
        let sent = Monitor::open(&machine::folder_in(folder)).and_then(|mut it| it.send("cont", json!({})));
        if let Err(error) = sent {
            tracing::warn!("cannot resume the machine in {}: {error:#}", folder.path().display());
        }
    }
}

fn save_thawed(
    dump: &Dump,
    shape: Shape,
    frames: &FrameHold,
    monitor: &mut Monitor,
    stopping: Pending,
    held_files: &mut Option<files::Hold>,
) -> anyhow::Result<()> {
    dump.cgroup.set_frozen(false)?;
    frames.ensure()?;
    monitor.receive(stopping).context("cannot stop its machine")?;
    // Deleted files are restored onto its disk, and the file server has all the rest in its memory.
    let memory_bytes = u64::from(machine::host_memory_mib(dump.spec.limits.memory_mib)) << 20;
    let most_bytes = dump.folder.open_disk()?.metadata()?.len() + memory_bytes;
    let held = held_files.insert(files::save(&dump.folder, &dump.into, most_bytes, dump.room_bytes)?);
    let room_bytes = dump.room_bytes - held.saved_bytes;
    // QEMU saves a machine again only once it has run. For that instant it reaches neither its files nor its network.
    if monitor.call("query-status", json!({}))?["status"] == "postmigrate" {
        monitor.send("cont", json!({}))?;
        monitor.call("stop", json!({}))?;
    }
    save(monitor, &dump.folder, shape, Ram::InTheStream, &dump.into, room_bytes)
}

fn say_where(monitor: &mut Monitor, ram: Ram) -> anyhow::Result<Pending> {
    let capability = json!({"capability": "x-ignore-shared", "state": ram == Ram::InItsFile});
    monitor.send("migrate-set-capabilities", json!({"capabilities": [capability]}))
}

/// Writes the state of a machine that is stopped. Afterwards it can be started again, also if this fails.
pub(super) fn save(
    monitor: &mut Monitor,
    sandbox: &Folder,
    shape: Shape,
    ram: Ram,
    into: &Path,
    room_bytes: u64,
) -> anyhow::Result<()> {
    let said = say_where(monitor, ram)?;
    monitor.receive(said)?;
    monitor.call("migrate-set-parameters", json!({"max-bandwidth": BANDWIDTH}))?;
    // A socket's path may have 107 bytes, so it is reached through a descriptor of its folder.
    let folder = File::open(machine::folder_in(sandbox))?;
    let path = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(SOCKET);
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    machine::open_to_qemu(&path)?;
    monitor.call("migrate", json!({"uri": format!("unix:{SHOWN_AT}/{SOCKET}")}))?;
    // A failed copy closes the socket, and so ends the migration.
    let copied = copy(listener, shape, into, room_bytes);
    let _ = fs::remove_file(&path);
    let outcome = monitor.settle("query-migrate", &MIGRATING);
    let outcome =
        outcome.and_then(|outcome| monitor.settle("query-status", &["finish-migrate"]).map(|_| outcome));
    copied.context("cannot write its memory to the worker's disk")?;
    let outcome = outcome?;
    let why = outcome["error-desc"].as_str().unwrap_or_default();
    ensure!(outcome["status"] == "completed", "QEMU cannot save it: {}", quote(why));
    Ok(())
}

fn copy(listener: UnixListener, shape: Shape, into: &Path, room_bytes: u64) -> io::Result<()> {
    let (socket, _) =
        Timed::new(listener, ANSWER_TIMEOUT)?.when(PollFlags::IN, |listener| listener.accept())?;
    let most_bytes = shape.ram_bytes() + shape.ram_bytes() / EXTRA_DIVISOR + EXTRA_BYTES;
    let mut stream = Timed::new(socket, DUMP_TIMEOUT)?.take(most_bytes);
    let bytes_left = Cell::new(room_bytes.min(most_bytes));
    let create = |name| {
        let file = Rationed { file: File::create(into.join(name))?, bytes_left: &bytes_left };
        io::Result::Ok(BufWriter::with_capacity(BUFFER_BYTES, file))
    };
    stream::split(&mut stream, shape.ram_bytes(), create(STEPS)?, create(PAGES)?)?;
    if stream.limit() == 0 { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(()) }
}

/// One of the files that share what a disk can spare.
struct Rationed<'a> {
    file: File,
    bytes_left: &'a Cell<u64>,
}

impl Write for Rationed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let left = self.bytes_left.get().checked_sub(bytes.len() as u64);
        self.bytes_left.set(left.ok_or(io::ErrorKind::StorageFull)?);
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives a new QEMU what [`save`] has written. Its machine is then stopped.
pub(super) fn load(monitor: &mut Monitor, incoming: UnixStream, ram: Ram, from: &Path) -> anyhow::Result<()> {
    monitor.send("qmp_capabilities", json!({}))?;
    let said = say_where(monitor, ram)?;
    let listening = monitor.send("migrate-incoming", json!({"uri": format!("fd:{INCOMING_FD}")}))?;
    monitor.receive(said)?;
    monitor.receive(listening)?;
    let open = |name| File::open(from.join(name)).map(|file| BufReader::with_capacity(BUFFER_BYTES, file));
    let stream = BufWriter::with_capacity(BUFFER_BYTES, Timed::new(incoming, DUMP_TIMEOUT)?);
    stream::join(open(STEPS)?, open(PAGES)?, stream)?;
    let state = monitor.settle("query-status", &["inmigrate"])?;
    ensure!(state["status"] == "paused", "QEMU has not taken it");
    Ok(())
}
