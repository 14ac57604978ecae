//! The agents of `sandfleet executor --provider local`, which are this same program.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use sandfleet_agent::{DriverKind, cannot_use, remove_sandboxes, take_folder};
use sandfleet_bus::Security;
use sandfleet_events::{PoolId, RegionId};
use sandfleet_executor::{Agents, JoinToken, LocalProvider};
use secrecy::{ExposeSecret, SecretString};
use tokio::process::Command;

use crate::arguments::Global;
use crate::target::pass_on;

pub struct OwnAgents {
    program: PathBuf,
    nats: SecretString,
    security: Security,
    region: RegionId,
    pool: PoolId,
    drivers: Vec<DriverKind>,
    _data_folder_lock: File,
}

impl Agents for OwnAgents {
    fn command(&self) -> Command {
        let mut agent = Command::new(&self.program);
        agent.args(["agent", "--region", self.region.as_str(), "--pool", self.pool.as_str()]);
        agent.args(self.drivers.iter().map(|driver| format!("--driver={driver}")));
        agent.env("SANDFLEET_NATS", self.nats.expose_secret());
        pass_on(&self.security, &mut agent);
        agent
    }

    async fn remove_sandboxes(&self, data: &Path) -> anyhow::Result<()> {
        remove_sandboxes(data).await
    }
}

pub fn provider(
    global: &Global,
    pool: &PoolId,
    data: &Path,
    drivers: &[DriverKind],
    join_token: JoinToken,
) -> anyhow::Result<LocalProvider<OwnAgents>> {
    let (nats, region) = global.bus_as_given()?;
    let url = global.bus_with_token()?.0;
    let nats = match join_token {
        JoinToken::None if url.token().is_some() => {
            bail!("its machines need a join token: pass --join-token-file")
        }
        JoinToken::None => nats,
        JoinToken::Given(_) | JoinToken::InFile(_) => url.to_string().into(),
    };
    let agents = OwnAgents {
        program: std::env::current_exe()?,
        nats,
        security: global.security(),
        region,
        pool: pool.clone(),
        drivers: drivers.to_vec(),
        _data_folder_lock: take_folder(data, "executor", "run only one for each pool")?,
    };
    LocalProvider::new(data, join_token, agents).with_context(|| cannot_use(data))
}
