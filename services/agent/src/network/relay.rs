//! Carries frames between a sandbox's device and slirp or the proxy, one at a time, until the sandbox ends.

use std::fs::File;
use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, retry_on_intr, write};

use super::control::{Control, Update};
use super::detour::Detour;
use super::fleet::FleetList;
use super::flows::Sent;
use super::frames::{self, Kind, Packet, Verdict};
use super::netlink::Netlink;
use super::proxy::{MAX_QUERY_BYTES, ToProxy, ToRelay};
use super::refusals::{Place, Reason, Refusals, Refused};
use super::rules::{Route, Rules, Way};
use super::slirp::{Launcher, Reach, Slirp};
use super::traffic::Meter;

/// More than the MTU and a header.
const MAX_FRAME_BYTES: usize = 1 << 16;
/// Until then connections are refused. A start fails when the sandbox has used up its processes or memory.
const START_RETRY_DELAY: Duration = Duration::from_secs(1);
const GONE: PollFlags = PollFlags::HUP.union(PollFlags::ERR);

/// What an uplink has opened while it still had its agent's rights.
pub(super) struct Files {
    pub tap: OwnedFd,
    pub control: Control,
    pub fleet: FleetList,
    pub meter: Meter,
    pub refusals: File,
    pub names: File,
}

pub(super) struct Relay {
    tap: OwnedFd,
    control: Control,
    /// With none, nothing is permitted.
    update: Option<Rc<Update>>,
    rules: Rules,
    fleet: FleetList,
    meter: Meter,
    refusals: Refusals,
    names: File,
    host: Netlink,
    launcher: Launcher,
    slirp: OnDemand<Slirp>,
    detour: OnDemand<Detour>,
}

/// Started by the first packet that needs it, since many sandboxes never send one.
struct OnDemand<T> {
    running: Option<T>,
    next_start: Instant,
}

impl<T> OnDemand<T> {
    fn new() -> Self {
        Self { running: None, next_start: Instant::now() }
    }

    fn get_or_start(&mut self, start: impl FnOnce() -> anyhow::Result<T>) -> Option<&mut T> {
        if self.running.is_none() && Instant::now() >= self.next_start {
            self.running = start().ok();
            self.next_start = Instant::now() + START_RETRY_DELAY;
        }
        self.running.as_mut()
    }
}

/// What has happened to each descriptor.
struct Events {
    sandbox: PollFlags,
    control: PollFlags,
    tap: PollFlags,
    slirp: PollFlags,
    detour: PollFlags,
    proxy: PollFlags,
}

impl Relay {
    /// The sandbox's own part of `rules` comes with the first update.
    pub fn new(files: Files, rules: Rules, launcher: Launcher) -> io::Result<Self> {
        let Files { tap, control, fleet, meter, refusals, names } = files;
        Ok(Self {
            tap,
            control,
            update: None,
            rules,
            fleet,
            meter,
            refusals: Refusals::load(refusals),
            names,
            host: Netlink::open()?,
            launcher,
            slirp: OnDemand::new(),
            detour: OnDemand::new(),
        })
    }

    /// `sandbox` is a pidfd.
    pub fn run(mut self, sandbox: &OwnedFd) -> io::Result<()> {
        let mut buffer = vec![0; MAX_FRAME_BYTES];
        loop {
            let events = self.wait(sandbox)?;
            if !events.sandbox.is_empty() {
                return Ok(());
            }
            self.meter.wait_while_held();
            if !events.control.is_empty()
                && let Some(update) = self.control.take_latest()?
            {
                self.follow(Rc::new(update));
            }
            if let Some(addresses) = self.fleet.read_if_changed() {
                self.tell_proxy(&ToProxy::Fleet(addresses.clone()));
                self.rules.fleet = addresses;
            }
            self.serve_slirp(events.slirp, &mut buffer);
            if self.serve_detour(&events, &mut buffer).is_none()
                && let Some(detour) = self.detour.running.take()
            {
                self.meter.lose_connections(|connection| detour.flows.has(connection));
            }
            if !events.tap.is_empty() && !self.is_backed_up() {
                match read(&self.tap, &mut buffer[..]) {
                    Ok(length) => self.carry_out(&mut buffer[..length]),
                    Err(Errno::AGAIN) => {}
                    Err(error) => return Err(error.into()),
                }
            } else if events.tap.intersects(GONE) {
                return Ok(());
            }
            for frame in self.meter.take_challenges() {
                self.deliver(&frame);
            }
            self.meter.write_if_due();
        }
    }

    fn slirps(&self) -> [Option<&Slirp>; 2] {
        [self.slirp.running.as_ref(), self.detour.running.as_ref().map(|detour| &detour.slirp)]
    }

    /// The device is not read meanwhile, which slows the sender.
    fn is_backed_up(&self) -> bool {
        self.slirps().into_iter().flatten().any(Slirp::is_backed_up)
    }

    fn wait(&self, sandbox: &OwnedFd) -> io::Result<Events> {
        let of_tap = if self.is_backed_up() { PollFlags::empty() } else { PollFlags::IN };
        let [slirp, detour] = self.slirps().map(|slirp| slirp.map(Slirp::awaited));
        let wanted = [
            Some((sandbox.as_fd(), PollFlags::IN)),
            Some((self.control.as_fd(), PollFlags::IN)),
            Some((self.tap.as_fd(), of_tap)),
            slirp,
            detour,
            self.detour.running.as_ref().map(|detour| (detour.channel.as_fd(), PollFlags::IN)),
        ];
        let mut watched: Vec<_> =
            wanted.iter().flatten().map(|&(file, flags)| PollFd::from_borrowed_fd(file, flags)).collect();
        let limit = self.meter.time_to_next_task().and_then(|time| Timespec::try_from(time).ok());
        retry_on_intr(|| poll(&mut watched, limit.as_ref()))?;
        let mut happened = watched.iter().map(PollFd::revents);
        let [sandbox, control, tap, slirp, detour, proxy] =
            wanted.map(|it| it.and_then(|_| happened.next()).unwrap_or(PollFlags::empty()));
        Ok(Events { sandbox, control, tap, slirp, detour, proxy })
    }

    /// The proxy cuts its own connections that the update forbids.
    fn follow(&mut self, update: Rc<Update>) {
        self.rules.own = update.order.policy.egress.clone();
        self.tell_proxy(&ToProxy::Update(Rc::clone(&update)));
        self.update = Some(update);
        let (rules, detour) = (&self.rules, &self.detour.running);
        self.meter.lose_connections(|connection| {
            !detour.as_ref().is_some_and(|detour| detour.flows.has(connection))
                && !stays_direct(rules, connection.peer)
        });
    }

    fn tell_proxy(&mut self, message: &ToProxy) {
        if let Some(detour) = &mut self.detour.running {
            detour.tell(message);
        }
    }

    fn way_to(&self, peer: SocketAddrV4, kind: Kind) -> Way {
        match self.update {
            Some(_) => self.rules.way_to(peer, kind != Kind::Datagram, |address| self.host.route_to(address)),
            None => Way::Refused(Reason::Unlisted),
        }
    }

    fn carry_out(&mut self, frame: &mut [u8]) {
        match (frames::judge(frame, |_| true), Packet::parse(frame)) {
            (Verdict::Pass, Some(packet)) => {
                let has_passed = self.route(&packet, frame).is_some();
                if !has_passed {
                    self.refuse(frame);
                }
                self.meter.note_sent(&packet, has_passed);
            }
            // It answers a slirp that has asked for the sandbox's hardware address.
            (Verdict::Pass, None) => {
                self.slirp.running.iter_mut().for_each(|slirp| slirp.send(frame));
                self.detour.running.iter_mut().for_each(|detour| detour.slirp.send(frame));
            }
            (Verdict::Answer(answer), _) => self.deliver(&answer),
            (Verdict::Drop, _) => {}
        }
    }

    /// None if the frame is to be refused.
    fn route(&mut self, packet: &Packet, frame: &mut [u8]) -> Option<()> {
        if self.meter.take_lost(packet) {
            // slirp still has the other half of a connection that new lists have cut.
            self.slirp.running.as_mut()?.send(&frames::reset_in_place_of(packet)?);
            return None;
        }
        if let Some(detour) = self.detour.running.as_mut().filter(|_| packet.kind != Kind::Datagram) {
            match detour.flows.redirect(packet, frame) {
                Sent::Redirected => {
                    detour.slirp.send(frame);
                    return Some(());
                }
                Sent::Early => return Some(()),
                Sent::Unknown => {}
            }
        }
        let peer = packet.destination;
        match (self.way_to(peer, packet.kind), packet.kind) {
            (Way::Direct, _) => self.slirp.get_or_start(|| self.launcher.start(Reach::Host))?.send(frame),
            (Way::Proxy, Kind::Syn) => {
                let detour = self.start_detour()?;
                let alias = detour.flows.begin(packet, frame)?;
                detour.tell(&ToProxy::Open { alias, peer });
            }
            (Way::Proxy, Kind::Datagram) => {
                let query =
                    frames::datagram_in(frame).filter(|query| query.len() <= MAX_QUERY_BYTES)?.to_vec();
                self.start_detour()?.tell(&ToProxy::Query { own_port: packet.source.port(), query });
            }
            (Way::Refused(reason), Kind::Syn | Kind::Datagram) => {
                let place = if packet.kind == Kind::Syn { Place::Tcp(peer) } else { Place::Udp(peer) };
                self.refusals.note(Refused { host: None, place, reason });
                return None;
            }
            (Way::Proxy | Way::Refused(_), _) => return None,
        }
        Some(())
    }

    fn start_detour(&mut self) -> Option<&mut Detour> {
        let update = self.update.as_ref()?;
        self.detour.get_or_start(|| Detour::start(&self.launcher, &self.names, &self.rules, update))
    }

    fn serve_slirp(&mut self, events: PollFlags, buffer: &mut [u8]) {
        if events.intersects(GONE) {
            self.slirp.running = None;
            let detour = self.detour.running.as_ref();
            self.meter.lose_connections(|connection| !detour.is_some_and(|it| it.flows.has(connection)));
        }
        let Some(frame) = self.slirp.running.as_mut().and_then(|slirp| slirp.serve(events, buffer)) else {
            return;
        };
        if let Some(packet) = Packet::parse(frame) {
            let is_welcome = match packet.kind {
                // Anyone can send a datagram, once they know the port of slirp's socket.
                Kind::Datagram => self.way_to(packet.source, packet.kind) == Way::Direct,
                _ => stays_direct(&self.rules, packet.source),
            };
            if !is_welcome {
                return;
            }
            self.meter.note_received(&packet);
        }
        self.deliver(frame);
    }

    /// None if there is no detour, or one of its processes has ended.
    fn serve_detour(&mut self, events: &Events, buffer: &mut [u8]) -> Option<()> {
        let detour = self.detour.running.as_mut().filter(|_| !events.detour.intersects(GONE))?;
        let messages = if events.proxy.is_empty() { Vec::new() } else { detour.hear(buffer)? };
        if let Some(frame) = detour.slirp.serve(events.detour, buffer) {
            match Packet::parse(frame).map(|packet| detour.flows.disguise(packet, frame)) {
                Some(Some(packet)) => {
                    self.meter.note_received(&packet);
                    self.deliver(frame);
                }
                Some(None) => {}
                None => self.deliver(frame),
            }
        }
        for message in messages {
            self.act_on(message);
        }
        Some(())
    }

    fn act_on(&mut self, message: ToRelay) -> Option<()> {
        match message {
            ToRelay::Opened { alias, is_open } => {
                let detour = self.detour.running.as_mut()?;
                let syn = detour.flows.settle(alias, is_open)?;
                if is_open { detour.slirp.send(&syn) } else { self.refuse(&syn) }
            }
            ToRelay::Answer { own_port, answer } => self.deliver(&frames::from_resolver(own_port, &answer)?),
            ToRelay::Refused(refused) => self.refusals.note(refused),
        }
        Some(())
    }

    fn refuse(&self, frame: &[u8]) {
        if let Verdict::Answer(answer) = frames::judge(frame, |_| false) {
            self.deliver(&answer);
        }
    }

    fn deliver(&self, frame: &[u8]) {
        // As on any link, a frame that cannot be taken is lost.
        let _ = write(&self.tap, frame);
    }
}

/// For a TCP connection through slirp. Its route is checked with what the sandbox sends.
fn stays_direct(rules: &Rules, peer: SocketAddrV4) -> bool {
    rules.way_to(peer, true, |_| Route::ToAnother) == Way::Direct
}
