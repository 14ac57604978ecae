//! One TCP connection of a sandbox's: where it may lead, and for how long.
//!
//! The sandbox chooses an address and a name. Wherever the name is what opens the way or earns headers, the proxy
//! connects only to an address that its own lookup of that name has given.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::rc::Rc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::state::Proxy;
use crate::network::addresses::GATEWAY;
use crate::network::refusals::{Place, Reason};
use crate::network::rules::Listing;

pub(super) const COPY_BUFFER_BYTES: usize = 64 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection follows the sandbox's own lookup, which is not repeated for it.
const LOOKUP_GRACE: Duration = Duration::from_secs(30);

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
    pub peer: SocketAddrV4,
    target: RefCell<Target>,
    /// The connection is TLS that the proxy does not look into, so its requests can get no headers.
    pub is_sealed: Cell<bool>,
    /// The connection could be for any site at its address, so no name keeps it open.
    pub is_unchecked: Cell<bool>,
}

impl Connection {
    pub fn new(proxy: Rc<Proxy>, peer: SocketAddrV4) -> Self {
        let target = RefCell::new(Target { name: None, address: *peer.ip(), is_resolved: false });
        Self { proxy, peer, target, is_sealed: Cell::new(false), is_unchecked: Cell::new(false) }
    }

    pub fn target(&self) -> Target {
        self.target.borrow().clone()
    }

    pub fn refuse(&self, name: Option<&str>, reason: Reason) -> io::Error {
        self.proxy.refuse(name, Place::Tcp(self.peer), reason)
    }

    /// Whether the connection needs no name.
    pub fn is_open_by_address(&self) -> bool {
        self.proxy.policy.borrow().rules.lists_open(*self.peer.ip())
    }

    /// The name that the sandbox most likely means by the address.
    fn likely_name(&self) -> Option<String> {
        let names = self.proxy.resolver.names_of(*self.peer.ip());
        let rules = &self.proxy.policy.borrow().rules;
        names.iter().find(|name| rules.listing_of(name) == Listing::Allowed).or(names.first()).cloned()
    }

    pub async fn open(&self) -> io::Result<TcpStream> {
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
        let mut target =
            Target { name: name.map(str::to_owned), address: *self.peer.ip(), is_resolved: false };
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
    pub async fn until_forbidden(&self) -> io::Result<()> {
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

    /// For a protocol that names no host, so that a denied name closes it too.
    pub fn assume_name(&self) -> io::Result<()> {
        match self.target() {
            target @ Target { name: None, .. } => {
                self.set_target(Target { name: self.likely_name(), ..target })
            }
            Target { name: Some(_), .. } => Ok(()),
        }
    }
}
