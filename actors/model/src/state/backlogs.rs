//! The events that wait to be sent to each webhook. They are state, so they outlive an election, a restart and a trim.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use sandfleet_events::{
    Encoding, Event, FeedItem, Fields, LifecycleEvent, SandboxUid, Timestamp, WebhookFailure, WebhookKey,
    WebhookProgress, WebhookStatus, frame,
};
use serde::{Deserialize, Serialize};

use super::webhooks::{Webhooks, owned_by};

/// For one tenant's webhooks together, and for the region's. Past either, the longest backlog of the tenant with most
/// loses its oldest events. Changing any of these changes what a log replays to.
const MAX_BYTES_EACH: usize = 64 << 20;
const MAX_BYTES: usize = 512 << 20;
/// About what a message takes beside its content.
const MESSAGE_BYTES: usize = 112;
/// A backlog that must give way loses one in so many, so that it is seldom searched for.
const DROPPED_PART: usize = 64;

/// One event, for every webhook that wants it.
#[derive(Serialize, Deserialize)]
pub struct Message {
    pub index: u64,
    pub at: Timestamp,
    /// The messages about one sandbox are sent in order, and so are those about none.
    pub subject: Option<SandboxUid>,
    /// An encoded [`Content`].
    #[serde(with = "serde_bytes")]
    content: Box<[u8]>,
}

#[derive(Serialize, Deserialize)]
enum Content<'a> {
    /// The fold meets these often, so it leaves the flattening to the sender.
    OfSandbox(Cow<'a, Event>),
    /// Without the secrets that an event can have.
    Other(FeedItem),
    Lifecycle(Cow<'a, LifecycleEvent>),
}

pub enum Payload {
    Feed(FeedItem),
    Lifecycle(LifecycleEvent),
}

impl Message {
    fn new(index: u64, at: Timestamp, subject: Option<SandboxUid>, content: &Content<'_>) -> Arc<Self> {
        Arc::new(Self { index, at, subject, content: Encoding::MessagePack.encode(content)[..].into() })
    }

    pub(crate) fn of_event(index: u64, at: Timestamp, event: &Event) -> Arc<Self> {
        if let Event::Sandbox(about) = event {
            return Self::new(index, at, Some(about.uid), &Content::OfSandbox(Cow::Borrowed(event)));
        }
        Self::new(index, at, None, &Content::Other(FeedItem::new(index, at, event)))
    }

    pub(crate) fn of_lifecycle(index: u64, at: Timestamp, event: &LifecycleEvent) -> Arc<Self> {
        Self::new(index, at, Some(event.uid), &Content::Lifecycle(Cow::Borrowed(event)))
    }

    pub fn payload(&self) -> Result<Payload, String> {
        Ok(match frame::read(&self.content)? {
            Content::OfSandbox(event) => Payload::Feed(FeedItem::new(self.index, self.at, &event)),
            Content::Other(item) => Payload::Feed(item),
            Content::Lifecycle(event) => Payload::Lifecycle(event.into_owned()),
        })
    }

    fn bytes(&self) -> usize {
        MESSAGE_BYTES + self.content.len()
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Backlog {
    /// Each with its number, oldest first.
    pub messages: VecDeque<(u64, Arc<Message>)>,
    last_number: u64,
    #[serde(skip)]
    bytes: usize,
    delivered: u64,
    dropped: u64,
    last_dropped_index: Option<u64>,
    pub failure: Option<WebhookFailure>,
}

impl Backlog {
    fn push(&mut self, message: &Arc<Message>) {
        self.last_number = self.last_number.saturating_add(1);
        self.bytes += message.bytes();
        self.messages.push_back((self.last_number, Arc::clone(message)));
    }

    /// For a message that has been taken out.
    fn count(&mut self, message: &Message, is_delivered: bool) {
        self.bytes -= message.bytes();
        if is_delivered {
            self.delivered = self.delivered.saturating_add(1);
        } else {
            self.dropped = self.dropped.saturating_add(1);
            self.last_dropped_index = self.last_dropped_index.max(Some(message.index));
        }
    }

    fn drop_oldest(&mut self) {
        let oldest: Vec<_> = self.messages.drain(..self.messages.len().div_ceil(DROPPED_PART)).collect();
        oldest.iter().for_each(|(_, message)| self.count(message, false));
    }

    fn settle(&mut self, progress: &WebhookProgress) {
        let reached = self.messages.iter().take_while(|(number, _)| *number <= progress.through).count();
        let reached: Vec<_> = self.messages.drain(..reached).collect();
        for (number, message) in reached.into_iter().rev() {
            if progress.covers(number) {
                self.count(&message, !progress.given_up.contains(&number));
            } else {
                self.messages.push_front((number, message));
            }
        }
        if self.messages.capacity() > 4 * self.messages.len() {
            self.messages.shrink_to(2 * self.messages.len());
        }
    }

    pub fn show(&self) -> WebhookStatus {
        Fields::<WebhookStatus> {
            pending: self.messages.len() as u64,
            oldest_pending_at: self.messages.front().map(|(_, message)| message.at),
            delivered: self.delivered,
            dropped: self.dropped,
            last_dropped_index: self.last_dropped_index,
            failing_since: self.failure.as_ref().map(|failure| failure.since),
            message: self.failure.as_ref().map(|failure| failure.message.clone()),
        }
        .into()
    }
}

pub(crate) type StoredBacklog = (WebhookKey, Arc<Backlog>);

#[derive(Default)]
pub(crate) struct Backlogs {
    by_key: BTreeMap<WebhookKey, Arc<Backlog>>,
    bytes: usize,
    /// Those that have gained a message since the sender last asked. It is no part of the state.
    pub grown: BTreeSet<WebhookKey>,
}

impl Backlogs {
    pub fn get(&self, key: &WebhookKey) -> Option<&Backlog> {
        self.by_key.get(key).map(|backlog| &**backlog)
    }

    pub fn all(&self) -> Vec<StoredBacklog> {
        self.by_key.clone().into_iter().collect()
    }

    fn change(&mut self, key: &WebhookKey, change: impl FnOnce(&mut Backlog)) {
        let backlog = Arc::make_mut(self.by_key.entry(key.clone()).or_default());
        self.bytes -= backlog.bytes;
        change(backlog);
        self.bytes += backlog.bytes;
    }

    pub fn push(&mut self, key: WebhookKey, message: &Arc<Message>) {
        self.push_within(key, message, MAX_BYTES_EACH, MAX_BYTES);
    }

    fn push_within(&mut self, key: WebhookKey, message: &Arc<Message>, most_each: usize, most: usize) {
        self.change(&key, |backlog| backlog.push(message));
        if self.bytes > most_each {
            self.keep_owner_within(&key, most_each);
        }
        if self.bytes > most {
            self.level_down_to(most - most / DROPPED_PART);
        }
        self.grown.insert(key);
    }

    /// The owners that have most give way.
    fn level_down_to(&mut self, total: usize) {
        let mut owners: Vec<_> = self.by_key.keys().cloned().collect();
        owners.dedup_by(|one, other| one.tenant == other.tenant);
        let mut level = owners.iter().map(|key| self.bytes_beside(key)).max().unwrap_or(0);
        while self.bytes > total {
            level -= level.div_ceil(16);
            owners.iter().for_each(|key| self.keep_owner_within(key, level));
        }
    }

    /// Of all the webhooks that have the same owner as this one.
    fn bytes_beside(&self, key: &WebhookKey) -> usize {
        owned_by(&self.by_key, key.tenant.as_ref()).map(|(_, backlog)| backlog.bytes).sum()
    }

    fn keep_owner_within(&mut self, key: &WebhookKey, most: usize) {
        while self.bytes_beside(key) > most {
            let longest =
                owned_by(&self.by_key, key.tenant.as_ref()).max_by_key(|(_, backlog)| backlog.bytes);
            let longest = longest.map_or(key, |(key, _)| key).clone();
            self.change(&longest, Backlog::drop_oldest);
        }
    }

    /// `is_current` says whether the progress is of the webhook's present version.
    pub fn settle(&mut self, progress: &WebhookProgress, is_current: bool) {
        self.change(&progress.webhook, |backlog| {
            backlog.settle(progress);
            if is_current {
                backlog.failure.clone_from(&progress.failure);
            }
        });
    }

    pub fn forget_failure(&mut self, key: &WebhookKey) {
        self.change(key, |backlog| backlog.failure = None);
    }

    pub fn keep_those_of(&mut self, webhooks: &Webhooks) {
        self.by_key.retain(|key, _| webhooks.get(key).is_some());
        self.grown.retain(|key| webhooks.get(key).is_some());
        self.bytes = self.by_key.values().map(|backlog| backlog.bytes).sum();
    }

    /// Of two for one webhook, the later wins.
    pub fn of(stored: Vec<StoredBacklog>, webhooks: &Webhooks) -> Self {
        let mut backlogs = Self { by_key: stored.into_iter().collect(), ..Self::default() };
        // Only one that has been decoded lacks its size.
        for backlog in backlogs.by_key.values_mut().filter(|backlog| backlog.bytes == 0) {
            Arc::make_mut(backlog).bytes = backlog.messages.iter().map(|(_, message)| message.bytes()).sum();
        }
        backlogs.keep_those_of(webhooks);
        backlogs
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{RegionChange, Uid};

    use super::*;
    use crate::testing::at;

    fn key(tenant: &str, id: u64) -> WebhookKey {
        WebhookKey { tenant: tenant.parse().ok(), id: Uid(id).into() }
    }

    fn message(index: u64) -> Arc<Message> {
        Message::of_event(1000 + index, at(0), &RegionChange::DecisionsPublished { through: 1 }.into())
    }

    #[test]
    fn only_the_longest_backlog_of_the_tenant_with_most_loses_events_and_says_so() {
        let (mut backlogs, size) = (Backlogs::default(), message(0).bytes());
        let mut push = |key: WebhookKey, count| {
            (0..count)
                .for_each(|index| backlogs.push_within(key.clone(), &message(index), 50 * size, 80 * size));
            assert!(backlogs.bytes <= 80 * size);
        };
        push(key("a", 1), 10);
        push(key("a", 2), 500);
        push(key("b", 3), 35);
        let status = |key| backlogs.get(&key).unwrap().show();
        let counts =
            [key("a", 1), key("a", 2), key("b", 3)].map(status).map(|own| (own.pending, own.dropped));
        assert_eq!(counts, [(10, 0), (33, 467), (35, 0)]);
        assert_eq!(status(key("a", 2)).last_dropped_index, Some(1466));
    }

    #[test]
    fn progress_takes_out_just_what_it_covers_however_often_it_comes() {
        let (mut backlogs, webhook) = (Backlogs::default(), key("a", 1));
        (1..=6).for_each(|index| backlogs.push(webhook.clone(), &message(index)));
        let progress = WebhookProgress {
            webhook,
            version: 1,
            through: 5,
            except: vec![2, 4],
            given_up: vec![3],
            failure: None,
            disables: false,
        };
        for _ in 0..2 {
            backlogs.settle(&progress, true);
            let backlog = backlogs.get(&progress.webhook).unwrap();
            assert_eq!(backlog.messages.iter().map(|(number, _)| *number).collect::<Vec<_>>(), [2, 4, 6]);
            assert_eq!((backlog.delivered, backlog.dropped, backlogs.bytes), (2, 1, 3 * message(0).bytes()));
        }
    }
}
