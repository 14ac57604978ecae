//! Carries frames between a sandbox's device and slirp, one at a time, until the sandbox ends.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, retry_on_intr, write};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::fleet::FleetList;
use super::frames::{self, Kind, Packet, Verdict};
use super::netlink::Netlink;
use super::rules::Rules;
use super::slirp::{Launcher, Slirp};
use super::traffic::Meter;

/// More than the MTU and a header.
const MAX_FRAME_BYTES: usize = 1 << 16;
/// Until then connections are refused. A start fails when the sandbox has used up its processes or memory.
const START_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Relay {
    tap: OwnedFd,
    /// With none, nothing is permitted.
    rules: Option<Rules>,
    fleet: FleetList,
    meter: Meter,
    host: Netlink,
    launcher: Launcher,
    /// Started by the first permitted packet, since many sandboxes never send one.
    slirp: Option<Slirp>,
    next_start: Instant,
    /// A frame that slirp had no room for. The device is not read meanwhile, which slows the sender.
    held: Option<Vec<u8>>,
}

impl Relay {
    pub fn new(
        tap: OwnedFd,
        rules: Option<Rules>,
        fleet: FleetList,
        meter: Meter,
        launcher: Launcher,
    ) -> io::Result<Self> {
        Ok(Self {
            tap,
            rules,
            fleet,
            meter,
            host: Netlink::open()?,
            launcher,
            slirp: None,
            next_start: Instant::now(),
            held: None,
        })
    }

    /// `sandbox` is a pidfd.
    pub fn run(mut self, sandbox: &OwnedFd) -> io::Result<()> {
        let mut buffer = vec![0; MAX_FRAME_BYTES];
        loop {
            let [has_ended, tap, slirp] = self.wait(sandbox)?;
            if !has_ended.is_empty() {
                return Ok(());
            }
            self.meter.wait_while_held();
            if let Some(rules) = &mut self.rules
                && let Some(addresses) = self.fleet.read_if_changed()
            {
                rules.fleet = addresses;
            }
            if slirp.intersects(PollFlags::HUP | PollFlags::ERR) {
                self.slirp = None;
                self.held = None;
                self.meter.lose_connections();
            } else if slirp.contains(PollFlags::IN) {
                self.carry_in(&mut buffer);
            }
            if slirp.contains(PollFlags::OUT)
                && let Some(frame) = self.held.take()
            {
                self.pass(&frame);
            }
            if !tap.is_empty() {
                match read(&self.tap, &mut buffer[..]) {
                    Ok(length) => self.carry_out(&buffer[..length]),
                    Err(Errno::AGAIN) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            for frame in self.meter.take_challenges() {
                self.deliver(&frame);
            }
            self.meter.write_if_due();
        }
    }

    fn wait(&self, sandbox: &OwnedFd) -> io::Result<[PollFlags; 3]> {
        let (of_tap, of_slirp) = match self.held {
            None => (PollFlags::IN, PollFlags::IN),
            Some(_) => (PollFlags::empty(), PollFlags::IN | PollFlags::OUT),
        };
        let mut watched = vec![PollFd::new(sandbox, PollFlags::IN), PollFd::new(&self.tap, of_tap)];
        watched.extend(self.slirp.as_ref().map(|slirp| PollFd::new(&slirp.socket, of_slirp)));
        let limit = self.meter.time_to_next_task().and_then(|time| Timespec::try_from(time).ok());
        retry_on_intr(|| poll(&mut watched, limit.as_ref()))?;
        Ok([0, 1, 2].map(|place| watched.get(place).map_or(PollFlags::empty(), PollFd::revents)))
    }

    fn permit(&self, peer: SocketAddrV4) -> bool {
        self.rules.as_ref().is_some_and(|rules| rules.permit(peer, |address| self.host.route_to(address)))
    }

    fn carry_out(&mut self, frame: &[u8]) {
        let packet = Packet::parse(frame);
        let is_lost = packet.as_ref().is_some_and(|packet| self.meter.take_lost(packet));
        let mut verdict = frames::judge(frame, |peer| !is_lost && self.permit(peer));
        if verdict == Verdict::Pass && !self.has_slirp() {
            verdict = frames::judge(frame, |_| false);
        }
        match &verdict {
            Verdict::Pass => self.pass(frame),
            Verdict::Answer(answer) => self.deliver(answer),
            Verdict::Drop => {}
        }
        if let Some(packet) = packet {
            self.meter.note_sent(&packet, verdict == Verdict::Pass);
        }
    }

    fn carry_in(&mut self, buffer: &mut [u8]) {
        let Some(slirp) = &self.slirp else { return };
        let Ok((length, _)) = recv(&slirp.socket, &mut *buffer, RecvFlags::DONTWAIT) else { return };
        match Packet::parse(&buffer[..length]) {
            // Anyone can send a datagram, once they know the port of slirp's socket.
            Some(packet) if packet.kind == Kind::Datagram && !self.permit(packet.source) => return,
            Some(packet) => self.meter.note_received(&packet),
            None => {}
        }
        self.deliver(&buffer[..length]);
    }

    /// Starts slirp if need be.
    fn has_slirp(&mut self) -> bool {
        if self.slirp.is_none() && Instant::now() >= self.next_start {
            self.slirp = self.launcher.start().ok();
            self.next_start = Instant::now() + START_RETRY_DELAY;
        }
        self.slirp.is_some()
    }

    fn pass(&mut self, frame: &[u8]) {
        if let Some(slirp) = &self.slirp
            && send(&slirp.socket, frame, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) == Err(Errno::AGAIN)
        {
            self.held = Some(frame.to_vec());
        }
    }

    fn deliver(&self, frame: &[u8]) {
        // As on any link, a frame that cannot be taken is lost.
        let _ = write(&self.tap, frame);
    }
}
