//! The latest starts, outputs and ends of all commands, with their times.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{SystemTime, UNIX_EPOCH};

use sandfleet_guest_protocol::{JournalEntry, JournalKind, Output, Program};

const MAX_BYTES: usize = 64 << 10;
/// Of one piece of output, the end is kept.
const MAX_PIECE_BYTES: usize = 16 << 10;
const MAX_COMMAND_CHARS: usize = 1024;

#[derive(Default)]
pub(crate) struct Journal {
    entries: RefCell<VecDeque<JournalEntry>>,
    bytes: Cell<usize>,
}

fn now_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as u64)
}

fn bytes_of(entry: &JournalEntry) -> usize {
    size_of::<JournalEntry>() + entry.text.len()
}

impl Journal {
    pub(super) fn note(&self, pid: u32, kind: JournalKind, text: String) {
        let entry = JournalEntry { millis: now_millis(), pid, kind, text };
        let mut bytes = self.bytes.get() + bytes_of(&entry);
        let mut entries = self.entries.borrow_mut();
        entries.push_back(entry);
        while bytes > MAX_BYTES
            && let Some(oldest) = entries.pop_front()
        {
            bytes -= bytes_of(&oldest);
        }
        self.bytes.set(bytes);
    }

    pub(super) fn note_start(&self, pid: u32, program: &Program) {
        let arguments = program.args.iter().flat_map(|word| std::iter::once(' ').chain(word.chars()));
        self.note(
            pid,
            JournalKind::Start,
            program.cmd.chars().chain(arguments).take(MAX_COMMAND_CHARS).collect(),
        );
    }

    /// A terminal's output is left out: it is mostly what was typed, and control codes.
    pub(super) fn note_output(&self, pid: u32, output: &Output) {
        let kind = match output {
            Output::Stdout(_) => JournalKind::Stdout,
            Output::Stderr(_) => JournalKind::Stderr,
            Output::Pty(_) => return,
        };
        let bytes = output.bytes();
        let kept = &bytes[bytes.len().saturating_sub(MAX_PIECE_BYTES)..];
        self.note(pid, kind, String::from_utf8_lossy(kept).into_owned());
    }

    pub(super) fn clear(&self) {
        self.entries.take();
        self.bytes.take();
    }

    pub fn entries(&self) -> Vec<JournalEntry> {
        self.entries.borrow().iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_guest_protocol::Blob;

    use super::*;

    #[test]
    fn a_flood_of_any_shape_leaves_the_latest_within_the_bound() {
        for (piece, count) in [(vec![0xff; 1 << 20], 5), (vec![b'x'], 10_000)] {
            let journal = Journal::default();
            (0..count).for_each(|_| journal.note_output(1, &Output::Stdout(Blob(piece.clone()))));
            journal.note(1, JournalKind::End, "exit status 0".into());
            let entries = journal.entries();
            assert!(entries.len() > 1 && entries.iter().map(bytes_of).sum::<usize>() <= MAX_BYTES);
            assert_eq!(entries.last().unwrap().kind, JournalKind::End);
        }
    }
}
