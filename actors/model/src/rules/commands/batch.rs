//! What one decision hands to the Journal.

use sandfleet_events::agent::Order;
use sandfleet_events::{ApiError, Encoding, Event, InstanceId, WorkerId};

use super::requests::{Caller, Reply};

/// The agent that orders are for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addressee {
    pub worker: WorkerId,
    pub instance: InstanceId,
    pub encoding: Encoding,
}

/// Events, and effects that must wait until they and all before them are committed.
#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    pub effects: Vec<Effect>,
}

#[allow(clippy::large_enum_variant, reason = "a box would cost each order an allocation")]
pub enum Effect {
    Order(Addressee, Order),
    Run(Box<dyn FnOnce() + Send>),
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

    pub fn append(&mut self, mut later: Self) {
        self.events.append(&mut later.events);
        self.effects.append(&mut later.effects);
    }

    /// Says who asked for the events so far.
    pub fn attribute(&mut self, caller: &Caller) {
        for event in &mut self.events {
            match event {
                Event::Pool(event) => event.asked_by.clone_from(&caller.token),
                Event::Worker(event) => event.asked_by.clone_from(&caller.token),
                Event::Sandbox(event) => event.asked_by.clone_from(&caller.token),
                Event::Region(_) | Event::Operator(_) => {}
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
