//! The agent's end of a channel. It opens streams, and begins a session whenever it needs one and has none.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::handshake::{self, Codecs};
use super::input::{Break, Input};
use super::session::Session;
use super::stream::Stream;

/// A serial port drops what comes before the guest listens, so an unanswered greeting is repeated. Each gets twice
/// the time of the last, for a guest that is only slow.
const FIRST_GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_GREETING_TIMEOUT: Duration = Duration::from_mins(1);

type Request = oneshot::Sender<io::Result<Stream>>;

pub struct Channel {
    requests: mpsc::Sender<Request>,
}

struct Transport<R, W> {
    reader: R,
    writer: W,
    input: Input,
    is_unused: bool,
}

impl Channel {
    /// For a guest that has just been started. The future does the channel's I/O, so spawn it. It ends with the guest.
    pub fn new<R: AsyncRead + Unpin, W: AsyncWrite + Unpin>(
        reader: R,
        writer: W,
    ) -> (Self, impl Future<Output = ()>) {
        Self::over(Transport { reader, writer, input: Input::default(), is_unused: true })
    }

    /// Likewise for a guest that has talked with an agent before, wherever that talk was cut.
    pub fn resume<R: AsyncRead + Unpin, W: AsyncWrite + Unpin>(
        reader: R,
        writer: W,
    ) -> (Self, impl Future<Output = ()>) {
        Self::over(Transport { reader, writer, input: Input::default(), is_unused: false })
    }

    fn over<R: AsyncRead + Unpin, W: AsyncWrite + Unpin>(
        transport: Transport<R, W>,
    ) -> (Self, impl Future<Output = ()>) {
        let (requests, queue) = mpsc::channel(1);
        (Self { requests }, transport.serve(queue))
    }

    /// With no session it waits for the guest, which may be frozen, so callers limit the time. Safe to cancel.
    pub async fn open(&self) -> io::Result<Stream> {
        let closed = || io::Error::new(ErrorKind::NotConnected, "the guest has closed its channel");
        let (request, stream) = oneshot::channel();
        self.requests.send(request).await.map_err(|_| closed())?;
        stream.await.map_err(|_| closed())?
    }
}

impl<R: AsyncRead + Unpin, W: AsyncWrite + Unpin> Transport<R, W> {
    async fn serve(mut self, mut queue: mpsc::Receiver<Request>) {
        while let Some(mut first) = queue.recv().await {
            let greeted = tokio::select! {
                greeted = self.greet() => greeted,
                () = first.closed() => continue,
            };
            let Ok(codecs) = greeted else { return };
            let session = Session::default();
            let _ = first.send(session.open());
            let opening = async {
                while let Some(request) = queue.recv().await {
                    let _ = request.send(session.open());
                }
                // The streams that are open go on without the `Channel`.
                std::future::pending::<Break>().await
            };
            let Self { reader, writer, input, .. } = &mut self;
            let cause = tokio::select! {
                cause = session.run(codecs, input, reader, writer, None::<fn(Stream)>) => cause,
                cause = opening => cause,
            };
            if cause == Break::Closed {
                return;
            }
        }
    }

    async fn greet(&mut self) -> Result<Codecs, Break> {
        let mut limit = FIRST_GREETING_TIMEOUT;
        loop {
            let is_unused = std::mem::take(&mut self.is_unused);
            let greeting = handshake::greet(&mut self.input, &mut self.reader, &mut self.writer, is_unused);
            match timeout(limit, greeting).await {
                Ok(greeted) => return greeted,
                Err(_) => limit = (limit * 2).min(LONGEST_GREETING_TIMEOUT),
            }
        }
    }
}
