//! `dev.json`, by which other commands and programs find a running `sandfleet dev`.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::PathBuf;

use sandfleet_agent::LOCK_FILE;
use sandfleet_events::RegionId;
use serde::{Deserialize, Serialize};

use crate::state_folder::state_folder;

pub const DEV_FILE: &str = "dev.json";

/// `dev` never reads this file back. The type has no `Debug`, since it holds secrets.
#[derive(Default, Serialize, Deserialize)]
pub struct DevFile {
    pub url: String,
    pub token: String,
    pub region: RegionId,
    pub nats_url: String,
    /// For `doctor`, which reads NATS's settings.
    pub nats_system_url: String,
    /// The variables that point the E2B SDKs here.
    #[serde(default)]
    pub e2b: BTreeMap<String, String>,
    /// With this file, kubectl uses the first region.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubeconfig: Option<PathBuf>,
    /// The same port with no TLS, for the Python client's commands and files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes_router: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes_pid: Option<u32>,
    pub server_pid: Option<u32>,
    pub nats_pid: Option<u32>,
    pub agent_pids: Vec<u32>,
    /// With `--regions`, all of them. The fields above are the first one's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub regions: BTreeMap<RegionId, Self>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hub_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hub_pid: Option<u32>,
}

impl DevFile {
    pub fn has_server(&self, url: &str) -> bool {
        self.regions.values().chain([self]).any(|region| region.url == url.trim_end_matches('/'))
    }

    /// With any credentials.
    pub fn has_nats(&self, url: &str) -> bool {
        fn address(url: &str) -> Option<&str> {
            url.trim_end_matches('/').rsplit(['@', '/']).next()
        }
        self.regions.values().chain([self]).any(|region| address(&region.nats_url) == address(url))
    }

    /// That of the running `dev` which started last, or else of one on the default folder.
    pub fn find() -> Option<Self> {
        let state = state_folder().ok()?;
        [state.join(DEV_FILE), state.join("dev").join(DEV_FILE)].iter().find_map(|path| {
            let path = path.canonicalize().ok()?;
            // A `dev` that was killed leaves its file, and its port may be someone else's by now.
            let lock = File::open(path.with_file_name(LOCK_FILE)).ok()?;
            matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)).then_some(())?;
            serde_json::from_slice(&fs::read(path).ok()?).ok()
        })
    }
}
