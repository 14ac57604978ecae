//! Connections for bytes in bulk. They run on threads of their own, so no append or heartbeat queues behind their tasks.

use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::thread::available_parallelism;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::connection::Bus;
use crate::error::BusError;

/// Half of the cores, so that bulk cannot take them all. The threads keep the usual priority: they share locks with
/// the threads that commit, and a starved holder would hold those up.
static DATA_THREADS: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let threads = (available_parallelism().map_or(1, NonZeroUsize::get) / 2).max(1);
    Builder::new_multi_thread().worker_threads(threads).thread_name("data").enable_all().build()
});

/// The process's threads for bytes in bulk. They start at the first call.
pub fn data_threads() -> Result<Handle, BusError> {
    match &*DATA_THREADS {
        Ok(threads) => Ok(threads.handle().clone()),
        Err(error) => Err(BusError::Unusable(format!("cannot start the threads for data: {error}"))),
    }
}

impl Bus {
    /// A [sibling](Self::sibling) on the process's data threads. Waits for NATS to come up.
    /// Spawn whatever moves its bytes on its [`runtime`](Self::runtime).
    pub async fn data_connection(&self, purpose: &'static str) -> Result<Self, BusError> {
        let bus = self.clone();
        let connecting = data_threads()?.spawn(async move { bus.sibling_with_retries(purpose).await });
        connecting.await.map_err(BusError::while_doing("connect to NATS"))?
    }
}
