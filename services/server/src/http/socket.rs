//! A client's socket, which breaks when its connection is evicted, or when its answer is not read.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use super::connections::{Connection, Stage};
use super::stall::StallTimer;

/// A TLS handshake and a usual request fit.
const STRANGERS_BYTES: usize = 16 << 10;

pub(super) struct Socket {
    stream: TcpStream,
    connection: Arc<Connection>,
    /// How much more a stranger may send before its connection counts as bulky.
    allowance: Option<usize>,
    writing: StallTimer,
    _descriptor: OwnedSemaphorePermit,
}

impl Socket {
    pub fn new(stream: TcpStream, connection: Arc<Connection>, descriptor: OwnedSemaphorePermit) -> Self {
        Self {
            stream,
            connection,
            allowance: Some(STRANGERS_BYTES),
            writing: StallTimer::default(),
            _descriptor: descriptor,
        }
    }

    /// After an upgrade another task has the socket, and only this wakes it.
    fn until_evicted<T>(&self, context: &Context<'_>) -> Poll<io::Result<T>> {
        self.connection.poll_evicted(context).map(|()| Err(io::ErrorKind::ConnectionAborted.into()))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // hyper has parsed what came before, so a caller with a token is known by now.
        if self.allowance == Some(0) {
            self.allowance = None;
            self.connection.advance(Stage::Bulky);
        }
        let before = buffer.filled().len();
        let Poll::Ready(outcome) = Pin::new(&mut self.stream).poll_read(context, buffer) else {
            return self.until_evicted(context);
        };
        self.allowance = self.allowance.map(|left| left.saturating_sub(buffer.filled().len() - before));
        Poll::Ready(outcome)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(outcome) = Pin::new(&mut self.stream).poll_write(context, bytes) {
            self.writing.reset();
            return Poll::Ready(outcome);
        }
        if let Poll::Ready(evicted) = self.until_evicted(context) {
            return Poll::Ready(evicted);
        }
        if self.connection.is_streaming() {
            return Poll::Pending;
        }
        ready!(self.writing.poll_stalled(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
