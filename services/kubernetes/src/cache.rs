//! Answers that are kept for a few seconds. Callers who ask the same at once share one question.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandfleet_events::Digest;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::status::Status;

const MAX_ENTRIES: usize = 16_384;

type Outcome<T> = Arc<OnceCell<Result<T, Status>>>;

pub struct Cache<T> {
    lifetime: Duration,
    /// Each with the time at which it was asked.
    entries: Mutex<HashMap<Digest, (Instant, Outcome<T>)>>,
}

impl<T: Clone> Cache<T> {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, entries: Mutex::default() }
    }

    /// A refusal is not kept, so a right that has just been given holds at once.
    pub async fn get(&self, key: Digest, ask: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let cell = self.cell(key);
        let outcome = cell.get_or_init(|| ask).await.clone();
        if outcome.is_err() {
            self.entries.lock().expect("nothing panics under this lock").remove(&key);
        }
        outcome
    }

    fn cell(&self, key: Digest) -> Outcome<T> {
        let now = Instant::now();
        let is_fresh = |(asked_at, _): &(Instant, _)| now < *asked_at + self.lifetime;
        let mut entries = self.entries.lock().expect("nothing panics under this lock");
        if let Some((_, cell)) = entries.get(&key).filter(|entry| is_fresh(entry)) {
            return Arc::clone(cell);
        }
        if entries.len() >= MAX_ENTRIES {
            entries.clear();
        }
        let cell = Outcome::<T>::default();
        entries.insert(key, (now, Arc::clone(&cell)));
        cell
    }
}
