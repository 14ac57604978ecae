//! Answers for the past, from the log.
//!
//! One thread with a NATS connection of its own takes the questions in turn, so no claim waits behind one. Its
//! `reader` reads the log only while it is asked. The `index` folds each frame once, and leaves `series`,
//! `decisions`, `mentions` and `keyframes`, from which later questions need read little or nothing.

mod decisions;
mod index;
mod json;
mod keyframes;
mod lifecycle;
mod mentions;
mod metering;
mod overview;
mod question;
mod reader;
mod series;
mod source;
mod timeline;
mod totals;

use std::sync::OnceLock;
use std::time::Duration;

use sandfleet_bus::internal::NatsUrl;
use sandfleet_events::{ApiError, RegionId};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio::time::timeout;

pub(crate) use decisions::{DecisionQuery, PastDecision};
pub(crate) use json::Json;
pub(crate) use lifecycle::{PastStep, StepQuery};
pub(crate) use metering::Metering;
pub(crate) use overview::{Overview, Subject, WorkerReport};
pub(crate) use question::Question;
use reader::Reader;
pub(crate) use series::{Series, Window};
use source::{Source, unavailable};
pub(crate) use timeline::Timeline;

const MAX_WAITING_QUESTIONS: usize = 32;
/// Each holds a copy of a past state. One party has two at most.
const MAX_METERINGS: usize = 4;
/// From asking to the answer, the wait for a turn included.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// With no question for this long, all that was read is let go.
const KEEP_IDLE: Duration = Duration::from_hours(1);

struct Request {
    question: Question,
    /// The sequence of the last frame that the answer must cover.
    last: u64,
    answer: oneshot::Sender<Result<Json, ApiError>>,
}

pub(crate) struct History {
    questions: OnceLock<mpsc::Sender<Request>>,
    meterings: Semaphore,
}

impl Default for History {
    fn default() -> Self {
        Self { questions: OnceLock::new(), meterings: Semaphore::new(MAX_METERINGS) }
    }
}

impl History {
    /// Hold it for as long as a [`Metering`] lives.
    pub async fn replay_turn(&self) -> SemaphorePermit<'_> {
        self.meterings.acquire().await.expect("it is never closed")
    }

    pub fn start(&self, nats: NatsUrl, region: RegionId) -> std::io::Result<()> {
        let (questions, requests) = mpsc::channel(MAX_WAITING_QUESTIONS);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = std::thread::Builder::new().name("history".to_owned());
        thread.spawn(move || runtime.block_on(serve(requests, &nats, &region)))?;
        self.questions.get_or_init(|| questions);
        Ok(())
    }

    pub async fn ask(&self, question: Question, last: u64) -> Result<Json, ApiError> {
        let questions = self.questions.get().ok_or_else(|| unavailable("NATS has not been reached yet"))?;
        let (answer, answered) = oneshot::channel();
        questions.try_send(Request { question, last, answer }).map_err(|_| {
            ApiError::overloaded(format!("{MAX_WAITING_QUESTIONS} questions about the past wait: try again"))
        })?;
        let answer = timeout(ANSWER_TIMEOUT, answered).await.map_err(|_| unavailable("it takes too long"))?;
        answer.map_err(unavailable)?
    }
}

async fn serve(mut requests: mpsc::Receiver<Request>, nats: &NatsUrl, region: &RegionId) {
    let mut kept = None;
    loop {
        let Request { question, last, answer } = match timeout(KEEP_IDLE, requests.recv()).await {
            Ok(Some(next)) => next,
            Ok(None) => return,
            Err(_) => {
                kept = None;
                continue;
            }
        };
        if answer.is_closed() {
            continue;
        }
        let answering = async {
            let reader = match &mut kept {
                Some(reader) => reader,
                None => kept.insert(Reader::new(Source::open(nats, region).await?)),
            };
            reader.answer(question, last).await
        };
        // The reading goes on if its caller gives up, or a large snapshot might never be read to its end.
        let _ = answer.send(answering.await);
    }
}
