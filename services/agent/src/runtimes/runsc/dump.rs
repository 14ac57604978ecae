//! Saves a sandbox's memory.
//!
//! The sandbox's kernel does that itself, so it must be thawed. Its processes are paused meanwhile, and stay so until
//! the freezer releases them. For a sandbox that is paused, that pause began before the freeze.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::control::{Call, Control};
use super::{epoll_repair, image, root};
use crate::network::FrameHold;
use crate::runtime::SaveError;
use crate::runtimes::process::{Checkpointer, DUMP_TIMEOUT, Dump, Folder, Format, freeze};

/// In runsc's folder for the sandbox. It tells whether a pause is still to be undone.
const PAUSE_MARK: &str = "pause";
const PAUSED: &[u8] = b"1";
const RESUMED: &[u8] = b"0";
/// A pause of the sandbox waits so long for its kernel, and then freezes it as it is.
const HALT_TIMEOUT: Duration = Duration::from_secs(3);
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
        let saved = save_thawed(dump, &root, &hold);
        let frozen = freeze(&dump.cgroup);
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

    fn halt(&self, folder: &Folder) {
        if let Err(error) = ensure_pause(&root::of(folder), HALT_TIMEOUT, || Ok(())) {
            tracing::warn!(
                "cannot stop the processes of the sandbox in {}: {error}",
                folder.path().display()
            );
        }
    }

    fn release(&self, folder: &Folder) {
        let root = root::of(folder);
        if is_paused(&root)
            && let Err(error) = Pause::open(&root).and_then(Pause::end)
        {
            tracing::warn!("cannot resume the sandbox in {}: {error}", folder.path().display());
        }
    }
}

fn save_thawed(dump: &Dump, root: &Path, hold: &FrameHold) -> Result<(), SaveError> {
    ensure_pause(root, DUMP_TIMEOUT, || dump.cgroup.set_frozen(false)).context("cannot reach its kernel")?;
    hold.ensure()?;
    let control = Control::connect(root).context("cannot reach its kernel")?;
    image::rehearse(&control)?;
    image::write(&control, &dump.into, 2 * dump.spec.memory_bytes() + EXTRA_IMAGE_BYTES)
}

fn is_paused(root: &Path) -> bool {
    fs::read(root.join(PAUSE_MARK)).is_ok_and(|mark| mark == PAUSED)
}

/// Returns once every process has stopped. The call is in place before `thaw` lets a frozen kernel hear it.
fn ensure_pause(root: &Path, limit: Duration, thaw: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    if is_paused(root) {
        return thaw();
    }
    let pause = Pause::begin(root)?;
    let answered = thaw().and_then(|()| pause.control.receive_within(limit)?.map_err(io::Error::other));
    // Only on this connection is the end of a pause sure to come after its beginning.
    answered.or_else(|error| pause.end().and(Err(error)))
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
