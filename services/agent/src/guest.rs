//! What the agent itself says to a guest, on streams of its channel. Any runtime can use it.
//!
//! A guest runs beside the user's code, so every answer is bounded, and callers limit the time.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Empty, Full, Limited, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use sandfleet_events::{Image, MAX_MESSAGE_BYTES, Network, SandboxSpec, excerpt};
use sandfleet_guest_protocol::handover::{BEGIN, CopySetup, READY, Setup, TRUST_PATH, Trust};
use sandfleet_guest_protocol::{ARCHIVE_PATH, COPY_PATH, FileQuery};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use crate::network::RESOLV_CONF;
use crate::runtime::Io;

/// For each step of a start.
pub(crate) const STEP_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const ENDED_EARLY: &str = "the guest ended before it was ready";
const UNPACK_TIMEOUT: Duration = Duration::from_mins(10);
const PIECE_BYTES: usize = 256 << 10;

/// The first stream of a guest's channel. If it is dropped before the guest is ready, the guest exits.
pub(crate) struct Handover(pub Box<dyn Io>);

impl Handover {
    pub async fn send_setup(&mut self, setup: &Setup) -> anyhow::Result<()> {
        self.send(&[serde_json::to_vec(setup)?, b"\n".into()].concat()).await
    }

    /// Follows a setup that `awaits_files`.
    pub async fn send_begin(&mut self) -> anyhow::Result<()> {
        self.send(BEGIN).await
    }

    async fn send(&mut self, line: &[u8]) -> anyhow::Result<()> {
        let sent = timeout(STEP_TIMEOUT, self.0.write_all(line)).await;
        sent.context("the guest does not listen")?.context(ENDED_EARLY)
    }

    /// Once this succeeds the command may have run, so the start must not fail any more.
    pub async fn until_ready(&mut self) -> anyhow::Result<()> {
        let mut answer = [0; READY.len()];
        let heard = timeout(STEP_TIMEOUT, self.0.read_exact(&mut answer)).await;
        let heard = heard.map_err(|_| anyhow!("it did not start in {STEP_TIMEOUT:?}"))?;
        ensure!(heard.is_ok() && answer == READY, ENDED_EARLY);
        Ok(())
    }
}

/// The part of a setup that follows from the claim and its image, whatever the runtime.
pub(crate) fn setup_for(spec: &SandboxSpec, image: Option<&Image>) -> Setup {
    let mut env = image.map(|image| image.env.clone()).unwrap_or_default();
    env.extend(spec.env.expose().clone());
    let process = spec.process.as_deref().cloned().unwrap_or_default();
    Setup {
        command: spec.command.clone(),
        env,
        user: process.user.or_else(|| image?.user.clone()),
        workdir: process.workdir.or_else(|| image?.workdir.clone()),
        startup: image.and_then(|image| image.startup.as_ref()).map(|startup| {
            sandfleet_guest_protocol::handover::Startup {
                command: startup.command.clone(),
                ready: startup.ready.clone(),
                user: startup.user.clone(),
                timeout_seconds: startup.timeout().as_secs(),
            }
        }),
        has_image: image.is_some_and(|image| !image.is_on_host),
        resolv_conf: (spec.network == Network::Outbound).then(|| RESOLV_CONF.to_owned()),
        ..Setup::default()
    }
}

/// Gives a restored guest what it takes of its new sandbox's setup.
pub(crate) async fn make_copy(
    guest: Box<dyn Io>,
    Setup { env, resolv_conf, trust, .. }: Setup,
) -> anyhow::Result<()> {
    let body = Full::new(Bytes::from(serde_json::to_vec(&CopySetup { env, resolv_conf, trust })?));
    send(guest, Request::post(COPY_PATH).header(CONTENT_TYPE, "application/json").body(body)?).await.map(drop)
}

/// For a guest whose sandbox has got headers since its setup.
pub(crate) async fn send_trust(guest: Box<dyn Io>, trust: &Trust) -> anyhow::Result<()> {
    let body = Full::new(Bytes::from(serde_json::to_vec(trust)?));
    send(guest, Request::post(TRUST_PATH).header(CONTENT_TYPE, "application/json").body(body)?)
        .await
        .map(drop)
}

/// A tar, by its `Content-Encoding`.
pub(crate) enum Archive {
    Plain(File),
    Gzip(File),
}

/// Has the guest unpack a tar into its root, which keeps the work within the sandbox's limits.
pub(crate) async fn unpack(guest: Box<dyn Io>, archive: Archive) -> anyhow::Result<()> {
    let (archive, encoding) = match archive {
        Archive::Plain(file) => (file, "identity"),
        Archive::Gzip(file) => (file, "gzip"),
    };
    let pieces = ReaderStream::with_capacity(tokio::fs::File::from(archive), PIECE_BYTES);
    let query = FileQuery { path: Some("/".to_owned()), username: None, keep_owners: true };
    let request = Request::put(query.at(ARCHIVE_PATH)).header(CONTENT_ENCODING, encoding);
    let sending = send(guest, request.body(StreamBody::new(pieces.map_ok(Frame::data)))?);
    let answer = timeout(UNPACK_TIMEOUT, sending).await;
    let answer = answer.with_context(|| format!("its files took over {UNPACK_TIMEOUT:?}"))?;
    answer.map(drop).context("cannot restore its files")
}

/// For a request with no body, whose answer is small.
pub(crate) async fn ask(guest: Box<dyn Io>, method: Method, path: &str) -> anyhow::Result<Bytes> {
    let request = Request::builder().method(method).uri(path).body(Empty::new())?;
    read_small(send(guest, request).await?).await
}

/// The body of the guest's answer, unless that is a refusal.
async fn send<B>(guest: Box<dyn Io>, mut request: Request<B>) -> anyhow::Result<Incoming>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    request.headers_mut().insert(HOST, HeaderValue::from_static("guest"));
    let (mut guest, connection) = hyper::client::conn::http1::handshake(TokioIo::new(guest)).await?;
    tokio::spawn(connection);
    let (head, body) = guest.send_request(request).await?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let said: serde_json::Value = serde_json::from_slice(&read_small(body).await?).unwrap_or_default();
    bail!("its guest answered {}: {}", head.status, excerpt(said["message"].as_str().unwrap_or_default()))
}

async fn read_small(body: Incoming) -> anyhow::Result<Bytes> {
    Ok(Limited::new(body, MAX_MESSAGE_BYTES).collect().await.map_err(|error| anyhow!(error))?.to_bytes())
}
