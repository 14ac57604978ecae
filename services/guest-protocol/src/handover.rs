//! What an agent hands to a guest as it starts, and what it gets back.
//!
//! A guest's standard input and output are its [channel](crate::channel), and the first stream of that carries the
//! [`Setup`]. Three small files stand beside the channel, since they must work when nobody is at its other end: a lease
//! holds, and output and an exit status are kept, while the agent is dead and the guest is frozen or killed.
//! They come as open descriptors, so a sandbox needs no path into the agent's folder.
//!
//! The guest only reads and writes these files at fixed offsets, so a runtime that restores memory can give it new
//! ones. gVisor keeps no passed descriptor through a checkpoint, so there the guest opens them: see [`OPEN_WORD`].

use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::{fs, io};

use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};

/// An empty folder that a runtime may have needed. The guest removes it.
pub const PLACEHOLDER: &str = "/tmp/.sandfleet";
/// The guest's own program.
pub const PROGRAM_FD: RawFd = 3;
/// A [`Lease`](crate::lease::Lease), read-only.
pub const LEASE_FD: RawFd = 4;
/// The [tail](crate::tail) of the main command's output.
pub const OUTPUT_FD: RawFd = 5;
/// The [`Outcome`], as JSON. The guest also holds a lock on it, which shows that it lives.
pub const OUTCOME_FD: RawFd = 6;
/// All of a guest's descriptors but the standard three. They follow those with no gap.
pub const GUEST_FDS: [RawFd; 4] = [PROGRAM_FD, LEASE_FD, OUTPUT_FD, OUTCOME_FD];

/// `sandfleet guest open FOLDER` is a guest that gets no descriptors, and finds its files in that folder.
pub const OPEN_WORD: &str = "open";
pub const LEASE_FILE: &str = "lease";
pub const OUTPUT_FILE: &str = "output";
pub const OUTCOME_FILE: &str = "outcome";

/// `sandfleet guest keep FREEZE THAW` is the keeper of a guest. It gets the lease, output and outcome as a guest does.
pub const KEEPER_WORD: &str = "keep";
/// For a keeper: a pidfd of the guest.
pub const KEPT_FD: RawFd = 3;
/// For a keeper: the file to which it writes FREEZE or THAW.
pub const SWITCH_FD: RawFd = 7;

/// The line that follows a [`Setup`] with `awaits_files`, once they are there.
pub const BEGIN: &[u8] = b"begin\n";
/// The guest's answer to its [`Setup`], just before it starts the main command, or waits for a lease that lets it.
/// Until then a start can fail and be tried elsewhere.
pub const READY: &[u8] = b"ready\n";
/// The user that everything in a sandbox without an image runs as, and its group.
pub const USER_ID: u32 = 1000;
pub const HOST_NAME: &str = "sandbox";
/// The exit code of a command that got SIGKILL.
pub const KILLED: i32 = 128 + 9;

/// Comes as a line of JSON on the first stream, which keeps secrets out of arguments and off the disk.
#[derive(Default, Serialize, Deserialize)]
pub struct Setup {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Whom commands run as. With none, `user` if there is one, and otherwise the guest's own.
    #[serde(default)]
    pub user: Option<String>,
    /// Where commands start. With none, in their user's home.
    #[serde(default)]
    pub workdir: Option<String>,
    /// Without an image, the guest makes a user and a home.
    pub has_image: bool,
    /// The guest serves its routes, but starts nothing before [`BEGIN`].
    pub awaits_files: bool,
    pub resolv_conf: Option<String>,
    #[serde(default)]
    pub trust: Option<Trust>,
    /// A keeper counts the lease, because the sandbox's kernel has a clock of its own.
    #[serde(default)]
    pub has_keeper: bool,
    /// The image's service. The main command, other commands and ports wait until it is ready.
    #[serde(default)]
    pub startup: Option<Startup>,
}

#[derive(Serialize, Deserialize)]
pub struct Startup {
    pub command: Vec<String>,
    /// Is run until it succeeds. It may be empty.
    pub ready: Vec<String>,
    pub user: Option<String>,
    pub timeout_seconds: u64,
}

/// What a guest is told that has been restored as a copy of another sandbox. Its processes keep what they have.
#[derive(Serialize, Deserialize)]
pub struct CopySetup {
    #[serde(default)]
    pub trust: Option<Trust>,
    /// For the commands that start from now on.
    pub env: BTreeMap<String, String>,
    pub resolv_conf: Option<String>,
}

/// `POST` with a [`Trust`], once a sandbox that runs has got headers. Only an agent sends it.
pub const TRUST_PATH: &str = "/trust";

/// Whom a sandbox's programs are to trust, in PEM.
#[derive(Serialize, Deserialize)]
pub struct Trust {
    /// The certificate of the sandbox's own authority.
    pub authority: String,
    /// Set once the sandbox has headers: the worker's authorities, for an image that has none.
    pub roots: Option<String>,
}

/// Why the guest ended its sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Outcome {
    Exited { exit_code: i32, message: Option<String> },
    Expired,
}

/// Owns a descriptor that this process was started with. Call it once for each number, before any file is opened.
#[expect(unsafe_code, reason = "the standard library has no safe way to own an inherited descriptor")]
pub fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    fs::symlink_metadata(format!("/proc/self/fd/{number}"))?;
    // SAFETY: the descriptor is open, as just checked, and nothing else in the process has taken it.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
}
