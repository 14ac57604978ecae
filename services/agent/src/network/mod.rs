//! The network `outbound`. Each sandbox that has it gets an uplink: a process outside the sandbox, which
//! reads every frame from the sandbox's only device, and passes those that the `rules` permit to `slirp`.
//!
//! Nothing is changed in the host's network, and nothing needs removing: an uplink outlives the agent,
//! and ends with its sandbox. This file is the agent's side, and `uplink` is the other.

mod fleet;
mod frames;
mod netlink;
mod relay;
mod rules;
mod slirp;
mod tap;
mod uplink;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use sandfleet_events::{AddressRange, Egress};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::driver::OWN_PROGRAM;
pub(crate) use fleet::follow_fleet;
pub use frames::{Verdict, judge};
use slirp::Programs;
pub use uplink::run_uplink;
use uplink::{Order, READY, Target};

/// Every sandbox sees the same link, in a range that is set aside for benchmarks and so hides no real network.
const LINK: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
const LINK_PREFIX: u8 = 24;
/// slirp4netns puts these three at 2, 3 and 100.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 2);
const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 3);
const SANDBOX: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 100);
/// The most that slirp4netns takes. Frames go no further than it, and large ones cost less.
const MTU: u32 = 65_520;
/// What a sandbox's `/etc/resolv.conf` must hold.
pub const RESOLV_CONF: &str = "nameserver 198.19.0.3\n";

const PLUG_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_COMPLAINT_BYTES: u64 = 4096;

/// What the operator decides.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    pub is_off: bool,
    pub allow: Vec<AddressRange>,
    pub deny: Vec<AddressRange>,
    /// With none, the host's own name server.
    pub dns: Option<Ipv4Addr>,
}

/// Proof that this machine can give sandboxes the network `outbound`.
pub struct Outbound {
    options: Options,
    programs: Programs,
    /// Where uplinks read the fleet's addresses.
    fleet_folder: PathBuf,
}

/// An uplink that passes nothing yet. Dropping it ends it.
pub struct Link(Child);

impl Outbound {
    /// Makes an uplink as a trial, which sends nothing. An error says why there can be none here.
    pub async fn probe(options: &Options, data: &Path) -> Result<Self, String> {
        let probing = async {
            if options.is_off {
                bail!("--no-outbound is set");
            }
            let fleet_folder = std::path::absolute(data.join(fleet::FOLDER))?;
            let outbound = Self { options: options.clone(), programs: Programs::find()?, fleet_folder };
            outbound.start(Target::Trial).await?.0.wait().await?;
            Ok(outbound)
        };
        probing.await.map_err(|error| format!("{error:#}"))
    }

    /// Gives a device to the network namespace of process `pid`, until that process ends. What is sent to it waits
    /// for `Link::open`. The uplink joins the cgroups whose `tasks` or `cgroup.procs` files are the `doors`.
    pub async fn plug(&self, pid: u32, doors: Vec<PathBuf>) -> anyhow::Result<Link> {
        fleet::create_folder(&self.fleet_folder)
            .with_context(|| format!("cannot create {}", self.fleet_folder.display()))?;
        self.start(Target::Sandbox { pid, doors, fleet_folder: self.fleet_folder.clone() })
            .await
            .context("cannot connect the sandbox's network")
    }

    async fn start(&self, target: Target) -> anyhow::Result<Link> {
        let mut command = Command::new(OWN_PROGRAM);
        command.arg0("sandfleet").arg("uplink").env_clear().current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut link = Link(command.spawn().context("cannot start an uplink")?);
        link.send(&Order { target, options: self.options.clone(), programs: self.programs.clone() }).await?;
        let ready = timeout(PLUG_TIMEOUT, link.until_ready()).await;
        if ready.is_err() {
            link.0.kill().await?;
        }
        ready.with_context(|| format!("its uplink did not start in {PLUG_TIMEOUT:?}"))??;
        Ok(link)
    }
}

impl Link {
    pub async fn open(mut self, egress: &Egress) -> anyhow::Result<()> {
        self.send(egress).await.context("the sandbox's uplink has ended")
    }

    async fn send(&mut self, message: &impl Serialize) -> anyhow::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.stdin.as_mut().context("the uplink has no input")?.write_all(line.as_bytes()).await?)
    }

    async fn until_ready(&mut self) -> anyhow::Result<()> {
        let (mut stdout, stderr) =
            self.0.stdout.take().zip(self.0.stderr.take()).context("the uplink has no pipes")?;
        if stdout.read_u8().await.is_ok_and(|answer| answer == READY) {
            return Ok(());
        }
        let mut complaint = Vec::new();
        stderr.take(MAX_COMPLAINT_BYTES).read_to_end(&mut complaint).await?;
        match String::from_utf8_lossy(&complaint).trim() {
            "" => bail!("its uplink ended with {}", self.0.wait().await?),
            complaint => bail!("{}", complaint.trim_start_matches("sandfleet: ")),
        }
    }
}
