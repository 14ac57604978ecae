//! Saves a sandbox's memory.
//!
//! The sandbox's kernel does that itself, so it must be thawed. Its processes are paused meanwhile. The calls that
//! begin and end that pause are both made while the kernel is frozen, and so take effect at its next thaw.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use backon::BlockingRetryable;
use sandfleet_bus::internal::retry_policy;

use super::control::{Call, Control};
use super::{epoll_repair, image, root};
use crate::cgroups::Cgroup;
use crate::network::FrameHold;
use crate::runtime::SaveError;
use crate::runtimes::process::{Checkpointer, Dump, Folder, Format};

/// In runsc's folder for the sandbox. It tells the agent's next run whether a pause is still to be undone.
const PAUSE_MARK: &str = "pause";
const PAUSED: &[u8] = b"1";
const RESUMED: &[u8] = b"0";
const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY_DELAY: Duration = Duration::from_micros(250);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(100);
/// An image may come to twice the sandbox's memory and this much, which only a kernel that has been broken into needs.
const EXTRA_IMAGE_BYTES: u64 = 256 << 20;

pub(super) struct Gvisor;

impl Checkpointer for Gvisor {
    /// No version of gVisor promises to restore what another has saved.
    fn format(&self) -> anyhow::Result<Format> {
        Ok(Format { name: format!("runsc-{}", root::installed_version()?), version: 1 })
    }

    fn dump(&self, dump: &Dump) -> Result<(), SaveError> {
        let root = root::of(&dump.folder);
        let (own, installed) = (root::version_in(&root)?, root::installed_version()?);
        if own != installed {
            return Err(SaveError::Memory(anyhow!(
                "it runs on runsc {own}, but its worker now has {installed}"
            )));
        }
        let hold = FrameHold::begin(dump.folder.path())?;
        let pause = Pause::begin(&root).context("cannot reach its kernel")?;
        let saved = save_thawed(dump, &pause.control, &hold);
        let frozen = freeze(&dump.cgroup);
        pause.end()?;
        saved?;
        frozen?;
        if epoll_repair::is_needed_by(&own) {
            epoll_repair::repair(&dump.into.join(image::STATE_FILE))
                .context("cannot mend what gVisor has saved")?;
        }
        Ok(())
    }

    /// The kernel keeps all of its processes' memory in one file. Its own heap is saved in another form.
    fn dumped_mappings(&self) -> fn(&str) -> bool {
        |name| name.starts_with("/memfd:runsc-memory")
    }

    fn recover(&self, folder: &Folder) {
        let root = root::of(folder);
        if fs::read(root.join(PAUSE_MARK)).is_ok_and(|mark| mark == PAUSED)
            && let Err(error) = Pause::open(&root).and_then(Pause::end)
        {
            tracing::warn!("cannot resume the sandbox in {}: {error}", folder.path().display());
        }
    }
}

fn save_thawed(dump: &Dump, control: &Control, hold: &FrameHold) -> Result<(), SaveError> {
    dump.cgroup.set_frozen(false)?;
    hold.ensure()?;
    image::await_answer(control)?;
    image::rehearse(control)?;
    image::write(control, &dump.into, 2 * dump.spec.memory_bytes() + EXTRA_IMAGE_BYTES)
}

fn freeze(cgroup: &Cgroup) -> io::Result<()> {
    let attempt = || {
        // Under v1 a process that was passed over is tried again only on request.
        cgroup.set_frozen(true)?;
        let is_late = || io::Error::new(io::ErrorKind::TimedOut, "a process in it will not freeze");
        cgroup.is_frozen().then_some(()).ok_or_else(is_late)
    };
    attempt
        .retry(retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY).with_total_delay(Some(FREEZE_TIMEOUT)))
        .when(|error| error.kind() == io::ErrorKind::TimedOut)
        .call()
}

/// The mark is set only while the pause is sure to be in force, since to undo one that is not would end the sandbox.
struct Pause {
    control: Control,
    mark: File,
}

impl Pause {
    fn open(root: &Path) -> io::Result<Self> {
        let mark = File::options().write(true).create(true).truncate(false).open(root.join(PAUSE_MARK))?;
        Ok(Self { control: Control::connect(root)?, mark })
    }

    /// The kernel's answer is still to be received.
    fn begin(root: &Path) -> io::Result<Self> {
        let pause = Self::open(root)?;
        // A full disk shows here, while there is nothing to undo.
        pause.mark.write_all_at(RESUMED, 0)?;
        pause.control.send(Call::Pause)?;
        let _ = pause.mark.write_all_at(PAUSED, 0);
        Ok(pause)
    }

    fn end(self) -> io::Result<()> {
        let unmarked = self.mark.write_all_at(RESUMED, 0);
        self.control.send(Call::Resume).and(unmarked)
    }
}
