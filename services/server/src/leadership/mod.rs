//! A server follows the log until no leader answers, and then tries to lead. Only the log's fence decides.

mod committed;
mod consumers;
mod data_loss;
mod decisions;
mod election;
mod follower;
mod leader;
mod log;
mod outlet;

use std::sync::atomic::Ordering;
use std::time::Duration;

use sandfleet_bus::internal::{Backoff, BusError, Reminder, ensure_streams};
use tokio::time::Instant;

use crate::state::ServerRole;
pub(crate) use election::Leadership;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

impl Leadership {
    /// Returns only for a fault that trying again cannot mend.
    pub async fn run(self) -> anyhow::Result<()> {
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        let mut reminder = Reminder::default();
        let mut not_before = Instant::now();
        loop {
            let began = Instant::now();
            let Err(error) = self.take_a_turn(not_before).await else {
                not_before = Instant::now() + follower::SUCCESSOR_TIMEOUT;
                continue;
            };
            let BusError::Unavailable(why) = error else { return Err(error.into()) };
            if reminder.is_due(&why) {
                tracing::warn!("not leading: {why}");
            }
            self.api.set_role(ServerRole::Waiting(why));
            if began.elapsed() > MAX_RETRY_DELAY {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }

    async fn take_a_turn(&self, not_before: Instant) -> Result<(), BusError> {
        let mut connection = self.bus.is_connected.clone();
        drop(connection.wait_for(|&is_connected| is_connected).await);
        // A leader that cannot hear heartbeats must not judge silence, so any break ends the term.
        let disconnected = async {
            let _ = connection.changed().await;
            BusError::Unavailable("the connection to NATS was lost".to_owned())
        };
        let mut disconnected = std::pin::pin!(disconnected);
        let following = async {
            // After the loss of a NATS node each stream holds its own election. Writes need only the log's.
            let lacks_streams = self.lacks_streams.load(Ordering::Relaxed);
            if lacks_streams || self.api.view.log_id().is_none() || self.log.is_missing().await {
                self.open_streams().await?;
            }
            self.follow_until_leaderless(not_before).await?;
            // A server that has the region's key goes first. A leader that fell silent while this one was
            // connected is not waited for. After a break this one knows no leader, and the last may live.
            if !self.api.keys().has_newest() && self.api.has_other_servers_besides(self.api.status().leader) {
                self.follow_until_leaderless(Instant::now() + follower::SUCCESSOR_TIMEOUT).await?;
            }
            crate::clock_sync::settle(&self.api, &self.bus).await
        };
        tokio::select! {
            caught_up = following => caught_up?,
            error = &mut disconnected => return Err(error),
        }
        self.check_token()?;
        self.warn_of_unused_seeds();
        self.lead_until(disconnected).await
    }

    async fn open_streams(&self) -> Result<(), BusError> {
        self.lacks_streams.store(true, Ordering::Relaxed);
        let outcome = ensure_streams(&self.bus, self.settings.cluster.replicas).await;
        self.lacks_streams.store(outcome.is_err(), Ordering::Relaxed);
        outcome
    }

    fn warn_of_unused_seeds(&self) {
        if self.api.view.log_id().is_none() || self.has_led.load(Ordering::Relaxed) {
            return;
        }
        let given = &self.settings.scheduler;
        let logged = self.api.view.scheduler();
        if *given != Default::default() && logged.create_index > 0 && *given != logged.settings {
            tracing::warn!(
                "[scheduler] in the file differs from the log, and is ignored: it only seeds an empty log. \
                 To change it, run `sandfleet operator scheduler set`"
            );
        }
        let logged = self.api.view.pool_settings();
        for (pool, _) in self.settings.pools.iter().filter(|&(pool, given)| logged.get(pool) != Some(given)) {
            tracing::warn!(
                "[pools.{pool}] in the file differs from the log, and is ignored: it only seeds an empty log. \
                 To use it, run `sandfleet pool apply FILE`"
            );
        }
    }

    fn check_token(&self) -> Result<(), BusError> {
        match (self.api.view.has_tokens(), self.first_token) {
            (false, None) => Err(BusError::Unusable(
                "the log has no token yet: set SANDFLEET_ADMIN_TOKEN to a long random secret".to_owned(),
            )),
            (true, Some(given)) if self.api.view.token_with_digest(&given).is_none() => {
                tracing::warn!(
                    "SANDFLEET_ADMIN_TOKEN is ignored: it only seeds an empty log, and this one has other tokens"
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
