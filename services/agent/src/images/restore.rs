//! Gives a sandbox the files of a snapshot that is no image. Its guest unpacks them, within the sandbox's limits.

use std::fs::File;
use std::io::{self, Read};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::StreamBody;
use hyper::Request;
use hyper::body::Frame;
use hyper::header::CONTENT_ENCODING;
use sandfleet_guest::protocol::{ARCHIVE_PATH, FileQuery};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

use super::Unpacked;
use crate::guest::send;

const PIECE_BYTES: usize = 256 << 10;

impl Unpacked {
    /// It does nothing unless the image `is_on_host`.
    pub async fn restore_into(&self, guest: UnixStream) -> anyhow::Result<()> {
        let Some(archive) = self.parts.get(1).filter(|_| self.image.is_on_host) else { return Ok(()) };
        ensure!(self.parts.len() == 2, "a snapshot on the host's /usr has one layer, and this has more");
        let pieces =
            futures::stream::try_unfold(File::open(&archive.content)?, read_piece).map_ok(Frame::data);
        let query = FileQuery { path: Some("/".to_owned()), username: None, keep_owners: true };
        let request = Request::put(query.at(ARCHIVE_PATH)).header(CONTENT_ENCODING, "gzip");
        let answer = send(guest, request.body(StreamBody::new(Box::pin(pieces)))?).await;
        answer.map(drop).context("cannot restore the snapshot's files")
    }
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
