//! One stream of a channel, as its owner reads and writes it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::frame::StreamId;
use super::table::SharedTable;

/// Like a socket: a shutdown ends one direction, dropping ends both, and what was written before either still arrives.
///
/// A shutdown returns once all that was written has been handed to the transport.
pub struct Stream {
    table: SharedTable,
    id: StreamId,
}

impl Stream {
    pub(super) fn new(table: SharedTable, id: StreamId) -> Self {
        Self { table, id }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.table.lock().read(self.id, context.waker(), out)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.table.lock().write(self.id, context.waker(), bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.table.lock().finish(self.id, context.waker())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.table.lock().close(self.id);
    }
}
