//! Has a paused kernel write the three files that `runsc restore` reads.
//!
//! They come through pipes. If the kernel wrote them itself, their cache would count against the sandbox's memory, and
//! the sandbox would have files of the host's to fill.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use super::control::{Call, Control};
use crate::runtime::SaveError;
use crate::runtimes::process::DUMP_TIMEOUT;

pub(super) const STATE_FILE: &str = "checkpoint.img";
/// In the order of [`Call::Checkpoint`]. The last has whole pages and nothing else.
const FILE_NAMES: [&str; 3] = [STATE_FILE, "pages_meta.img", "pages.img"];
const PIPE_BYTES: usize = 1 << 20;
const MAX_REFUSAL_CHARS: usize = 300;

struct Transfer {
    pipe: OwnedFd,
    file: File,
}

/// A save that is thrown away.
///
/// A save aborts the TCP connections of the sandbox's device as it comes to them, and so wakes whoever waits for those.
/// An epoll that is woken while it is being written is written broken, and spins for ever once it is restored. After a
/// rehearsal there is nothing left to abort, and what was on its way to the sandbox as it was paused has arrived.
pub(super) fn rehearse(control: &Control) -> Result<(), SaveError> {
    let null = File::options().write(true).open("/dev/null")?;
    control.send(Call::Checkpoint([null.as_fd(); 3]))?;
    await_answer(control)
}

/// Nothing may reach the sandbox meanwhile, for the reason that [`rehearse`] gives.
pub(super) fn write(control: &Control, folder: &Path, most_bytes: u64) -> Result<(), SaveError> {
    let mut transfers = Vec::new();
    let mut open = |name| {
        let (pipe, kernels_end) = pipe_with(PipeFlags::CLOEXEC)?;
        // A small pipe is only slower.
        let _ = fcntl_setpipe_size(&pipe, PIPE_BYTES);
        transfers.push(Transfer { pipe, file: File::create(folder.join(name))? });
        io::Result::Ok(kernels_end)
    };
    let kernels_ends = [open(FILE_NAMES[0])?, open(FILE_NAMES[1])?, open(FILE_NAMES[2])?];
    control.send(Call::Checkpoint(kernels_ends.each_ref().map(AsFd::as_fd)))?;
    drop(kernels_ends);
    // A failed copy closes the pipes, and so ends the kernel's save.
    let copied = copy(transfers, most_bytes).context("cannot write its memory to the worker's disk");
    let answer = await_answer(control);
    copied?;
    answer
}

fn copy(mut transfers: Vec<Transfer>, mut bytes_left: u64) -> io::Result<()> {
    let deadline = Instant::now() + DUMP_TIMEOUT;
    while !transfers.is_empty() {
        let limit = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        let limit = limit.map_err(io::Error::other)?;
        let mut watched: Vec<_> = transfers.iter().map(|it| PollFd::new(&it.pipe, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut watched, Some(&limit)))?;
        let ready = watched.iter().position(|it| !it.revents().is_empty()).ok_or(io::ErrorKind::TimedOut)?;
        let Transfer { pipe, file } = &transfers[ready];
        match retry_on_intr(|| splice(pipe, None, file, None, PIPE_BYTES, SpliceFlags::empty()))? {
            0 => drop(transfers.remove(ready)),
            bytes => bytes_left = bytes_left.checked_sub(bytes as u64).ok_or(io::ErrorKind::FileTooLarge)?,
        }
    }
    Ok(())
}

fn await_answer(control: &Control) -> Result<(), SaveError> {
    let answer = control.receive().context("its kernel does not answer")?;
    answer.map_err(|refusal| SaveError::Memory(anyhow!(explain(&refusal))))
}

fn explain(refusal: &str) -> String {
    let shorten = |text: &str| text.chars().take(MAX_REFUSAL_CHARS).collect::<String>();
    let line = refusal.lines().next().unwrap_or_default().trim_end_matches(':');
    let deleted =
        line.split_once("gofer.dentry(\"").and_then(|(_, rest)| rest.split_once("\").beforeSave: deleted"));
    match deleted {
        Some((path, _)) => format!(
            "gVisor cannot save a process that uses the deleted file /{}: end the process, or have it close the file",
            shorten(path)
        ),
        None => format!("gVisor cannot save it: {}", shorten(line)),
    }
}
