//! What differs for a runtime whose process is a virtual machine. Its cgroup cannot tell what happens inside, its
//! network is no device of the host's, and its guest cannot see the agent end.

use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Signal, pidfd_send_signal};
use sandfleet_events::SandboxUid;
use sandfleet_guest_protocol::handover::{KEPT_FD, inherit};
use tokio::io::AsyncReadExt;
use tokio::process::ChildStderr;

use super::folder::Folder;
use super::pidfd::Pidfd;
use crate::child::{self, OWN_PROGRAM};
use crate::runtime::BootSpec;

const MAX_CONSOLE_BYTES: u64 = 8 << 10;

pub(crate) struct VirtualMachine {
    /// The limit on the host for a sandbox with this much memory. The machine's kernel enforces the sandbox's own.
    pub host_memory_mib: fn(u32) -> u32,
    /// How many CPUs a machine boots with.
    pub cpus: fn(&BootSpec) -> u32,
    /// It never waits.
    pub look_inside: fn(&Folder) -> Inside,
}

/// What a machine has last said of its sandbox's processes. Root inside can make it say anything.
pub(crate) struct Inside {
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub tasks: u64,
    pub cpu_time: Duration,
    /// Since the sandbox came to this worker.
    pub refused_forks: u64,
    pub kills_for_memory: u64,
}

pub(crate) struct LaunchedMachine {
    /// For the uplink. Each datagram is an Ethernet frame.
    pub link: OwnedFd,
    /// Gives the machine its state, and lets it run unless it is restored. This blocks.
    pub load: Box<dyn FnOnce() -> anyhow::Result<()> + Send>,
}

/// A machine is silent unless its kernel or its QEMU fails. Whatever it says past the limit is lost.
pub(super) async fn log_console(uid: SandboxUid, console: ChildStderr) {
    let mut said = Vec::new();
    let _ = console.take(MAX_CONSOLE_BYTES).read_to_end(&mut said).await;
    if let Some(said) = child::complaint_in(&said) {
        tracing::info!(%uid, "a sandbox's machine has said: {said:?}");
    }
}

/// Until this is released, a process waits to kill the machine should this be dropped, or the agent die.
pub(super) struct Tether(PipeWriter);

impl Tether {
    pub fn tie(machine: &Pidfd) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let mut command = Command::new(OWN_PROGRAM);
        command.arg0("sandfleet").arg("tether").stdin(reader).stdout(Stdio::null()).stderr(Stdio::null());
        child::detach(&mut command, Vec::new(), [(KEPT_FD, machine.get_ref().try_clone()?)])?;
        // tokio reaps a child that was dropped.
        tokio::process::Command::from(command).spawn()?;
        Ok(Self(writer))
    }

    pub fn release(mut self) {
        // A tether that has died kills nothing.
        let _ = self.0.write_all(b"\n");
    }
}

/// `sandfleet tether`, which only an agent starts.
pub fn run_tether() -> anyhow::Result<()> {
    let machine = inherit(KEPT_FD).context("only an agent starts a tether")?;
    if Read::read_exact(&mut io::stdin(), &mut [0]).is_err() {
        // The signal fails only if the machine is gone already.
        let _ = pidfd_send_signal(machine, Signal::KILL);
    }
    Ok(())
}
