//! Hands a reader its frames, from wherever they come, and stops at the first that does not follow from the last.

use sandfleet_events::frame::{Frame, Head};
use sandfleet_events::{Event, OperatorChange};
use sandfleet_model::Snapshot;
use sandfleet_replay::audit::Reader;

use crate::output;

pub struct Chain<R> {
    pub reader: R,
    pub head: Head,
}

impl<R: Reader> Chain<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, head: Head::default() }
    }

    pub fn has_begun(&self) -> bool {
        self.head.index > 0
    }

    pub fn begin(&mut self, base: Snapshot) -> anyhow::Result<()> {
        anyhow::ensure!(!self.has_begun(), "a snapshot stands in the middle of the log");
        self.head = base.head();
        let Head { index, at, .. } = self.head;
        output::note(format_args!(
            "the log has been trimmed up to event {index}, at {at}: it now begins with event {}",
            index + 1
        ));
        self.reader.begin(base)
    }

    pub fn take(&mut self, frame: Frame, bytes: &[u8]) -> anyhow::Result<()> {
        let next = self.head.follow(&frame)?;
        for (index, event) in frame.indexed() {
            if let Event::Operator(event) = event
                && let OperatorChange::Restored { backup_at, .. } = event.change
            {
                output::note(format_args!(
                    "event {index} restored a backup of {backup_at}: if that came from another log, its events are not in this one"
                ));
            }
        }
        self.reader.take(frame, bytes)?;
        self.head = next;
        Ok(())
    }

    /// For an error about the next frame. `place` says where that frame is.
    pub fn stopped(&self, place: std::fmt::Arguments<'_>) -> String {
        format!("stopped at the frame after event {}, {place}", self.head.index)
    }
}
