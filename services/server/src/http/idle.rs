//! Tells when a connection is between two requests, and keeps what has come of the next.

use std::io;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use axum::http::{HeaderValue, Request};
use bytes::Bytes;
use hyper::body::{Frame, Incoming, SizeHint};
use sandfleet_actors::Party;
use sandfleet_events::Digest;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::lane::Lane;

const READ_BYTES: usize = 512;
/// hyper reads the rest of a longer head.
const MAX_HEAD_BYTES: usize = 4 << 10;
/// As in hyper.
const MAX_HEADERS: usize = 100;
const CREDENTIALS: [&str; 2] = ["authorization", "x-api-key"];

/// What a request shares with its repeats. A proxy sends several callers' requests on one connection.
#[derive(Debug, PartialEq)]
pub(super) struct Fingerprint(Digest);

impl Fingerprint {
    fn new(method: &str, path: &str, credentials: [Option<&[u8]>; 2]) -> Self {
        let [token, key] = credentials.map(Option::unwrap_or_default);
        Self(Digest::of(&[method.as_bytes(), path.as_bytes(), token, key]))
    }

    pub fn of<B>(request: &Request<B>) -> Self {
        let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
        Self::new(request.method().as_str(), request.uri().path(), CREDENTIALS.map(header))
    }
}

/// A tenant's last request was refused as one too many.
pub(super) struct Refused {
    pub party: Party,
    pub lane: Lane,
    pub request: Fingerprint,
}

/// Exchanges are numbered from 1. A late word from an earlier one's body then says nothing of the present one.
#[derive(Default)]
struct State {
    begun: u64,
    read: u64,
    answered: u64,
    is_flushed: bool,
    refusal: Option<Refused>,
}

#[derive(Default)]
pub(super) struct Progress {
    /// Whether the present exchange is watched. The state is not touched otherwise.
    is_watched: AtomicBool,
    state: Mutex<State>,
}

impl Progress {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    fn state_if_watched(&self) -> Option<MutexGuard<'_, State>> {
        self.is_watched.load(Relaxed).then(|| self.state())
    }

    /// The connection is not idle again until a further exchange has been watched.
    pub fn stop_watching(&self) {
        self.is_watched.store(false, Relaxed);
    }

    pub fn watch_exchange(&self) -> u64 {
        self.is_watched.store(true, Relaxed);
        let mut state = self.state();
        state.begun += 1;
        state.refusal = None;
        state.begun
    }

    /// Whether the last request has been read to its end, and all of its answer sent.
    pub fn is_idle(&self) -> bool {
        self.state_if_watched().is_some_and(|state| {
            state.read == state.begun && state.answered == state.begun && state.is_flushed
        })
    }

    fn note_flushed(&self, is_flushed: bool) {
        if let Some(mut state) = self.state_if_watched() {
            state.is_flushed = is_flushed;
        }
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

/// hyper drops this once the whole answer is in its buffer.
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

    pub fn next_request(&self) -> Option<Fingerprint> {
        self.parse(|request, _| {
            let header = |name: &str| {
                Some(request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?.value)
            };
            Some(Fingerprint::new(request.method?, request.path?.split('?').next()?, CREDENTIALS.map(header)))
        })
    }

    fn parse<T>(&self, read: impl FnOnce(&httparse::Request<'_, '_>, httparse::Result<usize>) -> T) -> T {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let status = request.parse(&self.unread);
        read(&request, status)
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
        self.progress.note_flushed(false);
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.io).poll_flush(context);
        self.progress.note_flushed(matches!(outcome, Poll::Ready(Ok(()))));
        outcome
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.progress.stop_watching();
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_callers_same_route_is_a_repeat() {
        let refused = Request::post("/v1/sandboxes?wait=none").header("authorization", "Bearer a").body(());
        let refused = Some(Fingerprint::of(&refused.unwrap()));
        let is_repeat = |route: &str, token: &str| {
            let head = format!("{route} HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n");
            Stream::new(tokio::io::empty()).with_unread(head.as_bytes()).next_request() == refused
        };
        assert!(is_repeat("POST /v1/sandboxes", "a"));
        assert!(!is_repeat("POST /v1/sandboxes", "b"));
        assert!(!is_repeat("DELETE /v1/sandboxes?pool=ci", "a"));
    }
}
