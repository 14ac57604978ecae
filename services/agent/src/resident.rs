//! A sandbox that lives on this worker, as its supervisor, its saves and its tunnels share it.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::calls::Calls;
use crate::lease::Lease;
use crate::recorder::Recorder;
use crate::runtime::{Allocation, Instance};

pub struct Resident {
    pub allocation: Allocation,
    pub instance: Arc<dyn Instance>,
    pub(crate) calls: Arc<Calls>,
    pub(crate) recorder: Recorder,
    access: watch::Sender<Access>,
}

/// Whether a new call may reach the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Open,
    /// An order has frozen the sandbox, which may go on here or elsewhere.
    Paused,
    Gone,
}

impl Access {
    pub fn under(lease: Lease) -> Self {
        if lease.is_paused { Self::Paused } else { Self::Open }
    }
}

/// Dropping it before `held` is taken back keeps that until the sandbox's dump has ended.
struct Holder<T: Send + 'static> {
    held: Option<T>,
    instance: Arc<dyn Instance>,
}

impl<T: Send + 'static> Drop for Holder<T> {
    fn drop(&mut self) {
        if let Some((held, runtime)) = self.held.take().zip(Handle::try_current().ok()) {
            let instance = Arc::clone(&self.instance);
            runtime.spawn(async move {
                instance.until_saves_have_ended().await;
                drop(held);
            });
        }
    }
}

impl Resident {
    pub(crate) fn new(allocation: Allocation, instance: Arc<dyn Instance>, lease: Lease) -> Self {
        Self {
            recorder: Recorder::of(&*instance),
            allocation,
            instance,
            calls: Arc::default(),
            access: watch::Sender::new(Access::under(lease)),
        }
    }

    pub(crate) fn set_access(&self, access: Access) {
        self.access.send_replace(access);
    }

    /// Waits for as long as the sandbox is paused. False if it has gone.
    pub(crate) async fn until_open(&self) -> bool {
        let mut access = self.access.subscribe();
        let settled = access.wait_for(|access| *access != Access::Paused).await;
        settled.is_ok_and(|access| *access == Access::Open)
    }

    /// Gives `held` back with the outcome. A dump goes on even if `saving` is cancelled, so `held` then outlasts it.
    pub(crate) async fn save_holding<T: Send + 'static, Outcome>(
        &self,
        held: T,
        saving: impl Future<Output = Outcome>,
    ) -> (Outcome, T) {
        let mut holder = Holder { held: Some(held), instance: Arc::clone(&self.instance) };
        let outcome = saving.await;
        (outcome, holder.held.take().expect("only this takes it"))
    }

    /// Whether a move would cut no connection now.
    pub(crate) fn is_quiet(&self) -> bool {
        !self.calls.has_transfer() && self.instance.traffic().connections == 0
    }

    /// The claim of a sandbox that release 0.1.0 started is not known.
    pub(crate) fn may_have_env(&self) -> bool {
        self.allocation.origin.as_ref().is_none_or(|origin| !origin.spec.env.is_empty())
    }
}
