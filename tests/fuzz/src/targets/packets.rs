//! The Ethernet frames that a sandbox with the network `outbound` writes. Nothing is sent anywhere.

use std::net::{Ipv4Addr, SocketAddrV4};

use etherparse::{ArpEthIpv4Packet, ArpOperation, PacketBuilder, SlicedPacket};
use sandfleet_agent::{FrameVerdict, judge_frame};

use crate::bounded;

const SANDBOX: [u8; 4] = [198, 19, 0, 100];
const PEER: [u8; 4] = [203, 0, 113, 9];
const IPV4: [u8; 3] = [0x08, 0x00, 0x45];
const ARP: [u8; 2] = [0x08, 0x06];

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let ethernet = || PacketBuilder::ethernet2([2; 6], [4; 6]);
    let (operation, sender_mac, target_mac) = (ArpOperation::REQUEST, [2; 6], [0; 6]);
    let question =
        ArpEthIpv4Packet { operation, sender_mac, sender_ipv4: SANDBOX, target_mac, target_ipv4: PEER };
    let [mut tcp, mut udp, mut arp] = [const { Vec::new() }; 3];
    ethernet().ipv4(SANDBOX, PEER, 64).tcp(4000, 80, 1, 512).syn().write(&mut tcp, b"").expect("a frame");
    ethernet().ipv4(SANDBOX, PEER, 64).udp(4000, 53).write(&mut udp, b"question").expect("a frame");
    ethernet().arp(question.into()).write(&mut arp).expect("a frame");
    vec![tcp, udp, arp]
}

/// The peer that the rules are asked about is the one that the plainest reader would see.
pub(super) fn run(input: &[u8]) -> bool {
    match bounded(input, || judge_frame(input, |_| false)) {
        FrameVerdict::Pass => assert_eq!(input[12..14], ARP),
        FrameVerdict::Answer(answer) => assert!(SlicedPacket::from_ethernet(&answer).is_ok()),
        FrameVerdict::Drop => {}
    }
    let verdict = judge_frame(input, |peer| {
        let address = Ipv4Addr::new(input[30], input[31], input[32], input[33]);
        assert_eq!(peer, SocketAddrV4::new(address, u16::from_be_bytes([input[36], input[37]])));
        assert_eq!((&input[12..15], &input[26..30]), (&IPV4[..], &SANDBOX[..]));
        true
    });
    verdict != FrameVerdict::Drop
}
