//! Asks the worker's name server, and remembers what it has said.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::dns::{self, Addresses};
use crate::network::addresses::{DNS_PORT, GATEWAY};
use crate::network::slirp::RESOLV_CONF_PATH;
use crate::network::slots::Slots;

/// The addresses that the sandbox was given, with their names. Its programs remember them across a restore.
pub(in crate::network) const NAMES_FILE: &str = "names";
const MAX_GIVEN: usize = 1024;
const MAX_CACHED_NAMES: usize = 1024;
const MAX_DATAGRAM_BYTES: usize = 4096;
/// Together they end before a client's usual 5 s.
const TRY_TIMEOUT: Duration = Duration::from_secs(2);
const TRIES: u32 = 2;
/// The labels under a wildcard are the sandbox's to choose, and reach the domain's name server. So it may choose this
/// many bytes, and one more for each second since.
const CHOSEN_BYTES: Duration = Duration::from_secs(8 << 10);
/// Asking again tells the name server which of the cached names was picked.
const REPEAT_BYTES: usize = 2;

#[derive(Serialize, Deserialize)]
struct Given {
    address: Ipv4Addr,
    name: String,
}

struct Cached {
    found: Addresses,
    at: Instant,
}

impl Cached {
    fn is_fresh(&self, grace: Duration) -> bool {
        self.at.elapsed() < grace.max(Duration::from_secs(self.found.ttl_seconds.into()))
    }
}

pub(super) struct Resolver {
    server: SocketAddrV4,
    cache: RefCell<HashMap<String, Cached>>,
    given: RefCell<Slots<Given>>,
    /// When all the chosen bytes so far will have been made up for.
    repaid_at: Cell<Instant>,
}

/// The first of IPv4, or else the one on loopback, as slirp has it.
fn workers_server() -> Ipv4Addr {
    let text = fs::read_to_string(RESOLV_CONF_PATH).unwrap_or_default();
    let server_in = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    text.lines().find_map(server_in).unwrap_or(Ipv4Addr::LOCALHOST)
}

/// Over TCP a message comes after its length.
pub(super) async fn read_message(stream: &mut TcpStream, most_bytes: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > most_bytes {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(super) async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes()[..], message].concat()).await
}

impl Resolver {
    pub fn new(server: Option<Ipv4Addr>, names: File) -> Self {
        Self {
            server: SocketAddrV4::new(server.unwrap_or_else(workers_server), DNS_PORT),
            cache: RefCell::default(),
            given: RefCell::new(Slots::load(names, MAX_GIVEN)),
            repaid_at: Cell::new(Instant::now()),
        }
    }

    /// Charges for a name of which the sandbox has chosen so many bytes, and gives the `grace` for its lookup. If the
    /// sandbox cannot afford it, a known name keeps its old answer, and any other gives None.
    pub fn spend(&self, name: &str, chosen_bytes: usize, grace: Duration) -> Option<Duration> {
        let (cost, otherwise) = match self.cache.borrow().get(name) {
            Some(cached) if cached.is_fresh(grace) => return Some(grace),
            Some(_) => (chosen_bytes.min(REPEAT_BYTES), Some(Duration::MAX)),
            None => (chosen_bytes, None),
        };
        let now = Instant::now();
        let repaid_at = self.repaid_at.get().max(now) + Duration::from_secs(cost as u64);
        if repaid_at > now + CHOSEN_BYTES {
            return otherwise;
        }
        self.repaid_at.set(repaid_at);
        Some(grace)
    }

    /// An answer that is no older than `grace` is used even if it has expired.
    pub async fn look_up(&self, name: &str, grace: Duration) -> io::Result<Addresses> {
        if let Some(cached) = self.cache.borrow().get(name).filter(|cached| cached.is_fresh(grace)) {
            return Ok(cached.found.clone());
        }
        let query = dns::query_for(name).ok_or(ErrorKind::InvalidInput)?;
        let mut reply = self.exchange(&query, false).await?;
        if dns::is_truncated(&reply) {
            reply = self.exchange(&query, true).await?;
        }
        self.learn(name, &reply).ok_or_else(|| io::Error::other("the worker's name server has failed"))
    }

    /// Keeps what a reply says of the name's addresses.
    fn learn(&self, name: &str, reply: &[u8]) -> Option<Addresses> {
        let mut found = Addresses::parse(reply)?;
        // To a sandbox the gateway is the worker's loopback. The link means nothing to a name server.
        found.addresses.retain(|&address| address != GATEWAY);
        found.addresses.iter_mut().filter(|it| **it == Ipv4Addr::LOCALHOST).for_each(|it| *it = GATEWAY);
        let mut cache = self.cache.borrow_mut();
        if cache.len() >= MAX_CACHED_NAMES
            && let Some(oldest) = cache.iter().min_by_key(|(_, cached)| cached.at).map(|(it, _)| it.clone())
        {
            cache.remove(&oldest);
        }
        cache.insert(name.to_owned(), Cached { found: found.clone(), at: Instant::now() });
        Some(found)
    }

    pub async fn exchange(&self, query: &[u8], over_tcp: bool) -> io::Result<Vec<u8>> {
        if over_tcp {
            let exchanging = async {
                let mut stream = TcpStream::connect(self.server).await?;
                write_message(&mut stream, query).await?;
                read_message(&mut stream, u16::MAX.into()).await
            };
            return timeout(TRY_TIMEOUT * TRIES, exchanging).await?;
        }
        let socket = UdpSocket::bind(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0)).await?;
        socket.connect(self.server).await?;
        let receive = async || -> io::Result<Vec<u8>> {
            loop {
                let mut reply = Vec::with_capacity(MAX_DATAGRAM_BYTES);
                socket.recv_buf(&mut reply).await?;
                // The first two bytes are the id.
                if reply.first_chunk::<2>() == query.first_chunk() {
                    return Ok(reply);
                }
            }
        };
        for _ in 0..TRIES {
            socket.send(query).await?;
            if let Ok(reply) = timeout(TRY_TIMEOUT, receive()).await {
                return reply;
            }
        }
        Err(ErrorKind::TimedOut.into())
    }

    /// Call this before the sandbox gets the addresses.
    pub fn note_given(&self, name: &str, addresses: &[Ipv4Addr]) {
        for &address in addresses {
            let is_same = |given: &Given| given.address == address && given.name == name;
            self.given.borrow_mut().put(is_same, |_| Given { address, name: name.to_owned() });
        }
    }

    /// The names for which the sandbox was given this address, the latest first.
    pub fn names_of(&self, address: Ipv4Addr) -> Vec<String> {
        let given = self.given.borrow();
        given.latest(|given| given.address == address).into_iter().map(|given| given.name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expired_name_is_asked_for_again_only_while_the_sandbox_can_pay() {
        let resolver = Resolver::new(Some(Ipv4Addr::LOCALHOST), tempfile::tempfile().unwrap());
        let expired = Cached { found: Addresses::default(), at: Instant::now() };
        resolver.cache.borrow_mut().insert("known.a.test".to_owned(), expired);
        let spend = |name| resolver.spend(name, 5, Duration::ZERO);
        assert_eq!([spend("known.a.test"), spend("other.a.test")], [Some(Duration::ZERO); 2]);
        resolver.repaid_at.set(Instant::now() + 2 * CHOSEN_BYTES);
        assert_eq!([spend("known.a.test"), spend("other.a.test")], [Some(Duration::MAX), None]);
    }
}
