//! The TCP connections that lead to the proxy, and the change of address that takes their frames there and back.
//!
//! The proxy listens in a network namespace that has only loopback. Each connection is sent to an address of its own
//! there, by which the proxy knows it.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;

use super::frames::{self, End, Kind, Packet};
use super::proxy::PORT;
use super::traffic::Connection;

const ADDRESSES: RangeInclusive<u32> =
    Ipv4Addr::new(127, 1, 0, 0).to_bits()..=Ipv4Addr::new(127, 254, 0, 0).to_bits();
/// Those that have ended count too, until their room is needed.
const MAX_FLOWS: usize = 4096;
const MAX_SYN_BYTES: usize = 2048;

struct Flow {
    alias: Ipv4Addr,
    /// That of its SYN, which tells a repeat of that from a new connection between the same ports.
    first_sequence: u32,
    /// The first frame, which waits until the proxy has reached the peer.
    syn: Option<Vec<u8>>,
    has_sent_fin: bool,
    has_received_fin: bool,
}

#[derive(Default)]
pub(super) struct Flows {
    flows: HashMap<Connection, Flow>,
    by_alias: HashMap<Ipv4Addr, Connection>,
    begun: u32,
}

pub(super) enum Sent {
    /// The frame is now addressed to the proxy.
    Redirected,
    /// The proxy has not answered yet.
    Early,
    Unknown,
}

impl Flows {
    pub fn has(&self, connection: Connection) -> bool {
        self.flows.contains_key(&connection)
    }

    /// Keeps a SYN for [`Self::settle`], and gives the connection's alias. None if there is no room.
    pub fn begin(&mut self, packet: &Packet, frame: &[u8]) -> Option<Ipv4Addr> {
        if self.flows.len() >= MAX_FLOWS {
            self.flows.retain(|_, flow| !(flow.has_sent_fin && flow.has_received_fin));
            self.by_alias.retain(|_, connection| self.flows.contains_key(connection));
        }
        if self.flows.len() >= MAX_FLOWS || frame.len() > MAX_SYN_BYTES {
            return None;
        }
        let mut next_alias = || {
            self.begun = self.begun.wrapping_add(1);
            Ipv4Addr::from_bits(ADDRESSES.start() + self.begun % (ADDRESSES.end() - ADDRESSES.start()))
        };
        let alias = std::iter::repeat_with(&mut next_alias).find(|it| !self.by_alias.contains_key(it))?;
        let flow = Flow {
            alias,
            first_sequence: packet.sequence,
            syn: Some(frame.to_vec()),
            has_sent_fin: false,
            has_received_fin: false,
        };
        self.flows.insert(Connection::of_sent(packet), flow);
        self.by_alias.insert(alias, Connection::of_sent(packet));
        Some(alias)
    }

    /// Gives the SYN back: addressed to the proxy if the connection `is_open`, and otherwise as it came.
    pub fn settle(&mut self, alias: Ipv4Addr, is_open: bool) -> Option<Vec<u8>> {
        let connection = *self.by_alias.get(&alias)?;
        let mut syn = self.flows.get_mut(&connection)?.syn.take()?;
        match is_open {
            true => frames::readdress(&mut syn, End::Destination, SocketAddrV4::new(alias, PORT))?,
            false => self.remove(connection),
        }
        Some(syn)
    }

    /// For a segment from the sandbox.
    pub fn redirect(&mut self, packet: &Packet, frame: &mut [u8]) -> Sent {
        let connection = Connection::of_sent(packet);
        let Some(flow) = self.flows.get_mut(&connection) else { return Sent::Unknown };
        if packet.kind == Kind::Syn && packet.sequence != flow.first_sequence {
            self.remove(connection);
            return Sent::Unknown;
        }
        let proxy = SocketAddrV4::new(flow.alias, PORT);
        let is_redirected = flow.syn.is_none() && frames::readdress(frame, End::Destination, proxy).is_some();
        flow.has_sent_fin |= packet.kind == Kind::Fin;
        if packet.kind == Kind::Reset {
            self.remove(connection);
        }
        if is_redirected { Sent::Redirected } else { Sent::Early }
    }

    /// Makes a segment from the proxy look like the peer's. None if it is of no connection.
    pub fn disguise(&mut self, packet: Packet, frame: &mut [u8]) -> Option<Packet> {
        let connection = *self.by_alias.get(packet.source.ip()).filter(|_| packet.kind != Kind::Datagram)?;
        frames::readdress(frame, End::Source, connection.peer)?;
        self.flows.get_mut(&connection)?.has_received_fin |= packet.kind == Kind::Fin;
        if packet.kind == Kind::Reset {
            self.remove(connection);
        }
        Some(Packet { source: connection.peer, ..packet })
    }

    fn remove(&mut self, connection: Connection) {
        if let Some(flow) = self.flows.remove(&connection) {
            self.by_alias.remove(&flow.alias);
        }
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::super::addresses::SANDBOX;
    use super::*;

    const PEER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 9), 443);

    fn segment(from: SocketAddrV4, to: SocketAddrV4, kind: Kind) -> (Packet, Vec<u8>) {
        let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(from.ip().octets(), to.ip().octets(), 64);
        let (tcp, mut frame) = (ip.tcp(from.port(), to.port(), 7, 512), Vec::new());
        (if kind == Kind::Syn { tcp.syn() } else { tcp.fin() }).write(&mut frame, b"odd").unwrap();
        (Packet::parse(&frame).unwrap(), frame)
    }

    #[test]
    fn frames_are_readdressed_with_right_checksums_and_connections_that_have_ended_make_room() {
        let mut flows = Flows::default();
        for port in 1..=2 * MAX_FLOWS as u16 {
            let own = SocketAddrV4::new(SANDBOX, port);
            let (packet, syn) = segment(own, PEER, Kind::Syn);
            let alias = flows.begin(&packet, &syn).unwrap();
            let proxy = SocketAddrV4::new(alias, PORT);
            assert_eq!(flows.settle(alias, true).unwrap(), segment(own, proxy, Kind::Syn).1);

            let (packet, mut fin) = segment(own, PEER, Kind::Fin);
            assert!(matches!(flows.redirect(&packet, &mut fin), Sent::Redirected));
            let (packet, mut fin) = segment(proxy, own, Kind::Fin);
            assert_eq!(flows.disguise(packet, &mut fin).unwrap().source, PEER);
            assert_eq!(fin, segment(PEER, own, Kind::Fin).1);
        }
        assert!(flows.flows.len() <= MAX_FLOWS && flows.by_alias.len() == flows.flows.len());
    }
}
