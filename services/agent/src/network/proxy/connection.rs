//! One TCP connection of a sandbox's: where it may lead, and for how long.
//!
//! The sandbox chooses an address and a name. Wherever the name is what opens the way or earns headers, the proxy
//! connects only to an address that its own lookup of that name has given.

use std::cell::{Cell, RefCell};
use std::io::{self, Cursor};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::http::{self, Scheme};
use super::opening::Opening;
use super::{Proxy, ToRelay, name_server};
use crate::network::addresses::{GATEWAY, NAME_SERVER};
use crate::network::refusals::{Place, Reason};
use crate::network::rules::Listing;
use crate::runtime::Io;

pub(super) const COPY_BUFFER_BYTES: usize = 64 << 10;
const OPENING_BUFFER_BYTES: usize = 4 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection follows the sandbox's own lookup, which is not repeated for it.
const LOOKUP_GRACE: Duration = Duration::from_secs(30);
/// After this much silence, bytes that could still become a request are taken for a whole message of another protocol.
const UNDECIDED_DELAY: Duration = Duration::from_millis(200);
/// Servers on these have many sites, and are not left to make sense of what the proxy cannot.
const WEB_PORTS: [u16; 2] = [80, 443];

/// Where a connection leads.
#[derive(Clone)]
pub(super) struct Target {
    pub name: Option<String>,
    pub address: Ipv4Addr,
    /// The proxy's own lookup of the name has given the address.
    pub is_resolved: bool,
}

pub(super) struct Connection {
    pub proxy: Rc<Proxy>,
    /// What the sandbox has connected to.
    peer: SocketAddrV4,
    target: RefCell<Target>,
    /// The connection is TLS that the proxy does not look into, so its requests can get no headers.
    is_sealed: Cell<bool>,
    /// The connection could be for any site at its address, so no name keeps it open.
    is_unchecked: Cell<bool>,
}

/// What a client has said before its protocol was known.
struct Preamble {
    opening: Opening,
    unsent: Vec<u8>,
    /// The server has had some of it, or has spoken, so no other can take its place.
    has_begun: bool,
}

/// The sandbox's handshake waits until the server has been reached, so a closed port looks closed.
pub(super) async fn serve(proxy: Rc<Proxy>, alias: Ipv4Addr, peer: SocketAddrV4) {
    if peer == NAME_SERVER {
        if let Ok(client) = proxy.admit(alias).await {
            let _ = name_server::serve_tcp(&proxy, client).await;
        }
        return;
    }
    let target = RefCell::new(Target { name: None, address: *peer.ip(), is_resolved: false });
    let connection = Rc::new(Connection {
        proxy: Rc::clone(&proxy),
        peer,
        target,
        is_sealed: Cell::new(false),
        is_unchecked: Cell::new(false),
    });
    let Ok(server) = connection.open().await else {
        return proxy.tell(ToRelay::Opened { alias, is_open: false });
    };
    let Ok(client) = proxy.admit(alias).await else { return };
    let Ok(socket) = client.as_fd().try_clone_to_owned() else { return };
    let outcome = tokio::select! {
        biased;
        forbidden = connection.until_forbidden() => forbidden,
        carried = connection.carry(client, server) => carried,
    };
    if outcome.is_err() {
        // This makes the close a reset, which no client takes for the end of an answer.
        let _ = set_socket_linger(&socket, Some(Duration::ZERO));
    }
}

impl Connection {
    pub fn target(&self) -> Target {
        self.target.borrow().clone()
    }

    pub fn refuse(&self, name: Option<&str>, reason: Reason) -> io::Error {
        self.proxy.refuse(name, Place::Tcp(self.peer), reason)
    }

    /// Whether the connection needs no name.
    fn is_open_by_address(&self) -> bool {
        self.proxy.policy.borrow().rules.lists_open(*self.peer.ip())
    }

    /// The name that the sandbox most likely means by the address.
    fn likely_name(&self) -> Option<String> {
        let names = self.proxy.resolver.names_of(*self.peer.ip());
        let rules = &self.proxy.policy.borrow().rules;
        names.iter().find(|name| rules.listing_of(name) == Listing::Allowed).or(names.first()).cloned()
    }

    async fn open(&self) -> io::Result<TcpStream> {
        let name = if self.is_open_by_address() { None } else { self.likely_name() };
        self.aim(name.as_deref()).await?;
        self.dial().await
    }

    /// Chooses the address for a name that the sandbox has given, or refuses it. True if that is another than before.
    pub async fn aim(&self, name: Option<&str>) -> io::Result<bool> {
        let needs_lookup = |name: &&str| {
            let policy = self.proxy.policy.borrow();
            match self.is_open_by_address() {
                true => policy.adds_headers(name),
                false => policy.rules.listing_of(name) == Listing::Allowed,
            }
        };
        let earlier = self.target().address;
        let mut target = Target { name: name.map(str::to_owned), address: *self.peer.ip(), is_resolved: false };
        if let Some(name) = name.filter(needs_lookup) {
            let found = self.proxy.look_up(name, Place::Tcp(self.peer), LOOKUP_GRACE).await?.addresses;
            let best = found.iter().find(|&&address| address == earlier).or(found.first());
            target.address = *best.ok_or_else(|| io::Error::other(format!("{name} has no address")))?;
            target.is_resolved = true;
        }
        let has_moved = target.address != earlier;
        self.set_target(target).map(|()| has_moved)
    }

    fn set_target(&self, target: Target) -> io::Result<()> {
        self.check(&target)?;
        self.target.replace(target);
        Ok(())
    }

    fn check(&self, Target { name, address, is_resolved }: &Target) -> io::Result<()> {
        let rules = &self.proxy.policy.borrow().rules;
        let leads_there = |name| *is_resolved || self.proxy.resolver.names_of(*address).contains(name);
        let reason = match name.as_ref().map(|name| (name, rules.listing_of(name))) {
            _ if !self.proxy.worker_opens(SocketAddrV4::new(*address, self.peer.port())) => Reason::Closed,
            Some((_, Listing::Denied)) => Reason::Denied,
            _ if rules.lists_open(*address) => return Ok(()),
            Some((name, Listing::Allowed)) if leads_there(name) => return Ok(()),
            _ => Reason::Unlisted,
        };
        Err(self.refuse(name.as_deref(), reason))
    }

    /// Returns only with an error.
    async fn until_forbidden(&self) -> io::Result<()> {
        let mut changes = self.proxy.policy.subscribe();
        loop {
            let target = self.target();
            self.check(&target)?;
            if self.is_unchecked.get() && !self.is_open_by_address() {
                return Err(self.refuse(target.name.as_deref(), Reason::Nameless));
            }
            if self.is_sealed.get() && target.name.is_some_and(|it| changes.borrow().adds_headers(&it)) {
                return Err(io::Error::other("its host has been given headers"));
            }
            changes.changed().await.map_err(io::Error::other)?;
        }
    }

    pub async fn dial(&self) -> io::Result<TcpStream> {
        let address = Some(self.target().address).filter(|&it| it != GATEWAY).unwrap_or(Ipv4Addr::LOCALHOST);
        let connecting = TcpStream::connect(SocketAddrV4::new(address, self.peer.port()));
        let server = timeout(CONNECT_TIMEOUT, connecting).await??;
        server.set_nodelay(true)?;
        Ok(server)
    }

    async fn carry(self: &Rc<Self>, mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
        let Preamble { opening, unsent, has_begun } = self.read_preamble(&mut client, &mut server).await?;
        match opening {
            Opening::Http if !has_begun => {
                return http::serve(self, rewound(unsent, client), server, Scheme::Http).await;
            }
            Opening::Tls(name) if !has_begun => {
                if self.aim(Some(&name)).await? {
                    server = self.dial().await?;
                }
                let interceptor = {
                    let policy = self.proxy.policy.borrow();
                    policy.interceptor.clone().filter(|_| policy.adds_headers(&name))
                };
                if let Some(interceptor) = interceptor {
                    let client = interceptor.accept(&name, rewound(unsent, client)).await?;
                    return http::serve(self, client, server, Scheme::Https { name, interceptor }).await;
                }
                self.is_sealed.set(true);
            }
            Opening::Other if !WEB_PORTS.contains(&self.peer.port()) || unsent.starts_with(b"SSH-") => {
                self.assume_name()?;
            }
            // The client has closed its side with no word.
            Opening::Undecided => self.assume_name()?,
            _ if self.is_open_by_address() => {
                self.assume_name()?;
                self.is_unchecked.set(true);
            }
            _ => return Err(self.refuse(self.target().name.as_deref(), Reason::Nameless)),
        }
        server.write_all(&unsent).await?;
        drop(unsent);
        copy_bidirectional_with_sizes(&mut client, &mut server, COPY_BUFFER_BYTES, COPY_BUFFER_BYTES).await?;
        Ok(())
    }

    /// For a protocol that names no host, so that a denied name closes it too.
    fn assume_name(&self) -> io::Result<()> {
        match self.target() {
            target @ Target { name: None, .. } => self.set_target(Target { name: self.likely_name(), ..target }),
            Target { name: Some(_), .. } => Ok(()),
        }
    }

    /// Meanwhile a server that speaks first is heard. No byte reaches the server that would complete a request line.
    async fn read_preamble(&self, client: &mut TcpStream, server: &mut TcpStream) -> io::Result<Preamble> {
        let (mut said, mut heard) = (Vec::new(), vec![0; OPENING_BUFFER_BYTES]);
        let (mut sent, mut has_begun, mut is_server_done) = (0, false, false);
        let may_guess = !WEB_PORTS.contains(&self.peer.port()) || self.is_open_by_address();
        let mut opening = Opening::Undecided;
        while matches!(opening, Opening::Undecided | Opening::Unfinished) {
            let is_waiting = may_guess && opening == Opening::Undecided && sent < said.len();
            said.reserve(OPENING_BUFFER_BYTES);
            tokio::select! {
                biased;
                length = client.read_buf(&mut said) => {
                    opening = match (length?, &opening) {
                        (0, Opening::Undecided) if said.is_empty() => break,
                        (0, Opening::Undecided) if !said.contains(&b'/') => Opening::Other,
                        (0, _) => Opening::Nameless,
                        _ => Opening::of(&said),
                    };
                }
                length = server.read(&mut heard), if !is_server_done => {
                    self.assume_name()?;
                    has_begun = true;
                    match length? {
                        0 => {
                            is_server_done = true;
                            client.shutdown().await?;
                        }
                        length => client.write_all(&heard[..length]).await?,
                    }
                }
                () = sleep(if has_begun { Duration::ZERO } else { UNDECIDED_DELAY }), if is_waiting => {
                    self.assume_name()?;
                    has_begun = true;
                    server.write_all(&said[sent..]).await?;
                    sent = said.len();
                }
            }
        }
        Ok(Preamble { opening, unsent: said.split_off(sent), has_begun })
    }
}

/// The client, as if `said` had not been read.
fn rewound(said: Vec<u8>, client: TcpStream) -> Box<dyn Io> {
    let (reader, writer) = tokio::io::split(client);
    Box::new(tokio::io::join(Cursor::new(said).chain(reader), writer))
}
