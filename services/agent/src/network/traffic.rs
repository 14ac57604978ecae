//! What an uplink tells its agent, through a file in the sandbox's folder: how much has passed, and which TCP
//! connections are open.
//!
//! A connection's other half is in slirp, and in no checkpoint. So the list is saved with the sandbox's memory, and the
//! next uplink resets each connection on it. A program that only reads would otherwise wait for ever.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::frames::{self, Kind, Packet};
use crate::runtime::Traffic;

/// In a sandbox's folder, and in its saved memory. It is in words of 8 bytes: the bytes that have passed, the number
/// of connections, how many of those are open, and then each connection.
const FILE_NAME: &str = "traffic";
const WORD_BYTES: usize = 8;
const HEADER_WORDS: usize = 3;
/// slirp has no more descriptors than this.
const MAX_CONNECTIONS: usize = 4096;
/// The file is at most this old. Only a new connection is written at once, so that a checkpoint misses none.
const WRITE_DELAY: Duration = Duration::from_millis(50);
/// A socket answers at most two challenges a second, and the device may drop some.
const CHALLENGE_INTERVAL: Duration = Duration::from_millis(600);
const MAX_CHALLENGES: u32 = 10;

/// All zero for a sandbox that has no uplink. The bytes are the data of TCP and UDP that has passed, so acknowledgements
/// do not count. A connection is open from its handshake until its peer closes it.
pub(crate) fn read_traffic(sandbox_folder: &Path) -> Traffic {
    Contents::read(sandbox_folder).traffic
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Connection {
    pub peer: SocketAddrV4,
    own_port: u16,
}

impl Connection {
    pub fn of_sent(packet: &Packet) -> Self {
        Self { peer: packet.destination, own_port: packet.source.port() }
    }

    fn to_word(self) -> u64 {
        (u64::from(self.peer.ip().to_bits()) << 32)
            | (u64::from(self.peer.port()) << 16)
            | u64::from(self.own_port)
    }

    fn from_word(word: u64) -> Self {
        let peer = SocketAddrV4::new(Ipv4Addr::from_bits((word >> 32) as u32), (word >> 16) as u16);
        Self { peer, own_port: word as u16 }
    }
}

#[derive(Default)]
struct Contents {
    traffic: Traffic,
    /// Those that are open, and those that are still to be reset.
    connections: BTreeSet<Connection>,
}

impl Contents {
    /// A file that is missing or cut short counts as empty.
    fn read(folder: &Path) -> Self {
        let (mut bytes, most_bytes) = (Vec::new(), (HEADER_WORDS + MAX_CONNECTIONS) * WORD_BYTES);
        let file = File::open(folder.join(FILE_NAME));
        let _ = file.and_then(|file| file.take(most_bytes as u64).read_to_end(&mut bytes));
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
        let [bytes, count, open, ref connections @ ..] = words[..] else { return Self::default() };
        Self {
            traffic: Traffic { bytes, connections: open as u32 },
            connections: connections
                .iter()
                .take(count as usize)
                .copied()
                .map(Connection::from_word)
                .collect(),
        }
    }
}

fn encode<'a>(traffic: Traffic, connections: impl Iterator<Item = &'a Connection>) -> Vec<u8> {
    let words: Vec<_> = connections.take(MAX_CONNECTIONS).map(|connection| connection.to_word()).collect();
    let header = [traffic.bytes, words.len() as u64, traffic.connections.into()];
    header.into_iter().chain(words).flat_map(u64::to_le_bytes).collect()
}

/// The connections that a sandbox had as a dump of its memory began.
pub(crate) struct OpenConnections(BTreeSet<Connection>);

impl OpenConnections {
    pub fn read(sandbox_folder: &Path) -> Self {
        Self(Contents::read(sandbox_folder).connections)
    }

    /// Call this after the dump, during which connections may have come and gone.
    pub fn save(mut self, sandbox_folder: &Path, memory: &Path) -> io::Result<()> {
        self.0.extend(Self::read(sandbox_folder).0);
        self.write(memory)
    }

    /// Call this before the restored sandbox gets its uplink.
    pub fn restore(memory: &Path, sandbox_folder: &Path) -> io::Result<()> {
        Self::read(memory).write(sandbox_folder)
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        match self.0.is_empty() {
            true => Ok(()),
            false => fs::write(folder.join(FILE_NAME), encode(Traffic::default(), self.0.iter())),
        }
    }
}

/// Has a sandbox's uplink carry no frame, until this is dropped or the agent dies.
pub(crate) struct FrameHold(Option<File>);

impl FrameHold {
    /// This does not wait for an uplink that was frozen while it looked for a hold.
    pub fn begin(sandbox_folder: &Path) -> io::Result<Self> {
        match File::open(sandbox_folder.join(FILE_NAME)) {
            Ok(file) => {
                let _ = file.try_lock();
                Ok(Self(Some(file)))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self(None)),
            Err(error) => Err(error),
        }
    }

    /// For when the uplink is thawed.
    pub fn ensure(&self) -> io::Result<()> {
        self.0.as_ref().map_or(Ok(()), File::lock)
    }
}

/// An uplink's side.
pub(super) struct Meter {
    file: File,
    bytes: u64,
    open: BTreeSet<Connection>,
    /// The sandbox may take these for open, but their other half is gone.
    lost: BTreeSet<Connection>,
    challenges_left: u32,
    next_challenge: Instant,
    /// Set while the file is out of date.
    next_write: Option<Instant>,
}

impl Meter {
    /// Whatever connections the file has already are lost.
    pub fn open(sandbox_folder: &Path) -> io::Result<Self> {
        Ok(Self {
            lost: Contents::read(sandbox_folder).connections,
            file: File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(sandbox_folder.join(FILE_NAME))?,
            bytes: 0,
            open: BTreeSet::new(),
            challenges_left: MAX_CHALLENGES,
            next_challenge: Instant::now(),
            next_write: None,
        })
    }

    /// See [`FrameHold`].
    pub fn wait_while_held(&self) {
        let _ = self.file.lock_shared().and_then(|()| self.file.unlock());
    }

    /// Call this before the packet is delivered.
    pub fn note_received(&mut self, packet: &Packet) {
        let connection = Connection { peer: packet.source, own_port: packet.destination.port() };
        self.count(packet.payload_bytes);
        match packet.kind {
            Kind::Syn if self.open.len() < MAX_CONNECTIONS => {
                self.open.insert(connection);
                self.write();
            }
            // After a FIN nobody waits for more, and a reset would destroy what is still unread.
            Kind::Fin | Kind::Reset => self.close(connection),
            Kind::Syn | Kind::Segment | Kind::Datagram => {}
        }
    }

    pub fn note_sent(&mut self, packet: &Packet, has_passed: bool) {
        if has_passed {
            self.count(packet.payload_bytes);
        }
        // A segment that is refused is answered with a reset.
        if packet.kind == Kind::Reset || (!has_passed && packet.kind != Kind::Datagram) {
            self.close(Connection::of_sent(packet));
        }
    }

    /// For the connections of a slirp that has ended, and those that new lists forbid.
    pub fn lose_connections(&mut self, is_lost: impl Fn(Connection) -> bool) {
        let mut lost: BTreeSet<_> = self.open.extract_if(.., |&connection| is_lost(connection)).collect();
        if !lost.is_empty() {
            self.lost.append(&mut lost);
            self.challenges_left = MAX_CHALLENGES;
            self.next_challenge = Instant::now();
            self.write_soon();
        }
    }

    /// Whether the sandbox has sent this on a lost connection. The caller must then refuse it.
    pub fn take_lost(&mut self, packet: &Packet) -> bool {
        let was_lost = packet.kind != Kind::Datagram && self.lost.remove(&Connection::of_sent(packet));
        if was_lost {
            self.write_soon();
        }
        was_lost && packet.kind != Kind::Syn
    }

    /// The frames that are due, each of which makes the sandbox speak on a lost connection.
    pub fn take_challenges(&mut self) -> Vec<Vec<u8>> {
        if self.lost.is_empty() || Instant::now() < self.next_challenge {
            return Vec::new();
        }
        let frames =
            self.lost.iter().filter_map(|lost| frames::challenge(lost.peer, lost.own_port)).collect();
        self.next_challenge = Instant::now() + CHALLENGE_INTERVAL;
        self.challenges_left = self.challenges_left.saturating_sub(1);
        if self.challenges_left == 0 {
            self.lost.clear();
            self.write_soon();
        }
        frames
    }

    pub fn write_if_due(&mut self) {
        if self.next_write.is_some_and(|due| due <= Instant::now()) {
            self.write();
        }
    }

    /// How long until there are challenges to take, or the file is to be written.
    pub fn time_to_next_task(&self) -> Option<Duration> {
        let challenge = Some(self.next_challenge).filter(|_| !self.lost.is_empty());
        let next = challenge.into_iter().chain(self.next_write).min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    fn count(&mut self, bytes: usize) {
        if bytes > 0 {
            self.bytes += bytes as u64;
            self.write_soon();
        }
    }

    fn close(&mut self, connection: Connection) {
        if self.open.remove(&connection) {
            self.write_soon();
        }
    }

    fn write_soon(&mut self) {
        self.next_write.get_or_insert_with(|| Instant::now() + WRITE_DELAY);
    }

    fn write(&mut self) {
        let traffic = Traffic { bytes: self.bytes, connections: self.open.len() as u32 };
        // A full disk on the host must not cut the sandbox off.
        let _ = self.file.write_all_at(&encode(traffic, self.open.iter().chain(&self.lost)), 0);
        self.next_write = None;
    }
}

#[cfg(test)]
mod tests {
    use super::super::addresses::SANDBOX;
    use super::*;

    const PEER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 9), 443);

    fn received(own_port: u16, kind: Kind, payload_bytes: usize) -> Packet {
        Packet {
            source: PEER,
            destination: SocketAddrV4::new(SANDBOX, own_port),
            kind,
            sequence: 0,
            payload_bytes,
        }
    }

    fn sent(own_port: u16, kind: Kind, payload_bytes: usize) -> Packet {
        Packet {
            source: SocketAddrV4::new(SANDBOX, own_port),
            destination: PEER,
            kind,
            sequence: 0,
            payload_bytes,
        }
    }

    #[test]
    fn a_connection_is_open_until_its_peer_closes_it_or_it_is_reset_and_only_data_that_passes_counts() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(read_traffic(folder.path()), Traffic::default());
        let mut meter = Meter::open(folder.path()).unwrap();
        (1..=5).for_each(|port| meter.note_received(&received(port, Kind::Syn, 0)));
        assert_eq!(read_traffic(folder.path()), Traffic { bytes: 0, connections: 5 });

        meter.note_received(&received(1, Kind::Fin, 100));
        meter.note_received(&received(2, Kind::Reset, 0));
        meter.note_sent(&sent(3, Kind::Reset, 0), true);
        meter.note_sent(&sent(4, Kind::Segment, 7000), false);
        meter.note_sent(&sent(5, Kind::Fin, 20), true);
        meter.note_sent(&sent(5, Kind::Datagram, 7000), false);
        meter.write();
        assert_eq!(read_traffic(folder.path()), Traffic { bytes: 120, connections: 1 });
    }

    #[test]
    fn the_next_uplink_challenges_each_connection_that_was_open_at_any_end_of_a_dump() {
        let [source, memory, target] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let mut meter = Meter::open(source.path()).unwrap();
        meter.note_received(&received(1, Kind::Syn, 0));
        let before = OpenConnections::read(source.path());
        meter.note_received(&received(1, Kind::Reset, 0));
        meter.note_received(&received(2, Kind::Syn, 0));
        before.save(source.path(), memory.path()).unwrap();
        OpenConnections::restore(memory.path(), target.path()).unwrap();
        assert_eq!(read_traffic(target.path()), Traffic::default());

        let mut meter = Meter::open(target.path()).unwrap();
        let packets: Vec<_> =
            meter.take_challenges().iter().map(|frame| Packet::parse(frame).unwrap()).collect();
        assert!(packets.iter().all(|packet| packet.source == PEER && packet.kind == Kind::Syn));
        assert_eq!(packets.iter().map(|packet| packet.destination.port()).collect::<Vec<_>>(), [1, 2]);
        assert!(meter.take_lost(&sent(1, Kind::Segment, 0)));
        // The port of the second is used for a new connection.
        assert!(!meter.take_lost(&sent(2, Kind::Syn, 0)) && !meter.take_lost(&sent(2, Kind::Segment, 0)));
    }
}
