//! Moves every job of several steps forward from the state alone, so that a new leader finishes it.

use super::step::Step;

impl Step<'_> {
    pub fn settle(&mut self) {
        if !self.memory.is_deleted {
            self.settle_epoch();
            self.settle_loss();
            self.set_aside_if_failing();
            self.settle_warm_shares();
            self.settle_drain();
            self.tell_planner_if_changed();
            self.settle_preemption();
            self.send_warm_order();
        }
        self.settle_deletion();
    }
}
