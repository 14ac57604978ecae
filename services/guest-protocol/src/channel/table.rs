//! The state of one session's streams: their buffers, their credit, and whose turn it is to send. It does no I/O.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};

use bytes::{Buf, BytesMut};
use tokio::io::ReadBuf;

use super::frame::{Codec, Frame, MAX_FRAME_BYTES, MAX_PAYLOAD_BYTES, StreamId};
use super::input::Break;

/// How far a stream's writer may run ahead of its reader. It bounds what both ends hold of one direction together.
pub const WINDOW_BYTES: usize = 256 << 10;
/// Open streams on one channel. It is more than all servers of a region together allow one sandbox.
pub const MAX_STREAMS: usize = 2048;
/// What all streams together may have waiting for the transport. Without this bound, a guest that has stopped reading
/// would make its agent keep a window for every stream that was ever given up.
pub(super) const SHARED_UNSENT_BYTES: usize = 1 << 20;
/// What each stream may have waiting in any case, so that none waits for the others.
pub(super) const OWN_UNSENT_BYTES: usize = 4 << 10;
/// Less credit is not worth a frame.
const LEAST_CREDIT_BYTES: usize = WINDOW_BYTES / 4;

#[derive(Clone, Default)]
pub(super) struct SharedTable(Arc<Mutex<Table>>);

impl SharedTable {
    pub fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

#[derive(Default)]
pub(super) struct Table {
    streams: HashMap<StreamId, Entry>,
    last_opened: StreamId,
    /// The streams that have frames to send. They take turns.
    ready: VecDeque<StreamId>,
    /// The streams whose `Finish` is in the batch that is being written.
    finishing: Vec<StreamId>,
    /// The sum over all streams.
    unsent_bytes: usize,
    is_writing_batch: bool,
    sender: Option<Waker>,
    is_broken: bool,
}

#[derive(Default)]
struct Entry {
    own: OwnSide,
    peer: PeerSide,
    must_send_open: bool,
    is_in_ready: bool,
    received: BytesMut,
    /// Bytes that have been read, and that the peer has had no new credit for.
    consumed_bytes: usize,
    unsent: BytesMut,
    /// Bytes that have been written, and that the peer has given no new credit for.
    outstanding_bytes: usize,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum OwnSide {
    #[default]
    Open,
    MustSendFinish,
    SendingFinish,
    Finished,
    Dropped,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum PeerSide {
    #[default]
    Open,
    Finished,
    Closed,
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

fn broken() -> io::Error {
    io::Error::new(ErrorKind::ConnectionReset, "the guest's channel broke")
}

/// What a stream's owner does.
impl Table {
    pub fn open(&mut self) -> io::Result<StreamId> {
        if self.streams.len() >= MAX_STREAMS {
            let why = format!("the guest has {MAX_STREAMS} streams open: close some");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
        }
        self.last_opened = self.last_opened.wrapping_add(1);
        while self.streams.contains_key(&self.last_opened) {
            self.last_opened = self.last_opened.wrapping_add(1);
        }
        self.streams.insert(self.last_opened, Entry { must_send_open: true, ..Entry::default() });
        self.schedule(self.last_opened);
        Ok(self.last_opened)
    }

    pub fn read(&mut self, id: StreamId, waker: &Waker, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let entry = self.streams.get_mut(&id).ok_or_else(broken)?;
        if entry.received.is_empty() && entry.peer == PeerSide::Open {
            entry.reader = Some(waker.clone());
            return if self.is_broken { Poll::Ready(Err(broken())) } else { Poll::Pending };
        }
        let length = entry.received.len().min(out.remaining());
        out.put_slice(&entry.received[..length]);
        entry.received.advance(length);
        entry.consumed_bytes += length;
        if entry.owes_credit() {
            self.schedule(id);
        }
        Poll::Ready(Ok(()))
    }

    pub fn write(&mut self, id: StreamId, waker: &Waker, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let entry = self.streams.get_mut(&id).filter(|_| !self.is_broken).ok_or_else(broken)?;
        if entry.peer == PeerSide::Closed || entry.own != OwnSide::Open {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let own_room = OWN_UNSENT_BYTES.saturating_sub(entry.unsent.len());
        let room = own_room.max(SHARED_UNSENT_BYTES.saturating_sub(self.unsent_bytes));
        let room = room.min(WINDOW_BYTES - entry.outstanding_bytes);
        if room == 0 {
            entry.writer = Some(waker.clone());
            return Poll::Pending;
        }
        let length = bytes.len().min(room);
        entry.unsent.extend_from_slice(&bytes[..length]);
        entry.outstanding_bytes += length;
        self.unsent_bytes += length;
        self.schedule(id);
        Poll::Ready(Ok(length))
    }

    pub fn finish(&mut self, id: StreamId, waker: &Waker) -> Poll<io::Result<()>> {
        let entry = self.streams.get_mut(&id).ok_or_else(broken)?;
        if entry.own == OwnSide::Finished || entry.peer == PeerSide::Closed {
            return Poll::Ready(Ok(()));
        }
        if self.is_broken {
            return Poll::Ready(Err(broken()));
        }
        entry.writer = Some(waker.clone());
        if entry.own == OwnSide::Open {
            entry.own = OwnSide::MustSendFinish;
            self.schedule(id);
        }
        Poll::Pending
    }

    /// What was written is still sent.
    pub fn close(&mut self, id: StreamId) {
        let Some(entry) = self.streams.get_mut(&id) else { return };
        if entry.peer == PeerSide::Closed || self.is_broken {
            self.streams.remove(&id);
        } else {
            entry.own = OwnSide::Dropped;
            entry.received = BytesMut::new();
            self.schedule(id);
        }
    }

    fn schedule(&mut self, id: StreamId) {
        if let Some(entry) = self.streams.get_mut(&id).filter(|entry| !entry.is_in_ready) {
            entry.is_in_ready = true;
            self.ready.push_back(id);
            wake(&mut self.sender);
        }
    }
}

/// What the session does.
impl Table {
    /// The peer may be a guest that its sandbox has taken over, so nothing that it sends is believed.
    pub fn receive(&mut self, id: StreamId, frame: Frame<'_>) -> Result<(), Break> {
        let Some(entry) = self.streams.get_mut(&id) else {
            // Any other frame was on its way when this end closed the stream.
            if frame == Frame::Open {
                self.streams.insert(id, Entry::default());
            }
            return Ok(());
        };
        match (frame, entry.peer) {
            (Frame::Data(_), PeerSide::Open) if entry.own == OwnSide::Dropped => {}
            (Frame::Data(bytes), PeerSide::Open)
                if entry.consumed_bytes + entry.received.len() + bytes.len() <= WINDOW_BYTES =>
            {
                entry.received.extend_from_slice(bytes);
                wake(&mut entry.reader);
            }
            (Frame::Credit(bytes), PeerSide::Open | PeerSide::Finished)
                if bytes <= entry.outstanding_bytes - entry.unsent.len() =>
            {
                entry.outstanding_bytes -= bytes;
                wake(&mut entry.writer);
            }
            (Frame::Finish, PeerSide::Open) => {
                entry.peer = PeerSide::Finished;
                wake(&mut entry.reader);
            }
            (Frame::Close, PeerSide::Open | PeerSide::Finished) => {
                entry.peer = PeerSide::Closed;
                self.unsent_bytes -= std::mem::take(&mut entry.unsent).len();
                wake(&mut entry.reader);
                wake(&mut entry.writer);
            }
            (Frame::Open | Frame::Data(_) | Frame::Credit(_) | Frame::Finish | Frame::Close, _) => {
                return Err(Break::Garbled);
            }
        }
        Ok(())
    }

    /// Ready once it has put frames into the empty `batch`. Call [`Self::note_batch_written`] before the next.
    pub fn fill_batch(&mut self, waker: &Waker, codec: &mut Codec, batch: &mut Vec<u8>) -> Poll<()> {
        while batch.len() < MAX_FRAME_BYTES
            && let Some(id) = self.ready.pop_front()
        {
            let Some(entry) = self.streams.get_mut(&id) else { continue };
            self.unsent_bytes -= entry.encode_turn(|frame| codec.encode(id, frame, batch));
            entry.is_in_ready = !entry.unsent.is_empty();
            match entry.own {
                _ if entry.is_in_ready => self.ready.push_back(id),
                OwnSide::MustSendFinish => {
                    codec.encode(id, Frame::Finish, batch);
                    entry.own = OwnSide::SendingFinish;
                    self.finishing.push(id);
                }
                OwnSide::Dropped => {
                    codec.encode(id, Frame::Close, batch);
                    self.streams.remove(&id);
                }
                OwnSide::Open | OwnSide::SendingFinish | OwnSide::Finished => {}
            }
        }
        if batch.is_empty() {
            self.sender = Some(waker.clone());
            return Poll::Pending;
        }
        self.is_writing_batch = true;
        Poll::Ready(())
    }

    /// Whether the transport has yet to take something that a stream was given.
    pub fn has_backlog(&self) -> bool {
        !self.is_broken && (self.is_writing_batch || !self.ready.is_empty())
    }

    pub fn note_batch_written(&mut self) {
        self.is_writing_batch = false;
        for id in self.finishing.drain(..) {
            if let Some(entry) = self.streams.get_mut(&id).filter(|entry| entry.own != OwnSide::Dropped) {
                entry.own = OwnSide::Finished;
                wake(&mut entry.writer);
            }
        }
    }

    pub fn break_all(&mut self) {
        self.is_broken = true;
        self.streams.retain(|_, entry| {
            entry.unsent = BytesMut::new();
            wake(&mut entry.reader);
            wake(&mut entry.writer);
            entry.own != OwnSide::Dropped
        });
    }
}

impl Entry {
    fn owes_credit(&self) -> bool {
        self.consumed_bytes >= LEAST_CREDIT_BYTES && self.peer == PeerSide::Open
    }

    /// A turn has at most one frame of data. Gives the length of that.
    fn encode_turn(&mut self, mut encode: impl FnMut(Frame<'_>)) -> usize {
        if std::mem::take(&mut self.must_send_open) {
            encode(Frame::Open);
        }
        if self.owes_credit() {
            encode(Frame::Credit(std::mem::take(&mut self.consumed_bytes)));
        }
        let length = self.unsent.len().min(MAX_PAYLOAD_BYTES);
        if length > 0 {
            encode(Frame::Data(&self.unsent[..length]));
            self.unsent.advance(length);
            wake(&mut self.writer);
        }
        length
    }
}
