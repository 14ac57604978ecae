//! Calls that outlast a restart of a server, NATS or an agent.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use sandfleet_bus::internal::Backoff;
use sandfleet_guest_protocol::RECONNECT_TIMEOUT;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use super::answer::{OtherStatus, decode, is_passing, read};
use super::api::Client;
use super::call::Call;
use super::transport::{ConnectFailed, Untrusted};
use crate::output;

/// A server that says nothing for this long is taken for dead. On a stream, it sends a keepalive every 10 s.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(35);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
/// A shorter outage is not reported.
const NOTICE_DELAY: Duration = Duration::from_secs(5);

/// The fleet stayed out of reach. What ran there may still run.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct OutOfReach(pub anyhow::Error);

/// Failures in a row.
pub struct Outage<'a> {
    client: &'a Client,
    began: Option<Instant>,
    backoff: Backoff,
    is_announced: bool,
}

impl<'a> Outage<'a> {
    pub fn new(client: &'a Client) -> Self {
        let backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        Self { client, began: None, backoff, is_announced: false }
    }

    pub fn end(&mut self) {
        *self = Self::new(self.client);
    }

    /// Returns when it is time to try again, or gives `error` back if that is of no use.
    pub async fn wait(&mut self, error: anyhow::Error) -> anyhow::Result<()> {
        let has_connected = &self.client.has_connected;
        has_connected.fetch_or(!error.is::<ConnectFailed>(), Relaxed);
        // A server that never took a connection is more likely a wrong URL than a restart.
        if !may_pass(&error) || !has_connected.load(Relaxed) {
            return Err(error);
        }
        let length = self.began.get_or_insert_with(Instant::now).elapsed();
        if length > RECONNECT_TIMEOUT {
            return Err(OutOfReach(anyhow!("{error:#}. Gave up after {} s", length.as_secs())).into());
        }
        if length > NOTICE_DELAY && !std::mem::replace(&mut self.is_announced, true) {
            output::note(format_args!("{error:#}. Still trying"));
        }
        self.client.move_on();
        self.backoff.wait().await;
        Ok(())
    }
}

fn may_pass(error: &anyhow::Error) -> bool {
    let is_final = |OtherStatus(status): &OtherStatus| status.as_u16() < 429;
    is_passing(error) && !error.is::<Untrusted>() && !error.downcast_ref().is_some_and(is_final)
}

/// Fails if `work` takes so long that the server may be dead.
pub async fn unless_silent<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    timeout(SILENCE_TIMEOUT, work).await.map_err(|_| anyhow!("the server does not answer"))?
}

impl Client {
    /// For a call that is safe to repeat.
    pub async fn call_through_outage<T: DeserializeOwned>(&self, call: &Call) -> anyhow::Result<T> {
        let mut outage = Outage::new(self);
        loop {
            match unless_silent(async { read(self.open(call).await?).await }).await {
                Ok(answer) => return decode(&answer),
                Err(error) => outage.wait(error).await?,
            }
        }
    }
}
