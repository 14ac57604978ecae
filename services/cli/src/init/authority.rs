//! A cluster's secrets, and its certificate authority. They are made once, and kept in `authority.json`
//! with the hosts and the files that were made from them.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
    date_time_ymd,
};
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_agent::create_private;
use sandfleet_server::Issuer;
use serde::{Deserialize, Serialize};

use super::files::{Cluster, RESTART_AFTER_FULL_DISK, Texts};
use super::hosts::Host;
use super::layout::Layout;
use super::secrets::{Purpose, Secrets};
use crate::private_file::{new_secret, write_private};

const FILE_NAME: &str = "authority.json";
const DAY: Duration = Duration::from_hours(24);
const AUTHORITY_DAYS: u32 = 3650;
/// Some clients refuse a longer one.
const HOST_DAYS: u32 = 730;

#[derive(Serialize, Deserialize)]
pub(super) struct Authority {
    #[serde(flatten)]
    pub secrets: Secrets,
    #[serde(flatten)]
    pub layout: Layout,
    /// What `init` last made of each file, without the operator's edits. Empty in a folder of the first release.
    #[serde(default)]
    generated: Texts,
}

/// A certificate starts a day early, for clocks that are behind.
fn valid_for(days: u32, name: &str, mut params: CertificateParams) -> CertificateParams {
    let now = date_time_ymd(1970, 1, 1) + Duration::from_secs(SystemClock.now().as_millis() / 1000);
    params.not_before = now - DAY;
    params.not_after = now + DAY * days;
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn own_params() -> CertificateParams {
    let mut params = valid_for(AUTHORITY_DAYS, "sandfleet authority", CertificateParams::default());
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    /// None for a new folder.
    pub fn read(folder: &Path) -> anyhow::Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        if !path.exists() {
            let is_empty = folder.read_dir().map_or(true, |mut entries| entries.next().is_none());
            ensure!(
                is_empty,
                "{} has other files, and no {FILE_NAME}: name a new folder, or put that file back",
                folder.display()
            );
            return Ok(None);
        }
        let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let found = serde_json::from_slice(&bytes)
            .ok()
            .filter(|found: &Self| KeyPair::from_pem(&found.secrets.key).is_ok());
        found.map(Some).with_context(|| format!("{} is damaged: restore it from a copy", path.display()))
    }

    /// The secrets of `before` stay.
    pub fn new(folder: &Path, before: Option<Self>, layout: Layout) -> anyhow::Result<Self> {
        let first_token = || layout.hub.as_ref().map_or_else(new_secret, |hub| hub.admin_token.clone());
        let secrets = before.map_or_else(|| new_secrets(first_token()), |before| Ok(before.secrets))?;
        let generated = Cluster { layout: &layout, secrets: &secrets }.texts(folder)?;
        Ok(Self { secrets, layout, generated })
    }

    pub fn cluster(&self) -> Cluster<'_> {
        Cluster { layout: &self.layout, secrets: &self.secrets }
    }

    pub fn generated(&self, folder: &Path) -> anyhow::Result<Texts> {
        if !self.generated.is_empty() {
            return Ok(self.generated.clone());
        }
        // The first release kept no record, and wrote the same files without this part.
        let texts = self.cluster().texts(folder)?.into_iter();
        Ok(texts.map(|(name, text)| (name, text.replace(RESTART_AFTER_FULL_DISK, ""))).collect())
    }

    pub fn save(&self, folder: &Path) -> anyhow::Result<()> {
        create_private(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        write_private(&folder.join(FILE_NAME), &serde_json::to_string_pretty(self)?)
    }

    /// The certificate and its key, in PEM.
    pub fn certify(&self, host: &Host, purpose: Purpose) -> anyhow::Result<(String, String)> {
        let mut names = vec![host.name.clone()];
        // A server is also reached through forwarded ports, and by checks on its own machine.
        names
            .extend((purpose == Purpose::Server && host.name != "localhost").then(|| "localhost".to_owned()));
        let mut params = valid_for(HOST_DAYS, purpose.name(), CertificateParams::new(names)?);
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params
            .extended_key_usages
            .extend((purpose == Purpose::Nats).then_some(ExtendedKeyUsagePurpose::ClientAuth));
        let key = KeyPair::generate()?;
        let signer = rcgen::Issuer::new(own_params(), KeyPair::from_pem(&self.secrets.key)?);
        Ok((params.signed_by(&key, &signer)?.pem(), key.serialize_pem()))
    }
}

fn new_secrets(admin_token: String) -> anyhow::Result<Secrets> {
    let key = KeyPair::generate()?;
    let issuer = Issuer::from_random(rand::random());
    Ok(Secrets {
        admin_token,
        nats_password: new_secret(),
        nats_system_password: new_secret(),
        route_password: new_secret(),
        link_password: new_secret(),
        issuer_seed: issuer.seed(),
        issuer_key: issuer.public_key(),
        certificate: own_params().self_signed(&key)?.pem(),
        key: key.serialize_pem(),
    })
}
