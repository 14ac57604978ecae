//! One region of `dev`: NATS, a server and agents, each in a process of its own.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use futures::FutureExt;
use futures::future::select_all;
use sandfleet_bus::Security;
use sandfleet_events::{Epoch, RegionId};
use sandfleet_server::REGION_KEY_VARIABLE;
use tokio::process::Command;

use super::child::Child;
use super::e2b;
use super::folder::{Folder, Secrets};
use super::nats::{self, Role};
use super::options::{Options, reachable};
use super::readiness::DEV_LABEL;
use crate::client::Client;
use crate::daemons::{ADMIN_TOKEN_VARIABLE, AgentIsUp, ISSUER_VARIABLE, ServerIsUp};
use crate::dev_file::DevFile;
use crate::target::pass_on;

/// One region's folder and addresses.
pub(super) struct RegionLayout {
    pub region: RegionId,
    /// Within the data folder.
    pub home: PathBuf,
    pub listen: SocketAddr,
    pub nats_listen: SocketAddr,
    /// Where the hub takes regions, if there is one.
    pub hub: Option<SocketAddr>,
}

pub(super) struct LocalRegion {
    /// NATS, the server, then the agents.
    pub children: Vec<Child>,
    pub client: Client,
    layout: RegionLayout,
    nats: SocketAddr,
    http: SocketAddr,
    nats_restarts: u32,
    e2b_token: String,
}

/// This program again. Secrets go in the environment, where other users cannot read them.
fn daemon(name: &str, nats_url: String, region: &RegionId, security: &Security) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([name, "--json", "--region", region.as_str()]).env("SANDFLEET_NATS", nats_url);
    for variable in ["SANDFLEET_TOKEN", "SANDFLEET_JOIN_TOKEN"] {
        command.env_remove(variable);
    }
    // Only the server may have the keys of S3.
    let variables = std::env::vars_os().map(|(variable, _)| variable);
    for variable in
        variables.filter(|variable| name != "server" && variable.as_encoded_bytes().starts_with(b"AWS_"))
    {
        command.env_remove(variable);
    }
    pass_on(security, &mut command);
    Ok(command)
}

impl RegionLayout {
    fn name_of(&self, child: &str) -> String {
        if self.hub.is_some() { format!("{child} of region {}", self.region) } else { child.to_owned() }
    }
}

impl LocalRegion {
    /// Returns when the server listens.
    pub async fn start(
        layout: RegionLayout,
        folder: &Folder,
        options: &Options,
        security: &Security,
    ) -> anyhow::Result<Self> {
        let role = layout.hub.map_or(Role::Alone, |hub| Role::Region { name: &layout.region, hub });
        let (mut nats_child, nats) = nats::start(folder, &layout.home, layout.nats_listen, role).await?;
        nats_child.name = layout.name_of("nats-server");
        let nats = reachable(nats);
        let secrets = &folder.secrets;
        let region_key = folder.region_key(&layout.home)?;

        let server_command = |listen: SocketAddr| {
            let mut command = daemon("server", secrets.nats_url(nats), &layout.region, security)?;
            command
                .env("SANDFLEET_NATS_SYSTEM", secrets.nats_system_url(nats))
                .env(REGION_KEY_VARIABLE, region_key.trim())
                .env(ISSUER_VARIABLE, secrets.issuer().seed());
            command.args(["--listen", &listen.to_string()]).env(ADMIN_TOKEN_VARIABLE, &secrets.token);
            command.args(options.config.iter().flat_map(|config| ["--config".as_ref(), config.as_os_str()]));
            anyhow::Ok(command)
        };
        let mut server = Child::spawn(layout.name_of("the server"), server_command(layout.listen)?)?;
        let ServerIsUp { listen } = server.announcement().await?;
        server.restart_with(server_command(listen)?);

        let http = reachable(listen);
        let client = Client::new(&format!("http://{http}"), &secrets.token.as_str().into(), security)?;
        Ok(Self {
            children: vec![nats_child, server],
            client,
            layout,
            nats,
            http,
            nats_restarts: 0,
            e2b_token: String::new(),
        })
    }

    /// The server must be leading.
    pub async fn get_e2b_token(&mut self, folder: &Folder) -> anyhow::Result<()> {
        self.e2b_token = e2b::tenant_token(&self.client, &folder.path.join(&self.layout.home)).await?;
        Ok(())
    }

    /// Gives the epoch that each worker is to show.
    pub async fn start_agents(
        &mut self,
        folder: &Folder,
        options: &Options,
        security: &Security,
    ) -> anyhow::Result<HashMap<String, Epoch>> {
        let workers = options.workers;
        let is_simulated = options.is_simulated();
        let drivers: Vec<_> = options.driver.iter().map(ToString::to_string).collect();
        let ids: Vec<_> = match is_simulated {
            true => (workers > 0).then(|| "sim".to_owned()).into_iter().collect(),
            false => (1..=workers).map(|number| format!("w{number}")).collect(),
        };
        let mut epochs = HashMap::new();
        for id in ids {
            let mut command =
                daemon("agent", folder.secrets.nats_url(self.nats), &self.layout.region, security)?;
            command.args(["--id", &id, "--label", &format!("{DEV_LABEL}=true")]);
            if !drivers.is_empty() {
                command.args(["--driver", &drivers.join(",")]);
            }
            if let Some(slots) = options.slots {
                command.args(["--slots", &slots.to_string()]);
            }
            command.arg("--data").arg(folder.subfolder(self.layout.home.join("agents"))?.join(&id));
            command.arg("--volumes").arg(folder.subfolder(self.layout.home.join("volumes"))?);
            let mut names = vec![id.clone()];
            if is_simulated {
                command.args(["--count", &workers.to_string()]);
                names = (1..=workers).map(|number| format!("{id}-{number}")).collect();
            }
            let mut agent = Child::spawn(self.layout.name_of(&format!("the agent {id}")), command)?;
            let AgentIsUp { epoch, .. } = agent.announcement().await?;
            epochs.extend(names.into_iter().map(|name| (name, epoch)));
            self.children.push(agent);
        }
        Ok(epochs)
    }

    pub fn describe(&self, secrets: &Secrets) -> DevFile {
        let url = format!("http://{}", self.http);
        DevFile {
            url,
            e2b: e2b::variables(self.http, &self.e2b_token),
            token: secrets.token.clone(),
            region: self.layout.region.clone(),
            nats_url: secrets.nats_url(self.nats),
            nats_system_url: secrets.nats_system_url(self.nats),
            nats_pid: self.children[0].pid(),
            server_pid: self.children[1].pid(),
            agent_pids: self.children[2..].iter().filter_map(Child::pid).collect(),
            ..DevFile::default()
        }
    }

    /// Returns once a child has been started again. Safe to cancel.
    pub async fn restart_next_exit(&mut self, folder: &Folder) -> anyhow::Result<()> {
        loop {
            tokio::select! {
                restarted = select_all(self.children.iter_mut().map(|child| child.restart_after_exit().boxed_local())).map(|first| first.0) => return restarted,
                () = nats::until_stuck(&self.client, &folder.path, &mut self.nats_restarts) => {
                    tracing::warn!("{} takes no writes though its disk has room, and is started again", self.children[0].name);
                    self.children[0].stop().await;
                }
            }
        }
    }
}
