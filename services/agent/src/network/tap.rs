//! Makes a sandbox's network device. Its descriptor is its only way out.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Uid, geteuid};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space, set_thread_res_uid};

use super::addresses::{GATEWAY, LINK_PREFIX, MTU, SANDBOX, SANDBOX_MAC};
use super::descriptors::make_in_child;
use super::netlink::Netlink;

const DEVICE: &str = "eth0";
const TUN: &str = "/dev/net/tun";
const CANNOT_CONFIGURE: &str = "cannot set up the tap device";

/// In the network namespace of `pid`, or with none in a new one. The caller must have only one thread. A device that
/// this makes lasts as long as the descriptor.
pub(super) fn create(pid: Option<u32>) -> anyhow::Result<OwnedFd> {
    make_in_child(|| pid.map_or_else(enter_new_namespace, enter_namespace_of).and_then(|()| create_here()))
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

#[expect(unsafe_code, reason = "there is no safe unshare")]
fn enter_new_namespace() -> anyhow::Result<()> {
    // SAFETY: the call takes no pointer, and these flags leave descriptors and memory as they are.
    let outcome = checked(unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET) });
    outcome.map(drop).context("cannot make a user namespace: see sysctl user.max_user_namespaces")
}

/// Moves this process for good into the network namespace of `pid`.
pub(super) fn enter_namespace_of(pid: u32) -> anyhow::Result<()> {
    let (path, hosts) = (format!("/proc/{pid}/ns/net"), fs::metadata("/proc/self/ns/net")?.ino());
    let network = File::open(&path).or_else(|error| {
        // A root that has given up its capabilities still has them in a sandbox, as the user who owns that.
        let user = user_of(pid).filter(|_| geteuid().is_root()).ok_or(error)?;
        set_thread_res_uid(user, user, user)?;
        File::open(&path)
    });
    let network = network.with_context(|| format!("cannot open {path}"))?;
    ensure!(network.metadata()?.ino() != hosts, "process {pid} has no network namespace of its own");

    let enter = || move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network));
    let entered = enter().or_else(|_| {
        move_into_link_name_space(owner_of(&network)?.as_fd(), Some(LinkNameSpaceType::User))?;
        io::Result::Ok(enter()?)
    });
    entered.with_context(|| format!("cannot enter {path}"))
}

fn user_of(pid: u32) -> Option<Uid> {
    crate::procfs::number(&crate::procfs::read(format!("/proc/{pid}/status")), "Uid:").map(Uid::from_raw)
}

/// Not the user namespace that the sandbox's processes are in, which bubblewrap nests inside this one.
#[expect(unsafe_code, reason = "there is no safe form of this ioctl")]
fn owner_of(namespace: &File) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no argument.
    let owner = checked(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(owner) })
}

/// Moves this thread for good into a new network namespace, with a device that stays, and that an uplink can take
/// later. This is for a runtime that must find the device as it boots.
#[expect(unsafe_code, reason = "there is no safe unshare, nor a safe form of this ioctl")]
pub(crate) fn enter_namespace_with_device() -> anyhow::Result<()> {
    // SAFETY: the call takes no pointer, and this flag leaves descriptors and memory as they are.
    checked(unsafe { libc::unshare(libc::CLONE_NEWNET) }).context("cannot make a network namespace")?;
    let tap = open_device()?;
    // SAFETY: the call takes a number, and no pointer.
    checked(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETPERSIST, 1_usize) })
        .context("cannot keep the tap device")?;
    // With nobody at its other end, the device gets no IPv6 address.
    drop(tap);
    configure(&Netlink::open()?).context(CANNOT_CONFIGURE)
}

fn create_here() -> anyhow::Result<OwnedFd> {
    let netlink = Netlink::open()?;
    // The address of a device that is there already belongs to the runtime's own network stack.
    let is_new = !netlink.has_device(DEVICE);
    let tap = open_device()?;
    if is_new {
        configure(&netlink).context(CANNOT_CONFIGURE)?;
    }
    Ok(tap)
}

/// Makes the device if it is not there.
#[expect(unsafe_code, reason = "there is no safe form of this ioctl")]
fn open_device() -> anyhow::Result<OwnedFd> {
    let tap = rustix::fs::open(TUN, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        .with_context(|| format!("cannot open {TUN}, which must exist with mode 666"))?;
    // A `struct ifreq`: the name, and then the flags.
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..DEVICE.len()].copy_from_slice(DEVICE.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TAP | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, which is the size of `request`.
    checked(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })
        .context("cannot make a tap device")?;
    Ok(tap)
}

fn configure(netlink: &Netlink) -> io::Result<()> {
    netlink.bring_up("lo", &[])?;
    netlink.bring_up(DEVICE, &[(libc::IFLA_MTU, &MTU.to_ne_bytes()), (libc::IFLA_ADDRESS, &SANDBOX_MAC)])?;
    netlink.add_address(DEVICE, SANDBOX, LINK_PREFIX)?;
    netlink.add_default_route(GATEWAY)
}
