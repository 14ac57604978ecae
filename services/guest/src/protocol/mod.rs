//! What the guest serves on its socket: E2B's envd (Connect RPC with JSON, and `/files`), and a few paths of our own.

mod error;
pub mod filesystem;
mod process;
mod stream;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use error::{HttpError, RpcCode, RpcError};
pub use filesystem::FilesystemMethod;
pub use process::*;
pub(crate) use stream::event_message;
pub use stream::{Events, LAST_FLAG, Messages, PREFIX_BYTES, envelope, last_message};

/// `GET`: 204.
pub const HEALTH_PATH: &str = "/health";
/// `GET` downloads and `POST` uploads, with a [`FileQuery`].
pub const FILES_PATH: &str = "/files";
/// `GET` packs a tar and `PUT` unpacks one, with a [`FileQuery`].
pub const ARCHIVE_PATH: &str = "/archive";
/// `GET`: the sandbox's environment, as a JSON object.
pub const ENVS_PATH: &str = "/envs";
/// `GET`: a [`Disk`].
pub const DISK_PATH: &str = "/disk";
/// `GET` with a port's number after it and `Upgrade: tcp`: 101, and then the bytes of a connection to that port.
pub const PORTS_PATH: &str = "/ports/";
pub const PORT_UPGRADE: &str = "tcp";

pub const STREAM_TYPE: &str = "application/connect+json";
/// Ends a stream after this many milliseconds. On `Start` it kills the process too.
pub const TIMEOUT_HEADER: &str = "connect-timeout-ms";
/// Asks for a `keepalive` event after this many idle seconds.
pub const KEEPALIVE_HEADER: &str = "keepalive-ping-interval";
/// On an upload, each header that starts so is kept with the file.
pub const METADATA_PREFIX: &str = "x-metadata-";
/// The limit on one message of a stream that a guest sends.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The limit on a request to a guest, or on one message of it. The SDKs send all of a command's input in one.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;
/// As much input as one `SendInput` should carry.
pub const INPUT_BYTES: usize = 256 << 10;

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

pub fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("the protocol's types have string keys").into()
}
