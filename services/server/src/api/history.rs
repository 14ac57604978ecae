//! The fleet at a glance: from the view for the present, and from `history` for the past.

use sandfleet_events::{ApiError, Timestamp};

use crate::history::{Json, Question, Subject};
use crate::state::{Api, Freshness};

impl Api {
    pub async fn look_at(
        &self,
        subject: Subject,
        at: Option<Timestamp>,
        freshness: Freshness,
    ) -> Result<Json, ApiError> {
        match at {
            Some(at) => self.recall(Question::State(subject, at), freshness).await,
            None => self.scan(freshness, move |view| subject.describe(view)).await?,
        }
    }

    /// The answer covers the log as far as the view has it.
    pub async fn recall(&self, question: Question, freshness: Freshness) -> Result<Json, ApiError> {
        let last = self.read(freshness).await?.position().frame_sequence;
        self.history.ask(question, last).await
    }
}
