//! The simulation's log. It keeps no frame: each is checked against the invariants, and written out if that is asked.

use std::io::Write;
use std::sync::{Mutex, MutexGuard};

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use sandfleet_actors::{Log, LogError};
use sandfleet_events::FeedFilter;
use sandfleet_events::frame::Frame;
use sandfleet_model::Checker;

pub(crate) type Sink = Box<dyn Write + Send>;

pub(crate) struct CheckedLog(Mutex<State>);

struct State {
    sequence: u64,
    checker: Checker,
    sink: Option<Sink>,
}

impl CheckedLog {
    pub fn new(sink: Option<Sink>) -> Self {
        Self(Mutex::new(State { sequence: 0, checker: Checker::default(), sink }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }

    pub fn flush(&self) -> std::io::Result<()> {
        self.state().sink.as_mut().map_or(Ok(()), Write::flush)
    }
}

impl State {
    fn take(&mut self, bytes: &[u8]) -> anyhow::Result<u64> {
        let frame = Frame::decode(bytes)?;
        self.checker.check(&frame)?;
        if let Some(sink) = &mut self.sink {
            for item in FeedFilter::default().select(&frame, &mut 0) {
                serde_json::to_writer(&mut *sink, &item)?;
                sink.write_all(b"\n")?;
            }
        }
        self.sequence += 1;
        Ok(self.sequence)
    }
}

/// It has one writer, so it needs no fence.
impl Log for CheckedLog {
    fn append(&self, _: u64, frame: Vec<u8>) -> BoxFuture<'static, Result<u64, LogError>> {
        ready(self.state().take(&frame).map_err(|error| LogError::Unavailable(error.to_string()))).boxed()
    }

    fn last_sequence(&self) -> BoxFuture<'static, Result<u64, LogError>> {
        ready(Ok(self.state().sequence)).boxed()
    }
}
