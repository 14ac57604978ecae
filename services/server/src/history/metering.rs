//! A replay that sums the usage of one period to the millisecond.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use sandfleet_events::{ApiError, Timestamp};
use sandfleet_model::{Tally, UsageScope, View, only_total_is_known};

use super::index::LogIndex;
use super::source::{Source, fold, is_new};

/// Any tenant may ask, so its turns are short.
const TURN: Duration = Duration::from_millis(250);

/// Its caller keeps it between turns.
pub(crate) struct Metering {
    period: Range<Timestamp>,
    scope: UsageScope,
    view: OnceLock<View>,
}

impl Metering {
    pub fn new(period: Range<Timestamp>, scope: UsageScope) -> Self {
        Self { period, scope, view: OnceLock::new() }
    }

    /// Says whether it has reached the period's end, or the frame `last`.
    pub(super) async fn take_turn(
        &self,
        source: &Source,
        log_index: &LogIndex,
        last: u64,
    ) -> Result<bool, ApiError> {
        // If the log begins within the period, the ledger of its first state has what came before.
        let view = self.view.get_or_init(|| {
            let view = log_index.state_before(self.period.start).fork();
            view.meter_usage_by(self.period.clone(), self.scope.clone());
            view
        });
        let began = Instant::now();
        let mut frames = source.frames(view.position().sequence + 1..=last).await?;
        while let Some((sequence, frame)) = frames.try_next().await?
            && frame.at < self.period.end
        {
            if is_new(view, &frame) {
                fold(view, sequence, frame)?;
            }
            if began.elapsed() > TURN {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Once the replay has ended. Call it where blocking is allowed.
    pub fn tally(&self, now: Timestamp) -> Result<Tally, ApiError> {
        let view = self.view.get().expect("a turn has been taken");
        view.metered_tally(now)
            .map_err(|stretch| ApiError::invalid(only_total_is_known(&stretch, "from and to")))
    }
}
