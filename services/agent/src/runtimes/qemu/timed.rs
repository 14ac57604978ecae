//! A pipe or socket to a QEMU or its file server, which may stall or drip: no read or write goes on past a deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionbio, retry_on_intr};

pub(super) struct Timed<T> {
    inner: T,
    deadline: Instant,
}

impl<T: AsFd> Timed<T> {
    pub fn new(inner: T, limit: Duration) -> io::Result<Self> {
        ioctl_fionbio(&inner, true)?;
        Ok(Self { inner, deadline: Instant::now() + limit })
    }

    pub fn restart(&mut self, limit: Duration) {
        self.deadline = Instant::now() + limit;
    }

    /// Repeats `attempt` whenever it may no longer block.
    pub fn when<R>(
        &mut self,
        ready: PollFlags,
        mut attempt: impl FnMut(&mut T) -> io::Result<R>,
    ) -> io::Result<R> {
        loop {
            let left = self.deadline.checked_duration_since(Instant::now());
            let left = left.ok_or_else(|| io::Error::new(ErrorKind::TimedOut, "its machine is stuck"))?;
            match attempt(&mut self.inner) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            let left = Timespec::try_from(left).map_err(io::Error::other)?;
            retry_on_intr(|| poll(&mut [PollFd::new(&self.inner, ready)], Some(&left)))?;
        }
    }
}

impl<T: AsFd + Read> Read for Timed<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when(PollFlags::IN, |inner| inner.read(buffer))
    }
}

impl<T: AsFd + Write> Write for Timed<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when(PollFlags::OUT, |inner| inner.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
