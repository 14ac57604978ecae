//! A pipe, socket, terminal or inotify queue that the guest waits on.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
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

    /// None at the end. It holds no buffer while it waits, and is safe to cancel.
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
