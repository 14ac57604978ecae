//! The life of a file server: it answers its machine, one request at a time, and its agent.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use sandfleet_guest_protocol::handover::inherit;

use super::confinement::{self, Caller};
use super::export::{self, Plan};
use super::nodes::Nodes;
use super::operations::FileSystem;
use super::protocol::{self, Request};
use super::state;
use super::tree::Tree;
use crate::child::say_ready;
use crate::runtimes::qemu::first_process::wire::{self, MAX_MESSAGE_BYTES, Nonce, REQUEST_HEADER_BYTES};

pub(super) const PORT_FD: RawFd = 3;
/// It listens for the agent, which sends one of the two bytes below.
pub(super) const CONTROL_FD: RawFd = 4;
/// For a restore.
pub(super) const STATE_FD: RawFd = 5;
/// The server sends its state, and then stands still until the agent hangs up.
pub(super) const SAVE: u8 = b's';
pub(super) const RESET: u8 = b'r';
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(1);

struct Server {
    port: UnixStream,
    files: FileSystem,
    caller: Caller,
    input: Vec<u8>,
    output: Vec<u8>,
    last_reply: Vec<u8>,
    /// Set from a reset until the machine has repeated it.
    awaited: Option<Nonce>,
}

/// `sandfleet file-server PLAN`. Returns when QEMU has gone.
pub fn run_file_server() -> anyhow::Result<()> {
    let refusal = "only an agent starts a file server";
    let plan: Plan = serde_json::from_str(&std::env::args().nth(2).context(refusal)?).context(refusal)?;
    let (port, control) = (UnixStream::from(inherit(PORT_FD)?), UnixListener::from(inherit(CONTROL_FD)?));
    let saved = plan.is_restored.then(|| inherit(STATE_FD)).transpose()?;
    let users = confinement::create_users().context("cannot make a user namespace")?;
    let export = export::enter(&plan).context("cannot mount the machine's files")?;
    confinement::enter(users).context("cannot confine the file server")?;

    let (tree, last_reply) = match saved {
        Some(saved) => state::restore(export, File::from(saved))?,
        None => (Tree { export, nodes: Nodes::new(), restores: 0 }, Vec::new()),
    };
    let mut server = Server {
        port,
        files: FileSystem::new(tree),
        caller: Caller::default(),
        input: Vec::with_capacity(2 * MAX_MESSAGE_BYTES),
        output: Vec::new(),
        last_reply,
        awaited: None,
    };
    server.reset();
    server.send()?;
    say_ready()?;
    match server.serve(&control) {
        Err(error) if matches!(error.downcast_ref::<Errno>(), Some(&(Errno::PIPE | Errno::CONNRESET))) => {
            Ok(())
        }
        ended => ended,
    }
}

impl Server {
    fn serve(&mut self, control: &UnixListener) -> anyhow::Result<()> {
        loop {
            self.send()?;
            self.find_nonce();
            while self.awaited.is_none() && self.output.is_empty() && self.answer()? {
                self.send()?;
            }
            // A machine that does not read its replies gets no more, and what it sends meanwhile waits in the socket.
            let mut wanted = PollFlags::empty();
            wanted.set(PollFlags::IN, self.input.len() < MAX_MESSAGE_BYTES);
            wanted.set(PollFlags::OUT, !self.output.is_empty());
            let mut awaited = [PollFd::new(&self.port, wanted), PollFd::new(control, PollFlags::IN)];
            match poll(&mut awaited, None) {
                Err(Errno::INTR) => continue,
                polled => polled?,
            };
            let [port, agent] = awaited.map(|fd| fd.revents());
            if port.intersects(PollFlags::HUP | PollFlags::ERR) {
                return Ok(());
            }
            if port.contains(PollFlags::IN)
                && rustix::io::read(&self.port, spare_capacity(&mut self.input))? == 0
            {
                return Ok(());
            }
            if !agent.is_empty() {
                // An agent that gives up, or dies, must not end the sandbox.
                let _ = control.accept().map(|(agent, _)| self.obey(agent));
            }
        }
    }

    fn send(&mut self) -> Result<(), Errno> {
        if !self.output.is_empty() {
            match rustix::net::send(&self.port, &self.output, rustix::net::SendFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                sent => drop(self.output.drain(..sent?)),
            }
        }
        Ok(())
    }

    fn reset(&mut self) {
        let nonce: Nonce = std::array::from_fn(|_| rand::random::<u8>() >> 1);
        self.output.extend_from_slice(&wire::reset(self.last_reply.len(), &nonce));
        self.awaited = Some(nonce);
    }

    fn find_nonce(&mut self) {
        let Some(nonce) = self.awaited else { return };
        let found = self.input.windows(nonce.len()).position(|part| part == nonce);
        self.input.drain(..found.map_or(self.input.len().saturating_sub(nonce.len()), |at| at + nonce.len()));
        self.awaited = self.awaited.filter(|_| found.is_none());
    }

    /// Gives whether a whole request had come.
    fn answer(&mut self) -> anyhow::Result<bool> {
        let Some(length) = self.input.first_chunk().map(|&length| u32::from_le_bytes(length) as usize) else {
            return Ok(false);
        };
        ensure!(
            (REQUEST_HEADER_BYTES..=MAX_MESSAGE_BYTES).contains(&length),
            "the machine sent no request of FUSE"
        );
        let Some(bytes) = self.input.get(..length) else { return Ok(false) };
        let Request { unique, node, uid, gid, operation } = Request::parse(bytes)?;
        if !wire::has_reply(bytes) {
            let _ = operation.map(|operation| self.files.carry_out(node, operation));
        } else {
            if !protocol::is_reply_to(&self.last_reply, unique) {
                self.caller.become_user(uid, gid);
                let outcome = operation.and_then(|operation| self.files.carry_out(node, operation));
                self.last_reply = protocol::reply(unique, outcome);
            }
            let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            self.output = [&self.last_reply[..], &wire::trailer(now)].concat();
        }
        self.input.drain(..length);
        Ok(true)
    }

    fn obey(&mut self, mut agent: UnixStream) -> anyhow::Result<()> {
        let mut order = [0];
        agent.read_exact(&mut order)?;
        if order == [SAVE] {
            self.until_drained();
            state::save(&mut self.files.tree, &self.last_reply, &agent)?;
            io::copy(&mut agent, &mut io::sink())?;
        } else {
            self.reset();
        }
        Ok(())
    }

    /// QEMU would otherwise put the rest of a reply into the machine's memory while that is being saved.
    #[expect(unsafe_code, reason = "there is no safe form of this ioctl")]
    fn until_drained(&self) {
        let (give_up_at, mut unread) = (Instant::now() + DRAIN_TIMEOUT, 0 as libc::c_int);
        // SAFETY: the kernel writes one number.
        while unsafe { libc::ioctl(self.port.as_raw_fd(), libc::TIOCOUTQ, &raw mut unread) } == 0
            && unread > 0
            && Instant::now() < give_up_at
        {
            std::thread::sleep(DRAIN_POLL_INTERVAL);
        }
    }
}
