//! The regions of `dev`, and their hub if they are named.

use std::collections::HashSet;
use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::FutureExt;
use futures::future::{select_all, try_join_all};
use sandfleet_agent::Cgroups;
use sandfleet_bus::Security;
use sandfleet_bus::internal::HUB;
use sandfleet_events::RegionId;
use tokio::time::timeout;

use super::child::Child;
use super::folder::Folder;
use super::kubernetes::LocalKubernetes;
use super::nats::{self, Role};
use super::options::{Options, reachable};
use super::readiness::{wait_for_leader, wait_for_regions, wait_for_workers};
use super::region::{LocalRegion, RegionLayout};
use crate::client::Client;
use crate::dev_file::DevFile;

const MAX_REAL_WORKERS: u32 = 64;
const MAX_REGIONS: usize = 16;
/// Each region listens this much higher than the one before.
const PORT_STEP: u16 = 10;
const JOIN_TIMEOUT: Duration = Duration::from_mins(2);

pub struct LocalFleet {
    /// Never empty.
    regions: Vec<LocalRegion>,
    hub: Option<(Child, SocketAddr)>,
    kubernetes: Option<LocalKubernetes>,
    folder: Folder,
}

impl Options {
    fn check(&self, security: &Security) -> anyhow::Result<()> {
        ensure!(
            security.allow_plaintext
                || [self.listen, self.nats_listen].iter().all(|address| address.ip().is_loopback()),
            "dev has no TLS, so credentials would cross the network in the clear: \
             pass --allow-plaintext, or set up a cluster with `sandfleet init`"
        );
        ensure!(
            self.is_simulated() || self.workers <= MAX_REAL_WORKERS,
            "--workers is {}: use at most {MAX_REAL_WORKERS}, or add --driver simulated",
            self.workers
        );
        let names: HashSet<_> = self.regions.iter().map(RegionId::as_str).collect();
        ensure!(
            names.len() == self.regions.len() && names.len() <= MAX_REGIONS,
            "--regions: name each once, and at most {MAX_REGIONS}"
        );
        ensure!(!names.contains(HUB), "--regions: {HUB} is the name of what joins them: choose another");
        sandfleet_server::read_settings(self.config.as_deref()).map(drop)
    }

    fn layouts(&self, lone: RegionId, hub: Option<SocketAddr>) -> anyhow::Result<Vec<RegionLayout>> {
        let Self { listen, nats_listen, .. } = *self;
        if self.regions.is_empty() {
            return Ok(vec![RegionLayout { region: lone, home: PathBuf::new(), listen, nats_listen, hub }]);
        }
        let layout = |(step, region): (u16, &RegionId)| {
            let moved = |first: SocketAddr| {
                let port = first.port().checked_add(if first.port() == 0 { 0 } else { step * PORT_STEP });
                let port = port.with_context(|| {
                    format!("{first} leaves no port for region {region}: choose a lower one")
                })?;
                anyhow::Ok(SocketAddr::new(first.ip(), port))
            };
            let home = Path::new("regions").join(region.as_str());
            Ok(RegionLayout {
                region: region.clone(),
                home,
                listen: moved(listen)?,
                nats_listen: moved(nats_listen)?,
                hub,
            })
        };
        (0..).zip(&self.regions).map(layout).collect()
    }
}

impl LocalFleet {
    /// Returns when each server leads, every worker is ready, and the regions see each other.
    /// `lone` names the region if there are not several.
    pub async fn start(options: Options, lone: RegionId, security: Security) -> anyhow::Result<Self> {
        options.check(&security)?;
        let folder = Folder::open(options.data.clone())?;
        if !options.is_simulated() && options.workers > 0 {
            // Preparing cgroups works only while this process is alone in its cgroup. Each agent reports a failure itself.
            let _ = Cgroups::prepare();
        }
        let mut fleet = Self { regions: Vec::new(), hub: None, kubernetes: None, folder };
        let leaves =
            if options.regions.is_empty() { None } else { Some(fleet.start_hub(options.nats_listen).await?) };
        for layout in options.layouts(lone, leaves)? {
            fleet.regions.push(LocalRegion::start(layout, &fleet.folder, &options, &security).await?);
        }
        let clients: Vec<_> = fleet.regions.iter().map(|region| region.client.clone()).collect();
        let leading = async { try_join_all(clients.iter().map(wait_for_leader)).await };
        fleet.unless_a_child_exits(leading).await?;

        let mut epochs = Vec::new();
        for region in &mut fleet.regions {
            epochs.push(region.start_agents(&fleet.folder, &options, &security).await?);
        }
        let joining = async {
            for (client, epochs) in clients.iter().zip(&epochs) {
                timeout(JOIN_TIMEOUT, wait_for_workers(client, epochs))
                    .await
                    .context("the workers did not join")??;
                timeout(JOIN_TIMEOUT, wait_for_regions(client, &options.regions))
                    .await
                    .context("the regions did not join: see the warnings above")??;
            }
            Ok(())
        };
        fleet.unless_a_child_exits(joining).await?;
        Ok(fleet)
    }

    /// Gives the address for the regions' links.
    async fn start_hub(&mut self, near: SocketAddr) -> anyhow::Result<SocketAddr> {
        let any_port = SocketAddr::new(reachable(near).ip(), 0);
        let leaves = TcpListener::bind(any_port).and_then(|free| free.local_addr());
        let leaves = leaves
            .with_context(|| format!("cannot listen on {}: choose another --nats-listen", near.ip()))?;
        let (mut hub, address) =
            nats::start(&self.folder, Path::new(HUB), any_port, Role::Hub { leaves }).await?;
        hub.name = "the hub's nats-server".to_owned();
        self.hub = Some((hub, address));
        Ok(leaves)
    }

    /// For the first region. Gives the path of its kubeconfig.
    pub async fn start_kubernetes(
        &mut self,
        listen: SocketAddr,
        security: &Security,
    ) -> anyhow::Result<PathBuf> {
        let started = LocalKubernetes::start(listen, &self.describe().url, &self.folder, security).await?;
        Ok(self.kubernetes.insert(started).kubeconfig.clone())
    }

    /// In the order in which they were started.
    fn children(&mut self) -> impl DoubleEndedIterator<Item = &mut Child> {
        self.hub
            .iter_mut()
            .map(|(hub, _)| hub)
            .chain(self.regions.iter_mut().flat_map(|region| &mut region.children))
            .chain(self.kubernetes.iter_mut().map(|kubernetes| &mut kubernetes.child))
    }

    pub async fn unless_a_child_exits<T>(
        &mut self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let exits =
            self.children().map(|child| Box::pin(async { child.exited().await.map(|_| child.name.clone()) }));
        tokio::select! {
            outcome = work => outcome,
            (name, ..) = select_all(exits) => bail!("{} has stopped, for the reason above", name?),
        }
    }

    /// The first region's.
    pub fn client(&self) -> &Client {
        &self.regions[0].client
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        self.regions.iter().map(|region| &region.client)
    }

    pub fn describe(&self) -> DevFile {
        let secrets = &self.folder.secrets;
        let mut file = self.regions[0].describe(secrets);
        if let Some(LocalKubernetes { child, kubeconfig, address }) = &self.kubernetes {
            file.kubeconfig = Some(kubeconfig.clone());
            file.kubernetes_router = Some(format!("http://{address}"));
            file.kubernetes_pid = child.pid();
        }
        if let Some((hub, address)) = &self.hub {
            let regions = self.regions.iter().map(|region| region.describe(secrets));
            file.regions = regions.map(|own| (own.region.clone(), own)).collect();
            file.hub_url = Some(secrets.nats_url(*address));
            file.hub_pid = hub.pid();
        }
        file
    }

    pub async fn get_e2b_tokens(&mut self) -> anyhow::Result<()> {
        for region in &mut self.regions {
            region.get_e2b_token(&self.folder).await.context("cannot make a key for E2B's SDKs")?;
        }
        Ok(())
    }

    /// Writes `dev.json`, and lets other commands find it.
    pub fn advertise(&self) -> anyhow::Result<PathBuf> {
        if let Err(error) = self.folder.point_here() {
            tracing::warn!("other commands will need SANDFLEET_URL and SANDFLEET_TOKEN: {error:#}");
        }
        self.folder.write_dev_file(&self.describe())
    }

    /// Starts again each child that exits.
    pub async fn supervise(&mut self) -> anyhow::Result<Infallible> {
        loop {
            let regions =
                self.regions.iter_mut().map(|region| region.restart_next_exit(&self.folder).boxed_local());
            let hub = self.hub.iter_mut().map(|(hub, _)| hub);
            let others = hub.chain(self.kubernetes.iter_mut().map(|kubernetes| &mut kubernetes.child));
            select_all(regions.chain(others.map(|child| child.restart_after_exit().boxed_local()))).await.0?;
            if let Err(error) = self.folder.write_dev_file(&self.describe()) {
                tracing::warn!("{error:#}");
            }
        }
    }

    pub async fn stop(mut self) {
        for child in self.children().rev() {
            child.stop().await;
        }
    }
}
