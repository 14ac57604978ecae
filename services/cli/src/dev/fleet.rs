//! NATS, a server and agents, each in a process of its own.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::FutureExt;
use futures::future::select_all;
use sandfleet_agent::{Cgroups, DriverKind};
use sandfleet_bus::Security;
use sandfleet_events::{ApiError, Epoch, ErrorCode, RegionId, ServerStatus, Worker};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::child::Child;
use super::folder::{DevFile, Folder};
use super::{Options, nats};
use crate::client::{Call, Client};
use crate::daemons::{ADMIN_TOKEN_VARIABLE, AgentIsUp, ISSUER_VARIABLE, ServerIsUp};
use crate::output;
use crate::target::pass_on;

/// Marks the workers that `dev` started, so that a later run can tell which of them it no longer has.
const DEV_LABEL: &str = "sandfleet/dev";
const MAX_REAL_WORKERS: u32 = 64;
const POLL_PAUSE: Duration = Duration::from_millis(20);
const JOIN_TIMEOUT: Duration = Duration::from_mins(2);

pub struct LocalFleet {
    /// NATS, the server, then the agents.
    children: Vec<Child>,
    folder: Folder,
    region: RegionId,
    nats: SocketAddr,
    http: SocketAddr,
    client: Client,
    security: Security,
}

/// An address to connect to, for one that may stand for all interfaces.
fn reachable(listen: SocketAddr) -> SocketAddr {
    match listen.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, listen.port()).into(),
        _ => listen,
    }
}

fn nats_url(folder: &Folder, address: SocketAddr) -> String {
    format!("nats://sandfleet:{}@{address}", folder.secrets.nats_password)
}

fn nats_system_url(folder: &Folder, address: SocketAddr) -> String {
    format!("nats://system:{}@{address}", folder.secrets.nats_system_password)
}

/// This program again. Secrets go in the environment, where other users cannot read them.
fn daemon(name: &str, nats_url: String, region: &RegionId, security: &Security) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args([name, "--json", "--region", region.as_str()])
        .env("SANDFLEET_NATS", nats_url)
        .env_remove("SANDFLEET_TOKEN")
        .env_remove("SANDFLEET_JOIN_TOKEN");
    pass_on(security, &mut command);
    Ok(command)
}

impl LocalFleet {
    /// Returns when the server leads and every worker is ready.
    pub async fn start(options: Options, region: RegionId, security: Security) -> anyhow::Result<Self> {
        ensure!(
            security.allow_plaintext
                || [options.listen, options.nats_listen].iter().all(|address| address.ip().is_loopback()),
            "dev has no TLS, so credentials would cross the network in the clear: \
             pass --allow-plaintext, or set up a cluster with `sandfleet init`"
        );
        let is_real = options.driver != DriverKind::Simulated;
        ensure!(
            !is_real || options.workers <= MAX_REAL_WORKERS,
            "--workers is {}: use at most {MAX_REAL_WORKERS}, or add --driver simulated",
            options.workers
        );
        sandfleet_server::read_settings(options.config.as_deref())?;
        let folder = Folder::open(options.data)?;
        if is_real && options.workers > 0 {
            // It works only while this process is alone in its cgroup. Each agent reports a failure itself.
            let _ = Cgroups::prepare();
        }
        let (nats_child, nats) = nats::start(&folder, options.nats_listen).await?;
        let nats = reachable(nats);

        let server_command = |listen: SocketAddr| {
            let mut command = daemon("server", nats_url(&folder, nats), &region, &security)?;
            command
                .env("SANDFLEET_NATS_SYSTEM", nats_system_url(&folder, nats))
                .env(ISSUER_VARIABLE, folder.secrets.issuer().seed());
            command.args(["--listen", &listen.to_string()]).env(ADMIN_TOKEN_VARIABLE, &folder.secrets.token);
            command.args(options.config.iter().flat_map(|config| ["--config".as_ref(), config.as_os_str()]));
            anyhow::Ok(command)
        };
        let mut server = Child::spawn("the server", server_command(options.listen)?)?;
        let ServerIsUp { listen } = server.announcement().await?;
        server.restart_with(server_command(listen)?);

        let http = reachable(listen);
        let client =
            Client::new(&format!("http://{http}"), &folder.secrets.token.as_str().into(), &security)?;
        let mut fleet =
            Self { children: vec![nats_child, server], folder, region, nats, http, client, security };
        let client = fleet.client.clone();
        fleet.unless_a_child_exits(wait_for_leader(&client)).await?;
        let epochs = fleet.start_agents(options.workers, options.driver).await?;
        let joining = async {
            timeout(JOIN_TIMEOUT, wait_for_workers(&client, &epochs))
                .await
                .context("the workers did not join")?
        };
        fleet.unless_a_child_exits(joining).await?;
        Ok(fleet)
    }

    /// Gives the epoch that each worker is to show.
    async fn start_agents(
        &mut self,
        workers: u32,
        driver: DriverKind,
    ) -> anyhow::Result<HashMap<String, Epoch>> {
        let ids: Vec<_> = match driver {
            DriverKind::Simulated => (workers > 0).then(|| "sim".to_owned()).into_iter().collect(),
            DriverKind::Bubblewrap => (1..=workers).map(|number| format!("w{number}")).collect(),
        };
        let mut epochs = HashMap::new();
        for id in ids {
            let mut command =
                daemon("agent", nats_url(&self.folder, self.nats), &self.region, &self.security)?;
            command.args([
                "--id",
                &id,
                "--driver",
                &driver.to_string(),
                "--label",
                &format!("{DEV_LABEL}=true"),
            ]);
            command.arg("--data").arg(self.folder.subfolder("agents")?.join(&id));
            let mut names = vec![id.clone()];
            if driver == DriverKind::Simulated {
                command.args(["--count", &workers.to_string()]);
                names = (1..=workers).map(|number| format!("{id}-{number}")).collect();
            }
            let mut agent = Child::spawn(format!("the agent {id}"), command)?;
            let AgentIsUp { epoch, .. } = agent.announcement().await?;
            epochs.extend(names.into_iter().map(|name| (name, epoch)));
            self.children.push(agent);
        }
        Ok(epochs)
    }

    pub async fn unless_a_child_exits<T>(
        &mut self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let exits = self
            .children
            .iter_mut()
            .map(|child| Box::pin(async { child.exited().await.map(|_| child.name.clone()) }));
        tokio::select! {
            outcome = work => outcome,
            (name, ..) = select_all(exits) => bail!("{} has stopped, for the reason above", name?),
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.http)
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Writes `dev.json`, and lets other commands find it.
    pub fn advertise(&self) -> anyhow::Result<PathBuf> {
        if let Err(error) = self.folder.point_here() {
            tracing::warn!("other commands will need SANDFLEET_URL and SANDFLEET_TOKEN: {error:#}");
        }
        self.write_dev_file()
    }

    fn write_dev_file(&self) -> anyhow::Result<PathBuf> {
        self.folder.write_dev_file(&DevFile {
            url: self.url(),
            token: self.folder.secrets.token.clone(),
            region: self.region.clone(),
            nats_url: nats_url(&self.folder, self.nats),
            nats_system_url: nats_system_url(&self.folder, self.nats),
            nats_pid: self.children[0].pid(),
            server_pid: self.children[1].pid(),
            agent_pids: self.children[2..].iter().filter_map(Child::pid).collect(),
        })
    }

    /// Starts again each child that exits.
    pub async fn supervise(&mut self) -> anyhow::Result<Infallible> {
        loop {
            tokio::select! {
                revived = select_all(self.children.iter_mut().map(|child| child.revive().boxed_local())).map(|first| first.0) => revived?,
                () = nats::until_stuck(&self.client, &self.folder.path) => {
                    tracing::warn!("nats-server takes no writes though its disk has room, and is started again");
                    self.children[0].stop().await;
                    continue;
                }
            }
            if let Err(error) = self.write_dev_file() {
                tracing::warn!("{error:#}");
            }
        }
    }

    pub async fn stop(mut self) {
        for child in self.children.iter_mut().rev() {
            child.stop().await;
        }
    }
}

/// It takes as long as the log takes to read.
async fn wait_for_leader(client: &Client) -> anyhow::Result<()> {
    let spinner = output::progress("reading the log", None);
    loop {
        match client.call::<ServerStatus>(&Call::get("status").with("stale", [true])).await {
            Ok(status) if status.leader.is_some() => return Ok(()),
            Ok(status) => spinner.set_message(format!("reading the log: event {}", status.index)),
            Err(error)
                if error
                    .downcast_ref::<ApiError>()
                    .is_some_and(|error| error.code == ErrorCode::Unauthenticated) =>
            {
                bail!(
                    "the log was begun with other secrets, or its first token was revoked: restore secrets.json, or delete the whole data folder"
                )
            }
            Err(_) => {}
        }
        sleep(POLL_PAUSE).await;
    }
}

/// The log still calls an earlier run's workers ready, so readiness alone proves nothing.
async fn wait_for_workers(client: &Client, epochs: &HashMap<String, Epoch>) -> anyhow::Result<()> {
    let bar = output::progress("workers joining", Some(epochs.len() as u64));
    loop {
        let workers = client.all::<Worker>(&Call::get("workers")).await?.items;
        let mut joined = 0;
        for worker in workers {
            match epochs.get(worker.id.as_str()) {
                Some(&epoch) => {
                    joined += usize::from(worker.status.ready && worker.status.observed_epoch >= epoch)
                }
                // No agent will come for it, and until it turned not ready it would be given claims.
                None if worker.status.labels.get(DEV_LABEL).is_some() => {
                    client.call::<Worker>(&Call::delete(format_args!("workers/{}", worker.id))).await?;
                }
                None => {}
            }
        }
        if joined == epochs.len() {
            return Ok(());
        }
        bar.set_position(joined as u64);
        sleep(POLL_PAUSE).await;
    }
}
