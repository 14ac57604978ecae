//! Calls to a sandbox's kernel, over the socket on which runsc's own commands reach it. Each call and each answer is
//! one JSON value.
//!
//! Those commands cannot do what a dump needs: put a call in place while the kernel is frozen, and write to pipes.

use std::fs::{self, File};
use std::io::{self, BufReader, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::runtimes::process::DUMP_TIMEOUT;

/// An error comes with a stack trace.
const MAX_ANSWER_BYTES: u64 = 4 << 20;
/// `CAP_DAC_OVERRIDE`, `CAP_SETGID`, `CAP_SETUID` and `CAP_SYS_ADMIN`, on the sandbox's own kernel.
const MOUNTER_CAPABILITIES: u64 = 1 << 1 | 1 << 6 | 1 << 7 | 1 << 21;

pub(super) enum Call<'a> {
    /// Stops every process, unknown to them.
    Pause,
    /// Undoes one `Pause`. A call too many makes the kernel panic.
    Resume,
    /// Writes the kernel's state, the list of pages and the pages, and leaves the sandbox as it was.
    Checkpoint([BorrowedFd<'a>; 3]),
    /// Starts a command as root with the right to mount, and gives its pid. No other process may trace it.
    RunAsMounter(&'a [String]),
    /// Gives the status with which that process has ended.
    Wait(Value),
}

#[derive(Deserialize)]
struct Answer {
    success: bool,
    err: String,
    #[serde(default)]
    result: Value,
}

/// The kernel works on one call at a time, and also on one whose caller has gone.
pub(super) struct Control {
    socket: UnixStream,
    container: String,
}

impl Control {
    /// `root` is runsc's folder for this sandbox alone. This does not wait for a kernel that is frozen.
    pub fn connect(root: &Path) -> io::Result<Self> {
        let is_socket = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_socket());
        let socket = fs::read_dir(root)?.flatten().find(is_socket).ok_or(io::ErrorKind::NotFound)?;
        // A socket's path may have 107 bytes, so it is reached through a descriptor of its folder.
        let root = File::open(root)?;
        let path = Path::new("/proc/self/fd").join(root.as_raw_fd().to_string()).join(socket.file_name());
        let stream = UnixStream::connect(path)?;
        stream.set_read_timeout(Some(DUMP_TIMEOUT))?;
        let name = socket.file_name().to_string_lossy().into_owned();
        let container = name.trim_start_matches("runsc-").trim_end_matches(".sock").to_owned();
        Ok(Self { socket: stream, container })
    }

    pub fn send(&self, call: Call<'_>) -> io::Result<()> {
        let (method, argument, files) = match &call {
            Call::Pause => ("Pause", Value::Null, &[][..]),
            Call::Resume => ("Resume", Value::Null, &[][..]),
            Call::Checkpoint(files) => {
                let options =
                    json!({"metadata": {"compression": "none"}, "have_pages_file": true, "Resume": true});
                ("Checkpoint", options, &files[..])
            }
            Call::RunAsMounter(command) => {
                let all = MOUNTER_CAPABILITIES;
                let process = json!({
                    "filename": command.first(), "argv": command, "envv": [], "wd": "/", "KUID": 0, "KGID": 0,
                    "Capabilities": {"PermittedCaps": all, "EffectiveCaps": all, "BoundingCaps": all},
                    "ContainerID": self.container,
                });
                ("ExecuteAsync", process, &[][..])
            }
            Call::Wait(pid) => ("WaitPID", json!({"PID": pid, "CID": self.container}), &[][..]),
        };
        let text = json!({"method": format!("containerManager.{method}"), "arg": argument}).to_string();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        // A message this short is sent whole.
        sendmsg(&self.socket, &[IoSlice::new(text.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The inner error is the kernel's refusal, in its own words.
    pub fn receive(&self) -> io::Result<Result<(), String>> {
        Ok(self.read_answer()?.map(drop))
    }

    /// The limit also holds for later answers.
    pub fn receive_within(&self, limit: Duration) -> io::Result<Result<(), String>> {
        self.socket.set_read_timeout(Some(limit))?;
        self.receive()
    }

    /// Sends, and gives the result.
    pub fn call(&self, call: Call<'_>) -> io::Result<Result<Value, String>> {
        self.send(call)?;
        self.read_answer()
    }

    fn read_answer(&self) -> io::Result<Result<Value, String>> {
        let input = BufReader::new((&self.socket).take(MAX_ANSWER_BYTES));
        let answer = Answer::deserialize(&mut serde_json::Deserializer::from_reader(input))?;
        Ok(if answer.success { Ok(answer.result) } else { Err(answer.err) })
    }
}
