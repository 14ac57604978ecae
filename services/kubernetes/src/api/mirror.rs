//! A copy of one namespace's objects, or of all, with their latest changes. All of its watches share it, and each keeps
//! only its place in those changes. So a slow watch holds no memory: it loses its place.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};
use std::time::Duration;

use axum::http::StatusCode;
use futures::TryStreamExt;
use sandfleet_bus::internal::Backoff;
use sandfleet_events::{Digest, TenantId};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use super::object::{self, text, to_bytes};
use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::metrics::{Counted, METRICS};
use crate::status::Status;
use crate::store::{Store, Update};

const MAX_MIRRORS: usize = 4096;
/// Changes are kept for this long, and up to this size.
const EVENT_LIFETIME: Duration = Duration::from_mins(1);
const EVENT_BYTES: usize = 8 << 20;
/// A burst may take more for a moment, or it would overtake even the watches that keep up.
const BURST_LIFETIME: Duration = Duration::from_secs(2);
const BURST_BYTES: usize = 128 << 20;
/// A mirror outlasts its last watch by this long, since clients watch again at once.
const LINGER: Duration = Duration::from_secs(10);
const TRIM_INTERVAL: Duration = Duration::from_millis(500);
/// Watches outlast a restart or an election that takes no longer.
const OUTAGE_TIMEOUT: Duration = Duration::from_mins(1);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

pub struct Object {
    pub key: Key,
    pub version: u64,
    pub labels: BTreeMap<String, String>,
    pub json: Box<[u8]>,
    uid: String,
}

pub struct Event {
    /// None for a change that the log has no event for.
    pub version: Option<u64>,
    /// None if the object is new.
    pub before: Option<Arc<Object>>,
    pub object: Arc<Object>,
    pub is_removal: bool,
    at: Instant,
}

#[derive(Default)]
pub struct State {
    pub objects: BTreeMap<Key, Arc<Object>>,
    pub events: VecDeque<Event>,
    /// How many events have been dropped. A watch's place counts them too.
    pub dropped: u64,
    /// `events` has every change after this version.
    pub floor: u64,
    pub version: u64,
    event_bytes: usize,
}

#[derive(Clone)]
pub enum Phase {
    Starting,
    Live,
    Failed(Status),
}

pub struct Mirror {
    state: RwLock<State>,
    /// It is also sent with each change.
    pub phase: watch::Sender<Phase>,
}

enum Change {
    Saved(Object),
    Removed(Key, u64),
}

/// What the fleet shows depends on the credential, so no two share a mirror.
type Scope = (Digest, Option<TenantId>);

#[derive(Clone)]
pub struct Mirrors {
    store: Arc<dyn Store>,
    running: Arc<Mutex<HashMap<Scope, Arc<Mirror>>>>,
}

impl Object {
    fn new(kind: Kind, value: &Value) -> Self {
        Self {
            key: Key {
                kind,
                namespace: text(value, "namespace").to_owned(),
                name: text(value, "name").to_owned(),
            },
            version: object::version(value),
            labels: object::labels(value),
            json: to_bytes(value).into(),
            uid: text(value, "uid").to_owned(),
        }
    }

    pub fn to_value(&self) -> Value {
        serde_json::from_slice(&self.json).unwrap_or_default()
    }
}

impl Event {
    fn bytes(&self) -> usize {
        self.object.json.len() + self.before.as_ref().map_or(0, |before| before.json.len())
    }
}

impl State {
    /// The place of a watch that has had every event.
    pub fn end(&self) -> u64 {
        self.dropped + self.events.len() as u64
    }

    /// With `is_whole`, what the changes do not name is gone.
    fn apply(&mut self, mut changes: Vec<Change>, version: u64, is_whole: bool) {
        if is_whole {
            let named: HashSet<_> = changes.iter().map(Change::key).collect();
            let gone = self.objects.keys().filter(|key| !named.contains(key));
            let gone: Vec<_> = gone.map(|key| Change::Removed(key.clone(), version)).collect();
            changes.extend(gone);
        }
        // A client resumes from the last version that it has seen.
        changes.sort_by_key(Change::version);
        for change in changes {
            match change {
                Change::Saved(object) => self.save(object),
                Change::Removed(key, version) => self.remove(&key, version),
            }
        }
        self.version = self.version.max(version);
        self.trim();
    }

    fn save(&mut self, object: Object) {
        match self.objects.get(&object.key) {
            Some(before) if before.json == object.json => return,
            Some(before) if before.uid != object.uid => {
                self.remove(&object.key, object.version.saturating_sub(1))
            }
            _ => {}
        }
        let object = Arc::new(object);
        let before = self.objects.insert(object.key.clone(), Arc::clone(&object));
        self.push(before, object, false);
    }

    fn remove(&mut self, key: &Key, version: u64) {
        let Some(before) = self.objects.remove(key) else { return };
        let mut last = before.to_value();
        last["metadata"]["resourceVersion"] = version.to_string().into();
        self.push(Some(before), Arc::new(Object::new(key.kind, &last)), true);
    }

    fn push(&mut self, before: Option<Arc<Object>>, object: Arc<Object>, is_removal: bool) {
        let version = Some(object.version).filter(|&version| version > self.version);
        let event = Event { version, before, object, is_removal, at: Instant::now() };
        self.event_bytes += event.bytes();
        self.events.push_back(event);
    }

    fn trim(&mut self) {
        while let Some(oldest) = self.events.front() {
            let age = oldest.at.elapsed();
            let room = if age < BURST_LIFETIME { BURST_BYTES } else { EVENT_BYTES };
            if age < EVENT_LIFETIME && self.event_bytes <= room {
                return;
            }
            self.event_bytes -= oldest.bytes();
            self.floor = self.floor.max(oldest.version.unwrap_or(0));
            self.dropped += 1;
            self.events.pop_front();
        }
        self.events.shrink_to_fit();
    }
}

impl Change {
    fn key(&self) -> &Key {
        match self {
            Self::Saved(Object { key, .. }) | Self::Removed(key, _) => key,
        }
    }

    fn version(&self) -> u64 {
        match self {
            Self::Saved(Object { version, .. }) | Self::Removed(_, version) => *version,
        }
    }
}

impl Mirror {
    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().expect("nothing panics under this lock")
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.write().expect("nothing panics under this lock"));
    }

    /// Gives why it cannot go on.
    async fn follow(&self, store: &dyn Store, fleet: Fleet) -> Status {
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        let mut broken_at = None;
        loop {
            let mut is_whole = true;
            let outcome = self.follow_once(store, &fleet, &mut is_whole).await;
            let fault = outcome.err().unwrap_or_else(|| Status::unavailable("the fleet's feed has ended"));
            if !is_whole {
                broken_at = Some(Instant::now());
                backoff.reset();
            }
            let is_final =
                matches!(fault.code, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::GONE);
            if is_final || broken_at.is_none_or(|since| since.elapsed() > OUTAGE_TIMEOUT) {
                return fault;
            }
            backoff.wait().await;
        }
    }

    /// `is_whole` holds until the first batch, which is all that there is.
    async fn follow_once(&self, store: &dyn Store, fleet: &Fleet, is_whole: &mut bool) -> Result<(), Status> {
        let mut updates = store.follow(fleet.clone());
        let mut changes = Vec::new();
        while let Some(update) = updates.try_next().await? {
            let change = match update {
                Update::Saved { kind, object } => Change::Saved(Object::new(kind, &object)),
                Update::Removed { kind, removal } => Change::Removed(
                    Key { kind, namespace: removal.namespace, name: removal.name },
                    removal.version,
                ),
                Update::Reached(version) if *is_whole && version < self.read().version => {
                    return Err(Status::expired("the fleet's log has gone back: list again"));
                }
                Update::Reached(version) => {
                    self.commit(std::mem::take(&mut changes), version, std::mem::take(is_whole));
                    continue;
                }
            };
            changes.extend(fleet.shows_namespace(&change.key().namespace).then_some(change));
        }
        Ok(())
    }

    fn commit(&self, changes: Vec<Change>, version: u64, is_whole: bool) {
        let is_first = matches!(*self.phase.borrow(), Phase::Starting);
        let has_news = is_whole || !changes.is_empty();
        self.change(|state| {
            state.apply(changes, version, is_whole);
            if is_first {
                *state = State {
                    objects: std::mem::take(&mut state.objects),
                    floor: version,
                    version,
                    ..State::default()
                };
            }
        });
        if has_news {
            self.phase.send_replace(Phase::Live);
        }
    }
}

impl Mirrors {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, running: Arc::default() }
    }

    /// It runs while it has a receiver.
    pub fn subscribe(&self, fleet: &Fleet) -> Result<(Arc<Mirror>, watch::Receiver<Phase>), Status> {
        let scope = (fleet.credential().digest, fleet.tenant().cloned());
        let mut running = self.running.lock().expect("nothing panics under this lock");
        if running.len() >= MAX_MIRRORS && !running.contains_key(&scope) {
            return Err(Status::too_many_requests("too many namespaces are being watched: try again"));
        }
        let mirror = running.entry(scope.clone()).or_insert_with(|| {
            let mirror =
                Arc::new(Mirror { state: RwLock::default(), phase: watch::Sender::new(Phase::Starting) });
            tokio::spawn(self.clone().run(scope, Arc::clone(&mirror), fleet.clone()));
            mirror
        });
        Ok((Arc::clone(mirror), mirror.phase.subscribe()))
    }

    async fn run(self, scope: Scope, mirror: Arc<Mirror>, fleet: Fleet) {
        let _counted = Counted::new(&METRICS.feeds);
        tokio::select! {
            fault = mirror.follow(&*self.store, fleet) => {
                self.running.lock().expect("nothing panics under this lock").remove(&scope);
                mirror.phase.send_replace(Phase::Failed(fault));
            }
            () = self.trim_until_unused(&scope, &mirror) => {}
        }
    }

    async fn trim_until_unused(&self, scope: &Scope, mirror: &Mirror) {
        let mut used_at = Instant::now();
        loop {
            tokio::time::sleep(TRIM_INTERVAL).await;
            mirror.change(State::trim);
            let mut running = self.running.lock().expect("nothing panics under this lock");
            if mirror.phase.receiver_count() > 0 {
                used_at = Instant::now();
            } else if used_at.elapsed() > LINGER {
                running.remove(scope);
                return;
            }
        }
    }
}
