//! Runs work on files beside the guest's loop, which keeps the lease and must not wait for a disk.
//!
//! Each call has a thread of its own, so an idle guest has none. Tokio's pool would panic in a sandbox that
//! has used up its processes.

use std::io::{self, BufWriter, ErrorKind, Read, Write};

use bytes::{Buf, Bytes};
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::CONTENT_ENCODING;
use sandfleet_guest_protocol::{RpcCode, RpcError};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::CHUNK_BYTES;
use crate::answer::{Body, streamed};
use crate::request::{Request, drain, header};

/// Further calls wait for their turn.
static THREADS: Semaphore = Semaphore::const_new(128);
/// Removing a tree recurses. Only the part that is used takes memory.
const STACK_BYTES: usize = 16 << 20;

async fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), RpcError> {
    let turn = THREADS.acquire().await;
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        work();
        drop(turn);
    });
    thread.map(drop).map_err(|error| {
        let message =
            format!("the sandbox has no room for another thread: end some of its processes ({error})");
        RpcError::new(RpcCode::ResourceExhausted, message)
    })
}

pub(super) async fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, RpcError> + Send + 'static,
) -> Result<T, RpcError> {
    let (done, outcome) = oneshot::channel();
    spawn(move || drop(done.send(work()))).await?;
    outcome.await.map_err(|_| RpcError::new(RpcCode::Internal, "the call's thread ended early"))?
}

/// A body of what `work` writes. The writer waits for the client, and fails once that is gone.
pub(super) async fn produce(
    work: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> Result<Body, RpcError> {
    let (parts, mut body) = mpsc::channel(2);
    spawn(move || {
        let mut writer = BufWriter::with_capacity(CHUNK_BYTES, BodyWriter(&parts));
        if let Err(error) = work(&mut writer).and_then(|()| writer.flush()) {
            let _ = parts.blocking_send(Err(error));
        }
    })
    .await?;
    Ok(streamed(futures::stream::poll_fn(move |context| body.poll_recv(context))))
}

/// Gives `work` the request's body, decompressed.
pub(super) async fn consume<T: Send + 'static>(
    request: Request,
    work: impl FnOnce(&mut dyn Read) -> Result<T, RpcError> + Send + 'static,
) -> Result<T, RpcError> {
    let encoding = header(request.headers(), CONTENT_ENCODING).to_ascii_lowercase();
    let mut reader = BodyReader { body: request.into_body(), part: Bytes::new(), runtime: Handle::current() };
    let (outcome, rest) = run(move || {
        let outcome = match encoding.as_str() {
            "" | "identity" => work(&mut reader),
            "gzip" => work(&mut MultiGzDecoder::new(&mut reader)),
            other => {
                Err(RpcError::invalid(format!("content-encoding: must be gzip or absent, not {other:?}")))
            }
        };
        Ok((outcome, reader.body))
    })
    .await?;
    drain(rest).await;
    outcome
}

struct BodyWriter<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for BodyWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes))).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct BodyReader {
    body: Incoming,
    part: Bytes,
    runtime: Handle,
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() {
            let Some(frame) = self.runtime.block_on(self.body.frame()) else { return Ok(0) };
            self.part = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
        }
        let length = buffer.len().min(self.part.len());
        self.part.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}
