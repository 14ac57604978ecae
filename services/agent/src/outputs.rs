//! What tunnels reach on a worker: its guests, and the output of main commands.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_bus::internal::{Service, TunnelRequest};
use sandfleet_events::{Encoding, Logs, Uid};
use sandfleet_guest::tail::Tail;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::Instant;

use crate::driver::Driver;

const KEEP_FOR: Duration = Duration::from_mins(10);
const MOST_KEPT: usize = 1024;

/// The output of sandboxes that ended lately. It is in memory, so that nothing is left on disk.
#[derive(Default)]
pub(crate) struct Outputs(Mutex<VecDeque<(Uid, Instant, Tail)>>);

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

impl Outputs {
    fn recent(&self) -> MutexGuard<'_, VecDeque<(Uid, Instant, Tail)>> {
        let mut kept = self.0.lock().expect("nothing panics under this lock");
        while kept.len() > MOST_KEPT || kept.front().is_some_and(|(_, ended, _)| ended.elapsed() > KEEP_FOR) {
            kept.pop_front();
        }
        kept
    }

    pub fn keep(&self, sandbox: Uid, output: Tail) {
        self.recent().push_back((sandbox, Instant::now(), output));
    }

    pub async fn connect(
        self: Arc<Self>,
        driver: Arc<impl Driver>,
        request: TunnelRequest,
    ) -> Result<Box<dyn Io>, String> {
        if request.service == Service::Guest {
            let socket = driver.connect(request.sandbox).await;
            return Ok(Box::new(socket.map_err(|_| "it no longer runs")?));
        }
        let kept =
            || self.recent().iter().find(|(uid, ..)| *uid == request.sandbox).map(|(.., tail)| tail.clone());
        let tail = driver.output(request.sandbox).ok().or_else(kept).ok_or("its output is no longer kept")?;
        let logs = Logs {
            output: String::from_utf8_lossy(&tail.bytes).into_owned(),
            truncated: tail.is_truncated,
            written: tail.written,
        };
        Ok(Box::new(tokio::io::join(std::io::Cursor::new(Encoding::Json.encode(&logs)), tokio::io::sink())))
    }
}
