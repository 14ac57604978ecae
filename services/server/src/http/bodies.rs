//! Bodies that are watched as they pass: a request's for stalls and size, an answer's until it has been read.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures::FutureExt;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use sandfleet_actors::Share;
use sandfleet_events::ApiError;

use super::connections::Busy;
use super::stall::{STALL_TIMEOUT, StallTimer};

/// hyper copies whatever it is given into a buffer that never shrinks, so it is given this much at a time.
pub(super) const SLICE_BYTES: usize = 32 << 10;

type Polled = Option<Result<Frame<Bytes>, axum::Error>>;

/// A request's body. `charge` is told the length of each part, and may refuse it.
pub(super) struct Upload<Charge> {
    body: Body,
    charge: Charge,
    timer: StallTimer,
    /// Why the body was broken off, which the route that reads it cannot tell.
    fault: Arc<OnceLock<ApiError>>,
}

impl<Charge> Upload<Charge> {
    pub fn new(body: Body, fault: &Arc<OnceLock<ApiError>>, charge: Charge) -> Self {
        Self { body, charge, timer: StallTimer::default(), fault: Arc::clone(fault) }
    }

    fn fail(&self, error: ApiError) -> Poll<Polled> {
        Poll::Ready(Some(Err(axum::Error::new(self.fault.get_or_init(|| error).clone()))))
    }
}

impl<Charge: FnMut(usize) -> Result<(), ApiError> + Unpin> HttpBody for Upload<Charge> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Polled> {
        let Poll::Ready(polled) = Pin::new(&mut self.body).poll_frame(context) else {
            ready!(self.timer.poll_stalled(context));
            let message = format!(
                "no more of the body arrived for {STALL_TIMEOUT:?}: check Content-Length, and send it again"
            );
            return self.fail(ApiError::invalid(message));
        };
        self.timer.reset();
        let length = polled.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map_or(0, Bytes::len);
        match (self.charge)(length) {
            Ok(()) => Poll::Ready(polled),
            Err(refusal) => self.fail(refusal),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// An answer's body, and what is held until its last slice has been taken.
pub(super) struct Download {
    unsent: Bytes,
    /// A frame without data that was met while looking at the start.
    peeked: Polled,
    rest: Body,
    _share: Option<Arc<Share>>,
    _busy: Option<Busy>,
}

impl Download {
    pub fn new(rest: Body) -> Self {
        Self { unsent: Bytes::new(), peeked: None, rest, _share: None, _busy: None }
    }

    pub fn holding(self, share: Option<Arc<Share>>, busy: Option<Busy>) -> Self {
        Self { _share: share, _busy: busy, ..self }
    }

    /// The body's length, if all of it is in memory. A stream may know its length too.
    pub fn whole_length(&mut self) -> Option<usize> {
        let length = self.rest.size_hint().exact()?;
        match self.rest.frame().now_or_never()??.map(Frame::into_data) {
            Ok(Ok(data)) => self.unsent = data,
            Ok(Err(trailers)) => self.peeked = Some(Ok(trailers)),
            Err(error) => self.peeked = Some(Err(error)),
        }
        Some(self.unsent.len()).filter(|&found| found as u64 == length)
    }
}

impl HttpBody for Download {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Polled> {
        if let Some(peeked) = self.peeked.take() {
            return Poll::Ready(Some(peeked));
        }
        if self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.rest).poll_frame(context))
                .map(|frame| frame.map(Frame::into_data))
            {
                Some(Ok(Ok(data))) => self.unsent = data,
                Some(Ok(Err(trailers))) => return Poll::Ready(Some(Ok(trailers))),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            }
        }
        let length = self.unsent.len().min(SLICE_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.unsent.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty() && self.peeked.is_none() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.size_hint().exact();
        rest.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(rest + self.unsent.len() as u64))
    }
}
