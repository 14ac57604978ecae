//! Tells when a connection is between two requests, and keeps what has come of the next.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, Incoming, SizeHint};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::serving::Refused;

const READ_BYTES: usize = 512;
/// hyper reads the rest of a longer head.
const MAX_HEAD_BYTES: usize = 4 << 10;
/// As in hyper.
const MAX_HEADERS: usize = 100;

/// Exchanges are numbered from 1. A late word from an earlier one's body then says nothing of the present one.
#[derive(Default)]
struct State {
    begun: u64,
    read: u64,
    answered: u64,
    is_flushed: bool,
    is_closing: bool,
    refusal: Option<Refused>,
}

#[derive(Default)]
pub(super) struct Progress(Mutex<State>);

impl Progress {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// It is not idle again until a further exchange is over.
    pub fn start_over(&self) {
        self.begin_exchange();
    }

    pub fn begin_exchange(&self) -> u64 {
        let mut state = self.state();
        state.begun += 1;
        state.refusal = None;
        state.begun
    }

    /// Whether the last request has been read to its end, and all of its answer sent. Both must have been watched.
    pub fn is_idle(&self) -> bool {
        let state = self.state();
        state.read == state.begun && state.answered == state.begun && state.is_flushed && !state.is_closing
    }

    pub fn note_refusal(&self, refusal: Refused) {
        self.state().refusal = Some(refusal);
    }

    pub fn take_refusal(&self) -> Option<Refused> {
        self.state().refusal.take()
    }

    fn note_read(&self, exchange: u64) {
        let mut state = self.state();
        state.read = state.read.max(exchange);
    }

    pub fn watch_request(self: &Arc<Self>, exchange: u64, body: Incoming) -> Body {
        if body.is_end_stream() {
            self.note_read(exchange);
            return Body::empty();
        }
        Body::new(RequestBody { body, progress: Some(Arc::clone(self)), exchange })
    }

    pub fn watch_answer(self: Arc<Self>, exchange: u64, body: Body) -> Body {
        Body::new(AnswerBody { body, progress: self, exchange })
    }
}

struct RequestBody {
    body: Incoming,
    /// None after an error.
    progress: Option<Arc<Progress>>,
    exchange: u64,
}

impl HttpBody for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if matches!(frame, Some(Err(_))) {
            self.progress = None;
        }
        if let Some(progress) =
            self.progress.as_ref().filter(|_| frame.is_none() || self.body.is_end_stream())
        {
            progress.note_read(self.exchange);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// hyper drops it once it has all of it in its buffer.
struct AnswerBody {
    body: Body,
    progress: Arc<Progress>,
    exchange: u64,
}

impl HttpBody for AnswerBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for AnswerBody {
    fn drop(&mut self) {
        let mut state = self.progress.state();
        state.answered = self.exchange;
        state.is_flushed = false;
    }
}

/// A connection, with the bytes that have been read from it and that hyper has yet to see.
pub(super) struct Stream<Io> {
    io: Io,
    unread: Vec<u8>,
    pub progress: Arc<Progress>,
}

impl<Io: AsyncRead + Unpin> Stream<Io> {
    pub fn new(io: Io) -> Self {
        Self { io, unread: Vec::new(), progress: Arc::default() }
    }

    /// `bytes` came before whatever it still has.
    pub fn with_unread(self, bytes: &[u8]) -> Self {
        Self { unread: [bytes, &self.unread].concat(), ..self }
    }

    /// Returns once hyper could answer without waiting, if only with a refusal.
    pub async fn read_head(&mut self) -> io::Result<()> {
        while self.unread.len() < MAX_HEAD_BYTES
            && self.parse(|_, status| status.is_ok_and(|head| head.is_partial()))
        {
            self.unread.reserve_exact(READ_BYTES);
            if self.io.read_buf(&mut self.unread).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    pub fn is_next_path(&self, path: &str) -> bool {
        self.parse(|target, _| target.and_then(|target| target.split('?').next()) == Some(path))
    }

    fn parse(&self, check: impl FnOnce(Option<&str>, httparse::Result<usize>) -> bool) -> bool {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let status = request.parse(&self.unread);
        check(request.path, status)
    }
}

impl<Io: AsyncRead + Unpin> AsyncRead for Stream<Io> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.io).poll_read(context, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread = self.unread[length..].to_vec();
        Poll::Ready(Ok(()))
    }
}

impl<Io: AsyncWrite + Unpin> AsyncWrite for Stream<Io> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.progress.state().is_flushed = false;
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.io).poll_flush(context);
        self.progress.state().is_flushed = matches!(outcome, Poll::Ready(Ok(())));
        outcome
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.progress.state().is_closing = true;
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
