//! A pipe, socket, terminal or inotify queue that the guest waits on.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::buffer::spare_capacity;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::task::coop::consume_budget;

const READ_BYTES: usize = 64 << 10;

pub(crate) struct Descriptor(AsyncFd<OwnedFd>);

impl Descriptor {
    #[expect(unsafe_code, reason = "tokio has no safe way to wait on a terminal or on inotify")]
    pub fn new(descriptor: impl Into<OwnedFd>) -> io::Result<Self> {
        let descriptor = descriptor.into();
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        // SAFETY: an `OwnedFd` stays open, under one number, for as long as its owner lives.
        Ok(Self(unsafe { AsyncFd::register(descriptor) }?))
    }

    /// Tries `read` whenever there may be something to read, until it gives other than `WouldBlock`.
    pub async fn when_readable<T>(&self, mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        // A source that never runs dry must not keep the guest from its other work.
        consume_budget().await;
        self.0.async_io(Interest::READABLE, |_| read()).await
    }

    /// None at the end. No buffer is held during the wait. Safe to cancel.
    pub async fn read(&self) -> Option<Vec<u8>> {
        self.when_readable(|| self.read_now()).await.ok().filter(|bytes| !bytes.is_empty())
    }

    pub fn read_now(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(READ_BYTES);
        rustix::io::read(self, spare_capacity(&mut bytes))?;
        Ok(bytes)
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut guard = self.0.writable().await?;
            // A terminal that nothing holds open stays ready for ever, and takes nothing.
            if guard.ready().is_write_closed() {
                return Err(ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = guard.try_io(|descriptor| Ok(rustix::io::write(descriptor, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Tokio's own readers stop at a short read. Under gVisor they then miss an end that came with it.
impl AsyncRead for Descriptor {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.0.poll_read_ready(context))?;
            let was_closed = guard.ready().is_read_closed();
            match guard.try_io(|descriptor| Ok(rustix::io::read(descriptor, out.initialize_unfilled())?)) {
                Ok(read) => return Poll::Ready(read.map(|length| out.advance(length))),
                // A named pipe has a new writer, and would seem ready for ever.
                Err(_) if was_closed => return Poll::Ready(Ok(())),
                Err(_) => {}
            }
        }
    }
}

impl AsyncWrite for Descriptor {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut guard = ready!(self.0.poll_write_ready(context))?;
            let was_closed = guard.ready().is_write_closed();
            match guard.try_io(|descriptor| Ok(rustix::io::write(descriptor, bytes)?)) {
                Ok(written) => return Poll::Ready(written),
                Err(_) if was_closed => return Poll::Ready(Err(ErrorKind::BrokenPipe.into())),
                Err(_) => {}
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&*self, rustix::net::Shutdown::Write)?))
    }
}
