//! A connection to NATS for the subjects that tenants and agents publish on.
//!
//! NATS passes any subject and header on as it came, and async-nats drops its connection at one that it cannot
//! parse. It also queues up to 65,536 messages of any size for each subscription. This connection reads a message
//! by its lengths alone, and shows it to its owner before anything is copied or queued.

mod dial;
mod wire;

use std::io;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::connection::{Bus, PING_INTERVAL};
use crate::error::BusError;
use dial::{Socket, dial};
use wire::Operation;
pub use wire::{Delivery, Outgoing};

const READ_BYTES: usize = 64 << 10;
/// A flood must leave time for other tasks. But on a busy server their round is long, and a reader that took little
/// in each would fall behind until NATS cut it off.
const YIELD_AFTER_BYTES: usize = 4 << 20;
const WRITE_BYTES: usize = 512 << 10;
/// With fewer messages than this to send, the writer waits a round for more.
const SHORT_QUEUE: usize = 256;
const MAX_UNSENT: usize = 65_536;
/// Past this many, a ping or a pong is on its way already.
const MAX_UNSENT_COMMANDS: usize = 16;

pub struct RawConnection {
    route: Route,
    link: Link,
    outbox: mpsc::Sender<Outgoing>,
    unsent: mpsc::Receiver<Outgoing>,
}

/// What it takes to connect again.
struct Route {
    bus: Bus,
    name: String,
    /// Each is a subject, and may have a queue group after a space.
    subscriptions: Vec<String>,
}

struct Link {
    socket: Box<dyn Socket>,
    unread: BytesMut,
}

impl RawConnection {
    /// Returns once NATS has the subscriptions. It keeps their messages until [`Self::serve`] reads them.
    pub async fn open(bus: &Bus, purpose: &str, subscriptions: Vec<String>) -> Result<Self, BusError> {
        let route = Route { bus: bus.clone(), name: format!("{} {purpose}", bus.name), subscriptions };
        let (outbox, unsent) = mpsc::channel(MAX_UNSENT);
        Ok(Self { link: route.connect().await?, route, outbox, unsent })
    }

    pub fn outbox(&self) -> mpsc::Sender<Outgoing> {
        self.outbox.clone()
    }

    /// Gives each message to `deliver`, which must not block. After a break it connects again, and returns if
    /// it cannot. If the future is dropped, the subscriptions end, and the connection stays for as long as an
    /// outbox does.
    pub async fn serve(self, deliver: impl FnMut(Delivery<'_>) + Send + 'static) -> BusError {
        let (_is_served, stopped) = oneshot::channel();
        let ended = tokio::spawn(self.run(deliver, stopped)).await;
        ended.unwrap_or_else(BusError::while_doing("read from NATS"))
    }

    async fn run(self, deliver: impl FnMut(Delivery<'_>), stopped: oneshot::Receiver<()>) -> BusError {
        let Self { route, mut link, outbox, mut unsent } = self;
        // While it listens it has an outbox of its own, so the writer does not end.
        let mut listener = Some((deliver, outbox));
        let mut stopped = stopped;
        loop {
            let (mut reader, writer) = tokio::io::split(link.socket);
            let (commands, unsent_commands) = mpsc::channel(MAX_UNSENT_COMMANDS);
            let bus = &route.bus;
            let unread = &mut link.unread;
            let reading = async {
                let Some((deliver, _)) = &mut listener else { return Ok(()) };
                tokio::select! {
                    outcome = read(bus, &mut reader, unread, &commands, Until::Broken, deliver) => return outcome,
                    _ = &mut stopped => {}
                }
                // What is on its way is still delivered, since its sender has not been told that nobody listens.
                if let Some((mut deliver, _outbox)) = listener.take() {
                    let lines = (0..route.subscriptions.len()).map(|id| format!("UNSUB {id}\r\n"));
                    let _ = commands.send(lines.collect::<String>() + "PING\r\n").await;
                    read(bus, &mut reader, unread, &commands, Until::Pong, &mut deliver).await?;
                }
                read(bus, &mut reader, unread, &commands, Until::Broken, &mut |_| {}).await
            };
            let outcome = tokio::select! {
                outcome = reading => outcome,
                outcome = write(writer, unsent_commands, &mut unsent) => outcome,
            };
            let (Err(error), Some(_)) = (outcome, &listener) else {
                return BusError::Unavailable("the subscription has ended".to_owned());
            };
            route
                .bus
                .drops
                .note("connections", &format!("{} broke, and connects again: {error}", route.name));
            link = match route.connect().await {
                Ok(link) => link,
                Err(error) => return error,
            };
        }
    }
}

impl Route {
    async fn connect(&self) -> Result<Link, BusError> {
        let mut link = Link { socket: dial(&self.bus, &self.name).await?, unread: BytesMut::new() };
        let lines =
            self.subscriptions.iter().enumerate().map(|(id, subject)| format!("SUB {subject} {id}\r\n"));
        let greeting = lines.collect::<String>() + "PING\r\n";
        let confirming = async { timeout(PING_INTERVAL, link.confirm(&greeting)).await? };
        confirming.await.map_err(BusError::while_doing("listen to the bus"))?;
        Ok(link)
    }
}

impl Link {
    /// Sends `greeting`, and waits for the pong. What comes before that stays unread.
    async fn confirm(&mut self, greeting: &str) -> io::Result<()> {
        self.socket.write_all(greeting.as_bytes()).await?;
        self.socket.flush().await?;
        let mut seen = 0;
        loop {
            match wire::parse(&self.unread[seen..])? {
                Some((Operation::Pong, _)) => return Ok(()),
                Some((Operation::Error(why), _)) => return Err(io::Error::other(why.into_owned())),
                Some((_, length)) => seen += length,
                None => fill(&mut self.socket, &mut self.unread).await?,
            }
        }
    }
}

async fn fill(reader: &mut (impl AsyncRead + Unpin), unread: &mut BytesMut) -> io::Result<()> {
    unread.reserve(READ_BYTES);
    match reader.read_buf(unread).await? {
        0 => Err(io::Error::other("NATS closed the connection")),
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Until {
    Pong,
    Broken,
}

async fn read(
    bus: &Bus,
    reader: &mut (impl AsyncRead + Unpin),
    unread: &mut BytesMut,
    commands: &mpsc::Sender<String>,
    until: Until,
    deliver: &mut impl FnMut(Delivery<'_>),
) -> io::Result<()> {
    let mut silences = 0;
    let mut since_yield = 0;
    loop {
        while let Some((operation, length)) = wire::parse(unread)? {
            let is_last = until == Until::Pong && matches!(operation, Operation::Pong);
            match operation {
                Operation::Message(delivery) => deliver(delivery),
                Operation::Ping => drop(commands.try_send("PONG\r\n".to_owned())),
                Operation::Error(why) => bus.drops.note("publishes", &format!("NATS refused it: {why}")),
                Operation::Pong | Operation::Other => {}
            }
            unread.advance(length);
            since_yield += length;
            if is_last {
                return Ok(());
            }
        }
        if since_yield >= YIELD_AFTER_BYTES {
            since_yield = 0;
            yield_now().await;
        }
        match timeout(PING_INTERVAL, fill(reader, unread)).await {
            Ok(Ok(())) => silences = 0,
            Ok(Err(error)) => return Err(error),
            Err(_) if silences == 2 => return Err(io::Error::other("NATS does not answer pings")),
            Err(_) => {
                silences += 1;
                let _ = commands.try_send("PING\r\n".to_owned());
            }
        }
    }
}

/// Returns once every outbox has been dropped, and all is sent.
async fn write(
    mut writer: impl AsyncWrite + Unpin,
    mut commands: mpsc::Receiver<String>,
    unsent: &mut mpsc::Receiver<Outgoing>,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    loop {
        let mut next = tokio::select! {
            biased;
            Some(command) = commands.recv() => {
                buffer.extend_from_slice(command.as_bytes());
                None
            }
            first = unsent.recv() => {
                let Some(first) = first else { return writer.shutdown().await };
                // The other replies that the same commit has woken then share one system call.
                if unsent.len() < SHORT_QUEUE {
                    yield_now().await;
                }
                Some(first)
            }
        };
        while let Some(message) = next {
            wire::publish(&mut buffer, &message);
            next = (buffer.len() < WRITE_BYTES).then(|| unsent.try_recv().ok()).flatten();
        }
        writer.write_all(&buffer).await?;
        writer.flush().await?;
        buffer.clear();
    }
}
