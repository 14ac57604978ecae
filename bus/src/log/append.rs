//! The guarded write, which fences every writer but one.

use std::time::Duration;

use async_nats::header::{NATS_EXPECTED_LAST_SEQUENCE, NATS_MESSAGE_ID};
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::publish::PublishAck;
use async_nats::jetstream::response::Response;
use async_nats::{HeaderMap, Request, RequestErrorKind};
use bytes::Bytes;
use tokio::time::Instant;

use super::range::TIMEOUT;
use super::read::{EventLog, FRAME_HEADER};
use crate::clocks::CLOCK_HEADER;
use crate::packing::pack;
use crate::retry::Backoff;

/// No attempt starts later than this. It allows three that time out.
const LAST_ATTEMPT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Debug, PartialEq)]
pub enum AppendError {
    Fenced,
    /// The frame may have been stored.
    Unavailable(String),
}

/// What one attempt learnt of the sequence that it was meant for.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Won(u64),
    Taken,
    /// A frame for it is on its way through Raft.
    Pending,
    /// The same from NATS 2.10, which goes on saying so if that frame is lost in an election.
    Reserved,
    Unanswered,
}

impl EventLog {
    /// Stores `frame` if the stream's last sequence is `after`, and gives its sequence.
    ///
    /// Wait for the outcome before the next call. With two in flight, a deposed writer's second append
    /// would match the sequence that the new leader has just made.
    pub async fn append(&self, after: u64, frame: Bytes) -> Result<u64, AppendError> {
        let frame = pack(frame);
        let began = Instant::now();
        let mut may_be_stored = false;
        let mut backoff = Backoff::new(RETRY_DELAY, RETRY_DELAY);
        loop {
            let slot = self.try_append(after, frame.clone()).await?;
            match slot {
                Slot::Won(sequence) => return Ok(sequence),
                Slot::Taken if may_be_stored => {
                    let stored = self.stream.get_raw_message(after + 1).await.map_err(unavailable)?;
                    return if stored.payload == frame { Ok(after + 1) } else { Err(AppendError::Fenced) };
                }
                Slot::Taken => return Err(AppendError::Fenced),
                Slot::Pending | Slot::Reserved => backoff.wait().await,
                Slot::Unanswered => may_be_stored = true,
            }
            if began.elapsed() > LAST_ATTEMPT {
                if slot == Slot::Reserved {
                    // Only the replica that leads has the reservation.
                    drop(self.bus.change_log_leader().await);
                }
                return Err(unavailable("it did not answer. If its disk was full, make room and restart it"));
            }
        }
    }

    async fn try_append(&self, after: u64, frame: Bytes) -> Result<Slot, AppendError> {
        let mut headers = HeaderMap::new();
        headers.insert(NATS_EXPECTED_LAST_SEQUENCE, after.to_string());
        // NATS 2.10 leaves that guard to each replica, and 2.15 checks it only where it leads. So in an upgrade, the
        // newer replicas would store what an older leader refuses. Both refuse a repeated id before they replicate.
        headers.insert(NATS_MESSAGE_ID, (after + 1).to_string());
        headers.insert(FRAME_HEADER, "1");
        if let Some(clock) = self.writers_clock.and_then(|read| read()) {
            headers.insert(CLOCK_HEADER, clock);
        }
        let request = Request::new().headers(headers).payload(frame).timeout(Some(TIMEOUT));
        let answer = match self.bus.nats.send_request(self.bus.subjects.log(), request).await {
            Ok(answer) => serde_json::from_slice(&answer.payload).map_err(unavailable)?,
            Err(error) if error.kind() == RequestErrorKind::TimedOut => return Ok(Slot::Unanswered),
            Err(error) => return Err(unavailable(error)),
        };
        match answer {
            Response::Ok(PublishAck { duplicate: false, sequence, .. }) => Ok(Slot::Won(sequence)),
            Response::Ok(PublishAck { sequence: 0, .. }) => Ok(Slot::Reserved),
            Response::Ok(_) => Ok(Slot::Taken),
            Response::Err { error } => match error.error_code() {
                ErrorCode::STREAM_WRONG_LAST_SEQUENCE => Ok(Slot::Taken),
                ErrorCode::STREAM_DUPLICATE_MESSAGE_CONFLICT => Ok(Slot::Pending),
                _ => Err(unavailable(error)),
            },
        }
    }
}

fn unavailable(error: impl std::fmt::Display) -> AppendError {
    AppendError::Unavailable(format!("NATS did not store the frame: {error}"))
}
