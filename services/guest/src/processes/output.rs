//! Reads a process's output to its end.

use std::rc::Rc;
use std::time::Duration;

use sandfleet_guest_protocol::{Blob, End, JournalKind, Output};
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout_at};

use super::journal::Journal;
use crate::descriptor::Descriptor;

/// How long after a command's exit its outputs are read, if something keeps them open.
const LINGER: Duration = Duration::from_millis(250);
/// More than Linux holds for a terminal, which cannot be asked as a pipe can.
const TERMINAL_BYTES: u64 = 128 << 10;

pub(crate) struct Process {
    pub(super) pid: u32,
    /// Each is gone at its end.
    pub(super) sources: [Option<Source>; 2],
    pub(super) exit: Rc<SetOnce<End>>,
    pub(super) journal: Rc<Journal>,
}

pub(super) struct Source {
    pub descriptor: Rc<Descriptor>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Stdout,
    Stderr,
    Terminal,
}

impl Process {
    /// Gives all output to `sink`, and then the exit. While `sink` is slow, so is the process.
    pub async fn follow(self, mut sink: impl AsyncFnMut(Output)) -> End {
        let pid = self.pid;
        let journal = Rc::clone(&self.journal);
        let noting = async |output: Output| {
            journal.note_output(pid, &output);
            sink(output).await;
        };
        let end = self.read_to_end(noting).await;
        journal.note(pid, JournalKind::End, end.status.clone());
        end
    }

    async fn read_to_end(mut self, mut sink: impl AsyncFnMut(Output)) -> End {
        let end = loop {
            tokio::select! {
                output = next_output(&mut self.sources) => if let Some(output) = output { sink(output).await },
                end = self.exit.wait() => break end.clone(),
            }
        };
        // Output may still be on its way through a helper, such as `tee`.
        let linger_until = Instant::now() + LINGER;
        while self.sources.iter().any(Option::is_some) && Instant::now() < linger_until {
            if let Ok(Some(output)) = timeout_at(linger_until, next_output(&mut self.sources)).await {
                sink(output).await;
            }
        }
        for source in self.sources.into_iter().flatten() {
            source.finish(&mut sink).await;
        }
        end
    }
}

impl Source {
    fn label(&self, bytes: Vec<u8>) -> Output {
        match self.kind {
            Kind::Stdout => Output::Stdout(Blob(bytes)),
            Kind::Stderr => Output::Stderr(Blob(bytes)),
            Kind::Terminal => Output::Pty(Blob(bytes)),
        }
    }

    /// A child in the background may hold the source open, so this takes only what is in it now.
    async fn finish(self, sink: &mut impl AsyncFnMut(Output)) {
        let mut unread = match self.kind {
            Kind::Terminal => TERMINAL_BYTES,
            _ => rustix::io::ioctl_fionread(&self.descriptor).unwrap_or(0),
        };
        while unread > 0
            && let Ok(bytes) = self.descriptor.read_now()
            && !bytes.is_empty()
        {
            unread = unread.saturating_sub(bytes.len() as u64);
            sink(self.label(bytes)).await;
        }
        // A terminal hangs up, as at the end of a login. Closing a pipe would end that child with SIGPIPE.
        if self.kind != Kind::Terminal {
            tokio::task::spawn_local(async move { while self.descriptor.read().await.is_some() {} });
        }
    }
}

/// None when one of the sources has just ended. Never returns once both have.
async fn next_output([first, second]: &mut [Option<Source>; 2]) -> Option<Output> {
    tokio::select! {
        output = read(first) => output,
        output = read(second) => output,
    }
}

async fn read(source: &mut Option<Source>) -> Option<Output> {
    let Some(open) = source else { return std::future::pending().await };
    let output = open.descriptor.read().await.map(|bytes| open.label(bytes));
    if output.is_none() {
        *source = None;
    }
    output
}
