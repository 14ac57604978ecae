//! Answers auditors' questions about the archive. NATS lets only auditors and servers ask.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use sandfleet_bus::internal::{Bus, BusError, Outgoing, RawConnection, is_inbox, retry_policy};
use sandfleet_events::Encoding;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::folder::{Folder, unavailable};
use super::remote::{BUCKET_TIMEOUT, CHUNK_BYTES, PIECES_PER_PAGE, Question, Reply};
use crate::state::Api;

/// Each has up to a chunk in memory.
const ANSWERS_AT_ONCE: usize = 16;
const MAX_WAITING: usize = 1024;
const MAX_QUESTION_BYTES: usize = 1 << 10;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(1);

/// A server with no archive answers too, so that an audit need not wait to learn that.
pub(crate) async fn serve(api: Arc<Api>, bus: Bus) {
    let serving = || serve_until_broken(&api, &bus);
    let retrying = serving.retry(retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY));
    let _ = retrying.notify(|error, _| tracing::debug!("cannot serve the archive: {error}")).await;
}

async fn serve_until_broken(api: &Arc<Api>, bus: &Bus) -> Result<Infallible, BusError> {
    let subscription = format!("{} servers", bus.subjects.archive());
    let questions = RawConnection::open(bus, "archive", vec![subscription]).await?;
    let outbox = questions.outbox();
    let api = Arc::clone(api);
    let drops = Arc::clone(&bus.drops);
    let waiting = Arc::new(Semaphore::new(MAX_WAITING));
    let turns = Arc::new(Semaphore::new(ANSWERS_AT_ONCE));
    let serving = questions.serve(move |message| {
        let question = Some(message.payload).filter(|payload| payload.len() <= MAX_QUESTION_BYTES);
        let question = question.and_then(|payload| Encoding::MessagePack.decode::<Question>(payload).ok());
        let inbox = message.reply.filter(|reply| is_inbox(reply)).map(str::to_owned);
        let (Some(question), Some(inbox), Ok(place)) =
            (question, inbox, Arc::clone(&waiting).try_acquire_owned())
        else {
            return drops.note("archive", "a question is malformed, or too many wait");
        };
        let api = Arc::clone(&api);
        let turns = Arc::clone(&turns);
        let outbox = outbox.clone();
        tokio::spawn(async move {
            let turn = turns.acquire_owned().await;
            let reply = match timeout(BUCKET_TIMEOUT, answer(&api, question)).await {
                Ok(Ok(reply)) => reply,
                Ok(Err(error)) => Reply::Failed(error.to_string()),
                Err(_) => Reply::Failed(format!("the S3 service did not answer in {BUCKET_TIMEOUT:?}")),
            };
            let mut reply = Outgoing::new(inbox.into(), Encoding::MessagePack.encode(&reply).into());
            reply.guard = Some(Box::new((place, turn)));
            let _ = outbox.send(reply).await;
        });
    });
    Err(serving.await)
}

async fn answer(api: &Api, question: Question) -> Result<Reply, BusError> {
    let Some(folder) = Folder::of(api)? else { return Ok(Reply::NoArchive {}) };
    Ok(match question {
        Question::List { after } => {
            let rest = folder.pieces().await?.into_iter().filter(|&piece| Some(piece) > after);
            Reply::Pieces(rest.take(PIECES_PER_PAGE).collect())
        }
        Question::Read { piece, offset } => {
            let range = offset..offset.saturating_add(CHUNK_BYTES);
            let chunk = folder.bucket.get_range(&folder.key(piece), range).await.map_err(unavailable)?;
            Reply::Chunk(
                chunk.ok_or_else(|| unavailable(format!("{} no longer has it", folder.bucket.url())))?.into(),
            )
        }
    })
}
