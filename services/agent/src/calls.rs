//! Counts the servers' calls to one guest. Each call is one HTTP request, on a stream of its own.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use sandfleet_guest_protocol::{ARCHIVE_PATH, FILES_PATH, PORTS_PATH};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::runtime::Io;

#[derive(Default)]
pub(crate) struct Calls {
    begun: AtomicU32,
    ended: AtomicU32,
    /// Open calls that a move would cut. A server takes any other call up again.
    fragile: AtomicU32,
}

impl Calls {
    /// A number that changes with each call. None while a call is open.
    pub fn count_if_none_is_open(&self) -> Option<u32> {
        let ended = self.ended.load(Relaxed);
        (self.begun.load(Relaxed) == ended).then_some(ended)
    }

    pub fn has_fragile(&self) -> bool {
        self.fragile.load(Relaxed) > 0
    }

    pub fn begin(self: &Arc<Self>, guest: Box<dyn Io>) -> Call {
        self.begun.fetch_add(1, Relaxed);
        self.fragile.fetch_add(1, Relaxed);
        Call { guest, calls: Arc::clone(self), is_fragile: None }
    }
}

pub(crate) struct Call {
    guest: Box<dyn Io>,
    calls: Arc<Calls>,
    /// None until the request's first bytes, and meanwhile the call counts as fragile.
    is_fragile: Option<bool>,
}

fn is_port_or_transfer(request: &[u8]) -> bool {
    let path = request.split(|&byte| byte == b' ').nth(1);
    path.is_none_or(|path| {
        [PORTS_PATH, FILES_PATH, ARCHIVE_PATH].iter().any(|route| {
            // The path of a file system's RPC starts like that of a transfer.
            let rest = path.strip_prefix(route.as_bytes());
            rest.is_some_and(|rest| !rest.first().is_some_and(u8::is_ascii_alphabetic))
        })
    })
}

impl AsyncRead for Call {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Call {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.is_fragile.is_none() && !*self.is_fragile.insert(is_port_or_transfer(bytes)) {
            self.calls.fragile.fetch_sub(1, Relaxed);
        }
        Pin::new(&mut self.guest).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest).poll_shutdown(cx)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.calls.ended.fetch_add(1, Relaxed);
        if self.is_fragile != Some(false) {
            self.calls.fragile.fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn any_open_call_is_activity_and_only_ports_and_transfers_hold_up_a_move() {
        let calls = Arc::<Calls>::default();
        for (request, is_fragile) in [
            ("GET /ports/8080 HTTP/1.1", true),
            ("POST /files?path=a HTTP/1.1", true),
            ("GET /archive HTTP/1.1", true),
            ("POST /filesystem.Filesystem/WatchDir HTTP/1.1", false),
            ("POST /process.Process/Start HTTP/1.1", false),
        ] {
            let before = calls.count_if_none_is_open().unwrap();
            let mut call = calls.begin(Box::new(tokio::io::empty()));
            call.write_all(request.as_bytes()).await.unwrap();
            call.write_all(b"GET /files in a body").await.unwrap();
            assert_eq!((calls.has_fragile(), calls.count_if_none_is_open()), (is_fragile, None), "{request}");
            drop(call);
            assert_eq!((calls.has_fragile(), calls.count_if_none_is_open()), (false, Some(before + 1)));
        }
    }
}
