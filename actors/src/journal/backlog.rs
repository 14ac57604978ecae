//! What has been recorded and not yet written. The actors share a thread, so they add to it with no message.

use std::collections::VecDeque;

use sandfleet_events::frame::FrameBuilder;
use sandfleet_model::deciders::{Batch, Effect};
use tokio::sync::oneshot;

/// The events of one frame, and the effects that wait for it.
#[derive(Default)]
pub(super) struct Draft {
    pub frame: FrameBuilder,
    pub effects: Vec<Effect>,
}

#[derive(Default)]
pub(crate) struct Backlog {
    drafts: VecDeque<Draft>,
    journal: Activity,
    /// Told of the next event.
    watcher: Option<oneshot::Sender<()>>,
}

#[derive(Default, PartialEq)]
enum Activity {
    #[default]
    Idle,
    Writing,
    Deposed,
}

impl Backlog {
    /// Says whether the Journal must be woken. A batch may be cut, since every prefix of the log is a valid state.
    #[must_use]
    pub fn add(&mut self, batch: Batch) -> bool {
        if self.journal == Activity::Deposed {
            return false;
        }
        if let Some(watcher) = self.watcher.take_if(|_| !batch.events.is_empty()) {
            let _ = watcher.send(());
        }
        for event in batch.events {
            self.last(|draft| !draft.frame.is_full()).frame.push(event);
        }
        self.last(|_| true).effects.extend(batch.effects);
        std::mem::replace(&mut self.journal, Activity::Writing) == Activity::Idle
    }

    fn last(&mut self, has_room: fn(&Draft) -> bool) -> &mut Draft {
        if !self.drafts.back().is_some_and(has_room) {
            self.drafts.push_back(Draft::default());
        }
        self.drafts.back_mut().expect("one has just been added")
    }

    pub(super) fn take(&mut self) -> Option<Draft> {
        if self.drafts.is_empty() {
            self.journal = Activity::Idle;
        }
        self.drafts.pop_front()
    }

    pub(super) fn next_event(&mut self) -> oneshot::Receiver<()> {
        let (watcher, event) = oneshot::channel();
        self.watcher = Some(watcher);
        event
    }

    /// These effects go first, with the next frame.
    pub(super) fn put_back(&mut self, effects: Vec<Effect>) {
        if let Some(next) = self.drafts.front_mut() {
            next.effects.splice(..0, effects);
        }
    }

    /// Every reply is dropped from now on, which tells its caller that the server stepped down.
    pub(super) fn close(&mut self) {
        *self = Self { journal: Activity::Deposed, ..Self::default() };
    }
}
