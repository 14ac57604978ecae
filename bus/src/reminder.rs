//! Keeps a loop that retries from logging the same trouble at every try.

use std::time::Duration;

use tokio::time::Instant;

/// The same trouble is logged again this often.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Reminder(Option<(String, Instant)>);

impl Reminder {
    /// Whether to log `trouble` now.
    pub fn is_due(&mut self, trouble: &str) -> bool {
        let is_due =
            self.0.as_ref().is_none_or(|(said, when)| said != trouble || when.elapsed() > LOG_INTERVAL);
        if is_due {
            self.0 = Some((trouble.to_owned(), Instant::now()));
        }
        is_due
    }

    /// Says whether there had been trouble.
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }
}
