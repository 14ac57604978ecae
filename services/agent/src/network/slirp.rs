//! slirp4netns, which turns a sandbox's frames into ordinary sockets of the host's.
//!
//! slirp parses what a sandbox sends, in C, so it runs under bubblewrap with no files but its libraries.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use backon::BlockingRetryable;
use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, FdFlags, fcntl_setfd, write};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, connect, recv, send,
    socket_with,
};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, getrlimit, pidfd_open, pidfd_send_signal, prlimit,
};
use sandfleet_bus::internal::retry_policy;
use serde::{Deserialize, Serialize};

use super::addresses::{LINK, LINK_PREFIX, MTU};

const LIBRARIES: [&str; 4] = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"];
pub(super) const RESOLV_CONF_PATH: &str = "/etc/resolv.conf";
/// These two are in its own root, which is in memory.
const PROGRAM_PATH: &str = "/slirp4netns";
const SOCKET_PATH: &str = "/frames";
/// slirp shares the sandbox's CPU limit, which can be small.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(1);
/// A connection takes one descriptor. The bound on memory is for workers without cgroups.
const LIMITS: [(Resource, u64); 2] = [(Resource::Nofile, 4096), (Resource::As, 2 << 30)];
const BLANK_FRAME: [u8; 14] = [0; _];
const MAX_COMPLAINT_BYTES: u64 = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Programs {
    bwrap: PathBuf,
    slirp4netns: PathBuf,
}

impl Programs {
    pub fn find() -> anyhow::Result<Self> {
        let find = |program, package| {
            which::which(program)
                .ok()
                .with_context(|| format!("{program} is not on PATH: install the {package} package"))
        };
        Ok(Self { bwrap: find("bwrap", "bubblewrap")?, slirp4netns: find("slirp4netns", "slirp4netns")? })
    }
}

pub(super) struct Launcher {
    pub programs: Programs,
    pub dns: Option<Ipv4Addr>,
    pub opens_loopback: bool,
}

/// Where slirp's sockets are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Host,
    /// In a network namespace of its own, which has nothing else.
    OwnLoopback,
}

/// Dropping this ends slirp, and so does the death of this process.
pub(super) struct Slirp {
    /// Each message is one frame.
    socket: OwnedFd,
    /// Frames that slirp had no room for. The relay reads none from the sandbox meanwhile, which bounds them.
    unsent: VecDeque<Vec<u8>>,
    /// That of slirp4netns itself.
    pub pid: u32,
    bwrap: Child,
    /// A pidfd of slirp4netns itself.
    process: Option<OwnedFd>,
    /// slirp's standard error, which loses what does not fit.
    complaints: File,
}

#[derive(Deserialize)]
struct Started {
    #[serde(rename = "child-pid")]
    pid: i32,
}

impl Launcher {
    /// The caller must have only one thread, since descriptors are left open for the child to inherit.
    pub fn start(&self, reach: Reach) -> anyhow::Result<Slirp> {
        let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let (complaints, stderr) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let (info, info_end) = pipe_with(PipeFlags::CLOEXEC)?;
        let bwrap = self.spawn(reach, info_end, stderr).context("cannot run bwrap")?;
        let mut slirp = Slirp {
            socket,
            unsent: VecDeque::new(),
            pid: 0,
            bwrap,
            process: None,
            complaints: complaints.into(),
        };
        let Err(error) = slirp.connect(info.into()) else { return Ok(slirp) };
        let mut said = String::new();
        // The read stops, with what there is, once the pipe is empty.
        let _ = (&slirp.complaints).take(MAX_COMPLAINT_BYTES).read_to_string(&mut said);
        let said = said.lines().next().unwrap_or_default();
        bail!("cannot start slirp4netns, which must be 1.2 or later: {error:#}. {said}")
    }

    fn spawn(&self, reach: Reach, info: OwnedFd, stderr: OwnedFd) -> io::Result<Child> {
        fcntl_setfd(&info, FdFlags::empty())?;
        let mut command = Command::new(&self.programs.bwrap);
        command.args(["--unshare-user", "--unshare-pid", "--unshare-ipc", "--as-pid-1", "--die-with-parent"]);
        command.args((reach == Reach::OwnLoopback).then_some("--unshare-net"));
        command.args(["--cap-drop", "ALL", "--info-fd", &info.as_raw_fd().to_string()]);
        command.args(LIBRARIES.into_iter().flat_map(|path| ["--ro-bind-try", path, path]));
        command.arg("--ro-bind").arg(&self.programs.slirp4netns).arg(PROGRAM_PATH);
        // slirp sends what is meant for the resolver to the first IPv4 server in this file.
        let resolv_conf = self.dns.map(resolv_conf_naming).transpose()?;
        match &resolv_conf {
            None => command.args(["--ro-bind-try", RESOLV_CONF_PATH, RESOLV_CONF_PATH]),
            Some(file) => command.args(["--file", &file.as_raw_fd().to_string(), RESOLV_CONF_PATH]),
        };
        command.args(["--", PROGRAM_PATH, "--target-type=bess", "--enable-seccomp"]);
        command.args([format!("--mtu={MTU}"), format!("--cidr={LINK}/{LINK_PREFIX}")]);
        let opens_loopback = self.opens_loopback || reach == Reach::OwnLoopback;
        command.args((!opens_loopback).then_some("--disable-host-loopback")).arg(SOCKET_PATH);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr).spawn()
    }
}

fn resolv_conf_naming(server: Ipv4Addr) -> io::Result<File> {
    let mut file = File::from(memfd_create("resolv.conf", MemfdFlags::empty())?);
    writeln!(file, "nameserver {server}")?;
    file.rewind()?;
    Ok(file)
}

impl Slirp {
    pub fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// What to poll for, before [`Self::serve`].
    pub fn awaited(&self) -> (BorrowedFd<'_>, PollFlags) {
        (
            self.socket.as_fd(),
            if self.is_backed_up() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN },
        )
    }

    pub fn send(&mut self, frame: &[u8]) {
        if self.is_backed_up() || !self.try_send(frame) {
            self.unsent.push_back(frame.to_vec());
        }
    }

    /// False if there is no room for now.
    fn try_send(&self, frame: &[u8]) -> bool {
        send(&self.socket, frame, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) != Err(Errno::AGAIN)
    }

    /// Sends what has waited, and gives the next frame from slirp, as far as `events` allow.
    pub fn serve<'a>(&mut self, events: PollFlags, buffer: &'a mut [u8]) -> Option<&'a mut [u8]> {
        while events.contains(PollFlags::OUT) && self.unsent.front().is_some_and(|it| self.try_send(it)) {
            self.unsent.pop_front();
        }
        if !events.contains(PollFlags::IN) {
            return None;
        }
        let (length, _) = recv(&self.socket, &mut *buffer, RecvFlags::DONTWAIT).ok()?;
        Some(&mut buffer[..length])
    }

    fn connect(&mut self, info: File) -> anyhow::Result<()> {
        let started =
            Started::deserialize(&mut serde_json::Deserializer::from_reader(BufReader::new(&info))).ok();
        let pid = started.and_then(|started| Pid::from_raw(started.pid)).context("bwrap failed")?;
        self.pid = pid.as_raw_pid().cast_unsigned();
        self.process = Some(pidfd_open(pid, PidfdFlags::empty())?);

        // slirp gives no sign of when it listens.
        let address = SocketAddrUnix::new(format!("/proc/{}/root{SOCKET_PATH}", pid.as_raw_pid()))?;
        let connected = (|| connect(&self.socket, &address))
            .retry(
                retry_policy(CONNECT_RETRY_DELAY, CONNECT_RETRY_DELAY).with_total_delay(Some(START_TIMEOUT)),
            )
            .when(|_| matches!(self.bwrap.try_wait(), Ok(None)))
            .call();
        match (connected, self.bwrap.try_wait()?) {
            (Ok(()), _) => {}
            (Err(_), Some(_)) => bail!("it ended at once"),
            (Err(_), None) => bail!("it did not listen in {START_TIMEOUT:?}"),
        }
        // slirp's clock reads 0 until it has had a frame, so it would take a first UDP socket for long expired.
        write(&self.socket, &BLANK_FRAME)?;
        for (resource, most) in LIMITS {
            let most = Some(most.min(getrlimit(resource).maximum.unwrap_or(most)));
            prlimit(Some(pid), resource, Rlimit { current: most, maximum: most })?;
        }
        Ok(())
    }
}

impl Drop for Slirp {
    fn drop(&mut self) {
        // bubblewrap is left to reap it where possible. Each fails only if the process is gone already.
        match &self.process {
            Some(process) => _ = pidfd_send_signal(process, Signal::KILL),
            None => _ = self.bwrap.kill(),
        }
        let _ = self.bwrap.wait();
    }
}
