//! Holds back what the agent writes to a guest. Bytes that reach gVisor while it is being saved can break its image.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures::task::AtomicWaker;
use tokio::io::AsyncWrite;
use tokio::net::unix::pipe::Sender;

#[derive(Default)]
pub(super) struct WriteGate {
    is_closed: AtomicBool,
    writer: AtomicWaker,
}

/// Keeps the gate closed until it is dropped.
pub(super) struct ClosedGate(Arc<WriteGate>);

pub(super) struct GatedSender {
    pub sender: Sender,
    pub gate: Arc<WriteGate>,
}

impl WriteGate {
    /// For one caller at a time.
    pub fn close(self: &Arc<Self>) -> ClosedGate {
        self.is_closed.store(true, Ordering::SeqCst);
        ClosedGate(Arc::clone(self))
    }
}

impl Drop for ClosedGate {
    fn drop(&mut self) {
        self.0.is_closed.store(false, Ordering::SeqCst);
        self.0.writer.wake();
    }
}

impl AsyncWrite for GatedSender {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.gate.writer.register(context.waker());
        if self.gate.is_closed.load(Ordering::SeqCst) {
            return Poll::Pending;
        }
        Pin::new(&mut self.sender).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_shutdown(context)
    }
}
