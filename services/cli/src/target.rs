//! Which fleet a command talks to: the one that its options name, or else the local `dev`.

use anyhow::{Context, ensure};
use sandfleet_bus::Security;
use sandfleet_bus::internal::NatsUrl;
use sandfleet_events::{RegionId, TokenId};
use secrecy::{ExposeSecret, SecretString};
use tokio::process::Command;

use crate::arguments::Global;
use crate::client::Client;
use crate::dev_file::DevFile;

/// Lets a child connect and log as its parent does.
pub fn pass_on(security: &Security, child: &mut Command) {
    child.envs(security.ca_file.as_ref().map(|path| ("SANDFLEET_CA_FILE", path)));
    child.env("SANDFLEET_ALLOW_PLAINTEXT", security.allow_plaintext.to_string());
    crate::logging::pass_on(child);
}

impl Global {
    pub fn security(&self) -> Security {
        let mut security = Security::default();
        security.ca_file = self.ca_file.clone();
        security.allow_plaintext = self.allow_plaintext;
        security
    }

    pub fn nats_url(&self, url: &SecretString) -> anyhow::Result<NatsUrl> {
        Ok(url.expose_secret().parse::<NatsUrl>()?.secured_by(self.security()))
    }

    pub fn client(&self) -> anyhow::Result<Client> {
        let (urls, token) = self.servers_and_token()?;
        Ok(Client::new(&urls, &token, &self.security())?
            .within(self.scope.as_ref(), self.tenant.as_ref())
            .stale(self.stale))
    }

    /// The URLs are joined by commas.
    pub fn servers_and_token(&self) -> anyhow::Result<(String, SecretString)> {
        // The token of `dev` goes only to the servers of `dev`.
        let dev = DevFile::find().filter(|dev| self.url.as_ref().is_none_or(|url| dev.has_server(url)));
        if let (None, Some(nats), Some(dev)) = (&self.url, &self.nats, &dev) {
            ensure!(
                dev.has_nats(nats.expose_secret()),
                "this command uses HTTP, and SANDFLEET_NATS names another fleet than the local `dev`: \
                 set SANDFLEET_URL and SANDFLEET_TOKEN too"
            );
        }
        let url = self.url.as_deref().or(dev.as_ref().map(|dev| dev.url.as_str()));
        let url = url
            .context("no fleet was found: start `sandfleet dev`, or set SANDFLEET_URL and SANDFLEET_TOKEN")?;
        let token =
            self.token.clone().or_else(|| dev.as_ref().map(|dev| SecretString::from(dev.token.as_str())));
        let token = token.context("there is no token for this server: set SANDFLEET_TOKEN")?;
        Ok((url.to_owned(), token))
    }

    pub fn bus(&self) -> anyhow::Result<(NatsUrl, RegionId)> {
        let (url, region) = self.bus_as_given()?;
        Ok((self.nats_url(&url)?, region))
    }

    /// As [`Self::bus`], but a URL with no credentials logs in with `--token`, if sandfleet made that.
    pub fn bus_with_token(&self) -> anyhow::Result<(NatsUrl, RegionId)> {
        let (url, region) = self.bus()?;
        let token = self
            .token
            .clone()
            .filter(|token| !url.has_credentials() && TokenId::in_secret(token.expose_secret()).is_some());
        Ok((token.map_or_else(|| url.clone(), |token| url.with_token(token)), region))
    }

    /// The URL has its credentials, for a child process.
    pub fn bus_as_given(&self) -> anyhow::Result<(SecretString, RegionId)> {
        if let Some(url) = &self.nats {
            return Ok((url.clone(), self.region().unwrap_or_default()));
        }
        let mut dev = DevFile::find().context(
            "no NATS was found: set SANDFLEET_NATS, as a cluster's worker.env does, or start `sandfleet dev`",
        )?;
        ensure!(
            self.url.as_ref().is_none_or(|url| dev.has_server(url)),
            "this command uses NATS, and SANDFLEET_URL names another fleet than the local `dev`: set SANDFLEET_NATS too"
        );
        let region = self.region().unwrap_or(dev.region);
        Ok((dev.regions.remove(&region).map_or(dev.nats_url, |own| own.nats_url).into(), region))
    }
}
