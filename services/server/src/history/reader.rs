//! Decides what each question must read, and gives each stretch of reading a limit of time.

use std::time::{Duration, Instant};

use futures::TryStreamExt;
use sandfleet_events::{ApiError, Timestamp};
use sandfleet_model::View;

use super::index::LogIndex;
use super::json::Json;
use super::question::Question;
use super::source::{Source, fold, is_new};
use super::timeline;

/// Past this a question is refused. What it has read is kept, so asking again goes on from there.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Reader {
    source: Source,
    log_index: LogIndex,
    /// Where the log started when that was last looked at.
    first: u64,
    /// The past state that was asked for last. A slider that moves forward goes on from it.
    cursor: Option<View>,
}

impl Reader {
    pub fn new(source: Source) -> Self {
        Self { source, log_index: LogIndex::starting_at(View::default()), first: 1, cursor: None }
    }

    pub async fn answer(&mut self, question: Question, last: u64) -> Result<Json, ApiError> {
        self.follow_trimming().await?;
        if !matches!(question, Question::State(..)) && !self.catch_up(last).await? {
            return Err(still_reading(self.log_index.sequence(), last));
        }
        let log_index = &self.log_index;
        Ok(match question {
            Question::State(subject, at) => subject.describe(self.rewind(at, last).await?)?,
            Question::Steps(query) => Json::of(&log_index.steps.page(&query)),
            Question::Usage(metering) => match metering.take_turn(&self.source, log_index, last).await? {
                true => Json::of(&()),
                false => return Err(ApiError::overloaded("the log is still being replayed: ask again")),
            },
            Question::Series(window) => {
                let now = crate::clock::now().max(log_index.head().at);
                Json::of(&log_index.samples.series(&window, log_index.beginning(), now))
            }
            Question::Decisions(query) => {
                if log_index.beginning().is_trimmed {
                    log_index.beginning().check_covers(query.to)?;
                }
                Json::of(&log_index.decisions.page(&query, log_index.head().index))
            }
            Question::Timeline(key, after) => {
                Json::of(&timeline::read(&self.source, log_index, &key, after).await?)
            }
        })
    }

    async fn follow_trimming(&mut self) -> Result<(), ApiError> {
        let first = self.source.first_sequence().await?;
        if first != self.first {
            self.log_index.rebase(self.source.base(first).await?);
            self.first = first;
            self.cursor = None;
        }
        Ok(())
    }

    /// Whether the index reached `last` in time.
    async fn catch_up(&mut self, last: u64) -> Result<bool, ApiError> {
        let began = Instant::now();
        let mut frames = self.source.frames(self.log_index.sequence() + 1..=last).await?;
        while let Some((sequence, frame)) = frames.try_next().await? {
            self.log_index.take(sequence, frame)?;
            if began.elapsed() > READ_TIMEOUT {
                return Ok(sequence == last);
            }
        }
        Ok(true)
    }

    /// The state after the last frame that is no later than `at`.
    async fn rewind(&mut self, at: Timestamp, last: u64) -> Result<&View, ApiError> {
        // A later frame may have set the time back.
        let is_read = self.catch_up(last).await? || self.log_index.head().at > at;
        self.log_index.beginning().check_covers(at)?;
        let cursor = self.cursor.take().filter(|cursor| cursor.position().head.at <= at);
        let start = if is_read {
            let keyframe = self.log_index.state_before(at);
            let is_nearer = |cursor: &View| cursor.position().sequence >= keyframe.position().sequence;
            cursor.filter(is_nearer).unwrap_or_else(|| keyframe.fork())
        } else {
            let start = self.snapshot_before(at, cursor).await?;
            start.ok_or_else(|| still_reading(self.log_index.sequence(), last))?
        };
        let view = &*self.cursor.insert(start);
        let began = Instant::now();
        let mut frames = self.source.frames(view.position().sequence + 1..=last).await?;
        while let Some((sequence, frame)) = frames.try_next().await?
            && frame.at <= at
        {
            if is_new(view, &frame) {
                fold(view, sequence, frame)?;
            }
            if began.elapsed() > READ_TIMEOUT {
                return Err(still_reading(sequence, last));
            }
        }
        Ok(view)
    }

    /// While a long log is read for the first time, its snapshots answer for the recent past.
    async fn snapshot_before(&self, at: Timestamp, cursor: Option<View>) -> Result<Option<View>, ApiError> {
        let cursor = cursor.filter(|cursor| cursor.position().sequence > self.log_index.sequence());
        let reached = cursor.as_ref().map_or(self.log_index.sequence(), |cursor| cursor.position().sequence);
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
