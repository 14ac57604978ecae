//! What an agent hands to a guest, and what it gets back. A guest outlives an upgrade of its agent,
//! so the files' formats must stay readable.
//!
//! Everything comes as an open descriptor, so a sandbox needs no path into the agent's folder.

use std::collections::BTreeMap;

use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};

/// A unix socket that listens already.
pub const SOCKET_FD: RawFd = 3;
/// A guest that is given no socket makes one in this folder, named [`SOCKET_NAME`].
pub const DOOR_FOLDER: &str = "/dev/.door";
pub const SOCKET_NAME: &str = "guest.sock";
/// An empty folder that a runtime may have needed. The guest removes it.
pub const PLACEHOLDER: &str = "/tmp/.sandfleet";
/// A [`Lease`](crate::lease::Lease), read-only.
pub const LEASE_FD: RawFd = 4;
/// The [tail](crate::tail) of the main command's output.
pub const OUTPUT_FD: RawFd = 5;
/// The [`Outcome`], as JSON. The guest also holds a lock on it, which shows that it lives.
pub const OUTCOME_FD: RawFd = 6;
/// The guest's own program.
pub const PROGRAM_FD: RawFd = 7;

/// `sandfleet guest keep FREEZE THAW` is the keeper of a guest. It gets the lease, output and outcome as a guest does.
pub const KEEPER_WORD: &str = "keep";
/// For a keeper: a pidfd of the guest.
pub const KEPT_FD: RawFd = 3;
/// For a keeper: the file to which it writes FREEZE or THAW.
pub const SWITCH_FD: RawFd = 7;

/// The guest's first line on standard output. It then waits for its [`Setup`].
pub const BOOTED: &[u8] = b"booted\n";
/// The line that follows a [`Setup`] with `awaits_files`, once they are there.
pub const BEGIN: &[u8] = b"begin\n";
/// The guest's answer on standard output, just before it starts the main command. Until then a start
/// can fail and be tried elsewhere.
pub const READY: &[u8] = b"ready\n";
pub use crate::routes::READ_LEASE_PATH;
/// The user that everything in a sandbox without an image runs as, and its group.
pub const USER_ID: u32 = 1000;
pub const HOST_NAME: &str = "sandbox";

/// Comes as a line of JSON on standard input, which keeps secrets out of arguments and off the disk.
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
    /// Without one, the guest makes a user and a home.
    pub has_image: bool,
    /// The guest serves its socket, but starts nothing before [`BEGIN`].
    pub awaits_files: bool,
    pub resolv_conf: Option<String>,
    /// A keeper counts its lease, because its kernel has a clock of its own.
    #[serde(default)]
    pub has_keeper: bool,
}

/// Why the guest ended its sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Outcome {
    Exited { exit_code: i32, message: Option<String> },
    Expired,
}
