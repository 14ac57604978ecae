//! What copying a sandbox needs of its guest. With no image, the guest itself reads and unpacks the files, so that
//! happens within the sandbox's limits.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Empty, Limited, StreamBody};
use hyper::Request;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::{CONTENT_ENCODING, HOST, HeaderValue};
use hyper_util::rt::TokioIo;
use sandfleet_events::{MAX_MESSAGE_BYTES, Uid, excerpt};
use sandfleet_guest::protocol::{ARCHIVE_PATH, ENVS_PATH, FileQuery};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Unpacked;
use crate::driver::Driver;

const PIECE_BYTES: usize = 256 << 10;
const ENV_PATIENCE: Duration = Duration::from_secs(4);

impl Unpacked {
    /// It does nothing unless the image `is_on_host`.
    pub async fn restore_into(&self, guest: UnixStream) -> anyhow::Result<()> {
        let Some(archive) = self.parts.get(1).filter(|_| self.image.is_on_host) else { return Ok(()) };
        ensure!(self.parts.len() == 2, "a snapshot on the host's /usr has one layer, and this has more");
        let pieces =
            futures::stream::try_unfold(File::open(&archive.content)?, read_piece).map_ok(Frame::data);
        let query = FileQuery { path: Some("/".to_owned()), username: None, keep_owners: true };
        let request = Request::put(query.at(ARCHIVE_PATH)).header(CONTENT_ENCODING, "gzip");
        let answer = ask(guest, request.body(StreamBody::new(Box::pin(pieces)))?).await;
        answer.map(drop).context("cannot restore the snapshot's files")
    }
}

/// The JSON of the values that the sandbox was claimed with.
pub(crate) async fn env_of(driver: &impl Driver, sandbox: Uid) -> anyhow::Result<Bytes> {
    let _awake = driver.wake_guest(sandbox).await?;
    let asking = async {
        read_small(ask(driver.connect(sandbox).await?, Request::get(ENVS_PATH).body(Empty::new())?).await?)
            .await
    };
    timeout(ENV_PATIENCE, asking).await.context("its guest did not tell its env")?
}

/// The next piece of a file, and the file. None at its end.
pub(super) async fn read_piece(file: File) -> io::Result<Option<(Bytes, File)>> {
    let reading = spawn_blocking(|| {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        (&file).take(PIECE_BYTES as u64).read_to_end(&mut piece)?;
        Ok((!piece.is_empty()).then(|| (piece.into(), file)))
    });
    reading.await?
}

/// The body of the guest's answer, unless that is a refusal.
pub(super) async fn ask<B>(guest: UnixStream, mut request: Request<B>) -> anyhow::Result<Incoming>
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
