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

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::runtimes::process::DUMP_TIMEOUT;

/// An error comes with a stack trace.
const MAX_ANSWER_BYTES: u64 = 4 << 20;

pub(super) enum Call<'a> {
    /// Stops every process, unknown to them.
    Pause,
    /// Undoes one `Pause`. A call too many makes the kernel panic.
    Resume,
    /// Writes the kernel's state, the list of pages and the pages, and leaves the sandbox as it was.
    Checkpoint([BorrowedFd<'a>; 3]),
}

#[derive(Deserialize)]
struct Answer {
    success: bool,
    err: String,
}

/// The kernel works on one call at a time, and also on one whose caller has gone.
pub(super) struct Control(UnixStream);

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
        Ok(Self(stream))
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
        };
        let text = json!({"method": format!("containerManager.{method}"), "arg": argument}).to_string();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        // A message this short is sent whole.
        sendmsg(&self.0, &[IoSlice::new(text.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The inner error is the kernel's refusal, in its own words.
    pub fn receive(&self) -> io::Result<Result<(), String>> {
        let input = BufReader::new((&self.0).take(MAX_ANSWER_BYTES));
        let Answer { success, err } = Answer::deserialize(&mut serde_json::Deserializer::from_reader(input))?;
        Ok(if success { Ok(()) } else { Err(err) })
    }
}
