//! Calls about a volume's files, through any agent that has the shared file system. They need no sandbox and no leader.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures::{StreamExt, TryStreamExt};
use sandfleet_bus::internal::{
    MAX_VOLUME_FRAME_BYTES, Tunnel, TunnelError, TunnelStream, VolumeAction, VolumeCall, VolumeListing,
    read_volume_answer, write_volume_frame,
};
use sandfleet_events::{
    ApiError, EntryAttributes, ErrorCode, Fields, PoolId, TenantId, TokenId, VolumeEntry, VolumePin,
    VolumeUsage,
};
use sandfleet_model::{View, VolumeWorker};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::timeout;
use tokio_util::io::ReaderStream;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::plane::DataPlane;
use super::tunnels::{END_TIMEOUT, OpenCall, Tunnels};

const WORKERS_TRIED: usize = 4;
/// To remove or measure millions of files over a network takes minutes.
const ANSWER_TIMEOUT: Duration = Duration::from_mins(15);
const MAX_PATH_BYTES: usize = 4096;
const PIECE_BYTES: usize = 64 << 10;

/// The way to one volume's files.
pub(crate) struct VolumeFiles {
    view: Arc<View>,
    tunnels: Tunnels,
    tenant: TenantId,
    pin: VolumePin,
    token: Option<TokenId>,
}

/// A call that an agent has taken.
struct Taken {
    stream: TunnelStream,
    open: (DropGuard, OpenCall),
}

impl DataPlane {
    /// Calls are cut once `token` is no longer valid.
    pub fn volume_files(&self, tenant: TenantId, pin: VolumePin, token: Option<TokenId>) -> VolumeFiles {
        VolumeFiles { view: Arc::clone(&self.view), tunnels: self.tunnels.clone(), tenant, pin, token }
    }
}

fn broke(error: io::Error) -> ApiError {
    ApiError::unavailable(format!("the way to the volume's files broke: {error}. Try again"))
}

async fn answer<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<Result<T, ApiError>> {
    timeout(ANSWER_TIMEOUT, read_volume_answer(stream)).await?
}

impl VolumeFiles {
    /// Every server tries the same worker first, which can then count each upload against the volume's size.
    fn workers(&self) -> Vec<VolumeWorker> {
        // A tenant's bytes stay in its pools. A removal has none.
        let pools = self.token.as_ref().and_then(|_| self.view.limits_of(&self.tenant)?.pools);
        let is_in = |worker: &VolumeWorker, pools: &[PoolId]| {
            self.view.worker(&worker.id).is_ok_and(|worker| pools.contains(&worker.pool))
        };
        let mut workers = self.view.volume_workers();
        workers.retain(|worker| {
            self.pin.store.is_none_or(|store| store == worker.store)
                && pools.as_ref().is_none_or(|pools| is_in(worker, pools))
        });
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        workers.sort_by_cached_key(|worker| hasher.hash_one((self.pin.uid, &worker.id)));
        workers.truncate(WORKERS_TRIED);
        workers
    }

    /// Gives the first answer.
    async fn begin<T: DeserializeOwned>(
        &self,
        path: &str,
        action: VolumeAction,
    ) -> Result<(T, Taken), ApiError> {
        if path.len() > MAX_PATH_BYTES || path.contains('\0') {
            return Err(ApiError::invalid(format!("path: use at most {MAX_PATH_BYTES} bytes, with no NUL")));
        }
        let mut failure = ApiError::unavailable(
            "no worker in the tenant's pools is ready and has the region's volumes: start an agent with --volumes DIR",
        );
        for worker in self.workers() {
            let cut = CancellationToken::new();
            let open = (cut.clone().drop_guard(), self.tunnels.begin_call());
            let call = VolumeCall {
                tenant: self.tenant.clone(),
                volume: self.pin,
                path: path.to_owned(),
                action: action.clone(),
            };
            let Tunnel { mut stream, outcome } =
                self.tunnels.open_for_volume(&self.tenant, &worker, call, self.token.clone(), cut).await?;
            failure = match answer(&mut stream).await {
                Ok(Err(error)) if error.code == ErrorCode::Unavailable => {
                    ApiError::unavailable(format!("worker {} cannot reach the volume: {error}", worker.id))
                }
                Ok(answer) => return Ok((answer?, Taken { stream, open })),
                Err(error) => {
                    let is_unsent =
                        matches!(timeout(END_TIMEOUT, outcome).await, Ok(Ok(Err(TunnelError::NoAgent))));
                    if !is_unsent && !action.is_repeatable() {
                        return Err(broke(error));
                    }
                    broke(error)
                }
            };
        }
        Err(failure)
    }

    async fn ask<T: DeserializeOwned>(&self, path: &str, action: VolumeAction) -> Result<T, ApiError> {
        Ok(self.begin(path, action).await?.0)
    }

    pub async fn stat(&self, path: &str) -> Result<VolumeEntry, ApiError> {
        self.ask(path, VolumeAction::Stat).await
    }

    pub async fn change(&self, path: &str, attributes: EntryAttributes) -> Result<VolumeEntry, ApiError> {
        attributes.check()?;
        self.ask(path, VolumeAction::Change { attributes }).await
    }

    pub async fn make_folder(
        &self,
        path: &str,
        attributes: EntryAttributes,
        parents: bool,
    ) -> Result<VolumeEntry, ApiError> {
        attributes.check()?;
        self.ask(path, VolumeAction::MakeFolder { attributes, parents }).await
    }

    /// `after` is the path of the last entry of the page before.
    pub async fn list(
        &self,
        path: &str,
        depth: Option<u64>,
        after: Option<String>,
        most: usize,
    ) -> Result<VolumeListing, ApiError> {
        if depth == Some(0) {
            return Err(ApiError::invalid("depth: 0 would list nothing: use 1 or more"));
        }
        let depth = depth.unwrap_or(1).try_into().unwrap_or(u32::MAX);
        self.ask(path, VolumeAction::List { depth, after, most }).await
    }

    pub async fn delete(&self, path: &str) -> Result<(), ApiError> {
        self.ask(path, VolumeAction::Delete).await
    }

    pub async fn usage(&self) -> Result<VolumeUsage, ApiError> {
        let used_bytes = self.ask("", VolumeAction::Measure).await?;
        Ok(Fields::<VolumeUsage> { used_bytes, limit_bytes: self.pin.limit_bytes() }.into())
    }

    /// The whole volume, which the log must have as deleted.
    pub async fn remove(&self) -> Result<(), ApiError> {
        self.ask("", VolumeAction::Remove).await
    }

    /// The body streams. It may end early, so send the entry's length with it.
    pub async fn read(&self, path: &str) -> Result<(VolumeEntry, Body), ApiError> {
        let (entry, Taken { stream, open }): (VolumeEntry, _) = self.begin(path, VolumeAction::Read).await?;
        let pieces = ReaderStream::with_capacity(stream.take(entry.bytes), PIECE_BYTES).inspect(move |_| {
            let _kept = &open;
        });
        Ok((entry, self.tunnels.charge_unread(&self.tenant, Body::from_stream(pieces))))
    }

    /// After a refusal, `body` has what was not read of it.
    pub async fn write(
        &self,
        path: &str,
        attributes: EntryAttributes,
        overwrites: bool,
        body: &mut Body,
    ) -> Result<VolumeEntry, ApiError> {
        attributes.check()?;
        let action = VolumeAction::Write { attributes, overwrites, bytes: body.size_hint().exact() };
        let ((), Taken { stream, open: _open }) = self.begin(path, action).await?;
        let (mut answers, mut content) = tokio::io::split(stream);
        let mut answering = std::pin::pin!(read_volume_answer(&mut answers));
        tokio::select! {
            answer = &mut answering => return answer.map_err(broke)?,
            sent = send(body, &mut content) => sent?,
        }
        timeout(ANSWER_TIMEOUT, answering).await.map_err(|late| broke(late.into()))?.map_err(broke)?
    }
}

/// Only a body that is whole gets the empty frame, without which the agent keeps nothing.
async fn send(body: &mut Body, agent: &mut (impl AsyncWrite + Unpin)) -> Result<(), ApiError> {
    let mut pieces = http_body_util::BodyDataStream::new(body);
    let broke_off =
        |_| ApiError::invalid("the request's body broke off, and nothing is written: send it again");
    while let Some(piece) = pieces.try_next().await.map_err(broke_off)? {
        for frame in piece.chunks(MAX_VOLUME_FRAME_BYTES) {
            write_volume_frame(agent, frame).await.map_err(broke)?;
        }
    }
    write_volume_frame(agent, &[]).await.map_err(broke)
}
