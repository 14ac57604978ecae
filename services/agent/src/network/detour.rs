//! The relay's side of the proxy: a process of its own, and a slirp that can reach nothing else.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, listen, recv};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::control::Update;
use super::flows::Flows;
use super::proxy::{self, ToProxy, ToRelay};
use super::rules::Rules;
use super::slirp::{Launcher, Reach, Slirp};
use super::{descriptors, tap};

/// The proxy never waits for the relay, but it shares the sandbox's CPU limit.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);
/// Far more than the longest message.
const MAX_UNREAD_BYTES: usize = 1 << 20;
const BACKLOG: i32 = 1024;

/// Dropping this ends both processes.
pub(super) struct Detour {
    pub slirp: Slirp,
    pub flows: Flows,
    /// Each line is one message.
    pub channel: UnixStream,
    unread: Vec<u8>,
    process: Pid,
}

impl Detour {
    /// The caller must have only one thread.
    pub fn start(launcher: &Launcher, names: &File, rules: &Rules, update: &Update) -> anyhow::Result<Self> {
        let slirp = launcher.start(Reach::OwnLoopback)?;
        let listener = descriptors::make_in_child(|| {
            tap::enter_namespace_of(slirp.pid)?;
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, proxy::PORT))?;
            listen(&listener, BACKLOG)?;
            Ok(listener.into())
        })?;
        let (channel, proxys_end) = UnixStream::pair()?;
        channel.set_write_timeout(Some(SEND_TIMEOUT))?;
        let files =
            proxy::Files { channel: proxys_end, listener: listener.into(), names: names.try_clone()? };
        let Some(process) = descriptors::fork()? else {
            close_all_but([files.channel.as_raw_fd(), files.listener.as_raw_fd(), files.names.as_raw_fd()]);
            std::process::exit(proxy::run(files, rules.clone(), update).is_err().into());
        };
        Ok(Self { slirp, flows: Flows::default(), channel, unread: Vec::new(), process })
    }

    /// A proxy that cannot be told is ended, since its rules may be too wide. The channel then shows that.
    pub fn tell(&mut self, message: &ToProxy) {
        let line = serde_json::to_string(message).map(|json| json + "\n");
        if !line.is_ok_and(|line| self.channel.write_all(line.as_bytes()).is_ok()) {
            let _ = kill_process(self.process, Signal::KILL);
        }
    }

    /// What the proxy has said. None if it has ended, or makes no sense.
    pub fn hear(&mut self, buffer: &mut [u8]) -> Option<Vec<ToRelay>> {
        match recv(&self.channel, &mut *buffer, RecvFlags::DONTWAIT) {
            Ok((length @ 1.., _)) if self.unread.len() < MAX_UNREAD_BYTES => {
                self.unread.extend_from_slice(&buffer[..length]);
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => return None,
        }
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let messages = serde_json::Deserializer::from_slice(&self.unread[..whole]).into_iter();
        let messages = messages.collect::<Result<_, _>>().ok();
        self.unread.drain(..whole);
        messages
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        // Until it is reaped, the pid stays the proxy's.
        let _ = kill_process(self.process, Signal::KILL);
        let _ = waitpid(Some(self.process), WaitOptions::empty());
    }
}

/// For a child that never returns to the owners of the other descriptors. The standard three stay too.
#[expect(unsafe_code, reason = "there is no safe way to close descriptors that others own")]
fn close_all_but(mut kept: [RawFd; 3]) {
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([RawFd::MAX]) {
        if first < next {
            // SAFETY: the call takes no pointer, and nothing uses or drops the owners of these descriptors again.
            unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) };
        }
        first = next.saturating_add(1);
    }
}
