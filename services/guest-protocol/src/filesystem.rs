//! The `filesystem.Filesystem` service.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

const SERVICE: &str = "/filesystem.Filesystem/";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum FilesystemMethod {
    Stat,
    MakeDir,
    Move,
    ListDir,
    Remove,
    WatchDir,
    CreateWatcher,
    GetWatcherEvents,
    RemoveWatcher,
}

impl FilesystemMethod {
    pub fn path(self) -> String {
        format!("{SERVICE}{self:?}")
    }

    pub fn at(path: &str) -> Option<Self> {
        serde_json::from_value(path.strip_prefix(SERVICE)?.into()).ok()
    }

    /// Whether the request and the answer come in [envelopes](crate::envelope()).
    pub fn is_stream(self) -> bool {
        self == Self::WatchDir
    }
}

/// The request of `Stat`, `MakeDir` and `Remove`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AtPath {
    pub path: String,
}

#[derive(Serialize, Deserialize)]
pub struct Move {
    pub source: String,
    pub destination: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListDir {
    pub path: String,
    /// 0 and 1 both mean the folder's own entries.
    pub depth: u32,
}

/// The answer to `Stat`, `MakeDir` and `Move`.
#[derive(Serialize, Deserialize)]
pub struct OneEntry {
    pub entry: Entry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    /// For a link, its target's.
    #[serde(rename = "type")]
    pub kind: FileType,
    pub path: String,
    /// In bytes. It is text, as protobuf's JSON has it for 64 bits.
    pub size: String,
    pub mode: u32,
    /// As `ls -l` shows them.
    pub permissions: String,
    pub owner: String,
    pub group: String,
    pub modified_time: DateTime<Utc>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symlink_target: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileType {
    /// Devices, pipes and sockets too.
    #[serde(rename = "FILE_TYPE_FILE")]
    File,
    #[serde(rename = "FILE_TYPE_DIRECTORY")]
    Directory,
    /// A link that leads nowhere.
    #[serde(rename = "FILE_TYPE_SYMLINK")]
    Symlink,
}

/// The request of `WatchDir` and `CreateWatcher`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Watch {
    pub path: String,
    pub recursive: bool,
    pub include_entry: bool,
    pub allow_network_mounts: bool,
}

/// One message of the answer to `WatchDir`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum WatchEvent {
    Start {},
    Filesystem(Change),
    Keepalive {},
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// From the watched folder.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ChangeKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<Box<Entry>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

/// The answer to `CreateWatcher`, and the request of `GetWatcherEvents` and `RemoveWatcher`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatcherId {
    pub watcher_id: String,
}

/// The answer to `GetWatcherEvents`.
#[derive(Serialize, Deserialize)]
pub struct Changes {
    pub events: Vec<Change>,
}
