//! The log on NATS, as the actors know it.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandfleet_actors::{Log, LogError};
use sandfleet_bus::internal::{AppendError, EventLog};
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::metrics::ACTIVITY;
use crate::state::Api;

/// Does its I/O on the server's runtime, so that the actors' thread only decides.
pub(super) struct BusLog {
    log: Arc<EventLog>,
    runtime: Handle,
    api: Arc<Api>,
}

impl BusLog {
    pub fn new(log: EventLog, api: Arc<Api>) -> Self {
        Self { log: Arc::new(log), runtime: Handle::current(), api }
    }

    fn start(
        &self,
        work: impl Future<Output = Result<u64, LogError>> + Send + 'static,
    ) -> BoxFuture<'static, Result<u64, LogError>> {
        self.runtime
            .spawn(work)
            .map(|joined| joined.map_err(|error| LogError::Unavailable(error.to_string()))?)
            .boxed()
    }
}

impl Log for BusLog {
    fn append(&self, after: u64, frame: Vec<u8>) -> BoxFuture<'static, Result<u64, LogError>> {
        let log = Arc::clone(&self.log);
        let api = Arc::clone(&self.api);
        self.start(async move {
            let bytes = frame.len();
            let began = Instant::now();
            let stored = log.append(after, frame.into()).await;
            ACTIVITY.note_commit(if stored.is_ok() { bytes } else { 0 }, began.elapsed());
            api.store.note_written(if stored.is_ok() { bytes } else { 0 });
            stored.map_err(|error| match error {
                AppendError::Fenced => LogError::Fenced,
                AppendError::Unavailable(why) => LogError::Unavailable(why),
            })
        })
    }

    fn last_sequence(&self) -> BoxFuture<'static, Result<u64, LogError>> {
        let log = Arc::clone(&self.log);
        let api = Arc::clone(&self.api);
        self.start(async move {
            let system = api.link().ok().and_then(|link| link.system.as_ref());
            log.confirmed_last_sequence(system)
                .await
                .map_err(|error| LogError::Unavailable(error.to_string()))
        })
    }
}
