//! Counts the servers' calls to one guest, each on a stream of its own, and holds back those that a move would cut.
//!
//! Those are *transfers*: uploads, downloads and connections to ports. A server takes any other call up again.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;

use crate::runtime::Io;

#[derive(Default)]
pub(crate) struct Calls(watch::Sender<Counts>);

#[derive(Clone, Copy, Default)]
struct Counts {
    begun: u32,
    open: u32,
    transfers: u32,
    holds: u32,
}

/// One call's place in the counts.
pub(crate) struct Ticket {
    calls: Arc<Calls>,
    is_transfer: bool,
}

/// No transfer begins while this lasts.
pub(crate) struct TransferHold(Arc<Calls>);

impl Calls {
    /// A number that changes with each call. None while a call is open.
    pub fn count_if_none_is_open(&self) -> Option<u32> {
        let counts = self.0.borrow();
        (counts.open == 0).then_some(counts.begun)
    }

    pub fn has_transfer(&self) -> bool {
        self.0.borrow().transfers > 0
    }

    /// A transfer waits for as long as it is held back. Safe to cancel.
    pub async fn begin(self: &Arc<Self>, is_transfer: bool) -> Ticket {
        let admit = |counts: &mut Counts| {
            if is_transfer && counts.holds > 0 {
                return false;
            }
            counts.begun = counts.begun.wrapping_add(1);
            counts.open += 1;
            counts.transfers += u32::from(is_transfer);
            true
        };
        while !self.0.send_if_modified(admit) {
            self.until(|counts| counts.holds == 0).await;
        }
        Ticket { calls: Arc::clone(self), is_transfer }
    }

    pub fn hold_transfers(self: &Arc<Self>) -> TransferHold {
        self.0.send_modify(|counts| counts.holds += 1);
        TransferHold(Arc::clone(self))
    }

    pub async fn until_no_transfer(&self) {
        self.until(|counts| counts.transfers == 0).await;
    }

    async fn until(&self, holds: fn(&Counts) -> bool) {
        // The sender is this very struct, so it cannot be gone.
        let _ = self.0.subscribe().wait_for(holds).await;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.calls.0.send_modify(|counts| {
            counts.open -= 1;
            counts.transfers -= u32::from(self.is_transfer);
        });
    }
}

impl Drop for TransferHold {
    fn drop(&mut self) {
        self.0.0.send_modify(|counts| counts.holds -= 1);
    }
}

/// A stream to the guest, which counts as open until it is dropped.
pub(crate) struct Call {
    guest: Box<dyn Io>,
    _ticket: Ticket,
}

impl Call {
    pub fn new(guest: Box<dyn Io>, ticket: Ticket) -> Self {
        Self { guest, _ticket: ticket }
    }
}

impl AsyncRead for Call {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Call {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.guest).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn any_open_call_is_activity_and_only_a_transfer_holds_up_a_move() {
        let calls = Arc::<Calls>::default();
        for is_transfer in [true, false] {
            let before = calls.count_if_none_is_open().unwrap();
            let ticket = calls.begin(is_transfer).await;
            assert_eq!((calls.has_transfer(), calls.count_if_none_is_open()), (is_transfer, None));
            drop(ticket);
            assert_eq!((calls.has_transfer(), calls.count_if_none_is_open()), (false, Some(before + 1)));
        }
    }

    #[tokio::test]
    async fn a_hold_keeps_only_new_transfers_waiting_so_the_open_ones_come_to_an_end() {
        let calls = Arc::<Calls>::default();
        let open = calls.begin(true).await;
        let hold = calls.hold_transfers();
        let mut held = pin!(calls.begin(true));
        assert!(held.as_mut().now_or_never().is_none());
        assert!(calls.begin(false).now_or_never().is_some());
        assert!(calls.until_no_transfer().now_or_never().is_none());
        drop(open);
        assert!(calls.until_no_transfer().now_or_never().is_some());
        drop(hold);
        assert!(held.now_or_never().is_some());
    }
}
