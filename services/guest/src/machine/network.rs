//! The machine's two network devices. What the second may reach is decided outside the machine. See netdevice(7).

use std::ffi::CStr;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::{fs, io};

use rustix::net::{AddressFamily, SocketType, socket};
use sandfleet_guest_protocol::machine::Link;

const LOOPBACK: &CStr = c"lo";
const DEVICE: &CStr = c"eth0";
const UP: [u8; 2] = (libc::IFF_UP as u16).to_ne_bytes();

pub(super) fn prepare() -> io::Result<()> {
    // The uplink carries no IPv6, and a kernel may have none.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    set(LOOPBACK, libc::SIOCSIFFLAGS, &UP)
}

pub(super) fn set_link(link: Option<Link>) -> io::Result<()> {
    let Some(Link { address, prefix, gateway }) = link else {
        return set(DEVICE, libc::SIOCSIFFLAGS, &[0; 2]);
    };
    let mask = Ipv4Addr::from_bits(!u32::MAX.checked_shr(prefix.into()).unwrap_or(0));
    set(DEVICE, libc::SIOCSIFADDR, &socket_address(address))?;
    set(DEVICE, libc::SIOCSIFNETMASK, &socket_address(mask))?;
    set(DEVICE, libc::SIOCSIFFLAGS, &UP)?;

    // An `rtentry`: padding, the destination, the gateway, the mask, and the flags.
    let [any, gateway] = [Ipv4Addr::UNSPECIFIED, gateway].map(socket_address);
    let flags = (libc::RTF_UP | libc::RTF_GATEWAY).to_ne_bytes();
    ask(libc::SIOCADDRT, &[&[0; size_of::<libc::c_ulong>()][..], &any, &gateway, &any, &flags].concat())
}

fn socket_address(address: Ipv4Addr) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes[..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
    bytes[4..8].copy_from_slice(&address.octets());
    bytes
}

/// An `ifreq` is the device's name and one value.
fn set(device: &CStr, request: libc::c_ulong, value: &[u8]) -> io::Result<()> {
    let mut argument = device.to_bytes().to_vec();
    argument.resize(libc::IFNAMSIZ, 0);
    argument.extend_from_slice(value);
    ask(request, &argument)
}

/// Zeros follow the `start` of the request's argument.
#[expect(unsafe_code, reason = "there is no safe form of these ioctls")]
fn ask(request: libc::c_ulong, start: &[u8]) -> io::Result<()> {
    let mut argument = [0_u8; 256];
    argument[..start.len()].copy_from_slice(start);
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: each of these requests takes a smaller structure, in which any pointer is null.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), request as libc::Ioctl, argument.as_mut_ptr()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
