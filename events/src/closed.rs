//! The addresses that are closed to tenants, whether a sandbox calls them or a server does so for a webhook.

use std::net::{IpAddr, Ipv4Addr};

use crate::AddressRange;

const UNROUTABLE: [(Ipv4Addr, u8); 2] = [(Ipv4Addr::UNSPECIFIED, 8), (Ipv4Addr::new(224, 0, 0, 0), 4)];

const NOT_PUBLIC: [(Ipv4Addr, u8); 12] = [
    (Ipv4Addr::new(10, 0, 0, 0), 8),
    // GKE's default range for Services.
    (Ipv4Addr::new(34, 118, 224, 0), 20),
    (Ipv4Addr::new(100, 64, 0, 0), 10),
    // Azure's services for the machine itself.
    (Ipv4Addr::new(168, 63, 129, 16), 32),
    (Ipv4Addr::new(169, 254, 0, 0), 16),
    (Ipv4Addr::new(172, 16, 0, 0), 12),
    (Ipv4Addr::new(192, 0, 0, 0), 24),
    // Meant for documentation, but used for the links of virtual machines.
    (Ipv4Addr::new(192, 0, 2, 0), 24),
    (Ipv4Addr::new(192, 88, 99, 0), 24),
    (Ipv4Addr::new(192, 168, 0, 0), 16),
    (Ipv4Addr::new(198, 18, 0, 0), 15),
    (Ipv4Addr::new(240, 0, 0, 0), 4),
];

/// Such an address names no one machine, and is closed whatever the operator allows.
pub fn is_unroutable(address: Ipv4Addr) -> bool {
    is_within(&UNROUTABLE, address)
}

/// Such an address is closed unless the operator allows it. Loopback is left to the caller.
pub fn is_not_public(address: Ipv4Addr) -> bool {
    is_within(&NOT_PUBLIC, address)
}

/// Each range is its first address and the length of its prefix.
pub fn is_within(ranges: &[(Ipv4Addr, u8)], address: Ipv4Addr) -> bool {
    ranges
        .iter()
        .any(|(first, prefix)| (first.to_bits() ^ address.to_bits()).leading_zeros() >= (*prefix).into())
}

/// The longest prefix among the ranges that hold `address`.
pub fn narrowest(ranges: &[AddressRange], address: IpAddr) -> Option<u8> {
    ranges.iter().filter(|range| range.contains(address)).map(|range| range.prefix_length()).max()
}
