//! Chunks to and from the blob store: through any server for JetStream, and by the URLs that it signs for S3.

use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use bytes::Bytes;
use sandfleet_blobs::UrlClient;
use sandfleet_bus::internal::{Bus, ChunkCall, ChunkFrame, ChunkReader, Found, retry_policy};
use sandfleet_checkpoints::{ChunkId, MAX_CHUNK_BYTES, Sealed};
use sandfleet_events::{ApiError, Digest, ErrorCode, PartId, WorkerId};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};

/// Of all saves and restores together, which take turns chunk by chunk.
const TRANSFERS_AT_ONCE: usize = 12;
/// Long enough for the loss of a server or of a NATS node. The sandbox is frozen meanwhile.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(14);
/// For a server that answers, and has too much to do.
const OVERLOAD_TIMEOUT: Duration = Duration::from_mins(2);
/// A connection that hangs is given up in time for another attempt.
const S3_TIMEOUT: Duration = Duration::from_secs(8);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Remote {
    pub bus: Bus,
    pub worker: WorkerId,
    pub s3: Arc<UrlClient>,
    transfers: Semaphore,
    /// The last failure of a call that has given up.
    outages: watch::Sender<Option<ApiError>>,
}

pub(super) enum Lookup {
    /// Not verified.
    Found(Bytes),
    NotHere,
    NoSuchPlace,
}

async fn within_s3_timeout<T>(call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    timeout(S3_TIMEOUT, call).await.map_err(|_| {
        ApiError::unavailable(format!("S3 has not answered the worker in {} s", S3_TIMEOUT.as_secs()))
    })?
}

impl Remote {
    pub fn new(bus: Bus, worker: WorkerId) -> Self {
        Self {
            bus,
            worker,
            s3: Arc::default(),
            transfers: Semaphore::new(TRANSFERS_AT_ONCE),
            outages: watch::Sender::new(None),
        }
    }

    /// For a wait in a queue. Otherwise each in turn would take as long to fail.
    pub async fn unless_outage<T>(&self, waiting: impl Future<Output = T>) -> Result<T, ApiError> {
        let mut outages = self.outages.subscribe();
        tokio::select! {
            biased;
            _ = outages.changed() => {}
            outcome = waiting => return Ok(outcome),
        }
        Err(self.outages.borrow().clone().expect("only a failure is sent"))
    }

    async fn with_retries<T, Attempt>(&self, attempt: impl FnMut() -> Attempt) -> Result<T, ApiError>
    where
        Attempt: Future<Output = Result<T, ApiError>>,
    {
        let began = Instant::now();
        let last_failure = watch::Sender::new(ApiError::unavailable("no server has answered"));
        let deadline = watch::Sender::new(began + OUTAGE_TIMEOUT);
        let retrying = attempt.retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY));
        let retrying = retrying.when(|error| error.code.is_transient()).notify(|error, _| {
            if error.code == ErrorCode::Overloaded {
                deadline.send_replace((Instant::now() + OUTAGE_TIMEOUT).min(began + OVERLOAD_TIMEOUT));
            }
            last_failure.send_replace(error.clone());
        });
        let expiring = async {
            let latest = || *deadline.borrow();
            while latest() > Instant::now() {
                sleep_until(latest()).await;
            }
        };
        tokio::select! {
            outcome = retrying => return outcome,
            () = expiring => {}
        }
        let cause = last_failure.borrow().message.clone();
        let failure = ApiError::unavailable(format!(
            "the blob store has failed for {} s: {cause}",
            began.elapsed().as_secs()
        ));
        self.outages.send_replace(Some(failure.clone()));
        Err(failure)
    }

    pub async fn ask_once<T: DeserializeOwned>(
        &self,
        call: &ChunkCall,
        chunk: &[u8],
    ) -> Result<ChunkFrame<T>, ApiError> {
        self.bus.ask_about_chunks(&self.worker, call, chunk).await
    }

    pub async fn ask<T: DeserializeOwned>(&self, call: ChunkCall) -> Result<T, ApiError> {
        Ok(self.with_retries(|| self.ask_once::<T>(&call, &[])).await?.head)
    }

    /// The connection's threads carry the bytes, so that no heartbeat waits for them.
    async fn transfer<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, ApiError>> + Send + 'static,
    ) -> anyhow::Result<T> {
        let _turn = self.unless_outage(self.transfers.acquire()).await??;
        Ok(self.bus.runtime.spawn(work).await??)
    }

    pub async fn put(self: &Arc<Self>, part: PartId, chunk: Sealed, is_signed: bool) -> anyhow::Result<()> {
        let mut content = None;
        if is_signed {
            let bytes = chunk.bytes.clone();
            content = Some(spawn_blocking(move || Digest::of(&[&bytes])).await?);
        }
        let remote = Arc::clone(self);
        self.transfer(async move { remote.with_retries(|| remote.put_once(part, &chunk, content)).await })
            .await
    }

    async fn put_once(&self, part: PartId, chunk: &Sealed, content: Option<Digest>) -> Result<(), ApiError> {
        let name = chunk.name;
        if let Some(content) = content {
            let call = ChunkCall::SignPut { part, name, bytes: chunk.bytes.len() as u64, content };
            if let Some(url) = self.ask_once::<Option<String>>(&call, &[]).await?.head {
                return within_s3_timeout(self.s3.put(&url, chunk.bytes.clone(), content)).await;
            }
        }
        self.ask_once::<()>(&ChunkCall::Put { part, name }, &chunk.bytes).await.map(drop)
    }

    pub async fn get(
        self: &Arc<Self>,
        reader: ChunkReader,
        chunk: ChunkId,
        place: usize,
    ) -> anyhow::Result<Lookup> {
        let call = ChunkCall::Get { reader, part: chunk.part, name: chunk.name, place };
        let remote = Arc::clone(self);
        self.transfer(async move { remote.with_retries(|| remote.get_once(&call)).await }).await
    }

    /// The quick way, which only JetStream has, and only while it has little to do. The chunk is not verified.
    pub async fn get_direct(
        self: &Arc<Self>,
        reader: ChunkReader,
        chunk: ChunkId,
    ) -> anyhow::Result<Option<Bytes>> {
        let remote = Arc::clone(self);
        self.transfer(async move { Ok(remote.bus.ask_for_direct_chunk(&remote.worker, reader, chunk).await) })
            .await
    }

    async fn get_once(&self, call: &ChunkCall) -> Result<Lookup, ApiError> {
        let ChunkFrame { head, chunk } = self.ask_once(call, &[]).await?;
        Ok(match head {
            Found::InFrame => Lookup::Found(chunk),
            Found::AtUrl(url) => {
                let found = within_s3_timeout(self.s3.find(&url, MAX_CHUNK_BYTES as u64)).await?;
                found.map_or(Lookup::NotHere, Lookup::Found)
            }
            Found::NotHere => Lookup::NotHere,
            Found::NoSuchPlace => Lookup::NoSuchPlace,
        })
    }
}
