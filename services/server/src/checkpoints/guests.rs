//! Stores the guest's program that a save needs, once for the region, as an ordinary blob.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_bus::internal::{Service, TunnelRequest};
use sandfleet_events::{ApiError, Digest, ErrorCode, PartId};
use sandfleet_model::SandboxRecord;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};
use tokio_util::io::ReaderStream;

use super::access::{OpenPart, open_part};
use crate::errors::try_again;
use crate::state::{Api, Hold};
use crate::templates::Incoming;

const MAX_PROGRAM_BYTES: u64 = 1 << 30;
/// An upload that takes longer goes on, and the agent asks again.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(250);
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Guests(Mutex<State>);

#[derive(Default)]
struct State {
    uploading: HashSet<Digest>,
    /// The open parts for which this server holds a program. Each may have one.
    holding: HashSet<PartId>,
}

async fn upload(api: &Api, sandbox: &SandboxRecord, hold: &Hold, bytes: u64) -> Result<(), ApiError> {
    let request = TunnelRequest::new(sandbox.uid, Service::GuestProgram { digest: hold.digest });
    let tunnel = api.data_plane.open_tunnel(sandbox, request).await?;
    let body = ReaderStream::with_capacity(tunnel.stream.take(bytes), BUFFER_BYTES);
    api.store_blob(hold, Incoming { bytes, tenant: None, body }).await
}

impl Guests {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// The log names the program only once the save has ended.
    async fn hold_while_open(self: &Arc<Self>, api: &Arc<Api>, part: PartId, digest: Digest) {
        if !self.state().holding.insert(part) {
            return;
        }
        let hold = api.blobs.hold(digest).await;
        let guests = Arc::clone(self);
        let api = Arc::clone(api);
        tokio::spawn(async move {
            while open_part(&api.view, part).is_some() {
                sleep(CLOSE_POLL_INTERVAL).await;
            }
            guests.state().holding.remove(&part);
            drop(hold);
        });
    }

    /// Says whether the region has the program by now.
    pub async fn take(
        self: &Arc<Self>,
        api: &Arc<Api>,
        part: OpenPart,
        digest: Digest,
        bytes: u64,
    ) -> Result<bool, ApiError> {
        if bytes > MAX_PROGRAM_BYTES {
            return Err(ApiError::invalid(format!(
                "the guest's program has {bytes} bytes, which is over 1 GiB"
            )));
        }
        self.hold_while_open(api, part.id, digest).await;
        if api.view.guests_in_use().contains(&digest) && api.seal_of(digest).await?.is_some() {
            return Ok(true);
        }
        let hold = api.blobs.hold(digest).await;
        if api.blob_size(&hold).await?.is_some() {
            return Ok(true);
        }
        let is_under_way = api.view.jobs().uploads.values().any(|upload| upload.job.blob == digest);
        if is_under_way || !self.state().uploading.insert(digest) {
            return Ok(false);
        }
        let guests = Arc::clone(self);
        let api = Arc::clone(api);
        let uploading = tokio::spawn(async move {
            let outcome = upload(&api, &part.sandbox, &hold, bytes).await;
            guests.state().uploading.remove(&digest);
            outcome
                .inspect_err(|error| tracing::warn!("cannot store the guest's program {digest:.12}: {error}"))
        });
        let Ok(outcome) = timeout(ANSWER_TIMEOUT, uploading).await else { return Ok(false) };
        outcome.map_err(try_again)?.map(|()| true).map_err(|error| match error.code {
            ErrorCode::Quota => error,
            // Such as a tunnel that has broken.
            _ => ApiError::unavailable(format!("the guest's program was not stored: {error}")),
        })
    }
}
