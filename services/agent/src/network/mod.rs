//! The network `outbound`. Each sandbox that has it gets an uplink: a process outside the sandbox, which
//! reads every frame from the sandbox's only device, and passes those that the `rules` permit to `slirp`.
//! Where a host name decides, or a request gets headers, frames take a `detour` to the `proxy`.
//!
//! Nothing is changed in the host's network, and nothing needs removing: an uplink outlives the agent,
//! and ends with its sandbox. This file is the agent's side, and `uplink` is the other.

pub(crate) mod addresses;
mod authority;
mod control;
mod descriptors;
mod detour;
mod egress;
mod fleet;
mod flows;
mod frames;
mod netlink;
mod proxy;
mod refusals;
mod relay;
mod rules;
mod slirp;
mod slots;
mod tap;
mod traffic;
mod uplink;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::child::{self, OWN_PROGRAM, until_ready};
pub(crate) use addresses::RESOLV_CONF;
pub(crate) use egress::{EgressFiles, has_headers};
pub(crate) use fleet::follow_fleet;
pub use frames::{Verdict, judge};
pub use proxy::parsers;
pub(crate) use refusals::read_refusals;
pub use rules::Options;
use slirp::Programs;
pub(crate) use tap::enter_namespace_with_device;
pub(crate) use traffic::{FrameHold, OpenConnections, read_traffic};
pub use uplink::run_uplink;
use uplink::{Config, LINK_FD, Target};

const PLUG_TIMEOUT: Duration = Duration::from_secs(20);

/// Proof that this machine can give sandboxes the network `outbound`.
pub struct Outbound {
    options: Options,
    programs: Programs,
    /// Where uplinks read the fleet's addresses.
    fleet_folder: PathBuf,
}

/// An uplink that passes nothing yet. It ends if this is dropped before it is opened.
pub struct Uplink(Child);

impl Outbound {
    /// Makes an uplink as a trial, which sends nothing. An error says why there can be none here.
    pub async fn probe(options: &Options, data: &Path) -> Result<Self, String> {
        let probing = async {
            if options.is_off {
                bail!("--no-outbound is set");
            }
            let fleet_folder = std::path::absolute(data.join(fleet::FOLDER))?;
            let outbound = Self { options: options.clone(), programs: Programs::find()?, fleet_folder };
            // An uplink may lack the right to make the node.
            crate::devices::tun()?;
            outbound.start(Target::Trial, None).await.map_err(crate::apparmor::explain)?.0.wait().await?;
            Ok(outbound)
        };
        probing.await.map_err(|error| format!("{error:#}"))
    }

    /// Gives a device to the network namespace of process `pid`, until that process ends. What is sent to it waits
    /// for `Uplink::open`. The uplink joins the cgroups whose `tasks` or `cgroup.procs` files are named, and
    /// keeps its files in `sandbox_folder`. A virtual machine needs no device, since its frames come on the socket `link`.
    pub async fn plug(
        &self,
        pid: u32,
        link: Option<OwnedFd>,
        cgroup_join_files: Vec<PathBuf>,
        sandbox_folder: &Path,
    ) -> anyhow::Result<Uplink> {
        fleet::create_folder(&self.fleet_folder)
            .with_context(|| format!("cannot create {}", self.fleet_folder.display()))?;
        let target = Target::Sandbox {
            pid,
            has_link: link.is_some(),
            cgroup_join_files,
            fleet_folder: self.fleet_folder.clone(),
            sandbox_folder: std::path::absolute(sandbox_folder)?,
        };
        self.start(target, link).await.context("cannot connect the sandbox's network")
    }

    async fn start(&self, target: Target, link: Option<OwnedFd>) -> anyhow::Result<Uplink> {
        let mut command = Command::new(OWN_PROGRAM);
        command.arg0("sandfleet").arg("uplink").env_clear().current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(link) = link {
            child::detach(command.as_std_mut(), Vec::new(), [(LINK_FD, link)])?;
        }
        let mut uplink = Uplink(command.spawn().context("cannot start an uplink")?);
        uplink
            .send(&Config { target, options: self.options.clone(), programs: self.programs.clone() })
            .await?;
        let ready = timeout(PLUG_TIMEOUT, until_ready(&mut uplink.0, "its uplink")).await;
        if ready.is_err() {
            uplink.0.kill().await?;
        }
        ready.with_context(|| format!("its uplink did not start in {PLUG_TIMEOUT:?}"))??;
        Ok(uplink)
    }
}

impl Uplink {
    /// The uplink refuses every packet unless rules were put in force, as suits a sandbox that has a device but not the
    /// network `outbound`. It freezes with its sandbox, so nothing leaves one that is frozen by now before its thaw.
    pub async fn open(mut self) -> anyhow::Result<()> {
        self.send(&()).await.context("the sandbox's uplink has ended")
    }

    async fn send(&mut self, message: &impl Serialize) -> anyhow::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.stdin.as_mut().context("the uplink has no input")?.write_all(line.as_bytes()).await?)
    }
}
