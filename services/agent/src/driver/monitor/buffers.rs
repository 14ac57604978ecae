//! What a sandbox has waiting in the kernel: in its pipes, and in its sockets. See sock_diag(7).

use std::collections::HashMap;
use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags, fstat, open};
use rustix::io::ioctl_fionread;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
/// The kernel sends no longer part of a dump.
const MAX_ANSWER_BYTES: usize = 32 << 10;
const ALL_STATES: u32 = u32::MAX;
const UDIAG_SHOW_RQLEN: u32 = 0x10;

/// A request for every socket of one kind, and where each answer has what.
struct Dump {
    family: libc::c_int,
    protocol: libc::c_int,
    /// What follows the states, as 32-bit words.
    filter: &'static [u32],
    inode_at: usize,
    /// The length of the receive queue, and right after it that of the send queue.
    queues_at: usize,
}

const DUMPS: [Dump; 5] = [
    Dump {
        family: libc::AF_UNIX,
        protocol: 0,
        filter: &[0, UDIAG_SHOW_RQLEN, 0, 0],
        inode_at: 4,
        queues_at: 20,
    },
    Dump::inet(libc::AF_INET, libc::IPPROTO_TCP),
    Dump::inet(libc::AF_INET, libc::IPPROTO_UDP),
    Dump::inet(libc::AF_INET6, libc::IPPROTO_TCP),
    Dump::inet(libc::AF_INET6, libc::IPPROTO_UDP),
];

impl Dump {
    const fn inet(family: libc::c_int, protocol: libc::c_int) -> Self {
        Self { family, protocol, filter: &[0; 12], inode_at: 68, queues_at: 56 }
    }

    fn request(&self) -> Vec<u8> {
        let mut body = vec![self.family as u8, self.protocol as u8, 0, 0];
        body.extend([ALL_STATES].iter().chain(self.filter).flat_map(|word| word.to_ne_bytes()));
        let length = (HEADER_BYTES + body.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
        [&length.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body]
            .concat()
    }

    fn add_to(&self, sockets: &mut HashMap<u64, u64>) -> io::Result<()> {
        let socket = socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )?;
        send(&socket, &self.request(), SendFlags::empty())?;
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
                let field = |offset| word(message, HEADER_BYTES + offset);
                *sockets.entry(field(self.inode_at)).or_default() +=
                    field(self.queues_at) + field(self.queues_at + 4);
                rest = after;
            }
        }
    }
}

fn word(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_ne_bytes(*word).into())
}

/// The bytes in each socket of this network namespace, by inode. Both ends of a Unix stream show what is between them.
pub(super) fn in_sockets() -> HashMap<u64, u64> {
    let mut sockets = HashMap::new();
    for dump in &DUMPS {
        // A kernel may be built without any one of them.
        let _ = dump.add_to(&mut sockets);
    }
    sockets
}

/// `descriptor` is an entry of a process's `fd` folder, and may have come to name another file since.
pub(super) fn in_pipe(descriptor: &Path, inode: u64) -> u64 {
    let file =
        open(descriptor, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    let pipe = file.ok().filter(|file| fstat(file).is_ok_and(|found| found.st_ino == inode));
    pipe.and_then(|pipe| ioctl_fionread(pipe).ok()).unwrap_or(0)
}
