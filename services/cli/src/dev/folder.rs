//! The data folder of `dev`: its lock, its secrets, and `dev.json`, by which other programs find the fleet.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use sandfleet_agent::{cannot_use, create_private, take_folder};
use sandfleet_server::{Issuer, REGION_KEY_VARIABLE};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::dev_file::{DEV_FILE, DevFile};
use crate::private_file::{new_secret, write_private};
use crate::state_folder::state_folder;

const SECRETS_FILE: &str = "secrets.json";
const REGION_KEY_FILE: &str = "region-key";

#[derive(Serialize, Deserialize)]
pub(super) struct Secrets {
    pub token: String,
    pub nats_password: String,
    pub nats_system_password: String,
}

pub(super) struct Folder {
    pub path: PathBuf,
    pub secrets: Secrets,
    _lock: File,
}

impl Secrets {
    pub fn nats_url(&self, address: SocketAddr) -> String {
        format!("nats://sandfleet:{}@{address}", self.nats_password)
    }

    pub fn nats_system_url(&self, address: SocketAddr) -> String {
        format!("nats://system:{}@{address}", self.nats_system_password)
    }

    /// The issuer gives no right that the system account's password does not.
    pub fn issuer(&self) -> Issuer {
        Issuer::from_random(
            Sha256::new_with_prefix("issuer").chain_update(&self.nats_system_password).finalize().into(),
        )
    }
}

impl Folder {
    pub fn open(path: Option<PathBuf>) -> anyhow::Result<Self> {
        let path = std::path::absolute(path.map_or_else(|| anyhow::Ok(state_folder()?.join("dev")), Ok)?)?;
        let lock = take_folder(&path, "`sandfleet dev`", "stop it, or give this one its own --data")?;
        let _ = fs::remove_file(path.join(DEV_FILE));
        let secrets_path = path.join(SECRETS_FILE);
        let secrets = match fs::read(&secrets_path) {
            Ok(bytes) => serde_json::from_slice(&bytes).ok().with_context(|| {
                format!(
                    "{} is damaged: restore it, or delete the whole folder to start afresh",
                    secrets_path.display()
                )
            })?,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let secrets = Secrets {
                    token: new_secret(),
                    nats_password: new_secret(),
                    nats_system_password: new_secret(),
                };
                write_private(&secrets_path, &serde_json::to_string_pretty(&secrets)?)?;
                secrets
            }
            Err(error) => return Err(error).with_context(|| cannot_use(&path)),
        };
        Ok(Self { path, secrets, _lock: lock })
    }

    /// A folder within, closed to other users even if the data folder is not.
    pub fn subfolder(&self, name: impl AsRef<Path>) -> anyhow::Result<PathBuf> {
        let path = self.path.join(name);
        create_private(&path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(path)
    }

    /// Each region has its own, since NATS could work out the issuer, and the regions share that. `home` is the region's.
    pub fn region_key(&self, home: &Path) -> anyhow::Result<String> {
        let path = self.path.join(home).join(REGION_KEY_FILE);
        let given = std::env::var(REGION_KEY_VARIABLE).ok().filter(|key| !key.trim().is_empty());
        let kept = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let key = given.unwrap_or_else(new_secret);
                return write_private(&path, &key).map(|()| key);
            }
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        anyhow::ensure!(
            given.is_none_or(|given| given.trim() == kept.trim()),
            "{REGION_KEY_VARIABLE} is not the key in {}, which this fleet has: unset it, \
             and put a backup's key in SANDFLEET_OLD_REGION_KEYS",
            path.display()
        );
        Ok(kept)
    }

    pub fn write_dev_file(&self, file: &DevFile) -> anyhow::Result<PathBuf> {
        let path = self.path.join(DEV_FILE);
        write_private(&path, &serde_json::to_string_pretty(file)?)?;
        Ok(path)
    }

    /// Makes this the fleet that commands find by themselves.
    pub fn point_here(&self) -> anyhow::Result<()> {
        let state = state_folder()?;
        if state == self.path {
            return Ok(());
        }
        create_private(&state)?;
        let link = |draft: &Path| std::os::unix::fs::symlink(self.path.join(DEV_FILE), draft);
        Ok(tempfile::Builder::new().make_in(&state, link)?.persist(state.join(DEV_FILE))?)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let path = self.path.join(DEV_FILE);
        if let Ok(pointer) = state_folder().map(|state| state.join(DEV_FILE))
            && fs::read_link(&pointer).is_ok_and(|target| target == path)
        {
            let _ = fs::remove_file(pointer);
        }
        let _ = fs::remove_file(path);
    }
}
