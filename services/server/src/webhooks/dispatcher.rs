//! The leader's task: it keeps a courier for each webhook that has something to send, and logs their progress.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_bus::internal::BusError;
use sandfleet_events::{OperatorChange, WebhookKey};
use sandfleet_model::{WebhookRecord, Webhooks};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout_at};

use super::courier::{self, Mailbox};
use crate::state::Api;

/// After an election, what was sent within this time is sent again.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// So many fit a frame, with room to spare.
const PROGRESS_PER_EVENT: usize = 32;
/// However fast frames come, they are looked at no more often.
const SHORTEST_ROUND: Duration = Duration::from_millis(5);

/// Couriers have one thread, and their lookups a pool, that nothing else uses. So no receiver holds up a request.
static THREAD: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).thread_name("webhooks").enable_all().build()
});

struct Courier {
    webhook: Arc<WebhookRecord>,
    task: JoinHandle<()>,
}

impl Drop for Courier {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Dispatcher {
    api: Arc<Api>,
    webhooks: Arc<Webhooks>,
    couriers: BTreeMap<WebhookKey, Courier>,
    mailboxes: BTreeMap<WebhookKey, Arc<Mailbox>>,
}

pub(crate) async fn dispatch(api: Arc<Api>, fleet: Fleet) -> BusError {
    let view = Arc::clone(&api.view);
    let mut dispatcher =
        Dispatcher { api, webhooks: Arc::default(), couriers: BTreeMap::new(), mailboxes: BTreeMap::new() };
    let mut next_report = Instant::now() + PROGRESS_INTERVAL;
    loop {
        let sequence = view.position().sequence;
        dispatcher.review();
        if next_report <= Instant::now() {
            let progress: Vec<_> =
                dispatcher.mailboxes.values().filter_map(|own| own.take_progress()).collect();
            for progress in progress.chunks(PROGRESS_PER_EVENT).map(<[_]>::to_vec) {
                if let Err(error) = fleet.note(OperatorChange::WebhooksProgressed { progress }).await {
                    return BusError::Unavailable(error.to_string());
                }
            }
            next_report = Instant::now() + PROGRESS_INTERVAL;
        }
        sleep(SHORTEST_ROUND).await;
        let _ = timeout_at(next_report, view.reach(sequence + 1)).await;
    }
}

impl Dispatcher {
    fn review(&mut self) {
        // In this order, every webhook with news is in the table.
        let (news, webhooks) = (self.api.view.take_webhooks_with_news(), self.api.view.webhooks());
        if !Arc::ptr_eq(&webhooks, &self.webhooks) {
            let earlier = std::mem::replace(&mut self.webhooks, Arc::clone(&webhooks));
            let is_same = |key: &WebhookKey, known: &Arc<WebhookRecord>| {
                webhooks.get(key).is_some_and(|present| Arc::ptr_eq(present, known))
            };
            self.couriers.retain(|key, courier| is_same(key, &courier.webhook));
            self.mailboxes.retain(|key, _| webhooks.get(key).is_some());
            for key in
                webhooks.keys().filter(|key| !earlier.get(key).is_some_and(|known| is_same(key, known)))
            {
                if !self.api.view.pending_messages(key, 0, 1).is_empty() {
                    self.wake(key);
                }
            }
        }
        news.iter().for_each(|key| self.wake(key));
    }

    fn wake(&mut self, key: &WebhookKey) {
        let Some(webhook) = self.webhooks.get(key).filter(|webhook| webhook.config.enabled) else { return };
        let mailbox = self.mailboxes.entry(key.clone()).or_insert_with(|| Arc::new(Mailbox::new()));
        if self.couriers.contains_key(key) {
            return mailbox.news.notify_one();
        }
        let running = courier::run(Arc::clone(&self.api), Arc::clone(webhook), Arc::clone(mailbox));
        let task = match &*THREAD {
            Ok(thread) => thread.spawn(running),
            // Sharing the server's threads is better than sending nothing.
            Err(_) => tokio::spawn(running),
        };
        self.couriers.insert(key.clone(), Courier { webhook: Arc::clone(webhook), task });
    }
}
