//! Charges a tenant for a streamed answer that its client does not read. Only closing the connection frees that memory.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use sandfleet_events::TenantId;
use tokio_util::sync::CancellationToken;

use super::budget::Allocation;
use super::tunnels::{OpenCall, Tunnels};

/// What hyper has copied of an answer by the time that it asks for no more.
const WRITE_BUFFER_BYTES: usize = 96 << 10;

tokio::task_local! {
    /// Closes the client's connection that this task serves. Most never stream an answer, and so never get one.
    static CLOSE: OnceCell<CancellationToken>;
}

/// Serves a client's connection until it ends, or until the memory of its unread answer is needed.
pub(crate) async fn until_closed(serving: Pin<&mut impl Future>) {
    // Only `serving` sets the token, and that is polled first, so no waker is needed.
    let token = poll_fn(|_| CLOSE.with(|close| close.get().cloned().map_or(Poll::Pending, Poll::Ready)));
    let either = async {
        tokio::select! {
            biased;
            _ = serving => {}
            () = async { Box::pin(token.await.cancelled_owned()).await } => {}
        }
    };
    CLOSE.scope(OnceCell::new(), either).await;
}

struct Charged {
    body: Body,
    allocation: Allocation,
    _call: Option<OpenCall>,
}

impl Tunnels {
    /// Call this from the task that serves the connection.
    pub fn charge_unread(&self, tenant: &TenantId, body: Body) -> Body {
        self.charge_unread_of(None, tenant, body)
    }

    /// `call` stays open until the body ends.
    pub(super) fn charge_unread_of(&self, call: Option<OpenCall>, tenant: &TenantId, body: Body) -> Body {
        let close =
            CLOSE.try_with(|close| close.get_or_init(CancellationToken::new).clone()).unwrap_or_default();
        Body::new(Charged { body, allocation: self.transit.open_with(tenant, close), _call: call })
    }
}

impl HttpBody for Charged {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        // A client that keeps up comes back at once, and is charged only for that moment.
        self.allocation.set(0);
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            self.allocation.set(WRITE_BUFFER_BYTES + frame.data_ref().map_or(0, Bytes::len));
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::pin::pin;

    use futures::{FutureExt, StreamExt, stream};
    use http_body_util::BodyExt;

    use super::*;
    use crate::data_plane::catch_up::CatchUp;

    /// A connection whose answer has one frame so far. If `reads`, it waits for the next.
    async fn connection(tunnels: &Tunnels, reads: bool) {
        let serving = async {
            let frames = stream::iter([Ok::<_, Infallible>(Bytes::from("a"))]).chain(stream::pending());
            let mut body = tunnels.charge_unread(&TenantId::default(), Body::from_stream(frames));
            while body.frame().await.is_some() && reads {}
            std::future::pending::<()>().await;
        };
        until_closed(pin!(serving)).await;
    }

    #[test]
    fn the_oldest_connections_that_do_not_read_are_closed_and_no_idle_one() {
        let tunnels = Tunnels::new(Default::default(), CatchUp::new(Default::default()).into());
        let mut connections: Vec<_> =
            (0..3000).map(|number| Box::pin(connection(&tunnels, number < 1000))).collect();
        assert!(connections.iter_mut().all(|connection| connection.now_or_never().is_none()));
        let open: Vec<_> =
            connections.iter_mut().map(|connection| connection.now_or_never().is_none()).collect();
        assert!(open[..1000].iter().all(|&is_open| is_open) && !open[1000] && open[2999]);
        assert_eq!(
            open[1000..].iter().filter(|&&is_open| is_open).count(),
            (96 << 20) / (WRITE_BUFFER_BYTES + 1)
        );
    }
}
