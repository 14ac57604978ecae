//! The routes, headers and limits of a guest: E2B's envd (Connect RPC with JSON, and `/files`), and a few of our own.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::filesystem::FilesystemMethod;
use crate::process::Method;

/// `GET`: 204.
pub const HEALTH_PATH: &str = "/health";
/// `GET` downloads and `POST` uploads, with a [`FileQuery`].
pub const FILES_PATH: &str = "/files";
/// `GET` packs a tar and `PUT` unpacks one, with a [`FileQuery`].
pub const ARCHIVE_PATH: &str = "/archive";
/// `GET`: the sandbox's environment, as a JSON object.
pub const ENVS_PATH: &str = "/envs";
/// `POST`: the guest reads its [lease](crate::lease) and acts on it at once. Only an agent sends it.
pub const READ_LEASE_PATH: &str = "/lease";
/// `POST` with a [`CopySetup`](crate::handover::CopySetup): the guest forgets its source's clients. Only an agent sends it.
pub const COPY_PATH: &str = "/copy";
/// `GET`: a [`Disk`].
pub const DISK_PATH: &str = "/disk";
/// `GET` with a port's number after it and `Upgrade: tcp`: 101, and then the bytes of a connection to that port.
pub const PORTS_PATH: &str = "/ports/";
pub const PORT_UPGRADE: &str = "tcp";
/// As a command's program, the `sandfleet` binary that the guest runs from, in any sandbox.
pub const OWN_PROGRAM: &str = "/dev/.sandfleet/sandfleet";

/// A command's `PATH`, unless its image or its claim has another.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub const STREAM_TYPE: &str = "application/connect+json";
/// Ends a stream after this many milliseconds. On `Start` it kills the process too.
pub const TIMEOUT_HEADER: &str = "connect-timeout-ms";
/// Asks for a `keepalive` event after this many idle seconds.
pub const KEEPALIVE_HEADER: &str = "keepalive-ping-interval";
/// On every answer of a guest that knows ids, offsets and readers. The guests of release 0.1.0 do not.
pub const REVISION_HEADER: &str = "sandfleet-guest-revision";
pub const REVISION: u32 = 2;
/// On the answer to `Start` or `Connect`: the offset of the stream's first byte of output.
pub const OFFSET_HEADER: &str = "sandfleet-offset";
/// On a call that is no stream: the same id again gets the first answer, and does nothing. `callId` in the JSON beats it.
/// On `WatchDir`: the same id again goes on with the first stream, from the request's [`OFFSET_HEADER`].
pub const CALL_ID_HEADER: &str = "sandfleet-call-id";
/// For how long a guest waits for a [`Reader`](crate::Reader) whose stream has broken, and so for how long readers try.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_mins(5);
/// A [`Reader`](crate::Reader) that has had the end of a longer output than this should detach, so that the guest can drop it.
pub const SMALL_OUTPUT_BYTES: u64 = 16 << 10;
/// A [`Reader`](crate::Reader) that acknowledges must do so at least once for this much output.
pub const ACKNOWLEDGE_BYTES: u64 = 512 << 10;
/// On the stream of a captured command: its [`Capture::most_bytes`](crate::Capture::most_bytes), which a repeat cannot change.
pub const CAPTURE_HEADER: &str = "sandfleet-captured-bytes";
/// The most that a [`Capture`](crate::Capture) keeps of each output.
pub const CAPTURED_BYTES: usize = 1 << 20;
/// For the id of a command, a reader or a call.
pub const MAX_ID_BYTES: usize = 128;
/// On an upload, each header that starts so is kept with the file.
pub const METADATA_PREFIX: &str = "x-metadata-";
/// The limit on one message of a stream that a guest sends.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The limit on a request to a guest, or on one message of it. The SDKs send all of a command's input in one.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;
/// As much input as one `SendInput` should carry.
pub const INPUT_BYTES: usize = 256 << 10;

/// A method of either service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rpc {
    Process(Method),
    Filesystem(FilesystemMethod),
}

impl Rpc {
    pub fn at(path: &str) -> Option<Self> {
        Method::at(path).map(Self::Process).or_else(|| FilesystemMethod::at(path).map(Self::Filesystem))
    }

    pub fn is_stream(self) -> bool {
        match self {
            Self::Process(method) => method.is_stream(),
            Self::Filesystem(method) => method.is_stream(),
        }
    }

    /// Whether the call is safe to send again only with a [call id](CALL_ID_HEADER).
    pub fn needs_call_id(self) -> bool {
        !self.is_stream()
            && !matches!(
                self,
                Self::Process(Method::List | Method::Update)
                    | Self::Filesystem(FilesystemMethod::Stat | FilesystemMethod::ListDir)
            )
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FileQuery {
    /// A relative one starts from the user's home.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// An archive's entries keep their owners, and do not become the user's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_owners: bool,
}

impl FileQuery {
    /// `route` with this as its query.
    pub fn at(&self, route: &str) -> String {
        format!("{route}?{}", serde_urlencoded::to_string(self).expect("the fields are flat"))
    }
}

/// The bytes of the file system at `/`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub used: u64,
    pub total: u64,
}

/// The JSON `{}`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Empty {}
