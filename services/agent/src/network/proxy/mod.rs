//! The proxy: the part of an uplink that knows host names. It answers the sandbox's questions about them, carries the
//! TCP connections that a name decides, and adds headers to requests.
//!
//! It parses what sandboxes and hosts send, so it is a process of its own that can open no file and run no program.
//! The relay starts it for the first packet that needs it.

mod confinement;
mod connection;
mod dns;
mod http;
mod mask;
mod name_server;
mod opening;
mod resolver;
mod response;
mod tls;

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::EgressOrder;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::timeout;

use super::control::Update;
use super::netlink::Netlink;
use super::refusals::{Place, Reason, Refused};
use super::rules::Rules;
use mask::Secrets;
use resolver::Resolver;
pub(super) use resolver::NAMES_FILE;
use tls::Interceptor;

/// The parsers of hostile input, for the fuzzer.
pub mod parsers {
    pub use super::dns::{Addresses, Query};
    pub use super::mask::{Masker, Secrets, WebSocketFrames};
    pub use super::opening::Opening;
}

/// On every address of the proxy's own loopback.
pub(super) const PORT: u16 = 4000;
pub(super) const MAX_QUERY_BYTES: usize = 1024;
/// Each takes up to three descriptors, and about 200 KiB while it is busy.
const MAX_CONNECTIONS: usize = 1024;
/// A further one is dropped, and the sandbox asks again.
const MAX_QUERIES: usize = 256;
const MAX_UNSENT_MESSAGES: usize = 2 * (MAX_CONNECTIONS + MAX_QUERIES);
const CHANNEL_BUFFER_BYTES: usize = 64 << 10;
/// For slirp to connect, once the relay has passed it a SYN.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) enum ToProxy {
    Update(Rc<Update>),
    Fleet(Vec<Ipv4Addr>),
    /// The sandbox wants a connection to `peer`, which would arrive at `alias`.
    Open { alias: Ipv4Addr, peer: SocketAddrV4 },
    Query { own_port: u16, query: Vec<u8> },
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToRelay {
    Opened { alias: Ipv4Addr, is_open: bool },
    Answer { own_port: u16, answer: Vec<u8> },
    Refused(Refused),
}

/// All that the proxy keeps of the uplink's descriptors.
pub(super) struct Files {
    pub channel: std::os::unix::net::UnixStream,
    pub listener: std::net::TcpListener,
    pub names: File,
}

struct Policy {
    rules: Rules,
    order: EgressOrder,
    interceptor: Option<Rc<Interceptor>>,
    secrets: Arc<Secrets>,
}

impl Policy {
    fn new(rules: Rules, update: &Update) -> anyhow::Result<Self> {
        Ok(Self {
            rules: Rules { own: update.order.policy.egress.clone(), ..rules },
            order: update.order.clone(),
            interceptor: update.interception.as_ref().map(Interceptor::new).transpose()?.map(Rc::new),
            secrets: Arc::new(Secrets::of(&update.order)),
        })
    }

    /// Only a lookup can show that a server is the host's, so a name that may not be looked up gets none.
    fn adds_headers(&self, name: &str) -> bool {
        !self.order.headers_for(name).is_empty() && self.rules.check_lookup(name).is_ok()
    }
}

struct Proxy {
    policy: watch::Sender<Policy>,
    host: Netlink,
    resolver: Resolver,
    to_relay: mpsc::Sender<ToRelay>,
    /// The connections that slirp is about to make, by their aliases.
    awaited: RefCell<HashMap<Ipv4Addr, oneshot::Sender<TcpStream>>>,
}

/// Returns when the relay has ended.
pub(super) fn run(files: Files, rules: Rules, update: &Update) -> anyhow::Result<()> {
    let Files { channel, listener, names } = files;
    channel.set_nonblocking(true)?;
    listener.set_nonblocking(true)?;
    let (to_relay, unsent) = mpsc::channel(MAX_UNSENT_MESSAGES);
    let proxy = Rc::new(Proxy {
        host: Netlink::open()?,
        resolver: Resolver::new(rules.operator.dns, names),
        policy: watch::Sender::new(Policy::new(rules, update)?),
        to_relay,
        awaited: RefCell::default(),
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    confinement::enter()?;
    LocalSet::new().block_on(&runtime, async {
        let (from_relay, to_relay) = UnixStream::from_std(channel)?.into_split();
        let listener = TcpListener::from_std(listener)?;
        tokio::select! {
            biased;
            followed = proxy.follow(from_relay) => followed,
            sent = send_all(unsent, to_relay) => sent,
            accepted = proxy.accept_all(listener) => accepted,
        }
    })
}

async fn send_all(mut unsent: mpsc::Receiver<ToRelay>, mut relay: OwnedWriteHalf) -> anyhow::Result<()> {
    while let Some(message) = unsent.recv().await {
        relay.write_all((serde_json::to_string(&message)? + "\n").as_bytes()).await?;
    }
    Ok(())
}

impl Proxy {
    /// This never waits for anything but the relay, which blocks while it writes.
    async fn follow(self: &Rc<Self>, relay: OwnedReadHalf) -> anyhow::Result<()> {
        let [connections, queries] = [MAX_CONNECTIONS, MAX_QUERIES].map(|most| Arc::new(Semaphore::new(most)));
        let mut lines = BufReader::with_capacity(CHANNEL_BUFFER_BYTES, relay).lines();
        while let Some(line) = lines.next_line().await? {
            let proxy = Rc::clone(self);
            match serde_json::from_str(&line)? {
                ToProxy::Update(update) => {
                    let rules = self.policy.borrow().rules.clone();
                    self.policy.send_replace(Policy::new(rules, &update)?);
                }
                ToProxy::Fleet(addresses) => self.policy.send_modify(|policy| policy.rules.fleet = addresses),
                ToProxy::Open { alias, peer } => match Arc::clone(&connections).try_acquire_owned() {
                    Ok(permit) => drop(spawn_local(async move {
                        connection::serve(proxy, alias, peer).await;
                        drop(permit);
                    })),
                    Err(_) => {
                        self.refuse(None, Place::Tcp(peer), Reason::TooManyConnections);
                        self.tell(ToRelay::Opened { alias, is_open: false });
                    }
                },
                ToProxy::Query { own_port, query } => {
                    let Ok(permit) = Arc::clone(&queries).try_acquire_owned() else { continue };
                    spawn_local(async move {
                        if let Some(answer) = name_server::answer(&proxy, &query, false).await {
                            proxy.tell(ToRelay::Answer { own_port, answer });
                        }
                        drop(permit);
                    });
                }
            }
        }
        Ok(())
    }

    async fn accept_all(&self, listener: TcpListener) -> anyhow::Result<()> {
        loop {
            let (client, _) = listener.accept().await?;
            if let Ok(IpAddr::V4(alias)) = client.local_addr().map(|own| own.ip())
                && let Some(waiter) = self.awaited.borrow_mut().remove(&alias)
            {
                let _ = waiter.send(client);
            }
        }
    }

    /// Lets the sandbox's handshake go on, and gives its connection.
    async fn admit(&self, alias: Ipv4Addr) -> io::Result<TcpStream> {
        let (waiter, arrival) = oneshot::channel();
        self.awaited.borrow_mut().insert(alias, waiter);
        self.tell(ToRelay::Opened { alias, is_open: true });
        let arrived = timeout(ARRIVAL_TIMEOUT, arrival).await;
        self.awaited.borrow_mut().remove(&alias);
        let client = arrived?.map_err(io::Error::other)?;
        client.set_nodelay(true)?;
        Ok(client)
    }

    /// A message is lost only in a flood, as a packet would be.
    fn tell(&self, message: ToRelay) {
        let _ = self.to_relay.try_send(message);
    }

    /// Records a refusal, and gives it as an error.
    fn refuse(&self, host: Option<&str>, place: Place, reason: Reason) -> io::Error {
        self.tell(ToRelay::Refused(Refused { host: host.map(str::to_owned), place, reason }));
        io::Error::new(io::ErrorKind::PermissionDenied, reason)
    }

    fn worker_opens(&self, peer: SocketAddrV4) -> bool {
        self.policy.borrow().rules.worker_opens(peer, |address| self.host.route_to(address))
    }

    /// Those of the name's addresses that the worker leaves open, if the name may be looked up at all. An answer that
    /// is no older than `grace` is used even if it has expired.
    async fn look_up(&self, name: &str, place: Place, grace: Duration) -> io::Result<dns::Addresses> {
        let refuse = |reason| self.refuse(Some(name), place, reason);
        let chosen_bytes = {
            let rules = &self.policy.borrow().rules;
            rules.check_lookup(name).map_err(refuse)?;
            rules.chosen_bytes(name)
        };
        if !self.resolver.spend(name, chosen_bytes) {
            return Err(refuse(Reason::TooManyNames));
        }
        let mut found = self.resolver.look_up(name, grace).await?;
        let had_some = !found.addresses.is_empty();
        found.addresses.retain(|&address| self.worker_opens(SocketAddrV4::new(address, 0)));
        if had_some && found.addresses.is_empty() { Err(refuse(Reason::Closed)) } else { Ok(found) }
    }
}
