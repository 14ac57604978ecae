//! Which fleet a command talks to: the one that its options name, or else the local `dev`.

use std::path::PathBuf;

use anyhow::Context;
use sandfleet_bus::internal::NatsUrl;
use sandfleet_events::RegionId;
use secrecy::{ExposeSecret, SecretString};

use crate::arguments::Global;
use crate::client::Client;
use crate::dev::DevFile;

/// Where default data folders live.
pub fn state_folder() -> anyhow::Result<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(base.context("there is no home folder: set HOME, or pass --data")?.join("sandfleet"))
}

impl Global {
    pub fn client(&self) -> anyhow::Result<Client> {
        // Its token goes to no other server than its own.
        let is_meant =
            |dev: &DevFile| self.url.as_ref().is_none_or(|url| url.trim_end_matches('/') == dev.url);
        let dev = DevFile::find().filter(is_meant);
        let url = self.url.as_deref().or(dev.as_ref().map(|dev| dev.url.as_str()));
        let url = url
            .context("no fleet was found: start `sandfleet dev`, or set SANDFLEET_URL and SANDFLEET_TOKEN")?;
        let token =
            self.token.clone().or_else(|| dev.as_ref().map(|dev| SecretString::from(dev.token.as_str())));
        let token = token.context("there is no token for this server: set SANDFLEET_TOKEN")?;
        Ok(Client::new(url, &token)?.within(self.region.as_ref(), self.tenant.as_ref()).stale(self.stale))
    }

    pub fn bus(&self) -> anyhow::Result<(NatsUrl, RegionId)> {
        let (url, region) = self.bus_as_given()?;
        Ok((url.expose_secret().parse()?, region))
    }

    /// With its credentials, for a child process.
    pub fn bus_as_given(&self) -> anyhow::Result<(SecretString, RegionId)> {
        if let Some(url) = &self.nats {
            return Ok((url.clone(), self.region.clone().unwrap_or_default()));
        }
        let dev =
            DevFile::find().context("no NATS was found: set SANDFLEET_NATS, or start `sandfleet dev`")?;
        Ok((dev.nats_url.into(), self.region.clone().unwrap_or(dev.region)))
    }
}
