//! Carries the kernel's file requests to the file server, and takes the time and randomness that come back.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, PipeWriter, Read, Write};
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::system;
use crate::wire::{self, MAX_MESSAGE_BYTES, Message};

/// The machine's clock stands still while it is saved.
const MOST_BEHIND: Duration = Duration::from_millis(50);
const MOST_AHEAD: Duration = Duration::from_secs(1);
/// A reply that took longer has an old time, as after a pause.
const FRESH_REPLY: Duration = Duration::from_millis(100);

struct Relay {
    fuse: File,
    port: BufReader<File>,
    random: File,
    /// Gets a byte for each reset, at which the supervisor looks for new orders.
    resets: PipeWriter,
    reply: Vec<u8>,
}

pub fn run(fuse: File, port: File, resets: PipeWriter) -> io::Result<Infallible> {
    system::never_wait_for_writeback();
    let (port, random) = (BufReader::new(port), File::open("/dev/urandom")?);
    let mut relay = Relay { fuse, port, random, resets, reply: vec![0; MAX_MESSAGE_BYTES] };
    let mut request = vec![0; MAX_MESSAGE_BYTES];
    loop {
        match relay.fuse.read(&mut request) {
            Ok(length) => relay.carry(&request[..length])?,
            Err(error) if error.kind() == ErrorKind::WouldBlock => relay.wait()?,
            // The request was taken back.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Interrupted) => {}
            Err(error) => return Err(system::explain("read a file request", error)),
        }
    }
}

impl Relay {
    fn wait(&mut self) -> io::Result<()> {
        if !self.port.buffer().is_empty() || system::until_readable([&self.fuse, self.port.get_ref()])[1] {
            self.receive()?;
        }
        Ok(())
    }

    fn carry(&mut self, request: &[u8]) -> io::Result<()> {
        loop {
            let sent_at = Instant::now();
            self.send(request)?;
            if !wire::has_reply(request) {
                return Ok(());
            }
            if let Message::Reply { length, time_nanos } = self.receive()? {
                follow_clock(Duration::from_nanos(time_nanos), sent_at);
                if let Some(notice) = notice_for_link(request) {
                    let _ = self.fuse.write(&notice);
                }
                // The kernel refuses the reply to a request whose process has been killed.
                let _ = self.fuse.write(&self.reply[..length]);
                return Ok(());
            }
        }
    }

    fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.port.get_mut().write(bytes) {
                Ok(written) => bytes = &bytes[written..],
                // The driver needs adjacent pages for each write, and the sandbox may have left none for a moment.
                Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Interrupted) => {}
                Err(error) => return Err(system::explain("write to the file server", error)),
            }
        }
        Ok(())
    }

    fn receive(&mut self) -> io::Result<Message> {
        let message = wire::read_message(&mut self.port, &mut self.reply);
        let message = message.map_err(|error| system::explain("read from the file server", error))?;
        if let Message::Reset(nonce) = &message {
            system::reseed(&self.random, nonce)
                .map_err(|error| system::explain("reseed the kernel", error))?;
            self.send(nonce)?;
            self.resets.write_all(&[0])?;
        }
        Ok(message)
    }
}

/// Each name has a node of its own, so the kernel must forget the attributes of a file that gets a second name.
/// Otherwise it would never see what is written through that one.
fn notice_for_link(request: &[u8]) -> Option<Vec<u8>> {
    const LINK: u32 = 13;
    const INVALIDATE_INODE: u32 = 2;
    // The source follows the header.
    let source = request.get(40..48).filter(|_| request[4..8] == LINK.to_le_bytes())?;
    // A negative offset leaves the pages alone, and so waits for no lock.
    let (length, offset) = (40_u32.to_le_bytes(), (-1_i64).to_le_bytes());
    Some([&length[..], &INVALIDATE_INODE.to_le_bytes(), &[0; 8], source, &offset, &[0; 8]].concat())
}

fn follow_clock(workers: Duration, asked_at: Instant) {
    let own = UNIX_EPOCH.elapsed().unwrap_or_default();
    if own + MOST_BEHIND < workers || (own > workers + MOST_AHEAD && asked_at.elapsed() < FRESH_REPLY) {
        system::set_clock(workers);
    }
}
