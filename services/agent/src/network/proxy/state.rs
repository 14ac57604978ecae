//! What the proxy's connections and queries share: the rules in force, the resolver, and the way to the relay.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::EgressOrder;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use super::dns::Addresses;
use super::mask::Secrets;
use super::messages::ToRelay;
use super::resolver::Resolver;
use super::tls::Interceptor;
use crate::network::control::Update;
use crate::network::netlink::Netlink;
use crate::network::refusals::{Place, Reason, Refused};
use crate::network::rules::Rules;

/// For slirp to connect, once the relay has passed it a SYN.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Policy {
    pub rules: Rules,
    pub order: EgressOrder,
    pub interceptor: Option<Rc<Interceptor>>,
    pub secrets: Arc<Secrets>,
}

impl Policy {
    pub fn new(rules: Rules, update: &Update) -> anyhow::Result<Self> {
        Ok(Self {
            rules: Rules { own: update.order.policy.egress.clone(), ..rules },
            order: update.order.clone(),
            interceptor: update.interception.as_ref().map(Interceptor::new).transpose()?.map(Rc::new),
            secrets: Arc::new(Secrets::of(&update.order)),
        })
    }

    /// Only a lookup can show that a server is the host's, so a name that may not be looked up gets none.
    pub fn adds_headers(&self, name: &str) -> bool {
        !self.order.headers_for(name).is_empty() && self.rules.check_lookup(name).is_ok()
    }
}

pub(super) struct Proxy {
    pub policy: watch::Sender<Policy>,
    host: Netlink,
    pub resolver: Resolver,
    to_relay: mpsc::Sender<ToRelay>,
    /// The connections that slirp is about to make, by their aliases.
    awaited: RefCell<HashMap<Ipv4Addr, oneshot::Sender<TcpStream>>>,
}

impl Proxy {
    /// This opens files, so it comes before the confinement.
    pub fn new(policy: Policy, names: File, to_relay: mpsc::Sender<ToRelay>) -> io::Result<Self> {
        Ok(Self {
            host: Netlink::open()?,
            resolver: Resolver::new(policy.rules.operator.dns, names),
            policy: watch::Sender::new(policy),
            to_relay,
            awaited: RefCell::default(),
        })
    }

    /// Hands each connection that slirp makes to [`Self::admit`].
    pub async fn accept_all(&self, listener: TcpListener) -> anyhow::Result<()> {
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
    pub async fn admit(&self, alias: Ipv4Addr) -> io::Result<TcpStream> {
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
    pub fn tell(&self, message: ToRelay) {
        let _ = self.to_relay.try_send(message);
    }

    /// Records a refusal, and gives it as an error.
    pub fn refuse(&self, host: Option<&str>, place: Place, reason: Reason) -> io::Error {
        self.tell(ToRelay::Refused(Refused { host: host.map(str::to_owned), place, reason }));
        io::Error::new(io::ErrorKind::PermissionDenied, reason)
    }

    pub fn worker_opens(&self, peer: SocketAddrV4) -> bool {
        self.policy.borrow().rules.worker_opens(peer, |address| self.host.route_to(address))
    }

    /// Those of the name's addresses that the worker leaves open, if the name may be looked up at all. An answer that
    /// is no older than `grace` is used even if it has expired.
    pub async fn look_up(&self, name: &str, place: Place, grace: Duration) -> io::Result<Addresses> {
        let refuse = |reason| self.refuse(Some(name), place, reason);
        let chosen_bytes = {
            let rules = &self.policy.borrow().rules;
            rules.check_lookup(name).map_err(refuse)?;
            rules.chosen_bytes(name)
        };
        let grace =
            self.resolver.spend(name, chosen_bytes, grace).ok_or_else(|| refuse(Reason::TooManyNames))?;
        let mut found = self.resolver.look_up(name, grace).await?;
        let had_some = !found.addresses.is_empty();
        found.addresses.retain(|&address| self.worker_opens(SocketAddrV4::new(address, 0)));
        if had_some && found.addresses.is_empty() { Err(refuse(Reason::Closed)) } else { Ok(found) }
    }
}
