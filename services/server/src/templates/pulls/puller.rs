//! The sandbox of a pull, and the server's end of the connection to it. Nothing that it sends is trusted.

use std::convert::Infallible;
use std::time::Duration;

use backon::Retryable;
use bytes::Bytes;
use futures::{Stream, stream};
use hyper::Request;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::{
    ApiError, Claim, ErrorCode, Labels, Layer, LeaseRequest, Network, SandboxKey, SandboxState, Uid, Wait,
};
use sandfleet_guest_protocol::OWN_PROGRAM;
use sandfleet_images::MAX_MANIFEST_BYTES;
use sandfleet_images::puller::{Found, MAX_PIECE_BYTES, Order, PORT, WORD};
use sandfleet_model::{Caller, SandboxRecord};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::state::{Api, Pull};

/// Its value is the reference.
const PULL_LABEL: &str = "sandfleet/pull";
const MEMORY_MIB: u32 = 256;
const TTL_SECONDS: u64 = 60;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(15);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_CONNECT_DELAY: Duration = Duration::from_millis(5);
const MAX_CONNECT_DELAY: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Longer than all the attempts of the puller itself.
const SILENCE_TIMEOUT: Duration = Duration::from_mins(5);
const MAX_LINE_BYTES: u64 = 2 * MAX_MANIFEST_BYTES;
const MAX_TEXT_CHARS: usize = 1000;

/// An ordinary claim, so that the tenant's quotas, pools and network rules all hold.
pub(super) async fn claim(api: &Api, pull: &Pull) -> Result<SandboxKey, ApiError> {
    let mut claim = Claim::default();
    claim.id = Some(format!("pull-{}", Uid(rand::random())).parse()?);
    claim.command = Some(vec![OWN_PROGRAM.to_owned(), WORD.to_owned()]);
    claim.network = Some(Network::Outbound);
    claim.egress = pull.egress.clone();
    claim.memory_mib = Some(MEMORY_MIB);
    claim.ttl_seconds = Some(TTL_SECONDS);
    claim.pool = Some(pull.pool.clone());
    claim.selector = Some(pull.selector.clone());
    claim.labels = Some(Labels::new([(PULL_LABEL, &pull.reference)])?);
    // A move would cut its connections.
    claim.movable = Some(false);
    let claim = claim.validate()?;
    let _room = api.admit_claim(&pull.tenant, &claim).await?;
    Ok(api.fleet(&pull.caller).await?.claim(pull.tenant.clone(), claim).await?.key)
}

pub(super) async fn keep_renewing(api: &Api, caller: &Caller, sandbox: &SandboxKey) -> Infallible {
    loop {
        sleep(RENEWAL_INTERVAL).await;
        // If the sandbox ends, its connection says so.
        let _ = api.renew(caller, sandbox.clone(), LeaseRequest::new(Some(TTL_SECONDS), None), None).await;
    }
}

fn plain(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(MAX_TEXT_CHARS).collect()
}

fn broke_off(why: impl std::fmt::Display) -> ApiError {
    ApiError::new(ErrorCode::SandboxUnreachable, format!("its sandbox broke off ({why}): try again"))
}

fn ended(sandbox: &SandboxRecord) -> Option<ApiError> {
    sandbox.ending()?;
    let status = sandbox.show().status;
    Some(match status.exit_code {
        Some(code) => ApiError::conflict(format!(
            "its sandbox exited with {code}: upgrade the agents, or see the logs of sandbox {}",
            sandbox.key
        )),
        None => {
            let why = status.message.or(status.reason.map(|reason| reason.to_string())).unwrap_or_default();
            ApiError::new(ErrorCode::NoCapacity, format!("its sandbox did not run: {why}"))
        }
    })
}

pub(super) struct Puller {
    connection: BufReader<TokioIo<Upgraded>>,
    _hang_up: DropGuard,
}

impl Puller {
    /// Waits for room as any claim does.
    pub async fn connect(api: &Api, key: &SandboxKey, report: impl Fn(&str)) -> Result<Self, ApiError> {
        let receipt = api.view.sandbox(key)?.receipt(false);
        let has_started = |sandbox: &SandboxRecord| Wait::Running.is_met_by(sandbox.state());
        let mut said = None;
        let sandbox = loop {
            let sandbox = api.view.wait_for(&receipt, sleep(REPORT_INTERVAL), has_started).await?;
            if has_started(&sandbox) {
                break sandbox;
            }
            let why = sandbox.show().status.message.filter(|_| sandbox.state() == SandboxState::Pending);
            if let Some(why) = why.filter(|why| said.as_ref() != Some(why)) {
                report(&format!("its sandbox waits: {why}"));
                said = Some(why);
            }
        };
        let guest = api.data_plane.guest(sandbox, None);
        let end = || api.view.sandbox(key).ok().and_then(|latest| ended(&latest));
        let policy =
            retry_policy(FIRST_CONNECT_DELAY, MAX_CONNECT_DELAY).with_total_delay(Some(CONNECT_TIMEOUT));
        let opening = (|| guest.open_port(PORT, Request::new(()))).retry(policy).when(|_| end().is_none());
        let mut opened = opening.await.map_err(|error| end().unwrap_or(error))?;
        let hang_up = opened.extensions_mut().remove::<CancellationToken>().unwrap_or_default().drop_guard();
        let upgraded = hyper::upgrade::on(opened).await.map_err(broke_off)?;
        Ok(Self { connection: BufReader::new(TokioIo::new(upgraded)), _hang_up: hang_up })
    }

    pub async fn find(&mut self, order: &Order) -> Result<Found, ApiError> {
        self.send(order).await?;
        let Found { image, name } = self.receive().await?;
        Ok(Found { image, name: plain(&name) })
    }

    /// Exactly as many bytes as the layer has, unverified.
    pub async fn layer(
        &mut self,
        layer: Layer,
    ) -> Result<impl Stream<Item = Result<Bytes, ApiError>>, ApiError> {
        self.send(&layer).await?;
        Ok(stream::try_unfold((self, layer.bytes), |(puller, left)| async move {
            if left == 0 {
                return Ok(None);
            }
            let piece = puller.piece(left).await?;
            let left = left - piece.len() as u64;
            Ok(Some((piece, (puller, left))))
        }))
    }

    async fn piece(&mut self, most: u64) -> Result<Bytes, ApiError> {
        let length: usize = self.receive().await?;
        if !(1..=MAX_PIECE_BYTES).contains(&length) || length as u64 > most {
            return Err(broke_off("it sent a piece of the wrong size"));
        }
        let mut piece = vec![0; length];
        let reading = timeout(SILENCE_TIMEOUT, self.connection.read_exact(&mut piece));
        reading.await.map_err(broke_off)?.map_err(broke_off)?;
        Ok(piece.into())
    }

    async fn send(&mut self, message: &impl Serialize) -> Result<(), ApiError> {
        let mut line = serde_json::to_vec(message).map_err(broke_off)?;
        line.push(b'\n');
        self.connection.write_all(&line).await.map_err(broke_off)?;
        self.connection.flush().await.map_err(broke_off)
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        let mut line = Vec::new();
        let mut bounded = (&mut self.connection).take(MAX_LINE_BYTES);
        let reading = timeout(SILENCE_TIMEOUT, bounded.read_until(b'\n', &mut line));
        reading.await.map_err(broke_off)?.map_err(broke_off)?;
        let answer: Result<T, String> =
            serde_json::from_slice(&line).map_err(|_| broke_off("it gave no answer"))?;
        answer.map_err(|why| ApiError::invalid(plain(&why)))
    }
}
