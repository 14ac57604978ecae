//! Usage for any period: from the view's ledger as far as that is exact, and from a replay of the log for the rest.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{ApiError, ErrorCode, TenantId, Timestamp, UsageQuery, UsageSummary};
use sandfleet_model::{Tally, UsageScope};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout_at};

use crate::errors::try_again;
use crate::history::{Metering, Question};
use crate::state::{Api, Freshness};

/// For all the replays of one question.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(50);
const NEXT_TURN_DELAY: Duration = Duration::from_millis(10);

impl Api {
    /// `is_own` says that the tenant itself asks, and so sees nothing of an earlier one of its name.
    pub async fn sum_usage(
        &self,
        tenant: Option<TenantId>,
        is_own: bool,
        query: UsageQuery,
        freshness: Freshness,
    ) -> Result<UsageSummary, ApiError> {
        let mut period = query.period()?;
        let view = self.read(freshness).await?;
        let deleted_at = tenant.as_ref().filter(|_| is_own).and_then(|tenant| view.deleted_at(tenant));
        period.start = period.start.max(deleted_at.unwrap_or_default());
        let scope = UsageScope { tenant, by: query.by, hides_deleted: is_own };
        let (now, asked) = (crate::clock::now().max(view.position().head.at), scope.clone());
        let (mut tally, rest) =
            self.scan(Freshness::Stale, move |view| view.tally_usage(period, asked, now)).await?;
        let give_up_at = Instant::now() + REPLAY_TIMEOUT;
        for part in rest {
            let replayed = timeout_at(give_up_at, self.replay_usage(part.clone(), &scope, now)).await;
            tally.absorb(&replayed.map_err(|_| too_long(&part))??);
        }
        spawn_blocking(move || tally.show()).await.map_err(try_again)
    }

    async fn replay_usage(
        &self,
        period: Range<Timestamp>,
        scope: &UsageScope,
        now: Timestamp,
    ) -> Result<Tally, ApiError> {
        let _turn = self.history.replay_turn().await;
        let metering = Arc::new(Metering::new(period, scope.clone()));
        // Each turn goes on where the last has stopped, and other questions are answered between them.
        while let Err(error) = self.recall(Question::Usage(Arc::clone(&metering)), Freshness::Stale).await {
            if error.code != ErrorCode::Overloaded {
                return Err(error);
            }
            sleep(NEXT_TURN_DELAY).await;
        }
        spawn_blocking(move || metering.tally(now)).await.map_err(try_again)?
    }
}

fn too_long(Range { start, end }: &Range<Timestamp>) -> ApiError {
    ApiError::unavailable(format!(
        "the usage from {start} to {end} must be read from the log, which has taken over {REPLAY_TIMEOUT:?}: \
         ask again, ask for a shorter period, or use `sandfleet audit usage`"
    ))
}
