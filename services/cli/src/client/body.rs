//! A request's body, which can be offered to one server after another until one is connected to.

use std::error::Error;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

pub trait RequestBody: Body<Data = Bytes, Error: Error + Send + Sync> + Send + 'static {}
impl<B: Body<Data = Bytes, Error: Error + Send + Sync> + Send + 'static> RequestBody for B {}

/// The library drops the body of a request whose connection fails, and a stream cannot be made again.
pub struct SharedBody<B>(Arc<Mutex<Pin<Box<B>>>>);

impl<B: RequestBody> SharedBody<B> {
    pub fn new(body: B) -> Self {
        Self(Arc::new(Mutex::new(Box::pin(body))))
    }

    /// Gives what has not been read yet.
    pub fn lend(&self) -> reqwest::Body {
        reqwest::Body::wrap(Self(Arc::clone(&self.0)))
    }

    fn lock(&self) -> MutexGuard<'_, Pin<Box<B>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<B: RequestBody> Body for SharedBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        self.lock().as_mut().poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.lock().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.lock().size_hint()
    }
}
