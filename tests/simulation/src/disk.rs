//! The log's stream: fenced like the real one, and with appends whose outcome their writer never learns.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandfleet_actors::{Log, LogError};
use sandfleet_events::frame::Frame;
use tokio::sync::oneshot;

use crate::state::plant::Plant;
use crate::state::rules::Rule;
use crate::state::servers::Blow;
use crate::state::store::LONGEST_APPEND;
use crate::tally::Sight;
use crate::weather::Fault;
use crate::world::{Shared, World};

type Answer = oneshot::Sender<Result<u64, LogError>>;

/// One office's way to the log.
pub struct Cable {
    pub shared: Shared,
    pub office: usize,
}

impl Cable {
    fn call(&self, start: impl FnOnce(&mut World, Answer)) -> BoxFuture<'static, Result<u64, LogError>> {
        let (answer, answered) = oneshot::channel();
        self.shared.with(|world| {
            if world.offices[self.office].is_open() && world.is_bus_up() {
                start(world, answer);
            }
        });
        answered.map(|answer| answer.unwrap_or_else(|_| Err(no_answer()))).boxed()
    }
}

fn no_answer() -> LogError {
    LogError::Unavailable("NATS did not answer".to_owned())
}

impl Log for Cable {
    fn append(&self, after: u64, frame: Vec<u8>) -> BoxFuture<'static, Result<u64, LogError>> {
        self.call(|world, answer| world.start_append(self.office, after, frame, answer))
    }

    fn last_sequence(&self) -> BoxFuture<'static, Result<u64, LogError>> {
        let office = self.office;
        self.call(|world, answer| {
            world.after(Duration::from_millis(1), move |world| {
                let is_own = world.has(Plant::LeadershipIsNeverConfirmed);
                let last = if is_own { world.offices[office].last_written } else { world.disk.last() };
                let _ = answer.send(Ok(last));
            });
        })
    }
}

impl World {
    fn start_append(&mut self, office: usize, after: u64, frame: Vec<u8>, answer: Answer) {
        let server = self.offices[office].server;
        if self.strikes(Fault::LeaderKilledInAppend) {
            self.hit(server, Blow::Kill);
        } else if self.strikes(Fault::LeaderFrozenInAppend) {
            self.hit(server, Blow::Freeze);
        }
        let longest = if self.strikes(Fault::AppendSlow) { LONGEST_APPEND.as_millis() as u64 } else { 8 };
        let (there, back) = (self.span(1..=longest), self.span(1..=longest));
        let store = move |world: &mut Self| world.store(office, after, &frame);
        if self.has(Plant::LogAcknowledgesEarly) && after > 0 && after == self.disk.last() {
            let _ = answer.send(Ok(after + 1));
            self.after(there, move |world| drop(store(world)));
        } else if self.strikes(Fault::AppendLost) {
            self.after(there, |_| drop(answer));
        } else if self.strikes(Fault::AppendStoredAfterItsError) {
            let late = there + self.span(1..=1000);
            self.after(there, |_| drop(answer));
            self.after(late, move |world| drop(store(world)));
        } else {
            self.after(there, move |world| {
                let outcome = store(world);
                let is_lost = outcome.is_ok() && world.strikes(Fault::AppendStoredWithoutAck);
                world.after(back, move |_| {
                    drop(answer.send(if is_lost { Err(no_answer()) } else { outcome }))
                });
            });
        }
    }

    fn store(&mut self, office: usize, after: u64, bytes: &[u8]) -> Result<u64, LogError> {
        if after != self.disk.last() && !self.has(Plant::LogHasNoFence) {
            self.tally.count(Sight::AppendFenced);
            self.note(format_args!("office {office} is fenced"));
            return Err(LogError::Fenced);
        }
        self.check_has_no_secret("a frame", bytes);
        self.stamp_frame(self.offices[office].server, self.offices[office].log_time);
        match Frame::decode(bytes) {
            Ok(frame) => {
                let frame = Arc::new(self.as_a_planted_leader_writes(frame));
                self.check_frame(office, &frame);
                self.disk.frames.push(Arc::clone(&frame));
                let folded = self.disk.view.apply(self.disk.last(), Arc::clone(&frame));
                self.require(
                    folded.is_ok(),
                    Rule::LogIsTruth,
                    format_args!("a frame does not fold: {folded:?}"),
                );
                self.check_folded(&frame);
            }
            Err(error) => {
                self.require(false, Rule::LogIsTruth, format_args!("a frame is unreadable: {error}"))
            }
        }
        self.offices[office].last_written = self.disk.last();
        Ok(self.disk.last())
    }
}
