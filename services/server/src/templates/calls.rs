//! What a server asks of the leader about its jobs. Every call is safe to repeat, so a job outlasts an election.

use std::collections::HashSet;
use std::time::Duration;

use async_nats::Request;
use backon::Retryable;
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::{
    ApiError, Capture, Claim, Digest, Encoding, ErrorCode, JobId, PartId, ServerId, SnapshotJob, UploadJob,
    WorkerId,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::state::{Api, Reservation, ServerRole};

/// How long a job waits for a leader. It covers an election after the loss of a NATS node.
const LEADER_TIMEOUT: Duration = Duration::from_secs(15);
/// The claims of a fork can wait for room in NATS's store.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);

/// The answer is a `Result`, of nothing unless the call says otherwise.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// Gives the leader's warnings.
    CheckIn {
        server: ServerId,
        bucket: Option<String>,
        running: HashSet<JobId>,
    },
    /// The wait for the collection of each starts again.
    Hold(HashSet<Digest>),
    /// Gives the images that this worker has been told to get ready for a move.
    Prefetches(WorkerId),
    /// No part of a checkpoint is deleted for a few seconds.
    HoldParts,
    Reserve {
        part: PartId,
        server: ServerId,
        reservation: Reservation,
    },
    StartUpload(UploadJob),
    FinishUpload(UploadJob),
    RollBackUpload {
        job: UploadJob,
        error: ApiError,
    },
    /// From then on the log names the pieces of a build's upload.
    CacheUpload {
        asked_by: Option<sandfleet_events::TokenId>,
        tenant: sandfleet_events::TenantId,
        key: Digest,
        entry: sandfleet_events::Cached,
    },
    StartSnapshot(SnapshotJob),
    /// From then on the log names the capture's blobs, so those that are there stay.
    CaptureSnapshot {
        job: JobId,
        server: ServerId,
        capture: Box<Capture>,
    },
    /// Gives [`Finished`]. `claim` is that of a fork's copies. It has the values of `env`, which the log must not.
    FinishSnapshot {
        job: JobId,
        server: ServerId,
        claim: Option<Box<Claim>>,
    },
    FailSnapshot {
        job: JobId,
        server: ServerId,
        error: ApiError,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Finished {
    /// With the refusal, if any, of each copy of a fork.
    Now(Vec<Option<ApiError>>),
    /// The job is no longer this server's. An earlier call may have finished it.
    Gone,
}

impl Api {
    /// Tries once, since the agent tries again.
    pub async fn reserve_for_part(&self, part: PartId, reservation: Reservation) -> Result<(), ApiError> {
        self.ask_leader_once(&Call::Reserve { part, server: self.server.clone(), reservation }).await
    }

    pub async fn hold_parts_at_leader(&self) -> Result<(), ApiError> {
        self.ask_leader_once(&Call::HoldParts).await
    }

    pub(super) async fn ask_leader<T: DeserializeOwned>(&self, call: &Call) -> Result<T, ApiError> {
        let deadline = Instant::now() + LEADER_TIMEOUT;
        let is_worth_retrying = move |error: &ApiError| {
            matches!(error.code, ErrorCode::NoLeader | ErrorCode::Unavailable) && Instant::now() < deadline
        };
        let policy = retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        (|| self.ask_leader_once(call)).retry(policy).when(is_worth_retrying).await
    }

    pub(super) async fn ask_leader_once<T: DeserializeOwned>(&self, call: &Call) -> Result<T, ApiError> {
        let mut role = self.role();
        let leader = match &*role.borrow_and_update() {
            ServerRole::Leader(..) => self.server.clone(),
            ServerRole::Standby(leader) => leader.clone(),
            ServerRole::Waiting(why) => {
                return Err(ApiError::no_leader(format!("no server leads, because {why}")));
            }
        };
        let bus = &self.link()?.bulk;
        let request =
            Request::new().payload(Encoding::MessagePack.encode(call).into()).timeout(Some(ANSWER_TIMEOUT));
        let why = tokio::select! {
            biased;
            answer = bus.nats.send_request(bus.subjects.jobs(&leader), request) => match answer {
                Ok(answer) => return Encoding::MessagePack.decode::<Result<T, ApiError>>(&answer.payload)?,
                Err(error) => error.to_string(),
            },
            _ = role.changed() => "its term has ended".to_owned(),
        };
        Err(ApiError::no_leader(format!(
            "the leader did not answer ({why}). The request may or may not take effect: send it again"
        )))
    }
}
