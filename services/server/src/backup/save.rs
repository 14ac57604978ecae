//! Streams a backup, which is never whole in memory.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use bytes::{Bytes, BytesMut};
use futures::TryStreamExt;
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::{ApiError, Digest, ErrorCode, PartId, Timestamp};
use sandfleet_model::Snapshot;
use sha2::{Digest as _, Sha256};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::Instrument;

use super::file::{BlobHead, Encoder, MAX_RECORD_BYTES, Tag};
use super::needs::{Names, Needs, is_outage};
use super::parts::read_part;
use crate::checkpoints::{Chunk, PartsHold};
use crate::errors::try_again;
use crate::state::{Api, Freshness};

const PIECES_AHEAD: usize = 2;
/// A client that takes nothing for this long is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A rescue does not wait longer for a NATS that may have no quorum.
const RESCUE_PIN_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_PIN_RETRIES: usize = 4;

pub(crate) struct SaveOptions {
    pub freshness: Freshness,
    /// By default a backup has them, once no server could go back to a release that cannot read it.
    pub with_blobs: Option<bool>,
    /// A blob that the store gives back damaged is then left out, and does not fail the backup.
    pub allows_missing: bool,
    /// To give the digest before the bytes takes a pass of its own over every blob.
    pub wants_digest: bool,
}

pub(crate) struct Backup {
    pub measure: Option<Measure>,
    /// Whether the state names blobs, and the backup is not meant to have them.
    pub leaves_out_blobs: bool,
    /// Until when the blobs that it leaves out are kept.
    pub pinned_until: Option<Timestamp>,
    pub pieces: mpsc::Receiver<Bytes>,
}

#[derive(Default)]
pub(crate) struct Measure {
    pub length: u64,
    pub sum: Sha256,
    pub missing_blobs: u64,
}

pub(crate) async fn save(api: &Arc<Api>, options: SaveOptions) -> Result<Backup, ApiError> {
    let permit = api.begin_transfer()?;
    // Before the state is read, so that none of its parts is deleted in between.
    let hold = PartsHold::take(api).await;
    api.read(options.freshness).await?;
    let taking = spawn_blocking({
        let api = Arc::clone(api);
        move || {
            let state = api.image_of(&api.view);
            (Names::of(&state), state)
        }
    });
    let (names, state) = taking.await.map_err(try_again)?;
    let with_blobs = options.with_blobs.unwrap_or(state.revision() >= 2);
    let leaves_out_blobs = !with_blobs && !names.is_empty();
    // At revision 1 the leader may be of a release that knows no pins.
    let pinned_until =
        if leaves_out_blobs && state.revision() >= 2 { pin(api, &names, &options).await? } else { None };
    let hold = with_blobs.then_some(hold);
    let needs = if with_blobs && !names.is_empty() { Some(Needs::hold(api, names).await) } else { None };
    let is_measured = options.wants_digest || needs.is_none();
    let source = Source {
        api: Arc::clone(api),
        state: Arc::new(state),
        needs,
        is_rescue: options.freshness == Freshness::Stale,
        allows_missing: options.allows_missing,
    };
    source.check_manifests()?;

    let (sender, pieces) = mpsc::channel(PIECES_AHEAD);
    let (tell_measure, measured) = oneshot::channel();
    let writing = async move {
        let _permit = permit;
        let _hold = hold;
        let measure = tokio::select! {
            measure = source.measure(is_measured) => measure,
            () = sender.closed() => return,
        };
        let may_go_on = measure.is_ok();
        if tell_measure.send(measure).is_ok()
            && may_go_on
            && let Err(error) = source.write(&mut Sink::Client(sender)).await
        {
            tracing::warn!("a backup was not finished: {error}");
        }
    };
    let threads = api.link().map_or_else(|_| Handle::current(), |link| link.bulk.runtime.clone());
    threads.spawn(writing.instrument(tracing::info_span!("backup")));
    Ok(Backup { measure: measured.await.map_err(try_again)??, leaves_out_blobs, pinned_until, pieces })
}

/// None if that has failed, and the backup is to go on all the same.
async fn pin(api: &Api, names: &Names, options: &SaveOptions) -> Result<Option<Timestamp>, ApiError> {
    let names = names.to_pin();
    let policy = retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY).with_max_times(MAX_PIN_RETRIES);
    let pinning = (|| api.pin(&names)).retry(policy);
    if options.freshness == Freshness::Stale {
        return Ok(timeout(RESCUE_PIN_TIMEOUT, pinning).await.ok().and_then(Result::ok));
    }
    match pinning.await {
        Err(error) if !options.allows_missing => Err(ApiError::unavailable(format!(
            "the blobs that the backup leaves out cannot be pinned: {error}. \
             To save it all the same, add --allow-missing, or ?allow_missing"
        ))),
        outcome => Ok(outcome.ok()),
    }
}

enum Sink<'a> {
    Measure(&'a mut Measure),
    Client(mpsc::Sender<Bytes>),
}

impl Sink<'_> {
    async fn put(&mut self, bytes: Bytes) -> Result<(), ApiError> {
        match self {
            Self::Measure(measure) => {
                measure.length += bytes.len() as u64;
                measure.sum.update(&bytes);
                tokio::task::yield_now().await;
                Ok(())
            }
            Self::Client(client) => {
                let sent = client.send_timeout(bytes, STALL_TIMEOUT).await;
                sent.map_err(|_| ApiError::invalid("its client stopped reading"))
            }
        }
    }
}

/// Gives the same bytes each time, unless the blob store changes its answers.
struct Source {
    api: Arc<Api>,
    state: Arc<Snapshot>,
    /// None if the backup is the snapshot alone.
    needs: Option<Needs>,
    /// A stale backup is a rescue, which must save the state whatever else is lost.
    is_rescue: bool,
    allows_missing: bool,
}

fn gave_up(error: &ApiError) -> ApiError {
    let fix = match is_outage(error) {
        true => "To save the state alone, add --no-blobs, or ?blobs=false",
        false => "To save all else, add --allow-missing, or ?allow_missing",
    };
    ApiError::unavailable(format!("the backup's blobs cannot be read: {error}. {fix}"))
}

impl Source {
    fn is_fatal(&self, error: &ApiError) -> bool {
        // A blob that the region never had, as after a restore from revision 1, would fail every backup.
        let is_allowed = error.code == ErrorCode::NotFound || self.allows_missing && !is_outage(error);
        !is_allowed && !self.is_rescue
    }

    /// So that most outages are told by the answer's status.
    fn check_manifests(&self) -> Result<(), ApiError> {
        let images = self.needs.iter().flat_map(|needs| &needs.images);
        let mut errors = images.filter_map(|image| image.blobs.as_ref().err());
        errors.find(|error| self.is_fatal(error)).map_or(Ok(()), |error| Err(gave_up(error)))
    }

    async fn measure(&self, is_wanted: bool) -> Result<Option<Measure>, ApiError> {
        if !is_wanted {
            return Ok(None);
        }
        let mut measure = Measure::default();
        let missing_blobs = self.write(&mut Sink::Measure(&mut measure)).await?;
        Ok(Some(Measure { missing_blobs, ..measure }))
    }

    /// Gives the number of blobs that are missing.
    async fn write(&self, sink: &mut Sink<'_>) -> Result<u64, ApiError> {
        let state = Arc::clone(&self.state);
        let (sender, mut pieces) = mpsc::channel(PIECES_AHEAD);
        spawn_blocking(move || state.pieces().try_for_each(|piece| sender.blocking_send(piece)));
        let mut encoder = Encoder::new();
        while let Some(piece) = pieces.recv().await {
            if self.needs.is_none() {
                sink.put(piece.into()).await?;
                continue;
            }
            for part in piece.chunks(MAX_RECORD_BYTES) {
                sink.put(encoder.record(Tag::State, part)).await?;
            }
        }
        let Some(needs) = &self.needs else { return Ok(0) };
        let missing = self.write_blobs(needs, &mut encoder, sink).await?;
        sink.put(encoder.end()).await?;
        Ok(missing)
    }

    async fn write_blobs(
        &self,
        needs: &Needs,
        encoder: &mut Encoder,
        sink: &mut Sink<'_>,
    ) -> Result<u64, ApiError> {
        let mut written = HashSet::new();
        let mut outage: Option<ApiError> = None;
        let mut missing = 0;
        for image in &needs.images {
            let blobs = image.blobs.as_deref().unwrap_or(std::slice::from_ref(&image.digest));
            for &digest in blobs {
                if !written.insert(digest) {
                    continue;
                }
                let outcome = match image.blobs.as_ref().err().or(outage.as_ref()) {
                    Some(error) => Err(error.clone()),
                    None => self.write_blob(digest, encoder, sink).await?,
                };
                let Err(error) = outcome else { continue };
                self.leave_out(format!("blob {digest:.12} of {}", image.user), &error, encoder, sink).await?;
                missing += 1;
                outage = outage.or(Some(error).filter(is_outage));
            }
        }
        for (&id, part) in &needs.parts {
            let outcome = match &outage {
                Some(error) => Err(error.clone()),
                None => self.write_part(id, part.bytes, encoder, sink).await?,
            };
            let Err(error) = outcome else { continue };
            self.leave_out(format!("part {id} of the checkpoint of {}", part.user), &error, encoder, sink)
                .await?;
            missing += 1;
            outage = outage.or(Some(error).filter(is_outage));
        }
        Ok(missing)
    }

    /// Fails unless the backup may go on without `what`.
    async fn leave_out(
        &self,
        what: String,
        error: &ApiError,
        encoder: &mut Encoder,
        sink: &mut Sink<'_>,
    ) -> Result<(), ApiError> {
        if self.is_fatal(error) {
            let error = gave_up(error);
            sink.put(encoder.record(Tag::Failed, error.message.as_bytes())).await?;
            return Err(error);
        }
        let why = format!("{what} is not in the backup: {error}");
        sink.put(encoder.record(Tag::Missing, why.as_bytes())).await
    }

    /// The inner error is the blob store's.
    async fn write_part(
        &self,
        part: PartId,
        part_bytes: u64,
        encoder: &mut Encoder,
        sink: &mut Sink<'_>,
    ) -> Result<Result<(), ApiError>, ApiError> {
        let mut chunks = match read_part(&self.api, part).await {
            Ok(chunks) => chunks,
            Err(error) => return Ok(Err(error)),
        };
        let mut written = 0;
        loop {
            let Chunk { name, bytes } = match chunks.try_next().await {
                Ok(Some(chunk)) => chunk,
                Ok(None) if written >= part_bytes => return Ok(Ok(())),
                Ok(None) => {
                    let why =
                        format!("the store has only {written} of the {part_bytes} bytes of part {part}");
                    return Ok(Err(ApiError::new(ErrorCode::Internal, why)));
                }
                Err(error) => return Ok(Err(error)),
            };
            let head = BlobHead { digest: name, bytes: bytes.len() as u64, tenant: None, part: Some(part) };
            sink.put(encoder.blob(&head)).await?;
            for start in (0..bytes.len()).step_by(MAX_RECORD_BYTES) {
                sink.put(encoder.record(Tag::Data, &bytes[start..bytes.len().min(start + MAX_RECORD_BYTES)]))
                    .await?;
            }
            written += head.bytes;
        }
    }

    /// The inner error is the blob store's.
    async fn write_blob(
        &self,
        digest: Digest,
        encoder: &mut Encoder,
        sink: &mut Sink<'_>,
    ) -> Result<Result<(), ApiError>, ApiError> {
        let mut blob = match self.api.read_blob(digest).await {
            Ok(Some(blob)) => blob,
            Ok(None) => return Ok(Err(ApiError::not_found("the region does not have it"))),
            Err(error) => return Ok(Err(error)),
        };
        sink.put(encoder.blob(&BlobHead {
            digest,
            bytes: blob.bytes,
            tenant: blob.tenant.take(),
            part: None,
        }))
        .await?;
        // Records are of one size however the store cuts a blob, so that both passes agree.
        let mut unsent = BytesMut::new();
        loop {
            match blob.body.try_next().await {
                Ok(Some(chunk)) => {
                    self.api.data_plane.pace(chunk.len()).await;
                    unsent.extend_from_slice(&chunk);
                }
                Ok(None) => return sink.put(encoder.record(Tag::Data, &unsent)).await.map(Ok),
                Err(error) => return Ok(Err(error)),
            }
            // The last bytes wait for the store's verdict on the whole blob.
            while unsent.len() > MAX_RECORD_BYTES {
                sink.put(encoder.record(Tag::Data, &unsent.split_to(MAX_RECORD_BYTES))).await?;
            }
        }
    }
}
