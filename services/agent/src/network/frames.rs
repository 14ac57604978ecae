//! What to do with each Ethernet frame. One that is not understood goes nowhere.

use std::net::SocketAddrV4;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Ethernet2Header, Icmpv4Type, IpHeaders, LinkSlice, NetSlice,
    PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice,
};

use super::addresses::{GATEWAY_MAC, NAME_SERVER, SANDBOX, SANDBOX_MAC};

const TIME_TO_LIVE: u8 = 64;
/// An ICMP error quotes the IP header and the 8 bytes after it.
const QUOTED_BYTES: usize = 28;
/// The first byte of an IPv4 header that has no options, and the places that follow from that in a frame with TCP.
const PLAIN_IPV4: u8 = 0x45;
const IP_CHECKSUM_AT: usize = 24;
const ADDRESSES_AT: usize = 26;
const PORTS_AT: usize = 34;
const TCP_CHECKSUM_AT: usize = 50;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// Send this frame back instead.
    Answer(Vec<u8>),
    Drop,
}

/// Judges a frame from the sandbox. A refusal is answered as a closed port would answer, so that none is waited for.
pub fn judge(frame: &[u8], permit: impl FnOnce(SocketAddrV4) -> bool) -> Verdict {
    judge_if_understood(frame, permit).unwrap_or(Verdict::Drop)
}

fn judge_if_understood(frame: &[u8], permit: impl FnOnce(SocketAddrV4) -> bool) -> Option<Verdict> {
    let packet = SlicedPacket::from_ethernet(frame).ok().filter(|packet| packet.link_exts.is_empty())?;
    let LinkSlice::Ethernet2(ethernet) = packet.link? else { return None };
    let (reply, mut answer) = (PacketBuilder::ethernet2(GATEWAY_MAC, ethernet.source()), Vec::new());
    let ip = match packet.net.as_ref()? {
        NetSlice::Ipv4(ip) if ip.extensions().is_empty() => ip.header(),
        NetSlice::Arp(arp) => {
            let arp = arp.to_packet().try_eth_ipv4().ok().filter(|arp| arp.sender_ipv4_addr() == SANDBOX)?;
            if arp.operation == ArpOperation::REPLY {
                return Some(Verdict::Pass);
            }
            reply.arp(claim_address(&arp)?.into()).write(&mut answer).ok()?;
            return Some(Verdict::Answer(answer));
        }
        _ => return None,
    };
    // An option could name another destination, and a fragment could hide the port.
    if ip.source_addr() != SANDBOX || !ip.options().is_empty() || ip.is_fragmenting_payload() {
        return None;
    }

    let reply = reply.ipv4(ip.destination(), ip.source(), TIME_TO_LIVE);
    let peer = |port| SocketAddrV4::new(ip.destination_addr(), port);
    match packet.transport? {
        TransportSlice::Tcp(tcp) => {
            if permit(peer(tcp.destination_port())) {
                return Some(Verdict::Pass);
            } else if tcp.rst() {
                return None;
            }
            let sequence = if tcp.ack() { tcp.acknowledgment_number() } else { 0 };
            let reset = reply.tcp(tcp.destination_port(), tcp.source_port(), sequence, 0).rst();
            reset.ack(tcp.sequence_number().wrapping_add(tcp.syn().into())).write(&mut answer, &[]).ok()?;
        }
        TransportSlice::Udp(udp) => {
            if permit(peer(udp.destination_port())) {
                return Some(Verdict::Pass);
            }
            let quoted = frame.get(Ethernet2Header::LEN..)?.get(..QUOTED_BYTES)?;
            let closed = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port);
            reply.icmpv4(closed).write(&mut answer, quoted).ok()?;
        }
        _ => return None,
    }
    Some(Verdict::Answer(answer))
}

/// Every other address on the link is the uplink's, so that slirp need not run for a packet to be refused.
fn claim_address(request: &ArpEthIpv4Packet) -> Option<ArpEthIpv4Packet> {
    (request.target_ipv4_addr() != SANDBOX).then_some(ArpEthIpv4Packet {
        operation: ArpOperation::REPLY,
        sender_mac: GATEWAY_MAC,
        sender_ipv4: request.target_ipv4,
        target_mac: request.sender_mac,
        target_ipv4: request.sender_ipv4,
    })
}

/// What a frame with TCP or UDP in it carries.
pub(super) struct Packet {
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    pub kind: Kind,
    /// 0 for a datagram.
    pub sequence: u32,
    pub payload_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Datagram,
    Syn,
    Fin,
    Reset,
    /// Any other segment of TCP.
    Segment,
}

impl Packet {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let NetSlice::Ipv4(ip) = packet.net? else { return None };
        let between = |source_port, destination_port, kind, payload: &[u8]| Self {
            source: SocketAddrV4::new(ip.header().source_addr(), source_port),
            destination: SocketAddrV4::new(ip.header().destination_addr(), destination_port),
            kind,
            sequence: 0,
            payload_bytes: payload.len(),
        };
        match packet.transport? {
            TransportSlice::Udp(udp) => {
                Some(between(udp.source_port(), udp.destination_port(), Kind::Datagram, udp.payload()))
            }
            TransportSlice::Tcp(tcp) => {
                let flags = [(tcp.rst(), Kind::Reset), (tcp.syn(), Kind::Syn), (tcp.fin(), Kind::Fin)];
                let kind = flags.into_iter().find(|(is_set, _)| *is_set).map_or(Kind::Segment, |(_, it)| it);
                let packet = between(tcp.source_port(), tcp.destination_port(), kind, tcp.payload());
                Some(Self { sequence: tcp.sequence_number(), ..packet })
            }
            _ => None,
        }
    }
}

/// A reset counts only with the very number that its receiver expects. A SYN makes the receiver tell that number, as
/// RFC 5961 has it.
pub(super) fn challenge(peer: SocketAddrV4, own_port: u16) -> Option<Vec<u8>> {
    let mut frame = Vec::new();
    to_sandbox(peer).tcp(peer.port(), own_port, 0, 0).syn().write(&mut frame, &[]).ok()?;
    Some(frame)
}

fn to_sandbox(peer: SocketAddrV4) -> PacketBuilderStep<IpHeaders> {
    PacketBuilder::ethernet2(GATEWAY_MAC, SANDBOX_MAC).ipv4(
        peer.ip().octets(),
        SANDBOX.octets(),
        TIME_TO_LIVE,
    )
}

/// What the sandbox would have sent to end the connection of this segment.
pub(super) fn reset_in_place_of(sent: &Packet) -> Option<Vec<u8>> {
    let (peer, mut frame) = (sent.destination, Vec::new());
    let ethernet = PacketBuilder::ethernet2(SANDBOX_MAC, GATEWAY_MAC);
    let ip = ethernet.ipv4(SANDBOX.octets(), peer.ip().octets(), TIME_TO_LIVE);
    ip.tcp(sent.source.port(), peer.port(), sent.sequence, 0).rst().write(&mut frame, &[]).ok()?;
    Some(frame)
}

pub(super) fn datagram_in(frame: &[u8]) -> Option<&[u8]> {
    let TransportSlice::Udp(udp) = SlicedPacket::from_ethernet(frame).ok()?.transport? else { return None };
    Some(udp.payload())
}

pub(super) fn from_resolver(own_port: u16, answer: &[u8]) -> Option<Vec<u8>> {
    let mut frame = Vec::new();
    to_sandbox(NAME_SERVER).udp(NAME_SERVER.port(), own_port).write(&mut frame, answer).ok()?;
    Some(frame)
}

#[derive(Clone, Copy)]
pub(super) enum End {
    Source,
    Destination,
}

/// Changes one end of a TCP segment. Its checksums are adjusted as RFC 1624 has it, so its data is not read.
pub(super) fn readdress(frame: &mut [u8], end: End, new: SocketAddrV4) -> Option<()> {
    let head: &mut [u8; TCP_CHECKSUM_AT + 2] = frame.first_chunk_mut()?;
    if head[Ethernet2Header::LEN] != PLAIN_IPV4 {
        return None;
    }
    let mut replace = |at: usize, word: u16, checksums: &[usize]| {
        let word_at = |head: &[u8], at: usize| u16::from_be_bytes([head[at], head[at + 1]]);
        for &checksum in checksums {
            let sum =
                [!word_at(&head[..], checksum), !word_at(&head[..], at), word].into_iter().fold(0, add_words);
            head[checksum..][..2].copy_from_slice(&(!sum).to_be_bytes());
        }
        head[at..][..2].copy_from_slice(&word.to_be_bytes());
    };
    let (address_at, address) = (ADDRESSES_AT + 4 * end as usize, new.ip().to_bits());
    replace(address_at, (address >> 16) as u16, &[IP_CHECKSUM_AT, TCP_CHECKSUM_AT]);
    replace(address_at + 2, address as u16, &[IP_CHECKSUM_AT, TCP_CHECKSUM_AT]);
    replace(PORTS_AT + 2 * end as usize, new.port(), &[TCP_CHECKSUM_AT]);
    Some(())
}

/// In ones' complement.
fn add_words(first: u16, second: u16) -> u16 {
    let (sum, has_carried) = first.overflowing_add(second);
    sum + u16::from(has_carried)
}

#[cfg(test)]
mod tests {
    use etherparse::{Ipv4Header, VlanId, ip_number};

    use super::*;

    const PEER: [u8; 4] = [203, 0, 113, 9];

    fn ethernet() -> PacketBuilderStep<Ethernet2Header> {
        PacketBuilder::ethernet2([2; 6], GATEWAY_MAC)
    }

    fn datagram(packet: PacketBuilderStep<IpHeaders>) -> Vec<u8> {
        let mut frame = Vec::new();
        packet.udp(4000, 53).write(&mut frame, b"question").expect("a frame");
        frame
    }

    fn datagram_with(change: impl FnOnce(&mut Ipv4Header)) -> Vec<u8> {
        let mut header = Ipv4Header::new(0, 64, ip_number::UDP, SANDBOX.octets(), PEER).expect("a header");
        change(&mut header);
        datagram(ethernet().ip(IpHeaders::Ipv4(header, Default::default())))
    }

    #[test]
    fn a_frame_that_could_mean_another_peer_to_slirp_is_dropped_even_if_all_are_permitted() {
        let plain = datagram_with(|_| {});
        assert_eq!(judge(&plain, |peer| peer == SocketAddrV4::new(PEER.into(), 53)), Verdict::Pass);
        let source_route = [131, 7, 4, 10, 0, 0, 1, 0];
        let odd = [
            datagram_with(|header| header.options = source_route.into()),
            datagram_with(|header| header.more_fragments = true),
            datagram_with(|header| header.source = [198, 19, 0, 2]),
            datagram(ethernet().single_vlan(VlanId::ZERO).ipv4(SANDBOX.octets(), PEER, 64)),
            datagram(ethernet().ipv6([1; 16], [2; 16], 64)),
        ];
        let cut_short = (0..plain.len()).map(|length| plain[..length].to_vec());
        for frame in odd.into_iter().chain(cut_short) {
            assert_eq!(judge(&frame, |_| true), Verdict::Drop, "{frame:?}");
        }
    }

    #[test]
    fn no_change_of_one_byte_gets_a_frame_past_a_refusal() {
        let plain = datagram_with(|_| {});
        assert!(matches!(judge(&plain, |_| false), Verdict::Answer(_)));
        for (place, byte) in (0..plain.len()).flat_map(|place| (0..=u8::MAX).map(move |byte| (place, byte))) {
            let mut frame = plain.clone();
            frame[place] = byte;
            assert_ne!(judge(&frame, |_| false), Verdict::Pass, "{frame:?}");
        }
    }
}
