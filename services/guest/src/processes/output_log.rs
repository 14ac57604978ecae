//! A command's recent output by offset, its exit status, and who reads them.
//!
//! The command goes at the pace of its fastest reader, or freely if it has none. A reader with an id still counts
//! for a while after its stream breaks. A reader that asks for what is no longer kept gets an error, so none
//! loses output without knowing.

use std::cell::RefCell;
use std::collections::VecDeque;

use sandfleet_guest_protocol::{
    Blob, CAPTURED_BYTES, End, Output, ProcessEvent, Reader, RpcCode, RpcError, SMALL_OUTPUT_BYTES,
};
use tokio::sync::Notify;

const MAX_LISTENERS: usize = 16;
/// Readers that are connected or away. Past this, the one that left first is forgotten.
const MAX_CURSORS: usize = 64;
/// The command waits while every listener is this far behind.
const PACE_BYTES: u64 = 128 << 10;
/// More than a stream of the guest's channel and a tunnel hold, and so can lose when they break.
pub(super) const IN_FLIGHT_BYTES: usize = 1 << 20;
/// Short pieces of output are joined up to this length.
const CHUNK_BYTES: usize = 32 << 10;
const CHUNK_OVERHEAD_BYTES: usize = 64;

pub(super) type Outcome = Result<End, RpcError>;

#[derive(Default)]
pub(super) struct OutputLog {
    state: RefCell<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    chunks: VecDeque<Chunk>,
    /// The offset of the first byte that is kept.
    start: u64,
    end: u64,
    /// Older output goes once this much is kept, unless a reader needs it.
    limit: usize,
    /// Set if the log keeps the starts of the outputs, and not their ends.
    captured: Option<Captured>,
    outcome: Option<Outcome>,
    cursors: Vec<Cursor>,
    last_key: CursorKey,
}

struct Captured {
    most_bytes: usize,
    /// Of stdout and of stderr.
    kept: [usize; 2],
}

struct Chunk {
    offset: u64,
    output: Output,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct CursorKey(u64);

/// One stream's place in the output.
struct Cursor {
    key: CursorKey,
    reader: Option<String>,
    sent: u64,
    acknowledged: Option<u64>,
    is_connected: bool,
    /// Whether the cursor stays when its stream ends.
    will_return: bool,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.offset + self.output.bytes().len() as u64
    }
}

impl Cursor {
    fn needs_from(&self) -> u64 {
        self.acknowledged.unwrap_or(self.sent.saturating_sub(IN_FLIGHT_BYTES as u64))
    }
}

fn with_bytes(kind: &Output, bytes: &[u8]) -> Output {
    let blob = Blob(bytes.to_vec());
    match kind {
        Output::Stdout(_) => Output::Stdout(blob),
        Output::Stderr(_) => Output::Stderr(blob),
        Output::Pty(_) => Output::Pty(blob),
    }
}

impl State {
    fn memory(&self) -> usize {
        (self.end - self.start) as usize + self.chunks.len() * CHUNK_OVERHEAD_BYTES
    }

    /// The cursors that are connected, or else those that are away. A cursor that has lost its place is neither.
    fn pace_setters(&self) -> impl Iterator<Item = &Cursor> {
        let in_reach = || self.cursors.iter().filter(|cursor| cursor.sent >= self.start);
        let has_listener = in_reach().any(|cursor| cursor.is_connected);
        in_reach().filter(move |cursor| cursor.is_connected == has_listener)
    }

    fn has_room(&self) -> bool {
        let has_room = |cursor: &Cursor| {
            let is_within_limit = self.end - cursor.needs_from() < self.limit as u64;
            match cursor.is_connected {
                true => {
                    self.end - cursor.sent < PACE_BYTES && (cursor.acknowledged.is_none() || is_within_limit)
                }
                false => is_within_limit,
            }
        };
        self.captured.is_some() || self.pace_setters().next().is_none() || self.pace_setters().any(has_room)
    }

    fn append(&mut self, output: &Output) {
        let mut bytes = output.bytes();
        if let Some(captured) = &mut self.captured {
            let kept = &mut captured.kept[usize::from(matches!(output, Output::Stderr(_)))];
            // One byte more shows that there was more.
            bytes = &bytes[..bytes.len().min(captured.most_bytes + 1 - *kept)];
            *kept += bytes.len();
        }
        match (self.chunks.back_mut().map(|chunk| &mut chunk.output), output) {
            _ if bytes.is_empty() => {}
            (Some(Output::Stdout(last)), Output::Stdout(_))
            | (Some(Output::Stderr(last)), Output::Stderr(_))
            | (Some(Output::Pty(last)), Output::Pty(_))
                if last.0.len() + bytes.len() <= CHUNK_BYTES =>
            {
                last.0.extend_from_slice(bytes)
            }
            _ => self.chunks.push_back(Chunk { offset: self.end, output: with_bytes(output, bytes) }),
        }
        self.end += bytes.len() as u64;
        self.trim();
    }

    fn trim(&mut self) {
        let needed = self.pace_setters().map(Cursor::needs_from).max().unwrap_or(self.end);
        while self.captured.is_none()
            && self.memory() > self.limit
            && let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.end() <= needed)
        {
            self.start = chunk.end();
        }
    }

    fn next_event(&mut self, key: CursorKey) -> Option<Result<ProcessEvent, RpcError>> {
        let cursor = self.cursors.iter_mut().find(|cursor| cursor.key == key)?;
        if cursor.sent < self.start {
            cursor.will_return = false;
            let why =
                "this stream fell too far behind another of the same process: read faster, and connect again";
            return Some(Err(RpcError::new(RpcCode::ResourceExhausted, why)));
        }
        if self.captured.is_some() && self.outcome.is_none() {
            return None;
        }
        let Some(chunk) = self.chunks.get(self.chunks.partition_point(|chunk| chunk.end() <= cursor.sent))
        else {
            let outcome = self.outcome.clone()?;
            // The end may yet be lost on the way, but little output stays long enough without a reader's help.
            cursor.will_return &= self.end > SMALL_OUTPUT_BYTES;
            return Some(outcome.map(ProcessEvent::End));
        };
        let unsent = &chunk.output.bytes()[(cursor.sent - chunk.offset) as usize..];
        cursor.sent = chunk.end();
        Some(Ok(ProcessEvent::Data(with_bytes(&chunk.output, unsent))))
    }

    fn detach(&mut self, reader: &str) {
        self.cursors.retain_mut(|cursor| {
            cursor.will_return &= cursor.reader.as_deref() != Some(reader);
            cursor.is_connected || cursor.will_return
        });
    }
}

impl OutputLog {
    /// A log that keeps the first `most_bytes` of each output, and gives them only once the command has ended.
    pub fn capturing(most_bytes: usize) -> Self {
        let captured = Some(Captured { most_bytes: most_bytes.min(CAPTURED_BYTES), kept: [0; 2] });
        Self { state: RefCell::new(State { captured, ..State::default() }), ..Self::default() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.borrow_mut());
        self.changed.notify_waiters();
        result
    }

    /// Returns once `holds` does. `holds` is asked again after each change of the log.
    pub async fn until(&self, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            self.changed.notified().await;
        }
    }

    /// Returns once the command may go on.
    pub async fn append(&self, output: &Output) {
        self.change(|state| state.append(output));
        self.until(|log| log.state.borrow().has_room()).await;
    }

    pub fn finish(&self, outcome: Outcome) {
        self.change(|state| state.outcome = Some(outcome));
    }

    pub fn set_limit(&self, limit: usize) {
        if self.state.borrow().limit != limit {
            self.change(|state| {
                state.limit = limit;
                state.trim();
            });
        }
    }

    /// Keeps only the exit status.
    pub fn discard_output(&self) {
        self.change(|state| {
            state.chunks = VecDeque::new();
            state.start = state.end;
            state.cursors.retain(|cursor| cursor.is_connected);
        });
    }

    /// No reader is waited for once its stream has ended.
    pub fn forget_readers(&self) {
        self.change(|state| {
            state.cursors.retain_mut(|cursor| {
                cursor.reader = None;
                cursor.will_return = false;
                cursor.is_connected
            });
        });
    }

    pub fn end(&self) -> u64 {
        self.state.borrow().end
    }

    pub fn memory(&self) -> usize {
        self.state.borrow().memory()
    }

    pub fn is_capturing(&self) -> bool {
        self.state.borrow().captured.is_some()
    }

    pub fn capture_limit(&self) -> Option<usize> {
        self.state.borrow().captured.as_ref().map(|captured| captured.most_bytes)
    }

    pub fn has_ended(&self) -> bool {
        self.state.borrow().outcome.is_some()
    }

    pub fn has_listener(&self) -> bool {
        self.state.borrow().cursors.iter().any(|cursor| cursor.is_connected)
    }

    /// Whether any reader is connected or away.
    pub fn has_reader(&self) -> bool {
        !self.state.borrow().cursors.is_empty()
    }

    pub fn has_cursor(&self, key: CursorKey) -> bool {
        self.state.borrow().cursors.iter().any(|cursor| cursor.key == key)
    }

    pub fn connect(&self, offset: u64, reader: Option<&Reader>) -> Result<CursorKey, RpcError> {
        self.change(|state| {
            let State { start, end, .. } = *state;
            if !(start..=end).contains(&offset) {
                let message = format!(
                    "offset: the output is kept from byte {start} to byte {end}, and not at {offset}: ask from {start}"
                );
                return Err(RpcError::new(RpcCode::OutOfRange, message));
            }
            if state.cursors.iter().filter(|cursor| cursor.is_connected).count() >= MAX_LISTENERS {
                let message = format!("the command has {MAX_LISTENERS} listeners: disconnect one first");
                return Err(RpcError::new(RpcCode::ResourceExhausted, message));
            }
            // The reader's earlier stream may still look open from here.
            reader.inspect(|reader| state.detach(&reader.id));
            if state.cursors.len() >= MAX_CURSORS
                && let Some(oldest) = state.cursors.iter().position(|cursor| !cursor.is_connected)
            {
                state.cursors.remove(oldest);
            }
            state.last_key.0 += 1;
            state.cursors.push(Cursor {
                key: state.last_key,
                reader: reader.map(|reader| reader.id.clone()),
                sent: offset,
                acknowledged: reader.is_some_and(|reader| reader.acknowledges).then_some(offset),
                is_connected: true,
                will_return: reader.is_some(),
            });
            Ok(state.last_key)
        })
    }

    /// Output, and at last the end or an error. Safe to cancel.
    pub async fn next(&self, key: CursorKey) -> Result<ProcessEvent, RpcError> {
        loop {
            let event = self.state.borrow_mut().next_event(key);
            match event {
                Some(event) => return self.change(|_| event),
                None => self.changed.notified().await,
            }
        }
    }

    /// The cursor stays if its reader is to return.
    pub fn disconnect(&self, key: CursorKey) {
        self.change(|state| {
            state.cursors.retain_mut(|cursor| {
                cursor.is_connected &= cursor.key != key;
                cursor.is_connected || cursor.will_return
            });
        });
    }

    pub fn remove(&self, key: CursorKey) {
        self.change(|state| state.cursors.retain(|cursor| cursor.key != key));
    }

    /// The reader will not return.
    pub fn detach(&self, reader: &str) {
        self.change(|state| state.detach(reader));
    }

    pub fn acknowledge(&self, reader: &str, offset: u64) {
        self.change(|state| {
            for cursor in state.cursors.iter_mut().filter(|cursor| cursor.reader.as_deref() == Some(reader)) {
                cursor.acknowledged = cursor.acknowledged.map(|before| before.max(offset.min(cursor.sent)));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const PIECE: usize = 60_000;
    const LIMIT: usize = 4 << 20;

    fn log() -> OutputLog {
        let log = OutputLog::default();
        log.set_limit(LIMIT);
        log
    }

    fn goes_on(log: &OutputLog) -> bool {
        log.append(&Output::Stdout(Blob(vec![0; PIECE]))).now_or_never().is_some()
    }

    fn next(log: &OutputLog, key: CursorKey) -> Result<ProcessEvent, RpcError> {
        log.next(key).now_or_never().unwrap()
    }

    fn reader(acknowledges: bool) -> Reader {
        Reader { id: "r".into(), acknowledges }
    }

    #[test]
    fn a_lone_listener_sets_the_pace_and_one_that_another_outruns_is_cut_off() {
        let log = log();
        let stalled = log.connect(0, None).unwrap();
        assert_eq!([goes_on(&log), goes_on(&log), goes_on(&log)], [true, true, false]);

        let keen = log.connect(log.end(), None).unwrap();
        for _ in 0..80 {
            assert!(goes_on(&log) && next(&log, keen).is_ok());
        }
        assert_eq!(next(&log, stalled).unwrap_err().code, RpcCode::ResourceExhausted);
        log.disconnect(keen);
        assert!((0..200).all(|_| goes_on(&log)) && log.memory() <= LIMIT);
    }

    #[test]
    fn a_reader_that_is_away_holds_the_command_back_until_it_returns_or_detaches() {
        let log = log();
        log.disconnect(log.connect(0, Some(&reader(false))).unwrap());
        assert_eq!((0..200).take_while(|_| goes_on(&log)).count(), LIMIT / PIECE);
        log.disconnect(log.connect(0, Some(&reader(false))).unwrap());
        assert!(!goes_on(&log));

        log.detach("r");
        assert!(goes_on(&log));
        assert_eq!(log.connect(0, None).unwrap_err().code, RpcCode::OutOfRange);
    }

    #[test]
    fn what_is_sent_stays_until_it_is_acknowledged() {
        let log = log();
        let key = log.connect(0, Some(&reader(true))).unwrap();
        assert_eq!((0..200).take_while(|_| goes_on(&log) && next(&log, key).is_ok()).count(), LIMIT / PIECE);
        log.disconnect(log.connect(0, None).unwrap());
        log.acknowledge("r", 1 << 20);
        assert!(goes_on(&log));
        assert!(log.connect(1 << 20, None).is_ok());
    }

    #[test]
    fn an_offset_counts_both_outputs_and_may_fall_inside_a_piece() {
        let log = log();
        let [out, err] =
            [Output::Stdout, Output::Stderr].map(|kind| move |text: &str| kind(Blob(text.into())));
        for output in [out("ab"), out("c"), err("de"), out("f")] {
            log.append(&output).now_or_never().unwrap();
        }
        log.finish(Ok(End::default()));
        let key = log.connect(4, None).unwrap();
        let expected =
            [ProcessEvent::Data(err("e")), ProcessEvent::Data(out("f")), ProcessEvent::End(End::default())];
        assert_eq!([(); 3].map(|()| next(&log, key).unwrap()), expected);
        assert_eq!(log.connect(7, None).unwrap_err().code, RpcCode::OutOfRange);
    }
}
