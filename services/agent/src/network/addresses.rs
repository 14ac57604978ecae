//! The link between a sandbox and its uplink.

use std::net::{Ipv4Addr, SocketAddrV4};

/// Every sandbox sees the same link, in a range that is set aside for benchmarks and so hides no real network.
pub(crate) const LINK: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
pub(crate) const LINK_PREFIX: u8 = 24;
/// slirp4netns puts these three at 2, 3 and 100.
pub(crate) const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 2);
pub(crate) const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 3);
pub(crate) const SANDBOX: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 100);
pub(crate) const DNS_PORT: u16 = 53;
pub(crate) const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(RESOLVER, DNS_PORT);
/// The address that slirp gives the gateway.
pub(crate) const GATEWAY_MAC: [u8; 6] = [0x52, 0x55, 198, 19, 0, 2];
/// It is fixed, so that an uplink can speak first.
pub(crate) const SANDBOX_MAC: [u8; 6] = [0x52, 0x55, 198, 19, 0, 100];
/// The most that slirp4netns takes. Frames go no further than it, and large ones cost less.
pub(crate) const MTU: u32 = 65_520;
/// What a sandbox's `/etc/resolv.conf` must hold.
pub(crate) const RESOLV_CONF: &str = "nameserver 198.19.0.3\n";
