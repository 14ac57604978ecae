//! One pass over the log, and all that is kept of it.

use sandfleet_events::frame::{Frame, Head};
use sandfleet_events::{ApiError, Event, OperatorChange, Timestamp};
use sandfleet_model::View;

use super::decisions::Decisions;
use super::keyframes::Keyframes;
use super::lifecycle::Steps;
use super::mentions::Mentions;
use super::series::{Beginning, Samples};
use super::source::{check_no_gap, fold, is_new, unreadable};
use super::totals::{Tally, Touched};

pub(super) struct LogIndex {
    view: View,
    tally: Tally,
    keyframes: Keyframes,
    pub samples: Samples,
    pub decisions: Decisions,
    pub mentions: Mentions,
    pub steps: Steps,
}

impl LogIndex {
    pub fn starting_at(base: View) -> Self {
        let tally = Tally::of(&base);
        let head = base.position().head;
        let mut samples = Samples::default();
        if head.index > 0 {
            samples.note(head.at, tally.totals(&base));
        }
        let view = base.fork();
        let decisions = Decisions::default();
        let mentions = Mentions::default();
        let steps = Steps::default();
        Self { view, tally, keyframes: Keyframes::starting_at(base), samples, decisions, mentions, steps }
    }

    /// The log has been trimmed, and `base` stands for what is gone.
    pub fn rebase(&mut self, base: View) {
        if base.position().sequence > self.sequence() {
            *self = Self::starting_at(base);
        } else if base.position().sequence >= self.keyframes.base().position().sequence {
            self.keyframes.rebase(base);
        }
    }

    pub fn take(&mut self, sequence: u64, frame: Frame) -> Result<(), ApiError> {
        if !is_new(&self.view, &frame) {
            return Ok(());
        }
        // Nothing is noted of a frame that the fold would refuse.
        check_no_gap(&self.view, &frame)?;
        self.head().follow(&frame).map_err(|error| unreadable(sequence, &error))?;
        self.mentions.note(sequence, &frame);
        self.decisions.note(&frame);
        self.steps.note(&self.view, &frame);
        let touched = Touched::by(&frame);
        let is_restoring = frame.events.iter().any(is_part_of_restore);
        let lineage = self.view.lineage();
        let is_time_set_back = frame.at < self.head().at;
        fold(&self.view, sequence, frame)?;
        // The past of a state from another log is not in this one, so it is as good as trimmed.
        if lineage.is_some() && lineage != self.view.lineage() {
            *self = Self::starting_at(self.view.fork());
            return Ok(());
        }
        self.tally.update(&self.view, touched);
        // The dates before this frame come again, so no question by time can mean them.
        if is_time_set_back {
            self.keyframes = Keyframes::starting_at(self.view.fork());
            self.samples = Samples::default();
        }
        let totals = self.tally.totals(&self.view);
        self.samples.note(self.head().at, totals);
        // A fork would lack the chunks that have come so far.
        if !is_restoring {
            self.keyframes.offer(&self.view, self.tally.workers() + totals.demand.slots + totals.hibernated);
        }
        Ok(())
    }

    pub fn sequence(&self) -> u64 {
        self.view.position().sequence
    }

    pub fn head(&self) -> Head {
        self.view.position().head
    }

    pub fn beginning(&self) -> Beginning {
        let base = self.keyframes.base().position().head;
        let is_trimmed = base.index > 0;
        Beginning { at: if is_trimmed { base.at } else { self.samples.first_at() }, is_trimmed }
    }

    /// The latest state at hand that is no later than `at`.
    pub fn state_before(&self, at: Timestamp) -> &View {
        if self.head().at <= at { &self.view } else { self.keyframes.before(at) }
    }
}

fn is_part_of_restore(event: &Event) -> bool {
    let Event::Operator(event) = event else { return false };
    matches!(event.change, OperatorChange::RestoreChunk { .. } | OperatorChange::RestoreEnv { .. })
}

#[cfg(test)]
mod tests {
    use sandfleet_events::frame::FrameBuilder;
    use sandfleet_events::{ErrorCode, RegionChange};

    use super::*;

    #[test]
    fn a_frame_after_a_trim_that_has_overtaken_the_reader_is_worth_another_try() {
        let mut builder = FrameBuilder::default();
        builder.push(RegionChange::RevisionRaised { revision: 2 }.into());
        let (frame, _) = builder.finish(&Head { index: 5, ..Head::default() }, 1, Timestamp::from_millis(1));
        let refusal = LogIndex::starting_at(View::default()).take(6, frame).unwrap_err();
        assert_eq!(refusal.code, ErrorCode::Unavailable);
    }
}
