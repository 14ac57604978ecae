//! Moves bytes both ways between a local stream and the peer. Both ends of a tunnel run the same pump.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, try_join};
use futures::{FutureExt, Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::segment::{Segment, TunnelError};

pub(super) const SEGMENT_BYTES: usize = 64 << 10;
/// A read that fills its buffer gets a larger one next, so an idle tunnel holds little.
const FIRST_READ_BYTES: usize = 2 << 10;
/// How far a sender may run ahead of the reader at the far end. It bounds a tunnel's memory.
pub(super) const WINDOW: u64 = 512 << 10;
/// So small that a tenant's thousands of tunnels, opened at once, stay within what NATS keeps for one connection.
pub const MIN_WINDOW: u64 = 16 << 10;
/// A peer may report only each quarter of the widest window, so a sender must be able to run further ahead.
const MIN_SEND_WINDOW: u64 = WINDOW / 4 + SEGMENT_BYTES as u64;
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);

pub trait Peer {
    fn send(&self, segment: Segment) -> impl Future<Output = Result<(), TunnelError>> + Send;
}

/// Hears what one end of a tunnel holds, and sets how much may be on its way.
pub trait Meter: Send + Sync {
    fn window(&self) -> u64;

    fn note(&self, load: Load);

    /// What a segment of this size must wait for before it is sent or delivered, if anything.
    fn pace(&self, _bytes: usize) -> Option<BoxFuture<'_, ()>> {
        None
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Bytes that have arrived, and wait for the local reader.
    pub queued: u64,
    /// Bytes that either end has read.
    pub moved: u64,
    pub is_delivery_blocked: bool,
    pub is_sending_blocked: bool,
}

pub(super) struct Unmetered;

impl Meter for Unmetered {
    fn window(&self) -> u64 {
        WINDOW
    }

    fn note(&self, _: Load) {}
}

#[derive(Clone, Copy)]
struct Credit {
    consumed: u64,
    limit: u64,
}

struct Pump<'a, P> {
    peer: &'a P,
    meter: &'a dyn Meter,
    sent: AtomicU64,
    received: AtomicU64,
    consumed: AtomicU64,
    /// Once this much is consumed, the peer gets more credit.
    announce_at: AtomicU64,
    credit: watch::Sender<Credit>,
    is_delivery_blocked: AtomicBool,
    is_sending_blocked: AtomicBool,
    is_sent: watch::Sender<bool>,
    is_peer_cut_short: AtomicBool,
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
    pump_within(WINDOW, &Unmetered, io, inbound, peer).await
}

/// `first_credit` is what the peer takes before it has granted any.
pub(super) async fn pump_within(
    first_credit: u64,
    meter: &dyn Meter,
    io: impl AsyncRead + AsyncWrite,
    inbound: impl Stream<Item = Result<Segment, TunnelError>>,
    peer: &impl Peer,
) -> Result<(), TunnelError> {
    let pump = Pump {
        peer,
        meter,
        sent: AtomicU64::new(0),
        received: AtomicU64::new(0),
        consumed: AtomicU64::new(0),
        announce_at: AtomicU64::new(meter.window().clamp(MIN_WINDOW, WINDOW) / 4),
        credit: watch::Sender::new(Credit { consumed: 0, limit: first_credit }),
        is_delivery_blocked: AtomicBool::new(false),
        is_sending_blocked: AtomicBool::new(false),
        is_sent: watch::Sender::new(false),
        is_peer_cut_short: AtomicBool::new(false),
        peer_left: Notify::new(),
    };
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
    fn note_load(&self) {
        let consumed = self.consumed.load(Relaxed);
        let moved = consumed + self.credit.borrow().consumed;
        self.meter.note(Load {
            queued: self.received.load(Relaxed) - consumed,
            moved,
            is_delivery_blocked: self.is_delivery_blocked.load(Relaxed),
            is_sending_blocked: self.is_sending_blocked.load(Relaxed),
        });
    }

    async fn pace(&self, bytes: usize) {
        if let Some(turn) = self.meter.pace(bytes) {
            turn.await;
        }
    }

    /// Sets `is_blocked` for as long as `work` has to wait.
    async fn noting_block<T>(&self, is_blocked: &AtomicBool, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        if let Some(done) = work.as_mut().now_or_never() {
            return done;
        }
        is_blocked.store(true, Relaxed);
        self.note_load();
        let done = work.await;
        is_blocked.store(false, Relaxed);
        self.note_load();
        done
    }

    /// How many bytes may be sent from `offset`, once any may.
    async fn room_after(&self, offset: u64) -> usize {
        let mut changes = self.credit.subscribe();
        loop {
            let Credit { consumed, limit } = *changes.borrow_and_update();
            let limit = limit.min(consumed + self.meter.window().clamp(MIN_SEND_WINDOW, WINDOW));
            if limit > offset {
                return (limit - offset) as usize;
            }
            let _ = changes.changed().await;
        }
    }

    async fn send(&self, reader: impl AsyncRead) -> Result<(), TunnelError> {
        let mut reader = pin!(reader);
        let mut read_bytes = FIRST_READ_BYTES;
        loop {
            let offset = self.sent.load(Relaxed);
            let room = self.noting_block(&self.is_sending_blocked, self.room_after(offset)).await;
            let mut bytes = Vec::with_capacity(read_bytes);
            let mut source = reader.as_mut().take(room.min(read_bytes) as u64);
            let mut read = source.read_buf(&mut bytes).await;
            // A message costs more than its bytes, so a writer that has filled a small buffer gets a turn to add more.
            while read.as_ref().is_ok_and(|&length| length >= MIN_WINDOW as usize) && source.limit() > 0 {
                yield_now().await;
                read = source.read_buf(&mut bytes).now_or_never().unwrap_or(Ok(0));
            }
            let end = offset + bytes.len() as u64;
            if end > offset {
                self.pace(bytes.len()).await;
                read_bytes = (bytes.len() * 4).clamp(FIRST_READ_BYTES, SEGMENT_BYTES);
                self.peer.send(Segment::Data { offset, bytes: bytes.into() }).await?;
                self.sent.store(end, Relaxed);
            }
            // A reset would drop the bytes that wait at the far end.
            if end == offset || read.is_err() {
                return self.peer.send(Segment::End { offset: end, is_cut_short: read.is_err() }).await;
            }
        }
    }

    async fn deliver(
        &self,
        mut arrived: mpsc::UnboundedReceiver<Bytes>,
        writer: impl AsyncWrite,
    ) -> Result<(), TunnelError> {
        let mut writer = pin!(writer);
        while let Some(bytes) = arrived.recv().await {
            // The peer's credit follows delivery, so this paces the peer too.
            self.pace(bytes.len()).await;
            if self.noting_block(&self.is_delivery_blocked, writer.write_all(&bytes)).await.is_err() {
                // The local side has stopped reading, but what it wrote before must still get through.
                drop(self.is_sent.subscribe().wait_for(|&is_sent| is_sent).await);
                return Err(broken("the other end has closed"));
            }
            let consumed = self.consumed.fetch_add(bytes.len() as u64, Relaxed) + bytes.len() as u64;
            self.note_load();
            if consumed >= self.announce_at.load(Relaxed) {
                self.announce().await?;
            }
        }
        if self.is_peer_cut_short.load(Relaxed) {
            return Err(broken("its connection broke"));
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
        let mut inbound = pin!(inbound);
        let mut arrivals = Some(arrivals);
        let mut received = 0;
        let error = loop {
            let segment = match timeout(SILENCE_TIMEOUT, inbound.next()).await {
                Ok(Some(Ok(segment))) => segment,
                Ok(Some(Err(error))) => break error,
                Ok(None) | Err(_) => break broken("the other end fell silent"),
            };
            match segment {
                Segment::Data { offset, .. }
                | Segment::End { offset, .. }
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
                        self.received.store(received, Relaxed);
                        self.note_load();
                        let _ = arrivals.send(bytes);
                    }
                }
                Segment::Progress { consumed, limit, .. } => {
                    // A segment that is being sent may not be counted yet.
                    let consumed = consumed.min(self.sent.load(Relaxed) + SEGMENT_BYTES as u64);
                    self.credit.send_modify(|credit| {
                        credit.consumed = credit.consumed.max(consumed);
                        credit.limit = credit.limit.max(limit.unwrap_or(consumed + WINDOW));
                    });
                    self.note_load();
                }
                Segment::End { is_cut_short, .. } => {
                    self.is_peer_cut_short.store(is_cut_short, Relaxed);
                    arrivals = None;
                }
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
            sleep(KEEPALIVE_INTERVAL).await;
            if let Err(error) = self.announce().await {
                return error;
            }
        }
    }

    async fn announce(&self) -> Result<(), TunnelError> {
        let consumed = self.consumed.load(Relaxed);
        let window = self.meter.window().clamp(MIN_WINDOW, WINDOW);
        self.announce_at.store(consumed + window / 4, Relaxed);
        let limit = Some(consumed + window);
        self.peer.send(Segment::Progress { sent: self.sent.load(Relaxed), consumed, limit }).await
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::mem::replace;
    use std::pin::Pin;
    use std::task::{Context, Poll};

    use futures::channel::mpsc::{UnboundedSender, unbounded};
    use tokio::io::{DuplexStream, ReadBuf, duplex};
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
        let (to_a, at_a) = unbounded();
        let (to_b, at_b) = unbounded();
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
        sleep(SILENCE_TIMEOUT * 10).await;
        assert!(!writing.is_finished());
        let mut read = Vec::new();
        b.read_to_end(&mut read).await.unwrap();
        assert!(read == text(3 << 20));
        drop(b);
        assert_eq!(outcome.await.unwrap(), Ok(()));
    }

    /// Remembers the most that was queued.
    struct Narrow(AtomicU64);

    impl Meter for Narrow {
        fn window(&self) -> u64 {
            MIN_WINDOW
        }

        fn note(&self, load: Load) {
            self.0.fetch_max(load.queued, Relaxed);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_narrow_window_bounds_the_queue_and_never_waits_for_a_keepalive() {
        let (to_a, at_a) = unbounded();
        let (to_b, at_b) = unbounded();
        let meter = Narrow(AtomicU64::new(0));
        let to_a = Wire(to_a, |_| 1);
        let to_b = Wire(to_b, |_| 1);
        let sent = text(3 << 20);
        let mut at_near = Vec::new();
        let mut at_far = Vec::new();
        let began = tokio::time::Instant::now();
        let [near, far] = [&mut at_near, &mut at_far].map(|read| tokio::io::join(&sent[..], read));
        let outcomes = tokio::join!(
            pump_within(WINDOW, &meter, near, at_a.map(Segment::decode), &to_b),
            pump_within(MIN_WINDOW, &Unmetered, far, at_b.map(Segment::decode), &to_a),
        );
        assert_eq!(outcomes, (Ok(()), Ok(())));
        assert!(at_near == sent && at_far == sent && began.elapsed() < KEEPALIVE_INTERVAL);
        assert!((1..=MIN_WINDOW).contains(&meter.0.load(Relaxed)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lost_segment_breaks_the_tunnel_even_if_it_was_the_last() {
        let [(mut a, _), (_b, outcome)] =
            tunnel(|segment| usize::from(!matches!(segment, Segment::Data { .. })));
        a.write_all(b"hello").await.unwrap();
        assert_eq!(outcome.await.unwrap(), Err(broken("part of the stream was lost on the way")));
    }

    #[tokio::test(start_paused = true)]
    async fn a_source_that_fails_delivers_what_it_gave_and_then_breaks_the_tunnel() {
        /// Fails once, and then looks as if it had ended, as a socket does.
        struct Reset(bool);

        impl AsyncRead for Reset {
            fn poll_read(mut self: Pin<&mut Self>, _: &mut Context, _: &mut ReadBuf) -> Poll<io::Result<()>> {
                Poll::Ready(if replace(&mut self.0, false) {
                    Err(io::ErrorKind::ConnectionReset.into())
                } else {
                    Ok(())
                })
            }
        }

        // The larger size fails while a segment is being topped up.
        for length in [5, 30 << 10] {
            let (to_a, at_a) = unbounded();
            let (to_b, at_b) = unbounded();
            let (to_a, to_b) = (Wire(to_a, |_| 1), Wire(to_b, |_| 1));
            let (sent, mut read) = (text(length), Vec::new());
            let source = tokio::io::join(AsyncReadExt::chain(&sent[..], Reset(true)), tokio::io::sink());
            let (_, outcome) = tokio::join!(
                pump(source, at_a.map(Segment::decode), &to_b),
                pump(tokio::io::join(tokio::io::empty(), &mut read), at_b.map(Segment::decode), &to_a),
            );
            assert_eq!(outcome, Err(broken("its connection broke")));
            assert!(read == sent);
        }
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
