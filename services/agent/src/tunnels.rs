//! What tunnels reach on a worker: its guests, their usage and files, and the output of main commands.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use hyper::Method;
use sandfleet_bus::internal::{LogFollower, Service, TunnelRequest};
use sandfleet_events::{Encoding, Fields, Logs, SandboxUid};
use sandfleet_guest_protocol::ENVS_PATH;
use tokio::time::timeout;

use crate::followers::Followers;
use crate::guest;
use crate::images::{Images, snapshot};
use crate::instances::Instances;
use crate::runtime::{Instance, Io};

const ENV_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct Tunnels {
    instances: Arc<Instances>,
    images: Arc<Images>,
    followers: Arc<Followers>,
}

impl Tunnels {
    pub fn new(instances: Arc<Instances>, images: Arc<Images>) -> Arc<Self> {
        Arc::new(Self { instances, images, followers: Arc::default() })
    }

    /// An error is the reason for which the tunnel is refused.
    pub async fn connect(self: Arc<Self>, request: TunnelRequest) -> Result<Box<dyn Io>, String> {
        self.open(request).await.map_err(|error| format!("{error:#}"))
    }

    async fn open(&self, request: TunnelRequest) -> anyhow::Result<Box<dyn Io>> {
        let sandbox = request.sandbox;
        let instance = || self.instances.find(sandbox).context("it no longer runs");
        let json = match request.service {
            Service::Guest => return instance()?.connect().await,
            Service::Snapshot { most_bytes, offers_urls } => {
                return Ok(Box::new(snapshot::serve(
                    Arc::clone(&self.images),
                    instance()?,
                    most_bytes,
                    offers_urls,
                )));
            }
            Service::MergedSnapshot { .. } | Service::Checkpoint => {
                anyhow::bail!("this agent cannot do that")
            }
            Service::GuestProgram { .. } => anyhow::bail!("it has offered no such program"),
            Service::Logs => Encoding::Json.encode(&self.logs(sandbox, request.follower)?),
            Service::Usage => Encoding::Json.encode(&instance()?.usage().await?),
            Service::Env => env_of(&*instance()?).await?.into(),
        };
        Ok(Box::new(tokio::io::join(std::io::Cursor::new(json), tokio::io::sink())))
    }

    fn logs(&self, sandbox: SandboxUid, follower: Option<LogFollower>) -> anyhow::Result<Logs> {
        let offset = follower.as_ref().map(|follower| follower.offset);
        let running =
            self.instances.find(sandbox).and_then(|instance| Some((instance.output().ok()?, instance)));
        if let Some((mut follower, (present, instance))) = follower.zip(running.as_ref()) {
            // A follower that has only just come, or has missed some output, goes on from what it gets now.
            if follower.offset < present.written - present.bytes.len() as u64 {
                follower.offset = present.written.saturating_sub(char::MAX_LEN_UTF8 as u64 - 1);
            }
            self.followers.note(sandbox, instance, follower);
        }
        let has_ended = running.is_none();
        let tail = running.map(|(tail, _)| tail).or_else(|| self.instances.last_output(sandbox));
        let mut tail = tail.context("its output is no longer kept")?;
        if let Some(offset) = offset {
            tail = tail.after(offset, has_ended);
        }
        Ok(Fields::<Logs> {
            output: String::from_utf8_lossy(&tail.bytes).into_owned(),
            truncated: tail.is_truncated,
            written: tail.written,
            offset,
        }
        .into())
    }
}

/// The JSON of the values that the sandbox was claimed with.
async fn env_of(instance: &dyn Instance) -> anyhow::Result<Bytes> {
    let _awake = instance.wake_guest().await?;
    let asking = async { guest::ask(instance.connect().await?, Method::GET, ENVS_PATH).await };
    timeout(ENV_TIMEOUT, asking).await.context("its guest did not tell its env")?
}
