//! What one decision hands to the Journal.

use sandfleet_events::agent::Order;
use sandfleet_events::{ApiError, Event};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Addressee;
use crate::Caller;

/// Events, and effects that must wait until they and all before them are committed.
#[derive(Default)]
pub(crate) struct Batch {
    pub events: Vec<Event>,
    pub effects: Vec<Effect>,
}

pub(crate) enum Effect {
    Order(Addressee, Order),
    Run(Box<dyn FnOnce() + Send>),
}

impl actix::Message for Batch {
    type Result = ();
}

impl Batch {
    pub fn of(event: impl Into<Event>) -> Self {
        Self { events: vec![event.into()], effects: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.effects.is_empty()
    }

    pub fn record(&mut self, event: impl Into<Event>) {
        // Most decisions are one event, and a Vec would make room for four.
        if self.events.is_empty() {
            self.events.reserve_exact(1);
        }
        self.events.push(event.into());
    }

    /// Says who asked for the events from position `first` on.
    pub fn attribute(&mut self, first: usize, caller: &Caller) {
        for event in &mut self.events[first..] {
            match event {
                Event::Pool(event) => event.asked_by.clone_from(&caller.token),
                Event::Worker(event) => event.asked_by.clone_from(&caller.token),
                Event::Sandbox(event) => event.asked_by.clone_from(&caller.token),
                _ => {}
            }
        }
    }

    pub fn order(&mut self, to: Addressee, order: Order) {
        self.effects.push(Effect::Order(to, order));
    }

    /// A refusal waits too, since it shows state that may not be committed yet.
    pub fn reply<T: Send + 'static>(&mut self, reply: Reply<T>, answer: Result<T, ApiError>) {
        self.after_commit(move || reply.send(answer));
    }

    pub fn after_commit(&mut self, effect: impl FnOnce() + Send + 'static) {
        self.effects.push(Effect::Run(Box::new(effect)));
    }
}

/// The way back to a caller. It holds the caller's place at the door until it is used or dropped.
pub(crate) struct Reply<T> {
    pub caller: Caller,
    answer: oneshot::Sender<Result<T, ApiError>>,
    _pass: OwnedSemaphorePermit,
}

impl<T> Reply<T> {
    pub fn new(caller: Caller, pass: OwnedSemaphorePermit) -> (Self, oneshot::Receiver<Result<T, ApiError>>) {
        let (answer, answered) = oneshot::channel();
        (Self { caller, answer, _pass: pass }, answered)
    }

    fn send(self, answer: Result<T, ApiError>) {
        // A caller that hung up needs no answer.
        let _ = self.answer.send(answer);
    }
}
