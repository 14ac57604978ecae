//! What tunnels reach on a worker: its guests, their usage and files, and the output of main commands.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use hyper::Method;
use sandfleet_bus::internal::{LogFollower, Service, TunnelRequest};
use sandfleet_events::{Encoding, Fields, Logs, Uid};
use sandfleet_guest::protocol::ENVS_PATH;
use sandfleet_guest::tail::Tail;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, timeout};

use crate::driver::Guests;
use crate::followers::Followers;
use crate::guest;
use crate::images::snapshot;

const KEEP_FOR: Duration = Duration::from_mins(10);
const MOST_KEPT: usize = 1024;
const ENV_PATIENCE: Duration = Duration::from_secs(4);

/// The output of sandboxes that ended lately. It is in memory, so that nothing is left on disk.
#[derive(Default)]
pub(crate) struct Outputs {
    ended: Mutex<VecDeque<(Uid, Instant, Tail)>>,
    followers: Arc<Followers>,
}

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

impl Outputs {
    fn recent(&self) -> MutexGuard<'_, VecDeque<(Uid, Instant, Tail)>> {
        let mut kept = self.ended.lock().expect("nothing panics under this lock");
        while kept.len() > MOST_KEPT || kept.front().is_some_and(|(_, ended, _)| ended.elapsed() > KEEP_FOR) {
            kept.pop_front();
        }
        kept
    }

    pub fn keep(&self, sandbox: Uid, output: Tail) {
        self.recent().push_back((sandbox, Instant::now(), output));
    }

    pub async fn connect(
        self: Arc<Self>,
        driver: Arc<impl Guests>,
        TunnelRequest { sandbox, service, follower, .. }: TunnelRequest,
    ) -> Result<Box<dyn Io>, String> {
        let why = |error: anyhow::Error| format!("{error:#}");
        let json = match service {
            Service::Guest => {
                return Ok(Box::new(driver.connect(sandbox).await.map_err(|_| "it no longer runs")?));
            }
            Service::Snapshot { most_bytes, offers_urls } => {
                return Ok(Box::new(snapshot::serve(driver, sandbox, most_bytes, offers_urls)));
            }
            Service::Logs => Encoding::Json.encode(&self.logs(&driver, sandbox, follower)?),
            Service::Usage => Encoding::Json.encode(&driver.usage(sandbox).await.map_err(why)?),
            Service::Env => env_of(&*driver, sandbox).await.map_err(why)?.into(),
        };
        Ok(Box::new(tokio::io::join(std::io::Cursor::new(json), tokio::io::sink())))
    }

    fn logs(
        &self,
        driver: &Arc<impl Guests>,
        sandbox: Uid,
        follower: Option<LogFollower>,
    ) -> Result<Logs, String> {
        let kept = || self.recent().iter().find(|(uid, ..)| *uid == sandbox).map(|(.., tail)| tail.clone());
        let offset = follower.as_ref().map(|follower| follower.offset);
        let tail = driver.output(sandbox).ok();
        if let Some((mut follower, present)) = follower.zip(tail.as_ref()) {
            // One that has only just come, or has missed some, goes on from what it gets now.
            if follower.offset < present.written - present.bytes.len() as u64 {
                follower.offset = present.written.saturating_sub(char::MAX_LEN_UTF8 as u64 - 1);
            }
            self.followers.note(driver, sandbox, follower);
        }
        let has_ended = tail.is_none();
        let mut tail = tail.or_else(kept).ok_or("its output is no longer kept")?;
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
async fn env_of(driver: &impl Guests, sandbox: Uid) -> anyhow::Result<Bytes> {
    let _awake = driver.wake_guest(sandbox).await?;
    let asking = async { guest::ask(driver.connect(sandbox).await?, Method::GET, ENVS_PATH).await };
    timeout(ENV_PATIENCE, asking).await.context("its guest did not tell its env")?
}
