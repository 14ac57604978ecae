//! The routing requests that an uplink makes of the kernel. See rtnetlink(7).

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::net::{RecvFlags, netdevice, recv};

use super::rules::Route;
use crate::netlink::{self, HEADER_BYTES};

const INET: u8 = libc::AF_INET as u8;
/// The place of `rtm_type` in an answer.
const ROUTE_TYPE_AT: usize = HEADER_BYTES + 7;

/// A name and its value.
type Attribute<'a> = (u16, &'a [u8]);

/// The socket stays in the network namespace where it was opened.
pub(super) struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        netlink::open(None).map(Self)
    }

    /// Asked afresh each time, so that an address is known as the host's from the moment that it is added.
    pub fn route_to(&self, address: Ipv4Addr) -> Route {
        let route = [INET, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let answer = self.ask(libc::RTM_GETROUTE, 0, &route, &[(libc::RTA_DST, &address.octets())]);
        match answer.map(|answer| answer[ROUTE_TYPE_AT]) {
            Ok(libc::RTN_LOCAL) => Route::ToItself,
            Ok(libc::RTN_UNICAST) => Route::ToAnother,
            _ => Route::Unusable,
        }
    }

    pub fn has_device(&self, device: &str) -> bool {
        self.index_of(device).is_ok()
    }

    /// The kernel applies `settings` first.
    pub fn bring_up(&self, device: &str, settings: &[Attribute<'_>]) -> io::Result<()> {
        let up = libc::IFF_UP.to_ne_bytes();
        let link = [[0; 4], self.index_of(device)?, up, up].concat();
        self.ask(libc::RTM_SETLINK, libc::NLM_F_ACK, &link, settings).map(drop)
    }

    pub fn add_address(&self, device: &str, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let place = [[INET, prefix, 0, libc::RT_SCOPE_UNIVERSE], self.index_of(device)?].concat();
        self.create(libc::RTM_NEWADDR, &place, (libc::IFA_LOCAL, &address.octets()))
    }

    pub fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST];
        let route = [[INET, 0, 0, 0], kind, [0; 4]].concat();
        self.create(libc::RTM_NEWROUTE, &route, (libc::RTA_GATEWAY, &gateway.octets()))
    }

    fn index_of(&self, device: &str) -> io::Result<[u8; 4]> {
        Ok(netdevice::name_to_index(&self.0, device)?.to_ne_bytes())
    }

    fn create(&self, kind: u16, body: &[u8], attribute: Attribute<'_>) -> io::Result<()> {
        self.ask(kind, libc::NLM_F_ACK | libc::NLM_F_CREATE, body, &[attribute]).map(drop)
    }

    /// Gives the start of the one answer.
    fn ask(&self, kind: u16, flags: i32, body: &[u8], attributes: &[Attribute<'_>]) -> io::Result<[u8; 32]> {
        let mut request = body.to_vec();
        for (name, value) in attributes {
            let length = 4 + value.len() as u16;
            request.extend(length.to_ne_bytes().iter().chain(&name.to_ne_bytes()).chain(*value));
            request.resize(request.len().next_multiple_of(4), 0);
        }
        netlink::send_request(&self.0, kind, flags, &request)?;

        let mut answer = [0; 32];
        recv(&self.0, &mut answer[..], RecvFlags::empty())?;
        let is_status = i32::from(u16::from_ne_bytes([answer[4], answer[5]])) == libc::NLMSG_ERROR;
        match i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]]) {
            status if is_status && status != 0 => Err(io::Error::from_raw_os_error(-status)),
            _ => Ok(answer),
        }
    }
}
