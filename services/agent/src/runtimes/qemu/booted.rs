//! Booted images: machines that were saved once their kernel was up, and before they had a sandbox. A start restores one.
//!
//! An image is a folder, named by a digest of all that it depends on. No sandbox can change it, since QEMU maps its
//! memory privately from a read-only mount. It is used only until the host boots again, so nothing is synced.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow, ensure};
use backon::BlockingRetryable;
use rustix::process::{Signal, geteuid, set_parent_process_death_signal};
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::{Digest, Uid};
use serde_json::json;

use super::accelerator::Accelerator;
use super::dump::{self, Ram};
use super::kernel::Kernel;
use super::machine::{self, Machine, Memory, Shape};
use super::monitor::Monitor;
use super::program::{Program, identity_of};
use super::{files, initramfs, jail};
use crate::child;
use crate::data_folder::create_private;
use crate::runtimes::oci::{on_own_thread, stage};
use crate::runtimes::process::Folder;
use crate::space::Space;

/// Names a folder in place of `FOLDER`. The agents of one host may share it.
const VARIABLE: &str = "SANDFLEET_QEMU_CACHE";
/// In the data folder.
const FOLDER: &str = "machines";
const LOCK: &str = "lock";
const UNFINISHED: &str = "unfinished";
const RAM: &str = "ram";
const CONSOLE: &str = "console";
const HOST_BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const MOST_IMAGES: usize = 12;
/// A boot writes about this much, and 64 bytes for each page of the machine.
const BOOT_BYTES: u64 = 256 << 20;
const MAX_CONSOLE_BYTES: u64 = 1 << 20;
const SHOWN_CONSOLE_LINES: usize = 20;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(20);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(50);

pub(super) struct BootedImages {
    folder: PathBuf,
    space: Arc<Space>,
}

/// All that an image depends on.
pub(super) struct Recipe {
    pub program: Arc<Program>,
    pub accelerator: Accelerator,
    pub kernel: Kernel,
    /// A folder of the `GuestPrograms`, whose name is its digest.
    pub guest: PathBuf,
    pub shape: Shape,
}

pub(super) struct BootedImage(PathBuf);

impl BootedImage {
    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn ram(&self) -> PathBuf {
        self.0.join(RAM)
    }

    /// The machines that have started from it keep its memory.
    pub fn remove(&self) {
        // An image that has lost this file is no longer found, however the rest goes.
        let _ = fs::remove_file(self.ram());
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl BootedImages {
    pub fn open(data: &Path, space: Arc<Space>) -> anyhow::Result<Self> {
        let named = std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        let folder = named.map_or(Ok(data.join(FOLDER)), std::path::absolute)?;
        let found = create_private(&folder).and_then(|()| folder.metadata());
        let found = found.with_context(|| format!("cannot create {}", folder.display()))?;
        ensure!(
            found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0,
            "others can write in {}, and so could change every machine: give it to root, with mode 700",
            folder.display()
        );
        Ok(Self { folder, space })
    }

    fn place_of(&self, recipe: &Recipe) -> anyhow::Result<BootedImage> {
        let Recipe { program, accelerator, kernel, guest, shape } = recipe;
        let (kernel, host) = (identity_of(&kernel.image)?, fs::read_to_string(HOST_BOOT_ID)?);
        let parts = format!("{:?}", (&program.identity, accelerator, kernel, guest.file_name(), shape, host));
        Ok(BootedImage(self.folder.join(Digest::of(&[parts.as_bytes()]).to_string())))
    }

    pub fn find(&self, recipe: &Recipe) -> anyhow::Result<Option<BootedImage>> {
        let image = self.place_of(recipe)?;
        // The time of its folder is that of its last use.
        let touch = |image: &BootedImage| File::open(&image.0)?.set_modified(SystemTime::now());
        Ok(Some(image).filter(|image| image.ram().exists() && touch(image).is_ok()))
    }

    /// Boots a machine if there is no such image. This blocks.
    pub fn get(&self, recipe: &Recipe) -> anyhow::Result<BootedImage> {
        if let Some(image) = self.find(recipe)? {
            return Ok(image);
        }
        create_private(&self.folder)?;
        let lock = File::create(self.folder.join(LOCK))?;
        lock.lock()?;
        if let Some(image) = self.find(recipe)? {
            return Ok(image);
        }
        let (unfinished, image) = (BootedImage(self.folder.join(UNFINISHED)), self.place_of(recipe)?);
        unfinished.remove();
        image.remove();
        self.make_room(BOOT_BYTES + recipe.shape.ram_bytes() / 64)?;
        let began = Instant::now();
        let made = on_own_thread(|| make(recipe, &unfinished));
        made.and_then(|()| Ok(fs::rename(&unfinished.0, &image.0)?)).inspect_err(|_| unfinished.remove())?;
        let Shape { ram_mib, cpus } = recipe.shape;
        tracing::info!(
            ram_mib,
            cpus,
            millis = began.elapsed().as_millis() as u64,
            "a machine has been booted"
        );
        Ok(image)
    }

    /// Removes the images that were used longest ago.
    fn make_room(&self, bytes: u64) -> anyhow::Result<()> {
        let is_image = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().parse::<Digest>().is_ok();
        let mut images: Vec<_> = fs::read_dir(&self.folder)?.flatten().filter(is_image).collect();
        images.sort_by_cached_key(|entry| {
            std::cmp::Reverse(entry.metadata().and_then(|it| it.modified()).ok())
        });
        while images.len() >= MOST_IMAGES || self.space.spare_bytes() < bytes {
            let oldest = images.pop();
            let oldest = oldest
                .with_context(|| format!("the worker's disk lacks {} MiB to boot a machine", bytes >> 20))?;
            BootedImage(oldest.path()).remove();
        }
        Ok(())
    }
}

/// Ends a QEMU when it is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Only for a thread that then ends.
fn make(recipe: &Recipe, image: &BootedImage) -> anyhow::Result<()> {
    let scratch = Folder::new(&image.0, Uid(0));
    create_private(scratch.path())?;
    File::create_new(image.ram())?.set_len(recipe.shape.ram_bytes())?;
    machine::open_to_qemu(&image.ram())?;
    let mut qemu = start(recipe, &scratch, &image.ram())?;
    if let Err(error) = until_booted(&mut qemu.0, &scratch, recipe.accelerator.boot_timeout()) {
        return Err(
            anyhow!("{error}{}", read_console(&scratch)).context(recipe.accelerator.explain_failed_boot())
        );
    }

    let mut monitor = Monitor::open(&machine::folder_in(&scratch))?;
    monitor.call("qmp_capabilities", json!({}))?;
    monitor.call("stop", json!({}))?;
    let held_files = files::save(&scratch, &image.0, BOOT_BYTES, BOOT_BYTES)?;
    let saved = dump::save(&mut monitor, &scratch, recipe.shape, Ram::InItsFile, &image.0, BOOT_BYTES);
    drop(qemu);
    drop(held_files);
    saved.context("cannot save a machine that has booted")?;
    scratch.remove();
    Ok(fs::set_permissions(image.ram(), Permissions::from_mode(0o444))?)
}

#[expect(unsafe_code, reason = "only code between fork and exec can tie a child to its parent")]
fn start(recipe: &Recipe, scratch: &Folder, ram: &Path) -> anyhow::Result<Running> {
    let Recipe { program, accelerator, kernel, guest, shape } = recipe;
    let initramfs = initramfs::build(kernel, guest)?;
    stage::enter()?;
    jail::leave_host_network()?;
    let export = files::Export {
        folder: scratch,
        kernel,
        guest,
        sandbox: None,
        saved: None,
        cgroup_join_files: Vec::new(),
    };
    let machine = Machine {
        program,
        accelerator: *accelerator,
        shape: *shape,
        memory: Memory::Boot { ram, kernel: &kernel.image, initramfs: &initramfs },
        folder: scratch,
        files: files::spawn(export)?,
    };
    let (mut command, _) = machine.prepare(|command, own_files| {
        child::detach(
            command,
            Vec::new(),
            own_files.into_iter().map(|(number, file)| (number, OwnedFd::from(file))),
        )
    })?;
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(scratch.path().join(CONSOLE))?);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    Ok(Running(command.spawn().context("cannot run QEMU")?))
}

fn until_booted(qemu: &mut Child, scratch: &Folder, limit: Duration) -> io::Result<()> {
    let check = || match qemu.try_wait()? {
        Some(status) => Err(io::Error::other(format!("QEMU ended with {status}"))),
        None if files::report(scratch).is_booted => Ok(()),
        None => Err(io::Error::new(io::ErrorKind::TimedOut, format!("it was not up in {limit:?}"))),
    };
    check
        .retry(retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY))
        .when({
            let began = Instant::now();
            move |error| error.kind() == io::ErrorKind::TimedOut && began.elapsed() < limit
        })
        .call()
}

/// The last that QEMU and the kernel have said, to follow a message.
fn read_console(scratch: &Folder) -> String {
    let mut said = Vec::new();
    let _ = File::open(scratch.path().join(CONSOLE))
        .and_then(|it| it.take(MAX_CONSOLE_BYTES).read_to_end(&mut said));
    let said = String::from_utf8_lossy(&said);
    let lines: Vec<_> = said.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = &lines[lines.len().saturating_sub(SHOWN_CONSOLE_LINES)..];
    last.iter().flat_map(|line| ["; ", line]).collect()
}
