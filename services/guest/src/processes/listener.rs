//! The answer to `Start` or `Connect`: one stream of a command's events.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use sandfleet_guest_protocol::{
    CAPTURE_HEADER, OFFSET_HEADER, ProcessEvent, RECONNECT_TIMEOUT, Reader, RpcError, event_message,
};

use super::Processes;
use super::history::Entry;
use super::output_log::CursorKey;
use crate::answer::{Answer, rpc_stream};

pub(super) struct Listener {
    processes: Rc<Processes>,
    entry: Rc<Entry>,
    key: CursorKey,
    offset: u64,
}

impl Listener {
    pub fn new(
        processes: Rc<Processes>,
        entry: Rc<Entry>,
        offset: u64,
        reader: Option<&Reader>,
    ) -> Result<Self, RpcError> {
        Ok(Self { key: entry.log.connect(offset, reader)?, processes, entry, offset })
    }

    /// The stream ends with an error after `time_limit`, and has a `keepalive` after each `idle`.
    pub fn answer(self, time_limit: Option<Duration>, idle: Duration) -> Answer {
        self.answer_with(event_message, event_message(ProcessEvent::Keepalive {}), time_limit, idle)
    }

    pub fn answer_with(
        self,
        encode: fn(ProcessEvent) -> Bytes,
        keepalive: Bytes,
        time_limit: Option<Duration>,
        idle: Duration,
    ) -> Answer {
        let (offset, deadline) = (self.offset, Rc::clone(&self.processes).time_limit_passed(time_limit));
        let capture_limit = self.entry.log.capture_limit();
        let start = stream::iter(self.entry.pid.map(|pid| Ok(ProcessEvent::Start { pid })));
        let rest = stream::unfold(Some(self), async |listener| {
            let listener = listener?;
            let event = listener.entry.log.next(listener.key).await;
            let has_more = matches!(event, Ok(ProcessEvent::Data(_)));
            Some((event, has_more.then_some(listener)))
        });
        let messages = start.chain(rest).map(move |event| event.map(encode));
        let mut answer = rpc_stream(messages, deadline, idle, keepalive);
        answer.headers_mut().insert(OFFSET_HEADER, offset.into());
        if let Some(limit) = capture_limit {
            answer.headers_mut().insert(CAPTURE_HEADER, limit.into());
        }
        answer
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let (processes, entry, key) = (Rc::clone(&self.processes), Rc::clone(&self.entry), self.key);
        entry.log.disconnect(key);
        if entry.log.has_cursor(key) {
            tokio::task::spawn_local(async move {
                tokio::select! {
                    () = processes.pause.run_for(RECONNECT_TIMEOUT) => entry.log.remove(key),
                    () = entry.log.until(|log| !log.has_cursor(key)) => {}
                }
                processes.history.prune();
            });
        }
    }
}
