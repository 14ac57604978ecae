//! CRIU's program, and one run of it that serves a dump or a restore.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, anyhow, bail, ensure};
use prost::Message;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::rpc::{NOTIFY, Notice, Options, Request, Response};
use crate::runtimes::oci::find;
use crate::runtimes::process::{DUMP_TIMEOUT, Folder};

/// In a dump: which of the guest's files each of CRIU's keys stands for, as JSON.
pub(super) const FILE_KEYS: &str = "guest-files.json";
const SOCKET_FD: RawFd = 3;
const PRELOAD_FD: RawFd = 4;
pub(super) const FIRST_FREE_FD: RawFd = 5;
const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/criu-preload.so"));
/// CRIU runs `tar` and `gzip` for `/dev` and `/dev/shm`.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const LOG: &str = "criu.log";
/// CRIU calls this an error, and goes on.
const HARMLESS: &str = "RLIMIT_NOFILE for self";
const MAX_RESPONSE_BYTES: usize = 16 << 10;
const MAX_REASON_CHARS: usize = 400;

pub(super) struct Program {
    path: PathBuf,
    /// 4.2.1 is 40201.
    pub version: u32,
}

pub(super) fn program() -> anyhow::Result<&'static Program> {
    static PROGRAM: LazyLock<anyhow::Result<Program>> = LazyLock::new(|| {
        let path = find("criu", "criu")?;
        let said = Command::new(&path).arg("--version").output().context("cannot run criu")?.stdout;
        let version =
            read_version(&String::from_utf8_lossy(&said)).context("criu does not tell its version")?;
        Ok(Program { path, version })
    });
    PROGRAM.as_ref().map_err(|error| anyhow!("{error:#}"))
}

fn read_version(said: &str) -> Option<u32> {
    let numbers = said.strip_prefix("Version: ")?.split_whitespace().next()?.split('.').chain(["0"; 2]);
    numbers.take(3).try_fold(0, |version, number| Some(version * 100 + u32::from(number.parse::<u8>().ok()?)))
}

pub(super) struct Worker {
    socket: UnixStream,
    /// CRIU opens the agent's descriptors of these two.
    images: File,
    work: File,
    namespace_owner: u32,
}

impl Worker {
    /// Give the descriptors to a command, and then that command to [`Self::configure`]. The sandbox's user namespace
    /// belongs, or is to belong, to `namespace_owner`.
    pub fn new(
        sandbox: &Folder,
        images: &Path,
        namespace_owner: u32,
    ) -> anyhow::Result<(Self, [(RawFd, OwnedFd); 2])> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let socket = UnixStream::from(ours);
        socket.set_read_timeout(Some(DUMP_TIMEOUT))?;
        let mut preload = File::from(memfd_create("criu-preload", MemfdFlags::CLOEXEC)?);
        preload.write_all(PRELOAD)?;
        let _ = fs::remove_file(sandbox.path().join(LOG));
        let worker =
            Self { socket, images: File::open(images)?, work: File::open(sandbox.path())?, namespace_owner };
        Ok((worker, [(SOCKET_FD, theirs), (PRELOAD_FD, preload.into())]))
    }

    pub fn command() -> anyhow::Result<Command> {
        let mut command = Command::new(&program()?.path);
        command.arg("swrk").arg(SOCKET_FD.to_string());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(command)
    }

    /// Comes last, since preparing a command clears its environment.
    pub fn configure(&self, command: &mut Command) {
        command.env("PATH", PATH).env("LD_PRELOAD", format!("/proc/self/fd/{PRELOAD_FD}"));
        command.env("SANDFLEET_NAMESPACE_OWNER", self.namespace_owner.to_string());
    }

    pub fn begin(&mut self, kind: i32, options: Options) -> anyhow::Result<()> {
        let options = Options {
            images_folder: self.images.as_raw_fd(),
            work_folder: Some(self.work.as_raw_fd()),
            log_file: Some(LOG.to_owned()),
            ..options
        };
        self.send(&Request { kind, options: Some(options), notify_success: None })
    }

    /// Lets CRIU go on after a notice.
    pub fn go_on(&mut self) -> anyhow::Result<()> {
        self.send(&Request { kind: NOTIFY, options: None, notify_success: Some(true) })
    }

    /// Returns when CRIU waits at `step`.
    pub fn until(&mut self, step: &str) -> anyhow::Result<Notice> {
        loop {
            let notice = self.receive()?.with_context(|| format!("CRIU has left out the step {step}"))?;
            if notice.step == step {
                return Ok(notice);
            }
            self.go_on()?;
        }
    }

    pub fn until_done(&mut self) -> anyhow::Result<()> {
        while self.receive()?.is_some() {
            self.go_on()?;
        }
        Ok(())
    }

    fn send(&mut self, request: &Request) -> anyhow::Result<()> {
        self.socket.write_all(&request.encode_to_vec()).context("CRIU has ended")
    }

    /// None once CRIU has succeeded.
    fn receive(&mut self) -> anyhow::Result<Option<Notice>> {
        let mut bytes = vec![0; MAX_RESPONSE_BYTES];
        let length = self.socket.read(&mut bytes).context("CRIU does not answer")?;
        let response = Response::decode(&bytes[..length])?;
        if !response.success {
            let log = fs::read(format!("/proc/self/fd/{}/{LOG}", self.work.as_raw_fd())).unwrap_or_default();
            bail!("CRIU {}", reason_in(&String::from_utf8_lossy(&log)));
        }
        ensure!((response.kind == NOTIFY) == response.notice.is_some(), "CRIU's answer cannot be read");
        Ok(response.notice)
    }
}

/// The first errors are the cause, and the rest follow from them.
fn reason_in(log: &str) -> String {
    let errors = log.lines().filter(|line| !line.contains(HARMLESS));
    let errors = errors.filter_map(|line| Some(line.split_once("Error (")?.1.split_once("): ")?.1.trim()));
    match errors.take(2).collect::<Vec<_>>().join("; ") {
        errors if errors.is_empty() => "has ended, and not said why".to_owned(),
        // CRIU's own advice is an option that would leave a new link among the sandbox's files.
        errors if errors.contains("link remap") => {
            "cannot save a process that uses a deleted file with another hard link: have it close the file"
                .to_owned()
        }
        errors => "says: ".chars().chain(errors.chars().take(MAX_REASON_CHARS)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_versions_have_higher_numbers() {
        let said = ["Version: 3.17.1\n", "Version: 4.2\nGitID: v4.2\n", "Version: 4.2.1\n", "usage"];
        assert_eq!(said.map(read_version), [Some(31701), Some(40200), Some(40201), None]);
    }
}
