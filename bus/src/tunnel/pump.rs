//! Moves bytes both ways between a local stream and the peer. Both ends of a tunnel run the same pump.

use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures::future::try_join;
use futures::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use super::TunnelError;
use super::segment::Segment;

pub(super) const SEGMENT_BYTES: usize = 64 << 10;
/// How far a sender may run ahead of the reader at the far end. It bounds a tunnel's memory.
const WINDOW: u64 = 512 << 10;
const KEEPALIVE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(15);

pub trait Peer {
    fn send(&self, segment: Segment) -> impl Future<Output = Result<(), TunnelError>> + Send;
}

struct Pump<'a, P> {
    peer: &'a P,
    sent: AtomicU64,
    consumed: AtomicU64,
    peer_consumed: watch::Sender<u64>,
    is_sent: watch::Sender<bool>,
    /// The peer has sent all that it will, and is gone.
    peer_left: Notify,
}

fn broken(why: &str) -> TunnelError {
    TunnelError::Broken(why.to_owned())
}

pub async fn pump(
    io: impl AsyncRead + AsyncWrite,
    inbound: impl Stream<Item = Result<Segment, TunnelError>>,
    peer: &impl Peer,
) -> Result<(), TunnelError> {
    let (sent, consumed, peer_consumed, is_sent, peer_left) = Default::default();
    let pump = Pump { peer, sent, consumed, peer_consumed, is_sent, peer_left };
    let (reader, writer) = tokio::io::split(io);
    // The window bounds this queue.
    let (arrivals, arrived) = mpsc::unbounded_channel();
    let sending = async {
        tokio::select! {
            outcome = pump.send(reader) => outcome?,
            () = pump.peer_left.notified() => {}
        }
        pump.is_sent.send_replace(true);
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = try_join(sending, pump.deliver(arrived, writer)) => outcome.map(drop),
        error = pump.receive(inbound, arrivals) => Err(error),
        error = pump.keep_alive() => Err(error),
    };
    if let Err(error) = &outcome {
        let _ = peer.send(Segment::Reset(error.to_string())).await;
    }
    outcome
}

impl<P: Peer> Pump<'_, P> {
    async fn send(&self, reader: impl AsyncRead) -> Result<(), TunnelError> {
        let (mut reader, mut credit) = (pin!(reader), self.peer_consumed.subscribe());
        loop {
            let offset = self.sent.load(Relaxed);
            let has_credit =
                |consumed: &u64| offset + SEGMENT_BYTES as u64 <= consumed.saturating_add(WINDOW);
            drop(credit.wait_for(has_credit).await);
            let mut bytes = Vec::with_capacity(SEGMENT_BYTES);
            // A local stream that fails has no more to say, like one that ends.
            if reader.read_buf(&mut bytes).await.unwrap_or(0) == 0 {
                return self.peer.send(Segment::End { offset }).await;
            }
            let end = offset + bytes.len() as u64;
            self.peer.send(Segment::Data { offset, bytes: bytes.into() }).await?;
            self.sent.store(end, Relaxed);
        }
    }

    async fn deliver(
        &self,
        mut arrived: mpsc::UnboundedReceiver<Bytes>,
        writer: impl AsyncWrite,
    ) -> Result<(), TunnelError> {
        let (mut writer, mut announced) = (pin!(writer), 0);
        while let Some(bytes) = arrived.recv().await {
            if writer.write_all(&bytes).await.is_err() {
                // The local side has stopped reading, but what it wrote before must still get through.
                drop(self.is_sent.subscribe().wait_for(|&is_sent| is_sent).await);
                return Err(broken("the other end has closed"));
            }
            let consumed = self.consumed.fetch_add(bytes.len() as u64, Relaxed) + bytes.len() as u64;
            if consumed - announced >= WINDOW / 4 {
                announced = consumed;
                self.announce().await?;
            }
        }
        let _ = writer.shutdown().await;
        Ok(())
    }

    /// Returns only if the peer's stream breaks before its end.
    async fn receive(
        &self,
        inbound: impl Stream<Item = Result<Segment, TunnelError>>,
        arrivals: mpsc::UnboundedSender<Bytes>,
    ) -> TunnelError {
        let (mut inbound, mut arrivals, mut received) = (pin!(inbound), Some(arrivals), 0);
        let error = loop {
            let segment = match timeout(PATIENCE, inbound.next()).await {
                Ok(Some(Ok(segment))) => segment,
                Ok(Some(Err(error))) => break error,
                Ok(None) | Err(_) => break broken("the other end fell silent"),
            };
            match segment {
                Segment::Data { offset, .. }
                | Segment::End { offset }
                | Segment::Progress { sent: offset, .. }
                    if offset > received =>
                {
                    break broken("part of the stream was lost on the way");
                }
                Segment::Data { offset, bytes } if offset == received => {
                    received += bytes.len() as u64;
                    if received > self.consumed.load(Relaxed) + WINDOW {
                        break broken("the other end sent more than its credit");
                    }
                    if let Some(arrivals) = arrivals.as_ref().filter(|_| !bytes.is_empty()) {
                        let _ = arrivals.send(bytes);
                    }
                }
                Segment::Progress { consumed, .. } => {
                    self.peer_consumed.send_modify(|known| *known = consumed.max(*known))
                }
                Segment::End { .. } => arrivals = None,
                Segment::Reset(why) => break TunnelError::Broken(why),
                Segment::Data { .. } | Segment::Open(_) => {}
            }
        };
        if arrivals.is_some() {
            return error;
        }
        // Everything has arrived, so a slow reader may take its time.
        self.peer_left.notify_one();
        std::future::pending().await
    }

    async fn keep_alive(&self) -> TunnelError {
        loop {
            sleep(KEEPALIVE).await;
            if let Err(error) = self.announce().await {
                return error;
            }
        }
    }

    async fn announce(&self) -> Result<(), TunnelError> {
        self.peer
            .send(Segment::Progress { sent: self.sent.load(Relaxed), consumed: self.consumed.load(Relaxed) })
            .await
    }
}

#[cfg(test)]
mod tests {
    use futures::channel::mpsc::{UnboundedSender, unbounded};
    use tokio::io::{DuplexStream, duplex};
    use tokio::task::JoinHandle;

    use super::*;

    /// Delivers each segment as many times as `copies` says.
    struct Wire(UnboundedSender<Bytes>, fn(&Segment) -> usize);

    impl Peer for Wire {
        async fn send(&self, segment: Segment) -> Result<(), TunnelError> {
            (0..self.1(&segment)).for_each(|_| drop(self.0.unbounded_send(segment.encode())));
            Ok(())
        }
    }

    fn tunnel(copies: fn(&Segment) -> usize) -> [(DuplexStream, JoinHandle<Result<(), TunnelError>>); 2] {
        let ((to_a, at_a), (to_b, at_b)) = (unbounded(), unbounded());
        [(to_b, at_a), (to_a, at_b)].map(|(outbound, inbound)| {
            let (near, far) = duplex(SEGMENT_BYTES);
            let inbound = inbound.map(Segment::decode).chain(futures::stream::pending());
            (near, tokio::spawn(async move { pump(far, inbound, &Wire(outbound, copies)).await }))
        })
    }

    fn text(length: usize) -> Vec<u8> {
        (0..length).map(|position| (position % 251) as u8).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_stops_the_writer_and_gets_every_byte_once() {
        let [(mut a, _), (mut b, outcome)] = tunnel(|_| 2);
        let writing = tokio::spawn(async move { a.write_all(&text(3 << 20)).await });
        sleep(PATIENCE * 10).await;
        assert!(!writing.is_finished());
        let mut read = Vec::new();
        b.read_to_end(&mut read).await.unwrap();
        assert!(read == text(3 << 20));
        drop(b);
        assert_eq!(outcome.await.unwrap(), Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lost_segment_breaks_the_tunnel_even_if_it_was_the_last() {
        let [(mut a, _), (_b, outcome)] =
            tunnel(|segment| usize::from(!matches!(segment, Segment::Data { .. })));
        a.write_all(b"hello").await.unwrap();
        assert_eq!(outcome.await.unwrap(), Err(broken("part of the stream was lost on the way")));
    }

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_dies_is_noticed() {
        let [(_a, outcome), _b] = tunnel(|_| 0);
        assert_eq!(outcome.await.unwrap(), Err(broken("the other end fell silent")));
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_hangs_up_ends_an_endless_writer() {
        let [(mut a, outcome), (b, _)] = tunnel(|_| 1);
        drop(b);
        while a.write_all(&text(4096)).await.is_ok() {}
        assert_eq!(outcome.await.unwrap(), Ok(()));
    }
}
