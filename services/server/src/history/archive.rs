//! Decides what each question must read, and gives each stretch of reading a limit of time.

use std::time::{Duration, Instant};

use futures::TryStreamExt;
use sandfleet_actors::View;
use sandfleet_events::{ApiError, Timestamp};

use super::chronicle::Chronicle;
use super::source::{Source, fold, is_new};
use super::{Json, Question, timeline};

/// Past this a question is refused. What it has read is kept, so asking again goes on from there.
const STRETCH: Duration = Duration::from_secs(2);

pub(super) struct Archive {
    source: Source,
    chronicle: Chronicle,
    /// Where the log started when that was last looked at.
    first: u64,
    /// The past state that was asked for last. A slider that moves forward goes on from it.
    cursor: Option<View>,
}

impl Archive {
    pub fn new(source: Source) -> Self {
        Self { source, chronicle: Chronicle::starting_at(View::default()), first: 1, cursor: None }
    }

    pub async fn answer(&mut self, question: Question, last: u64) -> Result<Json, ApiError> {
        self.follow_trimming().await?;
        if !matches!(question, Question::State(..)) && !self.catch_up(last).await? {
            return Err(still_reading(self.chronicle.sequence(), last));
        }
        let chronicle = &self.chronicle;
        Ok(match question {
            Question::State(subject, at) => subject.describe(self.rewind(at, last).await?)?,
            Question::Series(window) => {
                let now = crate::clock::now().max(chronicle.head().at);
                Json::of(&chronicle.samples.series(&window, chronicle.beginning(), now))
            }
            Question::Decisions(query) => {
                if chronicle.beginning().is_trimmed {
                    chronicle.beginning().check_covers(query.to)?;
                }
                Json::of(&chronicle.decisions.page(&query, chronicle.head().index))
            }
            Question::Timeline(key, after) => {
                Json::of(&timeline::read(&self.source, chronicle, &key, after).await?)
            }
        })
    }

    async fn follow_trimming(&mut self) -> Result<(), ApiError> {
        let first = self.source.first_sequence().await?;
        if first != self.first {
            self.chronicle.rebase(self.source.base(first).await?);
            (self.first, self.cursor) = (first, None);
        }
        Ok(())
    }

    /// Whether it got there in time.
    async fn catch_up(&mut self, last: u64) -> Result<bool, ApiError> {
        let began = Instant::now();
        let mut frames = self.source.frames(self.chronicle.sequence() + 1..=last).await?;
        while let Some((sequence, frame)) = frames.try_next().await? {
            self.chronicle.take(sequence, frame)?;
            if began.elapsed() > STRETCH {
                return Ok(sequence == last);
            }
        }
        Ok(true)
    }

    /// The state after the last frame that is no later than `at`.
    async fn rewind(&mut self, at: Timestamp, last: u64) -> Result<&View, ApiError> {
        // A later frame may have set the time back.
        let is_read = self.catch_up(last).await? || self.chronicle.head().at > at;
        self.chronicle.beginning().check_covers(at)?;
        let cursor = self.cursor.take().filter(|cursor| cursor.position().head.at <= at);
        let start = if is_read {
            let checkpoint = self.chronicle.state_before(at);
            let is_nearer = |cursor: &View| cursor.position().sequence >= checkpoint.position().sequence;
            cursor.filter(is_nearer).unwrap_or_else(|| checkpoint.fork())
        } else {
            let start = self.snapshot_before(at, cursor).await?;
            start.ok_or_else(|| still_reading(self.chronicle.sequence(), last))?
        };
        let (view, began) = (&*self.cursor.insert(start), Instant::now());
        let mut frames = self.source.frames(view.position().sequence + 1..=last).await?;
        while let Some((sequence, frame)) = frames.try_next().await?
            && frame.at <= at
        {
            if is_new(view, &frame) {
                fold(view, sequence, frame)?;
            }
            if began.elapsed() > STRETCH {
                return Err(still_reading(sequence, last));
            }
        }
        Ok(view)
    }

    /// While a long log is read for the first time, its snapshots answer for the recent past.
    async fn snapshot_before(&self, at: Timestamp, cursor: Option<View>) -> Result<Option<View>, ApiError> {
        let cursor = cursor.filter(|cursor| cursor.position().sequence > self.chronicle.sequence());
        let reached = cursor.as_ref().map_or(self.chronicle.sequence(), |cursor| cursor.position().sequence);
        let names = self.source.snapshots().await?.into_iter().rev();
        for name in names.filter(|name| name.taken_at <= at && name.sequence > reached) {
            let view = self.source.snapshot(name).await?.filter(|view| view.position().head.at <= at);
            if view.is_some() {
                return Ok(view);
            }
        }
        Ok(cursor)
    }
}

fn still_reading(sequence: u64, last: u64) -> ApiError {
    ApiError::overloaded(format!("the log is still being read, at frame {sequence} of {last}: ask again"))
}
