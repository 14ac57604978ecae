//! Standard input and output as byte streams. The caller's may be non-blocking, so both wait their turn.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Gives at most `limit` bytes, and none at the end of the input.
pub async fn read_stdin(limit: usize) -> io::Result<Vec<u8>> {
    let read = move || {
        let stdin = rustix::stdio::stdin();
        let mut bytes = vec![0; limit];
        let count = match when_ready(stdin, PollFlags::IN, || rustix::io::read(stdin, &mut bytes[..])) {
            // As under nohup, which opens it for writing only.
            Err(Errno::BADF) => 0,
            count => count?,
        };
        bytes.truncate(count);
        Ok(bytes)
    };
    tokio::task::spawn_blocking(read).await?
}

pub async fn write_all(to: BorrowedFd<'static>, bytes: Vec<u8>) -> io::Result<()> {
    let write = move || {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            rest = &rest[when_ready(to, PollFlags::OUT, || rustix::io::write(to, rest))?..];
        }
        Ok(())
    };
    tokio::task::spawn_blocking(write).await?
}

fn when_ready(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match call() {
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, ready)], None)),
            Err(Errno::INTR) => {}
            outcome => return outcome,
        }
    }
}
