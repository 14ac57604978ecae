//! The default driver: the host's `/usr` read-only, a private writable root in memory, namespaces of its
//! own, seccomp, no capabilities, and cgroup limits.

mod cgroups;
mod command;
mod folder;
mod process;
mod seccomp;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sandfleet_events::{Claim, Epoch, SandboxSpec, Uid};
use sandfleet_guest::tail::Tail;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use super::{Driver, Lease, Sandbox, Survivors, Tag};
pub use cgroups::Cgroups;
use command::Launcher;
use folder::Folder;
use process::BubblewrapSandbox;

/// Says whether cgroup limits apply on a worker: `cgroup-v2`, `cgroup-v1` or `none`.
const LIMITS_LABEL: &str = "sandfleet/limits";
const STARTS_AT_ONCE: usize = 8;

pub(crate) struct Bubblewrap {
    root: PathBuf,
    launcher: Arc<Launcher>,
    cgroups: Result<Cgroups, String>,
    starts: Semaphore,
}

impl Bubblewrap {
    pub fn new(root: &Path, cgroup: Option<&Path>) -> anyhow::Result<Self> {
        crate::create_private(root).with_context(|| format!("cannot create {}", root.display()))?;
        Ok(Self {
            root: root.to_owned(),
            launcher: Arc::new(Launcher::new()?),
            cgroups: cgroup.map_or_else(Cgroups::prepare, Cgroups::prepare_named),
            starts: Semaphore::new(STARTS_AT_ONCE),
        })
    }

    pub fn why_unlimited(&self) -> Option<&str> {
        self.cgroups.as_ref().err().map(String::as_str)
    }

    /// Takes over the sandboxes that an earlier run left, and clears away those that have ended.
    pub async fn adopt(&self) -> anyhow::Result<Survivors<BubblewrapSandbox>> {
        let mut survivors = Survivors::default();
        for folder in
            Folder::all_in(&self.root).with_context(|| format!("cannot read {}", self.root.display()))?
        {
            let (Ok(record), Ok(lease)) = (folder.read_record(), folder.read_lease()) else {
                // The last run died before it made a process or a cgroup.
                folder.remove();
                continue;
            };
            let sandbox = BubblewrapSandbox::find(folder, &record, lease).await?;
            match sandbox.is_running() {
                // A self-test that was cut short belongs to no log.
                _ if record.tag.log == Uid(0) => drop(sandbox.remove().await),
                true => survivors.living.push((record.tag, lease, sandbox)),
                false => survivors.ended.push((record.tag, lease, sandbox.remove().await)),
            }
        }
        self.cgroups.iter().for_each(Cgroups::sweep);
        Ok(survivors)
    }

    /// Starts a real sandbox, so that a machine which cannot isolate never becomes a worker.
    pub async fn self_test(&self) -> anyhow::Result<()> {
        let (uid, spec) = (Uid(rand::random()), Claim::default().validate()?.spec);
        let tag = Tag {
            memory_max_mib: None,
            id: uid.into(),
            uid,
            epoch: Epoch::default(),
            log: Uid(0),
            size: spec.size(),
            on_deadline: spec.on_deadline,
        };
        let lease = Lease { version: 1, deadline: crate::now() + Duration::from_secs(10), is_paused: false };
        let sandbox = self.start(&tag, lease, Arc::new(spec)).await.context(
            "bubblewrap cannot make a sandbox here. It needs version 0.8 or later and user namespaces: see \
             sysctl user.max_user_namespaces, and on Ubuntu kernel.apparmor_restrict_unprivileged_userns",
        )?;
        sandbox.remove().await;
        Ok(())
    }
}

/// Starts and removes one sandbox under the empty folder `scratch`. Gives why limits cannot be set, if so.
pub async fn probe(scratch: &Path) -> anyhow::Result<Option<String>> {
    let driver = Bubblewrap::new(scratch, None)?;
    driver.self_test().await?;
    Ok(driver.cgroups.err())
}

impl Driver for Bubblewrap {
    type Sandbox = BubblewrapSandbox;

    const HAS_GUEST: bool = true;

    fn labels(&self) -> Vec<(&'static str, String)> {
        vec![(LIMITS_LABEL, self.cgroups.as_ref().map_or("none", Cgroups::version).to_owned())]
    }

    async fn start(
        &self,
        tag: &Tag,
        lease: Lease,
        spec: Arc<SandboxSpec>,
    ) -> anyhow::Result<BubblewrapSandbox> {
        let _turn = self.starts.acquire().await?;
        let cgroup = self.cgroups.as_ref().ok().map(|cgroups| cgroups.for_sandbox(tag.uid));
        BubblewrapSandbox::start(Folder::new(&self.root, tag.uid), &self.launcher, cgroup, tag, lease, &spec)
            .await
    }

    async fn connect(&self, sandbox: Uid) -> io::Result<UnixStream> {
        Folder::new(&self.root, sandbox).connect().await
    }

    fn output(&self, sandbox: Uid) -> io::Result<Tail> {
        Folder::new(&self.root, sandbox).read_output()
    }
}
