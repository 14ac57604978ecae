//! Channels on real pipes, sockets and terminals, with agents that die and lines that lose bytes.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::join_all;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::frame::{Codec, Frame, MAX_FRAME_BYTES, MAX_PAYLOAD_BYTES};
use super::handshake::{self, HELLO};
use super::input::Input;
use super::table::{OWN_UNSENT_BYTES, SHARED_UNSENT_BYTES};
use super::{Channel, Listener, MAX_STREAMS, Stream, WINDOW_BYTES};

/// Only a failing test waits this long.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
enum Medium {
    Pipes,
    Socket,
    Terminal,
}

struct End {
    reader: Receiver,
    writer: Sender,
}

impl End {
    fn new(input: OwnedFd, output: OwnedFd) -> Self {
        [&input, &output].into_iter().for_each(|end| rustix::io::ioctl_fionbio(end, true).unwrap());
        Self {
            reader: Receiver::from_owned_fd_unchecked(input).unwrap(),
            writer: Sender::from_owned_fd_unchecked(output).unwrap(),
        }
    }

    fn both_ways(descriptor: OwnedFd) -> Self {
        Self::new(descriptor.try_clone().unwrap(), descriptor)
    }
}

impl Medium {
    fn ends(self) -> [End; 2] {
        match self {
            Self::Pipes => {
                let [down, up] = [(); 2].map(|()| io::pipe().unwrap());
                [End::new(up.0.into(), down.1.into()), End::new(down.0.into(), up.1.into())]
            }
            Self::Socket => {
                <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| End::both_ways(socket.into()))
            }
            Self::Terminal => {
                let near = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
                unlockpt(&near).unwrap();
                let name = ptsname(&near, Vec::new()).unwrap();
                let far = rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY, Mode::empty()).unwrap();
                let mut settings = tcgetattr(&far).unwrap();
                settings.make_raw();
                tcsetattr(&far, OptionalActions::Now, &settings).unwrap();
                [near, far].map(End::both_ways)
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Nothing more is written, as when the writer's process dies.
    Death,
    LostByte,
    WrongByte,
}

/// A writer that meets its fault after so many bytes.
struct Faulty<W> {
    writer: W,
    bytes_left: usize,
    fault: Fault,
    struck: Option<oneshot::Sender<()>>,
}

impl<W> Faulty<W> {
    fn new(writer: W, fault: Fault, bytes_left: usize) -> (Self, oneshot::Receiver<()>) {
        let (struck, has_struck) = oneshot::channel();
        (Self { writer, bytes_left, fault, struck: Some(struck) }, has_struck)
    }
}

impl<W: AsyncWrite + Unpin> AsyncWrite for Faulty<W> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let writer = Pin::new(&mut this.writer);
        if this.bytes_left > 0 {
            let length = ready!(writer.poll_write(context, &bytes[..bytes.len().min(this.bytes_left)]))?;
            this.bytes_left -= length;
            return Poll::Ready(Ok(length));
        }
        let outcome = match this.fault {
            Fault::Death => Poll::Pending,
            Fault::LostByte => Poll::Ready(Ok(1)),
            Fault::WrongByte => Poll::Ready(ready!(writer.poll_write(context, &[!bytes[0]]))),
        };
        if outcome.is_ready() {
            this.bytes_left = usize::MAX;
        }
        let _ = this.struck.take().map(|struck| struck.send(()));
        outcome
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Begins with its own length, and is full of what looks like a greeting.
fn message(length: usize) -> Vec<u8> {
    let part = [HELLO, &length.to_be_bytes()[..], b"O\0\0\0\x01\0\0\0\0"].concat();
    [&length.to_be_bytes()[..], &part.repeat(length / part.len() + 1)[..length]].concat()
}

/// What one end of a stream has read.
struct Heard {
    bytes: Vec<u8>,
    is_whole: bool,
}

impl Heard {
    async fn of(mut reader: impl AsyncRead + Unpin) -> Self {
        let mut bytes = Vec::new();
        let is_whole = reader.read_to_end(&mut bytes).await.is_ok();
        Self { bytes, is_whole }
    }

    fn assert_is_true_to(&self, sent: &[u8]) {
        assert!(sent.starts_with(&self.bytes), "a stream has a wrong byte");
        assert!(!self.is_whole || self.bytes.len() == sent.len(), "a part of a stream passed for the whole");
    }
}

/// A guest that answers each message, once it has all of it, with the same. It checks all that it hears.
async fn echo(mut reader: impl AsyncRead + Unpin, mut writer: impl AsyncWrite + Unpin) {
    let (mut listener, (accepted, mut streams)) = (Listener::default(), mpsc::unbounded_channel::<Stream>());
    let listening = async {
        loop {
            listener.serve(&mut reader, &mut writer, |stream| accepted.send(stream).unwrap()).await;
        }
    };
    let streams = futures::stream::poll_fn(|context| streams.poll_recv(context));
    let answering = futures::StreamExt::for_each_concurrent(streams, None, |mut stream| async move {
        let heard = Heard::of(&mut stream).await;
        match heard.bytes.first_chunk() {
            Some(length) => heard.assert_is_true_to(&message(usize::from_be_bytes(*length))),
            None => assert!(!heard.is_whole),
        }
        if heard.is_whole {
            let _ = stream.write_all(&heard.bytes).await;
        }
    });
    tokio::join!(listening, answering);
}

/// Whether the whole answer came.
async fn call(channel: &Channel, length: usize) -> bool {
    let (mut stream, sent) = (channel.open().await.unwrap(), message(length));
    if stream.write_all(&sent).await.is_err() || stream.shutdown().await.is_err() {
        return false;
    }
    let heard = Heard::of(stream).await;
    heard.assert_is_true_to(&sent);
    heard.is_whole
}

async fn call_all(channel: &Channel, lengths: &[usize]) -> bool {
    !join_all(lengths.iter().map(|&length| call(channel, length))).await.contains(&false)
}

/// Each agent but the last dies after its number of bytes, or once its calls are answered.
async fn outlive_agents(medium: Medium, lengths: &[usize], deaths: &[usize]) {
    let [mut agent, guest] = medium.ends();
    let agents = async {
        for &bytes in deaths {
            let (writer, has_died) = Faulty::new(&mut agent.writer, Fault::Death, bytes);
            let (channel, io) = Channel::resume(&mut agent.reader, writer);
            tokio::select! {
                () = io => panic!("the transport closed"),
                are_whole = call_all(&channel, lengths) => assert!(are_whole),
                _ = has_died => {}
            }
        }
        let (channel, io) = Channel::resume(&mut agent.reader, &mut agent.writer);
        tokio::select! {
            () = io => panic!("the transport closed"),
            are_whole = call_all(&channel, lengths) => assert!(are_whole),
        }
    };
    tokio::select! {
        () = echo(guest.reader, guest.writer) => panic!("the guest ended"),
        done = timeout(TEST_TIMEOUT, agents) => done.expect("the channel is stuck"),
    }
}

fn block_on(is_time_paused: bool, test: impl Future<Output = ()>) {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().start_paused(is_time_paused).build().unwrap().block_on(test);
}

fn lengths() -> impl Strategy<Value = Vec<usize>> {
    proptest::collection::vec(prop_oneof![3 => 0..200_usize, 1 => 0..2 * WINDOW_BYTES], 1..5)
}

fn offset() -> impl Strategy<Value = usize> {
    prop_oneof![0..300_usize, MAX_FRAME_BYTES..MAX_FRAME_BYTES + 300, 0..4 * WINDOW_BYTES]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_next_agent_takes_the_channel_up_wherever_the_last_one_died(
        medium in prop_oneof![Just(Medium::Pipes), Just(Medium::Socket), Just(Medium::Terminal)],
        lengths in lengths(),
        deaths in proptest::collection::vec(offset(), 1..4),
    ) {
        block_on(false, outlive_agents(medium, &lengths, &deaths));
    }

    #[test]
    fn a_lost_or_wrong_byte_in_either_direction_alters_no_stream_and_the_channel_recovers(
        fault in prop_oneof![Just(Fault::LostByte), Just(Fault::WrongByte)],
        lengths in lengths(),
        down in offset(),
        up in offset(),
    ) {
        block_on(true, async {
            let (agent, guest) = tokio::io::duplex(4096);
            let [agent, guest] = [agent, guest].map(tokio::io::split);
            let (channel, io) = Channel::new(agent.0, Faulty::new(agent.1, fault, down).0);
            tokio::spawn(io);
            // A frame that lacks a byte is noticed once more bytes follow it.
            let busy = async {
                loop {
                    sleep(Duration::from_secs(1)).await;
                    call_in_background(&channel).await;
                }
            };
            let calls = async {
                let mut failures = 0;
                while !call_all(&channel, &lengths).await {
                    failures += 1;
                }
                failures
            };
            tokio::select! {
                () = echo(guest.0, Faulty::new(guest.1, fault, up).0) => panic!("the guest ended"),
                () = busy => {}
                failures = timeout(TEST_TIMEOUT, calls) => assert!(failures.expect("the channel is stuck") <= 2),
            }
        });
    }
}

/// Sends a frame's worth each way.
async fn call_in_background(channel: &Channel) {
    let mut stream = channel.open().await.unwrap();
    tokio::spawn(async move {
        if stream.write_all(&message(MAX_FRAME_BYTES)).await.is_ok() && stream.shutdown().await.is_ok() {
            Heard::of(stream).await;
        }
    });
}

#[tokio::test]
async fn an_agent_can_die_after_any_byte_of_a_call() {
    for medium in [Medium::Pipes, Medium::Socket] {
        let deaths: Vec<_> = (MAX_FRAME_BYTES..MAX_FRAME_BYTES + 90).collect();
        outlive_agents(medium, &[5], &deaths).await;
    }
}

/// An agent's end, and the streams that its guest accepts.
fn connected() -> (Channel, mpsc::UnboundedReceiver<Stream>) {
    let (agent, guest) = tokio::io::duplex(MAX_FRAME_BYTES);
    let [agent, guest] = [agent, guest].map(tokio::io::split);
    let ((channel, io), (accepted, streams)) = (Channel::new(agent.0, agent.1), mpsc::unbounded_channel());
    tokio::spawn(io);
    tokio::spawn(async move {
        Listener::default().serve(guest.0, guest.1, |stream| drop(accepted.send(stream))).await
    });
    (channel, streams)
}

/// How much a stream takes before its writer has to wait.
async fn write_until_stalled(stream: &mut Stream) -> usize {
    let mut written = 0;
    while let Ok(length) = timeout(Duration::from_secs(5), stream.write(&[7; 10_000])).await {
        written += length.unwrap();
    }
    written
}

#[tokio::test(start_paused = true)]
async fn a_stalled_stream_takes_one_window_each_way_and_holds_up_no_other() {
    let (channel, mut streams) = connected();
    let mut near = channel.open().await.unwrap();
    let mut far = streams.recv().await.unwrap();
    assert_eq!(write_until_stalled(&mut near).await, WINDOW_BYTES);
    assert_eq!(write_until_stalled(&mut far).await, WINDOW_BYTES);

    let answering = async {
        let mut other = streams.recv().await.unwrap();
        let heard = Heard::of(&mut other).await;
        other.write_all(&heard.bytes).await.unwrap();
    };
    assert!(tokio::join!(call(&channel, 4 * WINDOW_BYTES), answering).0);

    drop(near);
    let heard = Heard::of(&mut far).await;
    assert!(heard.is_whole && heard.bytes == [7; WINDOW_BYTES]);
    assert_eq!(far.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

#[tokio::test(start_paused = true)]
async fn streams_are_bounded_and_a_closed_one_makes_room() {
    let (channel, _streams) = connected();
    let mut open = Vec::new();
    for _ in 0..MAX_STREAMS {
        open.push(channel.open().await.unwrap());
    }
    assert_eq!(channel.open().await.err().unwrap().kind(), io::ErrorKind::QuotaExceeded);
    open.pop();
    sleep(Duration::from_secs(1)).await;
    assert!(channel.open().await.is_ok());
}

#[tokio::test]
async fn what_a_guest_has_shut_down_arrives_though_the_guest_exits_at_once() {
    let [agent, guest] = Medium::Pipes.ends();
    let (channel, io) = Channel::new(agent.reader, agent.writer);
    tokio::spawn(io);
    tokio::spawn(async move {
        let (mut listener, (accepted, mut streams)) = (Listener::default(), mpsc::unbounded_channel());
        let last_words = async {
            let mut stream: Stream = streams.recv().await.unwrap();
            stream.write_all(b"ready").await.unwrap();
            stream.shutdown().await.unwrap();
        };
        tokio::select! {
            _ = listener.serve(guest.reader, guest.writer, |stream| drop(accepted.send(stream))) => {}
            () = last_words => {}
        }
    });
    let mut stream = channel.open().await.unwrap();
    while stream.write_all(&[0; 10_000]).await.is_ok() {}
    let heard = Heard::of(stream).await;
    assert!(heard.is_whole && heard.bytes == b"ready");
    assert_eq!(channel.open().await.err().unwrap().kind(), io::ErrorKind::NotConnected);
}

#[tokio::test]
async fn a_guest_that_waits_for_its_backlog_loses_no_answer_by_exiting() {
    let [agent, guest] = Medium::Pipes.ends();
    let (channel, io) = Channel::new(agent.reader, agent.writer);
    tokio::spawn(io);
    tokio::spawn(async move {
        let (mut listener, (accepted, mut streams)) = (Listener::default(), mpsc::unbounded_channel());
        let backlog = listener.backlog();
        let answering = async {
            let mut stream: Stream = streams.recv().await.unwrap();
            stream.write_all(&[7; WINDOW_BYTES]).await.unwrap();
            drop(stream);
            backlog.until_sent().await;
        };
        tokio::select! {
            _ = listener.serve(guest.reader, guest.writer, |stream| drop(accepted.send(stream))) => {}
            () = answering => {}
        }
    });
    let heard = Heard::of(channel.open().await.unwrap()).await;
    assert!(heard.is_whole && heard.bytes == [7; WINDOW_BYTES]);
}

/// Plays a guest that sends these frames on the first stream.
async fn misbehave(mut guest: DuplexStream, frames: Vec<Frame<'static>>) -> DuplexStream {
    let nonce = handshake::nonce_after(HELLO, &mut Input::default(), &mut guest).await.unwrap();
    let mut codec: Codec = handshake::welcome(nonce, &mut guest).await.unwrap().sending;
    let mut bytes = Vec::new();
    frames.into_iter().for_each(|frame| codec.encode(1, frame, &mut bytes));
    guest.write_all(&bytes).await.unwrap();
    guest
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_stops_reading_makes_its_agent_keep_a_bounded_amount() {
    const STREAMS: usize = 40;
    let (agent, guest) = tokio::io::duplex(100);
    let (reader, writer) = tokio::io::split(agent);
    let (channel, io) = Channel::new(reader, writer);
    tokio::spawn(io);
    let (_first, _guest) = tokio::join!(channel.open(), misbehave(guest, Vec::new()));
    let mut kept = 0;
    for _ in 0..STREAMS {
        let taken = write_until_stalled(&mut channel.open().await.unwrap()).await;
        assert!(taken >= OWN_UNSENT_BYTES);
        kept += taken;
    }
    assert!(kept <= SHARED_UNSENT_BYTES + STREAMS * OWN_UNSENT_BYTES + 2 * MAX_FRAME_BYTES, "{kept}");
}

#[tokio::test]
async fn more_streams_than_share_the_room_all_get_through() {
    outlive_agents(Medium::Pipes, &[WINDOW_BYTES + 1; 20], &[]).await;
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_breaks_the_rules_ends_its_session_and_takes_no_more_memory() {
    static FULL: [u8; MAX_PAYLOAD_BYTES] = [0; _];
    for frames in [vec![Frame::Data(&FULL); 5], vec![Frame::Credit(1)], vec![Frame::Open]] {
        let (agent, guest) = tokio::io::duplex(2 * WINDOW_BYTES);
        let (reader, writer) = tokio::io::split(agent);
        let (channel, io) = Channel::new(reader, writer);
        tokio::spawn(io);
        let (stream, _guest) = tokio::join!(channel.open(), misbehave(guest, frames));
        sleep(Duration::from_secs(1)).await;
        let heard = timeout(TEST_TIMEOUT, Heard::of(stream.unwrap())).await.unwrap();
        assert!(!heard.is_whole && heard.bytes.len() <= WINDOW_BYTES);
    }
}
