//! A server follows the log until no leader answers, and then tries to lead. Only the log's fence decides.

mod adapters;
mod consumers;
mod decisions;
mod follower;
mod leader;
mod loss;
mod trail;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sandfleet_actors::{RemoteExpander, Settings};
use sandfleet_bus::internal::{Bus, BusError, EventLog, Reminder, ensure_streams};
use sandfleet_events::Digest;
use tokio::time::{Instant, sleep};

use crate::api::{Api, Duty};
pub(crate) use follower::fold;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Leadership {
    api: Arc<Api>,
    bus: Bus,
    log: EventLog,
    settings: Arc<Settings>,
    expander: Option<Arc<dyn RemoteExpander>>,
    first_token: Option<Digest>,
    has_led: AtomicBool,
    /// Set until all have been opened. The log is the first, so it may be there while others are not.
    lacks_streams: AtomicBool,
}

impl Leadership {
    pub async fn new(
        api: Arc<Api>,
        bus: Bus,
        settings: Settings,
        expander: Option<Arc<dyn RemoteExpander>>,
        first_token: Option<Digest>,
    ) -> Result<Self, BusError> {
        let log = EventLog::open(&bus).await?.stamped_with(crate::clock::stamp);
        Ok(Self {
            api,
            bus,
            log,
            settings: Arc::new(settings),
            expander,
            first_token,
            has_led: AtomicBool::new(false),
            lacks_streams: AtomicBool::new(true),
        })
    }

    /// Returns only for a fault that trying again cannot mend.
    pub async fn run(self) -> anyhow::Result<()> {
        let (mut pause, mut reminder) = (FIRST_PAUSE, Reminder::default());
        let mut not_before = Instant::now();
        loop {
            let began = Instant::now();
            let Err(error) = self.take_a_turn(not_before).await else {
                not_before = Instant::now() + follower::SUCCESSOR_PATIENCE;
                continue;
            };
            let BusError::Unavailable(why) = error else { return Err(error.into()) };
            if reminder.is_due(&why) {
                tracing::warn!("not leading: {why}");
            }
            self.api.set_duty(Duty::Waiting(why));
            pause =
                if began.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
            sleep(pause).await;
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
            if !self.api.keys().has_newest() && self.api.has_colleagues_besides(self.api.status().leader) {
                self.follow_until_leaderless(Instant::now() + follower::SUCCESSOR_PATIENCE).await?;
            }
            crate::clock::settle(&self.api, &self.bus).await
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
        let (given, logged) = (&self.settings.scheduler, self.api.view.scheduler());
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
