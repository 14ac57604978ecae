//! The way to a guest: its channel, over two named pipes in the sandbox's folder.
//!
//! The guest has the pipes as its standard input and output, which are all that gVisor keeps through a checkpoint.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use sandfleet_guest_protocol::channel::Channel;
use tokio::net::UnixStream;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::runtime::Handle;

use super::folder::{FROM_GUEST, TO_GUEST};
use super::write_gate::{ClosedGate, GatedSender, WriteGate};
use crate::runtime::Io;

const LEGACY_SOCKET: &str = "guest.sock";

pub(super) enum Connection {
    Channel(Channel, Arc<WriteGate>),
    /// The folder of a sandbox that release 0.1.0 started. Its guest has no channel, and takes each HTTP connection
    /// on a socket there.
    LegacySocket(PathBuf),
}

/// The guest's ends.
pub(super) struct GuestPipes {
    pub input: File,
    pub output: File,
}

/// Without `NONBLOCK`, opening one end would wait for the other. With it, the reading end must be open first.
fn open(pipe: &Path, access: OFlags) -> io::Result<File> {
    Ok(rustix::fs::open(pipe, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// The agent's ends, which belong to the threads that are current.
fn open_own_ends(folder: &Path) -> io::Result<(Receiver, GatedSender)> {
    let reader = Receiver::from_file(open(&folder.join(FROM_GUEST), OFlags::RDONLY)?)?;
    let sender = Sender::from_file(open(&folder.join(TO_GUEST), OFlags::WRONLY)?)?;
    Ok((reader, GatedSender { sender, gate: Arc::default() }))
}

impl Connection {
    pub fn create(folder: &Path, threads: &Handle) -> io::Result<(Self, GuestPipes)> {
        for name in [TO_GUEST, FROM_GUEST] {
            mkfifoat(CWD, folder.join(name), Mode::RUSR | Mode::WUSR)?;
        }
        let _context = threads.enter();
        let input = open(&folder.join(TO_GUEST), OFlags::RDONLY)?;
        let (reader, writer) = open_own_ends(folder)?;
        let output = open(&folder.join(FROM_GUEST), OFlags::WRONLY)?;
        let gate = Arc::clone(&writer.gate);
        let (channel, io) = Channel::new(reader, writer);
        threads.spawn(io);
        Ok((Self::Channel(channel, gate), GuestPipes { input, output }))
    }

    /// For a guest that an earlier run of the agent started, or that has been restored.
    pub fn resume(folder: &Path, threads: &Handle) -> io::Result<Self> {
        if !folder.join(TO_GUEST).try_exists()? {
            return Ok(Self::LegacySocket(folder.to_owned()));
        }
        let _context = threads.enter();
        let (reader, writer) = open_own_ends(folder)?;
        let gate = Arc::clone(&writer.gate);
        let (channel, io) = Channel::resume(reader, writer);
        threads.spawn(io);
        Ok(Self::Channel(channel, gate))
    }

    pub fn hold_writes(&self) -> Option<ClosedGate> {
        match self {
            Self::Channel(_, gate) => Some(gate.close()),
            Self::LegacySocket(_) => None,
        }
    }

    /// This may wait for a guest that is frozen, so callers limit the time.
    pub async fn open_stream(&self) -> io::Result<Box<dyn Io>> {
        match self {
            Self::Channel(channel, _) => Ok(Box::new(channel.open().await?)),
            Self::LegacySocket(folder) => {
                // A socket's path may have 107 bytes, so it is reached through a descriptor of its folder.
                let folder = File::open(folder)?;
                let path = format!("/proc/self/fd/{}/{LEGACY_SOCKET}", folder.as_raw_fd());
                Ok(Box::new(UnixStream::connect(path).await?))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixListener;

    use super::*;

    #[tokio::test]
    async fn a_guest_with_no_channel_is_reached_on_its_socket_however_long_the_path() {
        let home = tempfile::tempdir().unwrap();
        let (short, long) = (home.path().join("a"), home.path().join("a".repeat(200)));
        std::fs::create_dir(&short).unwrap();
        let listener = UnixListener::bind(short.join(LEGACY_SOCKET)).unwrap();
        std::fs::rename(short, &long).unwrap();

        let connection = Connection::resume(&long, &Handle::current()).unwrap();
        connection.open_stream().await.unwrap().write_u8(7).await.unwrap();
        assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), 7);
    }
}
