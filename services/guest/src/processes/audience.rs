//! Hands a command's events to those who listen.
//!
//! The command goes at the pace of its fastest listener, or freely if it has none. A listener that falls
//! far behind another is cut off with an error, so that none loses output without knowing.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::Stream;
use tokio::sync::{Notify, mpsc};

use crate::protocol::{End, Output, ProcessEvent, RpcCode, RpcError, event_message};

const MAX_LISTENERS: usize = 16;
/// The command waits while every listener is this far behind.
const PACE_BYTES: usize = 128 << 10;
const MAX_BACKLOG_BYTES: usize = 4 << 20;

type Message = Result<Bytes, RpcError>;

#[derive(Default)]
pub(super) struct Audience {
    seats: RefCell<Vec<Seat>>,
    /// A listener has come, gone or caught up a little.
    stirred: Rc<Notify>,
}

struct Seat {
    messages: mpsc::UnboundedSender<Message>,
    backlog: Rc<Cell<usize>>,
}

pub(super) struct Listener {
    messages: mpsc::UnboundedReceiver<Message>,
    backlog: Rc<Cell<usize>>,
    stirred: Rc<Notify>,
}

impl Audience {
    pub fn admit(&self, pid: u32) -> Result<Listener, RpcError> {
        let mut seats = self.seats.borrow_mut();
        seats.retain(|seat| !seat.messages.is_closed());
        if seats.len() == MAX_LISTENERS {
            let message = format!("process {pid} has {MAX_LISTENERS} listeners: disconnect one first");
            return Err(RpcError::new(RpcCode::ResourceExhausted, message));
        }
        let ((sender, messages), backlog) = (mpsc::unbounded_channel(), Rc::<Cell<usize>>::default());
        let seat = Seat { messages: sender, backlog: Rc::clone(&backlog) };
        seat.send(event_message(ProcessEvent::Start { pid }));
        seats.push(seat);
        self.stirred.notify_one();
        Ok(Listener { messages, backlog, stirred: Rc::clone(&self.stirred) })
    }

    /// Returns once the command may go on.
    pub async fn tell(&self, output: Output) {
        if !self.seats.borrow().is_empty() {
            let message = event_message(ProcessEvent::Data(output));
            self.seats.borrow_mut().retain(|seat| seat.send(message.clone()));
        }
        while self.is_behind() {
            self.stirred.notified().await;
        }
    }

    pub fn dismiss(&self, outcome: Result<End, RpcError>) {
        let message = outcome.map(|end| event_message(ProcessEvent::End(end)));
        for seat in self.seats.take() {
            let _ = seat.messages.send(message.clone());
        }
    }

    fn is_behind(&self) -> bool {
        let seats = self.seats.borrow();
        let backlogs = seats.iter().filter(|seat| !seat.messages.is_closed()).map(|seat| seat.backlog.get());
        backlogs.min().is_some_and(|least| least >= PACE_BYTES)
    }
}

impl Seat {
    /// False if the listener is gone, or is now cut off.
    fn send(&self, message: Bytes) -> bool {
        self.backlog.update(|bytes| bytes + message.len());
        if self.backlog.get() <= MAX_BACKLOG_BYTES {
            return self.messages.send(Ok(message)).is_ok();
        }
        let why = format!(
            "this stream fell {} MiB behind another of the same process: read faster, and connect again",
            MAX_BACKLOG_BYTES >> 20
        );
        let _ = self.messages.send(Err(RpcError::new(RpcCode::ResourceExhausted, why)));
        false
    }
}

impl Stream for Listener {
    type Item = Message;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Message>> {
        let next = self.messages.poll_recv(context);
        if let Poll::Ready(Some(Ok(message))) = &next {
            self.backlog.update(|bytes| bytes.saturating_sub(message.len()));
            self.stirred.notify_one();
        }
        next
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stirred.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};

    use super::*;
    use crate::protocol::Blob;

    #[test]
    fn a_lone_listener_sets_the_pace_and_one_that_another_outruns_is_cut_off() {
        let audience = Audience::default();
        let goes_on = || audience.tell(Output::Stdout(Blob(vec![0; 60_000]))).now_or_never().is_some();
        let stalled = audience.admit(7).unwrap();
        assert_eq!([goes_on(), goes_on()], [true, false]);

        let mut keen = audience.admit(7).unwrap();
        for _ in 0..60 {
            assert!(goes_on());
            assert!(keen.next().now_or_never().unwrap().unwrap().is_ok());
            keen.next().now_or_never();
        }
        let mut heard = stalled.collect::<Vec<_>>().now_or_never().unwrap();
        assert_eq!(heard.pop().unwrap().unwrap_err().code, RpcCode::ResourceExhausted);
        assert!(heard.into_iter().map(|message| message.unwrap().len()).sum::<usize>() <= MAX_BACKLOG_BYTES);

        drop(keen);
        assert_eq!([goes_on(), goes_on(), goes_on()], [true; 3]);
    }
}
