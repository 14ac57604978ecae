//! A server that has read what the log no longer has may hold the only copy of it. So it stays up, and lets
//! nobody lead, until NATS has it again or an operator gives it up.

use std::ops::RangeInclusive;
use std::time::Duration;

use sandfleet_bus::internal::{BusError, Reminder};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::election::Leadership;
use crate::state::ServerRole;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A replica that has just become the log's leader may tell of an earlier end, for a moment.
const CHECKS_BEFORE_ALARM: u64 = 20;
const ADVICE: &str = "No server leads until it is back. To go on without it, save what each server has with \
                      `sandfleet operator snapshot save --stale FILE`, and then restart them all";

impl Leadership {
    /// Gives the sequences that the log has.
    pub(super) async fn wait_until_nothing_is_lost(&self) -> Result<RangeInclusive<u64>, BusError> {
        let mut loss = match self.look_for_loss().await? {
            Ok(range) => return Ok(range),
            Err(loss) => loss,
        };
        // A server that has just started cannot know, and stands by for as long as its pings are answered.
        let mut objection = JoinSet::new();
        objection.spawn(self.answer_pings(String::new()).await?);
        self.api.set_role(ServerRole::Waiting(loss.clone()));
        let mut reminder = Reminder::default();
        let mut checks = 0u64;
        let mut has_saved_state = false;
        loop {
            sleep(CHECK_INTERVAL).await;
            match self.look_for_loss().await {
                Ok(Ok(range)) => return Ok(range),
                Ok(Err(still)) => loss = still,
                Err(_) => continue,
            }
            checks += 1;
            // A replica that is only behind for a moment does not say that the log is empty.
            if !has_saved_state
                && (checks >= CHECKS_BEFORE_ALARM || matches!(self.log.last_sequence().await, Ok(0)))
            {
                has_saved_state = self.api.save_last_known_state(self.settings.cluster.replicas).await;
            }
            if checks.is_multiple_of(CHECKS_BEFORE_ALARM) {
                let why = format!("NATS has lost data: {loss}. {ADVICE}");
                if reminder.is_due(&why) {
                    tracing::error!("{why}");
                }
                self.api.set_role(ServerRole::Waiting(why));
                // Another replica may have it. A lone NATS refuses.
                let _ = self.bus.change_log_leader().await;
            }
        }
    }

    /// The inner error says what is lost. By the hash chain, the last frame that was read stands for them all.
    async fn look_for_loss(&self) -> Result<Result<RangeInclusive<u64>, String>, BusError> {
        let read = self.api.view.position();
        let range = self.log.sequence_range().await?;
        if *range.end() < read.sequence {
            let last = range.end();
            let read = read.sequence;
            return Ok(Err(format!("the log ends at frame {last}, but this server has read {read}")));
        }
        if range.contains(&read.frame_sequence) {
            let stored = self.log.entry(read.frame_sequence).await?.and_then(|entry| entry.frame.ok());
            if stored.is_none_or(|frame| frame.hash != read.head.hash) {
                let sequence = read.frame_sequence;
                return Ok(Err(format!(
                    "frame {sequence} of the log is not the one that this server has read"
                )));
            }
        }
        Ok(Ok(range))
    }
}
