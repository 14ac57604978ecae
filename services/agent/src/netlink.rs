//! A netlink socket, and the header of its requests. See netlink(7).

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, SendFlags, SocketFlags, SocketType, send, socket_with};

pub(crate) const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();

/// With no `protocol`, it is for routing.
pub(crate) fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?)
}

pub(crate) fn send_request(socket: &OwnedFd, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    let length = (HEADER_BYTES + body.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    let request =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    send(socket, &request, SendFlags::empty())?;
    Ok(())
}
