//! Finds, starts and watches a real nats-server.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use sandfleet_bus::internal::{MAINTAINED_NATS_VERSION, is_maintained_version, is_supported_version};
use sandfleet_events::{RegionId, ServerStatus};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::process::Command;

use super::child::Child;
use super::folder::Folder;
use crate::client::{Call, Client};

const CONFIG: &str = include_str!("../../../../deploy/nats.conf");
const REGION_CONFIG: &str = include_str!("../../../../deploy/nats-region.conf");
const HUB_CONFIG: &str = include_str!("../../../../deploy/nats-hub.conf");
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const STUCK_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const STUCK_CHECKS: u32 = 4;
const MAX_DOUBLINGS: u32 = 4;
const ROOM_TO_RESTART_BYTES: u64 = 4 << 20;
const LOG_LINES_SHOWN: usize = 3;

/// The path and version of nats-server: from `SANDFLEET_NATS_SERVER`, or else the first that is maintained, or else the first that works.
pub async fn find_nats_server() -> anyhow::Result<(PathBuf, String)> {
    if let Some(path) = std::env::var_os("SANDFLEET_NATS_SERVER").filter(|path| !path.is_empty()) {
        return with_version(path.into()).await.map_err(|why| {
            anyhow!(
                "{why}: set SANDFLEET_NATS_SERVER to version {MAINTAINED_NATS_VERSION} or later, or unset it"
            )
        });
    }
    let mut why = "nats-server was not found".to_owned();
    let mut outdated = None;
    for path in usual_places() {
        match with_version(path).await {
            Ok((path, version)) if is_maintained_version(&version) => return Ok((path, version)),
            Ok(found) => outdated = outdated.or(Some(found)),
            Err(refusal) => why = refusal,
        }
    }
    if let Some(found) = outdated {
        return Ok(found);
    }
    bail!(
        "{why}: put version {MAINTAINED_NATS_VERSION} or later on your PATH, or name it in SANDFLEET_NATS_SERVER. \
         Get it from https://nats.io/download/, or by `make setup` in a checkout"
    )
}

/// `name` says which NATS has this version.
pub fn check_maintained(name: &str, version: &str) -> anyhow::Result<()> {
    ensure!(
        is_maintained_version(version),
        "{name} is NATS {version}, which lacks fixes to Raft and to security: upgrade it to {MAINTAINED_NATS_VERSION} or later"
    );
    Ok(())
}

/// A package's own, that of `make setup`, those on `PATH`, and Debian's, which most users' `PATH` lacks.
fn usual_places() -> Vec<PathBuf> {
    let own = std::env::current_exe().unwrap_or_default();
    let owner = |path: &Path| path.metadata().map(|file| file.uid()).ok();
    let nearby = [(2, "libexec/sandfleet/nats-server"), (3, ".tools/nats-server")]
        .into_iter()
        .filter_map(|(up, path)| Some(own.ancestors().nth(up)?.join(path)))
        // Above an install in /tmp, anyone could have put one.
        .filter(|path| owner(path) == Some(0) || owner(path) == owner(&own));
    let on_path = which::which_all("nats-server").into_iter().flatten();
    nearby.chain(on_path).chain(["/usr/sbin/nats-server".into()]).filter(|path| path.is_file()).collect()
}

async fn with_version(path: PathBuf) -> Result<(PathBuf, String), String> {
    let said = Command::new(&path).arg("--version").output().await;
    let said = said.map_err(|error| format!("cannot run {} ({error})", path.display()))?;
    let version =
        String::from_utf8_lossy(&said.stdout).split_whitespace().last().unwrap_or("unknown").to_owned();
    if is_supported_version(&version) {
        Ok((path, version))
    } else {
        Err(format!("{} is version {version}", path.display()))
    }
}

/// What a NATS is for, which decides its config.
#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    Alone,
    Region { name: &'a RegionId, hub: SocketAddr },
    Hub { leaves: SocketAddr },
}

impl Role<'_> {
    /// NATS reads a variable as a part of its config, hence the quotes.
    fn config_and_variables(self, password: &str) -> (&'static str, Vec<(&'static str, String)>) {
        match self {
            Self::Alone => (CONFIG, Vec::new()),
            Self::Region { name, hub } => {
                let url = format!("\"nats://region:{password}@{hub}\"");
                (REGION_CONFIG, vec![("SANDFLEET_REGION", format!("\"{name}\"")), ("SANDFLEET_HUB_URL", url)])
            }
            Self::Hub { leaves } => {
                let listen = ("SANDFLEET_HUB_LISTEN", format!("\"{leaves}\""));
                (HUB_CONFIG, vec![listen, ("SANDFLEET_HUB_PASSWORD", password.to_owned())])
            }
        }
    }
}

/// Returns once NATS listens, with the address that it got. `place` is within the data folder.
pub(super) async fn start(
    folder: &Folder,
    place: &Path,
    listen: SocketAddr,
    role: Role<'_>,
) -> anyhow::Result<(Child, SocketAddr)> {
    let (program, version) = find_nats_server().await?;
    if let Err(advice) = check_maintained(&program.to_string_lossy(), &version) {
        tracing::warn!("{advice}");
    }
    let home = folder.subfolder(place.join("nats"))?;
    let config = home.join("nats.conf");
    let log = home.join("nats.log");
    let (text, variables) = role.config_and_variables(&folder.secrets.nats_password);
    fs::write(&config, format!("{text}\nlogfile_size_limit: 10MB\nlogfile_max_num: 2\n"))?;
    match role {
        Role::Hub { .. } => fs::write(home.join("nats-hub-accounts.conf"), crate::init::HUB_ACCOUNTS),
        _ => fs::write(home.join("nats-accounts.conf"), crate::init::ACCOUNTS),
    }?;
    let command = |port: i32| {
        let mut command = Command::new(&program);
        command.arg("--config").arg(&config).arg("--store_dir").arg(&home).arg("--log").arg(&log);
        command.args(["--addr", &listen.ip().to_string(), "--port", &port.to_string()]);
        command.env("SANDFLEET_NATS_PASSWORD", &folder.secrets.nats_password);
        command.env("SANDFLEET_NATS_SYSTEM_PASSWORD", &folder.secrets.nats_system_password);
        command.env("SANDFLEET_NATS_ISSUER_KEY", folder.secrets.issuer().public_key());
        command.envs(variables.iter().cloned());
        command
    };
    let _ = fs::remove_dir_all(home.join("ports"));
    let ports = folder.subfolder(home.join("ports"))?;
    let mut first = command(if listen.port() == 0 { -1 } else { listen.port().into() });
    first.arg("--ports_file_dir").arg(&ports);
    let mut child = Child::spawn("nats-server", first)?;
    let port = tokio::select! {
        port = announced_port(&ports) => port,
        _ = child.exited() => {
            let said = fs::read_to_string(&log).unwrap_or_default();
            let mut last: Vec<_> = said.lines().rev().take(LOG_LINES_SHOWN).collect();
            last.reverse();
            bail!("nats-server did not start. If {listen} is taken, choose another --nats-listen. It said:\n{}", last.join("\n"));
        }
    };
    child.restart_with(command(port.into()));
    Ok((child, SocketAddr::new(listen.ip(), port)))
}

async fn announced_port(folder: &Path) -> u16 {
    #[derive(Deserialize)]
    struct Ports {
        nats: Vec<String>,
    }
    let read = || {
        let file = fs::read(fs::read_dir(folder).ok()?.next()?.ok()?.path()).ok()?;
        serde_json::from_slice::<Ports>(&file).ok()?.nats.first()?.rsplit(':').next()?.parse().ok()
    };
    loop {
        match read() {
            Some(port) => return port,
            None => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

/// Returns once NATS answers reads and has room on its disk, and yet no server can win an election.
/// After one failed write, such as on a full disk, NATS refuses all others until it restarts.
/// Waits longer after each of the `restarts` since a server last led, as the server may only be slow.
pub(super) async fn until_stuck(client: &Client, data: &Path, restarts: &mut u32) {
    let has_room =
        |disk: rustix::fs::StatVfs| disk.f_bavail.saturating_mul(disk.f_frsize) >= ROOM_TO_RESTART_BYTES;
    let mut in_a_row = 0;
    while in_a_row < STUCK_CHECKS << MAX_DOUBLINGS.min(*restarts) {
        tokio::time::sleep(STUCK_CHECK_INTERVAL).await;
        let status = client.call::<ServerStatus>(&Call::get("status").with("stale", [true])).await;
        let is_led = status.ok().map(|status| status.leader.is_some());
        if is_led == Some(true) {
            *restarts = 0;
        }
        let is_stuck = is_led == Some(false)
            && rustix::fs::statvfs(data).is_ok_and(has_room)
            && client.call::<IgnoredAny>(&Call::get("workers").with("page_size", [1])).await.is_ok();
        in_a_row = if is_stuck { in_a_row + 1 } else { 0 };
    }
    *restarts += 1;
}
