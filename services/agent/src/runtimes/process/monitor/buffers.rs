//! What a sandbox has waiting in the kernel: in its pipes, and in its sockets. See sock_diag(7).

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, fstat, open};
use rustix::io::ioctl_fionread;
use rustix::net::netlink::SOCK_DIAG;
use rustix::net::{RecvFlags, recv};

use crate::netlink::{self, HEADER_BYTES};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The kernel sends no longer part of a dump.
const MAX_ANSWER_BYTES: usize = 32 << 10;
const ALL_STATES: u32 = u32::MAX;
const UDIAG_SHOW_PEER_AND_RQLEN: u32 = 0x4 | 0x10;
const UNIX_DIAG_PEER: u16 = 2;

/// A request for every socket of one kind.
struct Dump {
    family: libc::c_int,
    protocol: libc::c_int,
    /// What follows the states, as 32-bit words.
    filter: &'static [u32],
    read: fn(&[u8]) -> Queued,
}

struct Queued {
    inode: u64,
    bytes: u64,
}

const DUMPS: [Dump; 5] = [
    Dump {
        family: libc::AF_UNIX,
        protocol: 0,
        filter: &[0, UDIAG_SHOW_PEER_AND_RQLEN, 0, 0],
        read: read_unix,
    },
    Dump::inet(libc::AF_INET, libc::IPPROTO_TCP),
    Dump::inet(libc::AF_INET, libc::IPPROTO_UDP),
    Dump::inet(libc::AF_INET6, libc::IPPROTO_TCP),
    Dump::inet(libc::AF_INET6, libc::IPPROTO_UDP),
];

/// From an `inet_diag_msg`.
fn read_inet(message: &[u8]) -> Queued {
    Queued { inode: word(message, 68), bytes: word(message, 56) + word(message, 60) }
}

/// From a `unix_diag_msg`, then its peer if it has one, and then its queues.
fn read_unix(message: &[u8]) -> Queued {
    let has_peer = message.get(18..20) == Some(&UNIX_DIAG_PEER.to_ne_bytes());
    let queues = if has_peer { 28 } else { 20 };
    // Both ends show what is between them. It counts for the sender, until that is closed and has no inode.
    let received = if has_peer && word(message, 20) != 0 { 0 } else { word(message, queues) };
    Queued { inode: word(message, 4), bytes: received + word(message, queues + 4) }
}

impl Dump {
    const fn inet(family: libc::c_int, protocol: libc::c_int) -> Self {
        Self { family, protocol, filter: &[0; 12], read: read_inet }
    }

    fn request(&self) -> Vec<u8> {
        let mut body = vec![self.family as u8, self.protocol as u8, 0, 0];
        body.extend([ALL_STATES].iter().chain(self.filter).flat_map(|word| word.to_ne_bytes()));
        body
    }

    fn add_to(&self, sockets: &mut HashMap<u64, u64>) -> io::Result<()> {
        let socket = netlink::open(Some(SOCK_DIAG))?;
        netlink::send_request(&socket, SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, &self.request())?;
        let mut answer = [0; MAX_ANSWER_BYTES];
        loop {
            let (length, _) = recv(&socket, &mut answer, RecvFlags::empty())?;
            let mut rest = &answer[..length];
            while let Some((message, after)) =
                rest.split_at_checked((word(rest, 0) as usize).max(HEADER_BYTES))
            {
                // Any other type ends the dump, as done or as failed.
                if message[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
                    return Ok(());
                }
                let Queued { inode, bytes } = (self.read)(&message[HEADER_BYTES..]);
                sockets.insert(inode, bytes);
                rest = after;
            }
        }
    }
}

fn word(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_ne_bytes(*word).into())
}

/// The bytes in each socket of this network namespace, by inode.
pub(super) fn in_sockets() -> HashMap<u64, u64> {
    let mut sockets = HashMap::new();
    for dump in &DUMPS {
        // A kernel may be built without any one of them.
        let _ = dump.add_to(&mut sockets);
    }
    sockets
}

/// `descriptor` is an entry of a process's `fd` folder, and may have come to name another file since.
pub(super) fn in_pipe(descriptor: &Path, inode: u64) -> io::Result<u64> {
    let found = open(descriptor, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    if fstat(&found)?.st_ino != inode {
        return Ok(0);
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(ioctl_fionread(open(format!("/proc/self/fd/{}", found.as_raw_fd()), flags, Mode::empty())?)?)
}
