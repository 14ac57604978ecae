//! How an agent, in any of its runs, gives an uplink its rules: through a socket in the sandbox's folder.
//!
//! Each update is a connection with one file in memory. So no secret is on a disk, and the agent need not wait for an
//! uplink that is frozen. An uplink takes what waits for it before it carries another frame.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use sandfleet_events::agent::EgressOrder;
use serde::{Deserialize, Serialize};

use super::authority::Authority;
use super::descriptors;

const SOCKET_NAME: &str = "uplink.sock";

#[derive(Serialize, Deserialize)]
pub(super) struct Update {
    pub order: EgressOrder,
    /// Only if the order has headers.
    pub interception: Option<Interception>,
}

/// What it takes to stand between a sandbox and a host that speaks TLS.
#[derive(Serialize, Deserialize)]
pub(super) struct Interception {
    pub authority: Authority,
    /// The authorities that the worker trusts, in PEM.
    pub roots: String,
}

/// A socket's path may have 107 bytes, so it is reached through a descriptor of its folder.
fn socket_in(folder: &File) -> String {
    format!("/proc/self/fd/{}/{SOCKET_NAME}", folder.as_raw_fd())
}

/// The agent's side. It never blocks.
pub(super) fn send(sandbox_folder: &Path, update: &Update) -> io::Result<()> {
    let mut file = File::from(memfd_create("egress", MemfdFlags::CLOEXEC)?);
    file.write_all(&serde_json::to_vec(update)?)?;
    file.rewind()?;
    let (folder, flags) = (File::open(sandbox_folder)?, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    connect(&socket, &SocketAddrUnix::new(socket_in(&folder))?)?;
    descriptors::send(&socket, file.as_fd())
}

/// An uplink's side.
pub(super) struct Control(UnixListener);

impl Control {
    pub fn open(sandbox_folder: &Path) -> io::Result<Self> {
        let folder = File::open(sandbox_folder)?;
        // An uplink that failed to start may have left one.
        let _ = fs::remove_file(socket_in(&folder));
        let listener = UnixListener::bind(socket_in(&folder))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    /// The last of the updates that wait. After an error the uplink must end, since its rules may be too wide.
    pub fn take_latest(&self) -> io::Result<Option<Update>> {
        let mut latest = None;
        loop {
            match self.0.accept() {
                // An agent that died before it had sent the file has confirmed nothing.
                Ok((socket, _)) => latest = descriptors::receive(&socket).ok().or(latest),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(latest.map(|file| serde_json::from_reader(BufReader::new(File::from(file)))).transpose()?)
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_of_any_size_wait_for_an_uplink_that_is_frozen_and_it_takes_the_last() {
        let folder = tempfile::tempdir().unwrap();
        let control = Control::open(folder.path()).unwrap();
        for lists in 1..=20 {
            let mut order = EgressOrder::default();
            order.policy.stamp.lists = lists;
            order.values.push(Some("x".repeat(300 << 10).into()));
            send(folder.path(), &Update { order, interception: None }).unwrap();
        }
        assert_eq!(control.take_latest().unwrap().unwrap().order.policy.stamp.lists, 20);
        assert!(control.take_latest().unwrap().is_none());
    }
}
