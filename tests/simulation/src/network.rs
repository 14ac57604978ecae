//! Core NATS, and worse: any message may be lost, come twice, or be overtaken.

use std::fmt::{Arguments, Debug};
use std::time::Duration;

use crate::state::scenario::LONGEST_DELAY_MILLIS;
use crate::weather::Fault;
use crate::world::World;

impl World {
    pub fn carry<T: Clone + Debug + Send + 'static>(
        &mut self,
        route: Arguments<'_>,
        message: T,
        deliver: impl FnOnce(&mut Self, T) + Clone + Send + 'static,
    ) {
        self.note(format_args!("{route}: {message:?}"));
        if !self.is_bus_up() || self.strikes(Fault::MessageDropped) {
            return;
        }
        if self.strikes(Fault::MessageRepeated) {
            let longest = self.one_of([50, LONGEST_DELAY_MILLIS]);
            let (delay, message, deliver) = (self.span(1..=longest), message.clone(), deliver.clone());
            self.note(format_args!("  again in {delay:?}"));
            self.after(delay, move |world| deliver(world, message));
        }
        let longest = if self.strikes(Fault::MessageDelayed) {
            LONGEST_DELAY_MILLIS
        } else if self.strikes(Fault::MessageReordered) {
            200
        } else {
            return self.after(Duration::from_millis(1), move |world| deliver(world, message));
        };
        let delay = self.span(2..=longest);
        self.note(format_args!("  in {delay:?}"));
        self.after(delay, move |world| deliver(world, message));
    }
}
