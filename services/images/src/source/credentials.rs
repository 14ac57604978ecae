//! What `docker login` has left for a registry.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_events::{RegistryLogin, text};
use serde::Deserialize;

pub(super) const DOCKER_HUB: &str = "docker.io";
/// Docker keeps its hub's login under this name.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: Option<String>,
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Secret")]
    password: Option<String>,
}

impl Login {
    fn decoded(self) -> Option<RegistryLogin> {
        let Some(auth) = self.auth.filter(|auth| !auth.is_empty()) else {
            return Some(RegistryLogin::new(self.username?, self.password?));
        };
        let joined = String::from_utf8(BASE64_STANDARD.decode(auth.trim()).ok()?).ok()?;
        joined.split_once(':').map(|(username, password)| RegistryLogin::new(username, password))
    }
}

fn host_of(key: &str) -> &str {
    let host = key.split_once("://").map_or(key, |(_, rest)| rest).split('/').next().unwrap_or(key);
    if host == "index.docker.io" { DOCKER_HUB } else { host }
}

/// The value of an `Authorization` header.
pub(super) fn basic(login: &RegistryLogin) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", login.username, login.password)))
}

pub(super) fn login_for(host: &str) -> anyhow::Result<Option<RegistryLogin>> {
    let folder = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let Some(folder) = folder.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
        return Ok(None);
    };
    let path = folder.join("config.json");
    let json = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        json => json.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let json = text::decode(&json).with_context(|| format!("cannot read {}", path.display()))?;
    // The parser's own message could quote a password.
    let config: Config = serde_json::from_str(&json)
        .map_err(|error| anyhow!("{} is malformed at line {}: mend it", path.display(), error.line()))?;
    let helper =
        config.cred_helpers.into_iter().find(|(key, _)| host_of(key) == host).map(|(_, helper)| helper);
    let kept = helper.or(config.creds_store).and_then(|helper| ask_helper(&helper, host)?.decoded());
    Ok(kept.or_else(|| config.auths.into_iter().find(|(key, _)| host_of(key) == host)?.1.decoded()))
}

/// A helper that has nothing fails, and a public image needs nothing.
fn ask_helper(helper: &str, host: &str) -> Option<Login> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let _ = child.stdin.take()?.write_all(if host == DOCKER_HUB { DOCKER_HUB_KEY } else { host }.as_bytes());
    serde_json::from_slice(&child.wait_with_output().ok()?.stdout).ok()
}
