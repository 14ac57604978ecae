//! A counted, rate-limited log line for messages that are dropped.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Logs at most one line for each kind of message every 5 s, with the count so far.
#[derive(Default)]
pub struct Drops(Mutex<HashMap<&'static str, (u64, Instant)>>);

impl Drops {
    pub fn note(&self, kind: &'static str, why: &str) {
        if let Some(total) = self.count(kind) {
            // Debug formatting escapes whatever the sender put in `why`.
            tracing::warn!(kind, total, ?why, "dropped a message");
        }
    }

    /// For trouble that repeats, and is no dropped message.
    pub(crate) fn warn(&self, kind: &'static str, trouble: &'static str) {
        if self.count(kind).is_some() {
            tracing::warn!("{trouble}");
        }
    }

    /// By kind, since the start.
    pub fn totals(&self) -> Vec<(&'static str, u64)> {
        let kinds = self.0.lock().expect("nothing panics under this lock");
        kinds.iter().map(|(&kind, &(total, _))| (kind, total)).collect()
    }

    /// The total, if a line is due.
    pub fn count(&self, kind: &'static str) -> Option<u64> {
        let now = Instant::now();
        let mut kinds = self.0.lock().expect("nothing panics under this lock");
        let (total, next_line) = kinds.entry(kind).or_insert((0, now));
        *total += 1;
        (*next_line <= now).then(|| {
            *next_line = now + LOG_INTERVAL;
            *total
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn every_drop_is_counted_and_few_are_logged() {
        let drops = Drops::default();
        assert_eq!([(); 3].map(|()| drops.count("reports")), [Some(1), None, None]);
        assert_eq!(drops.count("claims"), Some(1));
        tokio::time::advance(LOG_INTERVAL).await;
        assert_eq!(drops.count("reports"), Some(4));
    }
}
