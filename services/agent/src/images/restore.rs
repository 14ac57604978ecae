//! Gives a sandbox on the host's `/usr` the files of its snapshot. Its own guest unpacks them, inside its limits.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http_body_util::StreamBody;
use hyper::Request;
use hyper::body::Frame;
use hyper_util::rt::TokioIo;
use sandfleet_bus::internal::PIECE_BYTES;
use sandfleet_guest::protocol::{ARCHIVE_PATH, FileQuery};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

use super::Unpacked;
use super::snapshot::accepted;

impl Unpacked {
    /// It does nothing unless the image `is_on_host`.
    pub async fn restore_into(&self, guest: UnixStream) -> anyhow::Result<()> {
        let Some(archive) = self.parts.get(1).filter(|_| self.image.is_on_host) else { return Ok(()) };
        ensure!(self.parts.len() == 2, "a snapshot on the host's /usr has one layer, and this has more");
        put(archive.content.clone(), guest).await.context("cannot restore the snapshot's files")
    }
}

async fn put(archive: PathBuf, guest: UnixStream) -> anyhow::Result<()> {
    let pieces = futures::stream::try_unfold(File::open(archive)?, |file| async {
        let reading = spawn_blocking(|| {
            let mut piece = Vec::with_capacity(PIECE_BYTES);
            (&file).take(PIECE_BYTES as u64).read_to_end(&mut piece)?;
            io::Result::Ok((!piece.is_empty()).then(|| (Frame::data(Bytes::from(piece)), file)))
        });
        reading.await?
    });
    let query = FileQuery { path: Some("/".to_owned()), username: None, keep_owners: true };
    let request =
        Request::put(query.at(ARCHIVE_PATH)).header("host", "guest").header("content-encoding", "gzip");
    let (mut guest, connection) = hyper::client::conn::http1::handshake(TokioIo::new(guest)).await?;
    tokio::spawn(connection);
    accepted(guest.send_request(request.body(StreamBody::new(Box::pin(pieces)))?).await?).await.map(drop)
}
