//! What to send to one webhook, and when. Messages go several at a time, but those about one sandbox in order.
//!
//! A message that fails waits longer each time, and holds up only its own sandbox's. After any failure the receiver gets
//! one attempt at a time, with a pause between them, until one succeeds.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sandfleet_bus::internal::Backoff;
use sandfleet_events::{Timestamp, WebhookConfig, WebhookFailure, WebhookProgress};
use sandfleet_model::{Message, WebhookRecord};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep_until};

use super::sender::{Failure, Sender};
use crate::state::Api;

const MAX_AT_ONCE: usize = 8;
/// So many of the oldest messages are looked at.
const WINDOW: usize = 256;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);
/// A message that fails at this age is given up, and a webhook that has only failed for this long is disabled.
const GIVE_UP_AFTER: Duration = Duration::from_hours(72);

/// What a webhook's courier shares with the dispatcher. It outlives a change of the webhook, which ends the courier.
pub(super) struct Mailbox {
    pub news: Notify,
    report: Mutex<Report>,
    lookups: Arc<Semaphore>,
}

#[derive(Default)]
struct Report {
    progress: Option<WebhookProgress>,
    is_logged: bool,
}

impl Mailbox {
    pub fn new() -> Self {
        Self { news: Notify::new(), report: Mutex::default(), lookups: Arc::new(Semaphore::new(1)) }
    }

    fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().expect("a panic ends the process")
    }

    /// What the log does not have yet.
    pub fn take_progress(&self) -> Option<WebhookProgress> {
        let mut report = self.report();
        if std::mem::replace(&mut report.is_logged, true) {
            return None;
        }
        let progress = report.progress.clone();
        report.progress.iter_mut().for_each(|progress| progress.given_up.clear());
        progress
    }

    fn tell(&self, mut progress: WebhookProgress) {
        let mut report = self.report();
        progress.given_up.extend(report.progress.take().into_iter().flat_map(|earlier| earlier.given_up));
        *report = Report { progress: Some(progress), is_logged: false };
    }
}

struct Slot {
    number: u64,
    message: Arc<Message>,
    /// None while an attempt is under way.
    due: Option<Instant>,
    backoff: Backoff,
}

struct Schedule {
    config: Arc<WebhookConfig>,
    /// In the order of their numbers.
    slots: Vec<Slot>,
    /// The highest number that has been looked at.
    reached: u64,
    failure: Option<WebhookFailure>,
    pause: Backoff,
    paused_until: Instant,
    is_disabled: bool,
}

enum Next {
    Send(u64, Arc<Message>),
    WaitUntil(Instant),
    /// For news, or for an attempt to end.
    Wait,
}

impl Schedule {
    fn new(config: Arc<WebhookConfig>, failure: Option<WebhookFailure>) -> Self {
        let (pause, paused_until) = (Backoff::new(FIRST_PAUSE, MAX_PAUSE), Instant::now());
        Self { config, slots: Vec::new(), reached: 0, failure, pause, paused_until, is_disabled: false }
    }

    fn add(&mut self, number: u64, message: Arc<Message>) {
        let backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        self.slots.push(Slot { number, message, due: Some(Instant::now()), backoff });
    }

    fn next(&mut self) -> Next {
        let under_way = self.slots.iter().filter(|slot| slot.due.is_none()).count();
        if self.is_disabled || under_way >= if self.failure.is_some() { 1 } else { MAX_AT_ONCE } {
            return Next::Wait;
        }
        let mut subjects = HashSet::new();
        let firsts = self.slots.iter_mut().filter(|slot| subjects.insert(slot.message.subject));
        let Some((due, slot)) = firsts.filter_map(|slot| Some((slot.due?, slot))).min_by_key(|(due, _)| *due)
        else {
            return Next::Wait;
        };
        if due.max(self.paused_until) > Instant::now() {
            return Next::WaitUntil(due.max(self.paused_until));
        }
        slot.due = None;
        Next::Send(slot.number, Arc::clone(&slot.message))
    }

    /// None if the log need not hear of it, as when a dead receiver fails as it did before.
    fn finish(
        &mut self,
        number: u64,
        outcome: Result<(), Failure>,
        now: Timestamp,
    ) -> Option<WebhookProgress> {
        let place = self.slots.iter().position(|slot| slot.number == number)?;
        let Err(Failure { message, retry_after, is_gone }) = outcome else {
            self.slots.remove(place);
            self.failure = None;
            self.pause.reset();
            return Some(self.progress(None));
        };
        let since = self.failure.as_ref().map_or(now, |failure| failure.since);
        let failure = Some(WebhookFailure { since, message });
        let is_news = self.failure != failure;
        self.failure = failure;
        self.is_disabled |= is_gone || since + GIVE_UP_AFTER <= now;
        let pause = self.pause.next_delay().max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER));
        self.paused_until = self.paused_until.max(Instant::now() + pause);
        let slot = &mut self.slots[place];
        slot.due = Some(Instant::now() + slot.backoff.next_delay());
        // Only one that has failed while others got through, and not all that have waited for a receiver to come back.
        if !self.is_disabled && since == now && slot.message.at + GIVE_UP_AFTER <= now {
            self.slots.remove(place);
            return Some(self.progress(Some(number)));
        }
        (is_news || self.is_disabled).then(|| self.progress(None))
    }

    fn progress(&self, given_up: Option<u64>) -> WebhookProgress {
        // The untried ones at the end need not be listed.
        let tail = self.slots.iter().rev().zip((1..=self.reached).rev());
        let tail = tail.take_while(|(slot, number)| slot.number == *number).count();
        WebhookProgress {
            webhook: self.config.key(),
            version: self.config.version,
            through: self.reached - tail as u64,
            except: self.slots[..self.slots.len() - tail].iter().map(|slot| slot.number).collect(),
            given_up: given_up.into_iter().collect(),
            failure: self.failure.clone(),
            disables: self.is_disabled,
        }
    }
}

pub(super) async fn run(api: Arc<Api>, webhook: Arc<WebhookRecord>, mailbox: Arc<Mailbox>) {
    let (key, earlier) = (webhook.config.key(), mailbox.report().progress.clone());
    let mut schedule = Schedule::new(Arc::clone(&webhook.config), api.view.webhook_failure(&key));
    let sender = &Sender::new(Arc::clone(&api), webhook, Arc::clone(&mailbox.lookups));
    let mut attempts = FuturesUnordered::new();
    loop {
        let more = api.view.pending_messages(&key, schedule.reached, WINDOW - schedule.slots.len());
        let may_have_more = !more.is_empty();
        for (number, message) in more {
            schedule.reached = number;
            if !earlier.as_ref().is_some_and(|earlier| earlier.covers(number)) {
                schedule.add(number, message);
            }
        }
        let wake_at = match schedule.next() {
            Next::Send(number, message) => {
                attempts.push(async move { (number, sender.send(&message).await) });
                continue;
            }
            Next::WaitUntil(_) | Next::Wait if may_have_more => continue,
            Next::WaitUntil(time) => Some(time),
            Next::Wait => None,
        };
        tokio::select! {
            Some((number, outcome)) = attempts.next() => {
                if let Some(progress) = schedule.finish(number, outcome, crate::clock::now()) {
                    mailbox.tell(progress);
                }
            }
            () = mailbox.news.notified() => {}
            () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Uid;
    use serde_json::{from_value, json};
    use tokio::time::sleep;

    use super::*;

    const START: Timestamp = Timestamp::MIN;

    /// Each message is about the sandbox with that number.
    fn schedule(subjects: &[u64]) -> Schedule {
        let config = json!({"id": "h", "version": 1, "created_at": START, "url": "", "types": [], "enabled": true,
                            "is_trusted": false});
        let mut schedule = Schedule::new(from_value(config).unwrap(), None);
        for (number, &subject) in (1..).zip(subjects) {
            let message = json!({"index": number, "at": START, "subject": Uid(subject), "content": []});
            schedule.add(number, from_value(message).unwrap());
            schedule.reached = number;
        }
        schedule
    }

    fn sent(schedule: &mut Schedule) -> Vec<u64> {
        let next = || if let Next::Send(number, _) = schedule.next() { Some(number) } else { None };
        std::iter::from_fn(next).collect()
    }

    fn refusal() -> Result<(), Failure> {
        Err(Failure { message: "no".to_owned(), ..Failure::default() })
    }

    #[tokio::test(start_paused = true)]
    async fn a_message_that_always_fails_holds_up_only_its_own_sandbox_and_only_for_three_days() {
        let mut schedule = schedule(&[7, 7, 8]);
        assert_eq!(sent(&mut schedule), [1, 3]);
        schedule.finish(1, refusal(), START);
        let progress = schedule.finish(3, Ok(()), START).unwrap();
        assert_eq!((progress.through, progress.except, progress.failure), (3, vec![1, 2], None));
        sleep(MAX_RETRY_DELAY).await;
        assert_eq!(sent(&mut schedule), [1]);
        let progress = schedule.finish(1, refusal(), START + GIVE_UP_AFTER).unwrap();
        assert_eq!((progress.except, progress.given_up, progress.disables), (vec![2], vec![1], false));
        sleep(MAX_PAUSE).await;
        assert_eq!(sent(&mut schedule), [2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_dead_receiver_gets_one_attempt_at_a_time_and_is_logged_once_until_it_is_disabled() {
        let mut schedule = schedule(&Vec::from_iter(0..20));
        let first = sent(&mut schedule);
        assert_eq!(first.len(), MAX_AT_ONCE);
        assert_eq!(
            first.into_iter().filter_map(|number| schedule.finish(number, refusal(), START)).count(),
            1
        );
        for hours in 1..=72 {
            assert!(sent(&mut schedule).is_empty());
            sleep(MAX_RETRY_DELAY).await;
            let [number] = sent(&mut schedule)[..] else { panic!("one attempt is due") };
            let progress = schedule.finish(number, refusal(), START + Duration::from_hours(hours));
            assert_eq!(
                progress.map(|progress| (progress.through, progress.disables)),
                (hours == 72).then_some((0, true))
            );
        }
        sleep(MAX_RETRY_DELAY).await;
        assert!(sent(&mut schedule).is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_is_honoured_up_to_an_hour() {
        let mut schedule = schedule(&[1]);
        assert_eq!(sent(&mut schedule), [1]);
        schedule.finish(1, Err(Failure { retry_after: Some(Duration::MAX), ..Failure::default() }), START);
        assert!(matches!(schedule.next(), Next::WaitUntil(time) if time == Instant::now() + MAX_RETRY_AFTER));
    }
}
