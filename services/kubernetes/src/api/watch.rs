//! One watch: what it is told first, and its place in a mirror's changes.

use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::stream;
use sandfleet_events::ServerStatus;
use serde_json::json;
use tokio::sync::watch::Receiver;
use tokio::time::{Instant, sleep_until};

use super::body::JSON;
use super::call::Call;
use super::format::Format;
use super::mirror::{Event, Key, Mirror, Object, Phase, State};
use super::object::to_bytes;
use super::selector::Selector;
use crate::admission::{Budget, Party, Share};
use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::metrics::{Counted, METRICS};
use crate::status::Status;
use crate::store::{History, Removal};

/// A caller's rights are checked only when a watch begins. One with no timeout gets between half of this and all, so
/// that clients do not come back together.
const MAX_WATCH_SECONDS: u64 = 3600;
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(10);
const CHUNK_BYTES: usize = 16 << 10;
/// Under the mirror's lock at a time.
const MAX_SCANNED_EVENTS: usize = 4096;

#[derive(Clone, Copy)]
enum Change {
    Added,
    Modified,
    Deleted,
}

impl Change {
    fn word(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
        }
    }
}

/// What comes before the mirror's changes.
enum Opening {
    /// Once the mirror has let go of the object, the watch is too slow.
    Object(Change, Weak<Object>),
    Removed(Box<Removal>),
    EndOfState(u64),
}

struct Watch {
    mirror: Arc<Mirror>,
    phase: Receiver<Phase>,
    is_stopping: Receiver<bool>,
    kind: Kind,
    selector: Selector,
    format: Format,
    opening: VecDeque<Opening>,
    /// The next of the mirror's events.
    place: u64,
    /// The client knows of every change up to this version.
    known: u64,
    next_bookmark: Option<Instant>,
    ends_at: Instant,
    has_ended: bool,
    /// For the opening.
    memory: Option<Share>,
    _share: Share,
    _counted: Counted,
}

pub async fn watch(call: Call<'_>) -> Result<Response, Status> {
    let Call { api, target, query, format, fleet, party, mut share, .. } = call;
    let watch_share = party.take(Budget::Watches, 1)?;
    let (mirror, mut phase) = api.mirrors.subscribe(&fleet)?;
    let started = phase.wait_for(|phase| !matches!(phase, Phase::Starting)).await.map(|phase| phase.clone());
    if let Ok(Phase::Failed(fault)) = started {
        return Err(fault);
    }
    let seconds =
        query.timeout_seconds.unwrap_or_else(|| rand::random_range(MAX_WATCH_SECONDS / 2..MAX_WATCH_SECONDS));
    let mut watch = Watch {
        mirror: Arc::clone(&mirror),
        phase,
        is_stopping: api.is_stopping.subscribe(),
        kind: target.kind,
        selector: query.selector,
        format,
        opening: VecDeque::new(),
        place: 0,
        known: 0,
        next_bookmark: query.allows_bookmarks.then(|| Instant::now() + BOOKMARK_INTERVAL),
        ends_at: Instant::now() + Duration::from_secs(seconds.min(MAX_WATCH_SECONDS)),
        has_ended: false,
        memory: None,
        _share: watch_share,
        _counted: Counted::new(&METRICS.watches),
    };
    let namespace = fleet.tenant().map(|tenant| tenant.as_str());
    let mut fault = None;
    match (query.sends_initial_events, query.version) {
        (Some(true), _) => watch.open_with_state(namespace, true),
        (None, None) => watch.open_with_state(namespace, false),
        (Some(false), None) => watch.place = mirror.read().end(),
        (_, Some(version)) if is_from_another_log(version, &mirror, &fleet, &party).await => {
            fault = Some(Status::expired(format!("too large resource version: {version}: list again")));
        }
        (_, Some(version)) if watch.resume_from(version) => {}
        (_, Some(version)) => {
            let _turn = party.turn_to_list().await;
            let changed = watch.changed_since(namespace, version);
            match api.store.history(&fleet, target.kind, version).await {
                Ok(mut history) => {
                    history.removed.retain(|removal| fleet.shows_namespace(&removal.namespace));
                    watch.catch_up(changed, history);
                }
                Err(status) if status.code == StatusCode::GONE => fault = Some(status),
                Err(status) => return Err(status),
            }
        }
    }
    if let Some(fault) = fault {
        let mut chunk = Vec::new();
        watch.fail(&mut chunk, &fault);
        return Ok(([(CONTENT_TYPE, JSON)], chunk).into_response());
    }
    share.grow(watch.opening.capacity() * size_of::<Opening>())?;
    watch.memory = Some(share).filter(|_| !watch.opening.is_empty());
    let chunks = stream::unfold(watch, |mut watch| async move {
        let chunk = watch.next_chunk().await?;
        Some((Ok::<_, Infallible>(chunk), watch))
    });
    Ok(([(CONTENT_TYPE, JSON)], Body::from_stream(chunks)).into_response())
}

/// A watch would wait in silence for a version that the fleet has never had, as after its log was replaced.
async fn is_from_another_log(version: u64, mirror: &Mirror, fleet: &Fleet, party: &Party) -> bool {
    if version <= mirror.read().version {
        return false;
    }
    let _turn = party.turn_to_call().await;
    fleet.get::<ServerStatus>("status", &[]).await.is_ok_and(|status| status.index < version)
}

fn write_event(chunk: &mut Vec<u8>, word: &str, object: &[u8]) {
    for part in [&b"{\"type\":\""[..], word.as_bytes(), b"\",\"object\":", object, b"}\n"] {
        chunk.extend_from_slice(part);
    }
}

impl Watch {
    /// Those of the watch's kind whose names pass.
    fn objects_in<'a>(&self, state: &'a State, namespace: Option<&str>) -> Vec<&'a Arc<Object>> {
        let name = self.selector.name().filter(|_| namespace.is_some());
        let first = Key {
            kind: self.kind,
            namespace: namespace.unwrap_or_default().to_owned(),
            name: name.unwrap_or_default().to_owned(),
        };
        let objects = state.objects.range(first..).map(|(_, object)| object);
        let candidates =
            objects.take_while(|object| object.key.kind == self.kind).take(name.map_or(usize::MAX, |_| 1));
        candidates
            .filter(|object| self.selector.passes_name(&object.key.namespace, &object.key.name))
            .collect()
    }

    fn open_with_state(&mut self, namespace: Option<&str>, marks_end: bool) {
        let mirror = Arc::clone(&self.mirror);
        let state = mirror.read();
        let mut objects = self.objects_in(&state, namespace);
        objects.retain(|object| self.selector.passes_labels(&object.labels));
        // A client that is cut off resumes from the last version that it has seen.
        objects.sort_by_key(|object| object.version);
        self.opening
            .extend(objects.into_iter().map(|object| Opening::Object(Change::Added, Arc::downgrade(object))));
        self.opening.extend(marks_end.then_some(Opening::EndOfState(state.version)));
        self.place = state.end();
    }

    /// Whether the mirror has every change since.
    fn resume_from(&mut self, version: u64) -> bool {
        let state = self.mirror.read();
        let last_known =
            state.events.iter().rposition(|event| event.version.is_some_and(|own| own <= version));
        self.place = state.dropped + last_known.map_or(0, |index| index as u64 + 1);
        self.known = version;
        version >= state.floor
    }

    /// The watch goes on from the mirror's present, whose version comes with them.
    fn changed_since(&mut self, namespace: Option<&str>, version: u64) -> (Vec<Arc<Object>>, u64) {
        let mirror = Arc::clone(&self.mirror);
        let state = mirror.read();
        self.place = state.end();
        let objects = self.objects_in(&state, namespace).into_iter();
        (objects.filter(|object| object.version > version).cloned().collect(), state.version)
    }

    /// Tells of each object once, as it is now.
    fn catch_up(&mut self, (changed, present): (Vec<Arc<Object>>, u64), history: History) {
        let created: HashSet<_> = history.created.into_iter().collect();
        let updated: HashSet<_> = history.updated.into_iter().collect();
        let mut steps = Vec::new();
        for removal in history.removed {
            if removal.version <= present && self.selector.passes_name(&removal.namespace, &removal.name) {
                steps.push((removal.version, Opening::Removed(Box::new(removal))));
            }
        }
        for object in changed {
            let key = (object.key.namespace.clone(), object.key.name.clone());
            let change = match (self.selector.passes_labels(&object.labels), created.contains(&key)) {
                (true, true) => Change::Added,
                (true, false) => Change::Modified,
                // Its earlier labels are not known, and may have passed.
                (false, false) if updated.contains(&key) => Change::Deleted,
                (false, _) => continue,
            };
            steps.push((object.version, Opening::Object(change, Arc::downgrade(&object))));
        }
        steps.sort_by_key(|(version, _)| *version);
        self.opening.extend(steps.into_iter().map(|(_, step)| step));
    }

    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        while !self.has_ended {
            let phase = self.phase.borrow_and_update().clone();
            let mut chunk = Vec::new();
            let progress = self.fill(&mut chunk);
            let now = Instant::now();
            self.has_ended = now >= self.ends_at || *self.is_stopping.borrow();
            match (&progress, phase) {
                (Err(fault), _) => self.fail(&mut chunk, fault),
                (_, Phase::Failed(fault)) => self.fail(&mut chunk, &fault),
                (Ok(Some(version)), _)
                    if self.next_bookmark.is_some_and(|due| due <= now || self.has_ended) =>
                {
                    let metadata = json!({"resourceVersion": self.known.max(*version).to_string()});
                    write_event(&mut chunk, "BOOKMARK", &self.format.bookmark(self.kind, metadata));
                    self.next_bookmark = Some(now + BOOKMARK_INTERVAL);
                }
                (Ok(_), Phase::Starting | Phase::Live) => {}
            }
            if !chunk.is_empty() {
                return Some(chunk);
            }
            if self.has_ended || progress == Ok(None) {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                _ = self.phase.changed() => {}
                _ = self.is_stopping.changed() => self.ends_at = now,
                () = sleep_until(self.next_bookmark.map_or(self.ends_at, |due| due.min(self.ends_at))) => {}
            }
        }
        None
    }

    fn fail(&mut self, chunk: &mut Vec<u8>, fault: &Status) {
        if fault.code == StatusCode::GONE {
            METRICS.expired_watches.inc();
        }
        write_event(chunk, "ERROR", &to_bytes(&fault.to_object()));
        self.has_ended = true;
    }

    /// Gives the mirror's version if the watch has now had everything.
    fn fill(&mut self, chunk: &mut Vec<u8>) -> Result<Option<u64>, Status> {
        let too_slow =
            || Status::expired("too old resource version: the watch has fallen behind: list again");
        while let Some(step) = self.opening.pop_front() {
            match step {
                Opening::Object(change, object) => {
                    self.write(chunk, change, &*object.upgrade().ok_or_else(too_slow)?)
                }
                Opening::Removed(removal) => {
                    let Removal { namespace, name, version } = *removal;
                    let metadata =
                        json!({"name": name, "namespace": namespace, "resourceVersion": version.to_string()});
                    let stub = json!({"kind": self.kind.name(), "apiVersion": self.kind.api_version(), "metadata": metadata});
                    write_event(chunk, Change::Deleted.word(), &self.format.one(self.kind, stub));
                }
                Opening::EndOfState(version) => {
                    let annotations = json!({"k8s.io/initial-events-end": "true"});
                    let metadata =
                        json!({"resourceVersion": version.to_string(), "annotations": annotations});
                    write_event(chunk, "BOOKMARK", &self.format.bookmark(self.kind, metadata));
                }
            }
            if chunk.len() >= CHUNK_BYTES {
                return Ok(None);
            }
        }
        self.opening.shrink_to_fit();
        self.memory = None;

        let state = self.mirror.read();
        let next = self.place.checked_sub(state.dropped).ok_or_else(too_slow)?;
        for event in state.events.range(next as usize..).take(MAX_SCANNED_EVENTS) {
            self.place += 1;
            if let Some(change) = self.change_in(event) {
                self.write(chunk, change, &event.object);
            }
            if chunk.len() >= CHUNK_BYTES {
                break;
            }
        }
        Ok((self.place == state.end()).then_some(state.version))
    }

    /// An object whose labels begin or cease to pass comes or goes.
    fn change_in(&self, event: &Event) -> Option<Change> {
        let Key { kind, namespace, name } = &event.object.key;
        let is_known = event.version.is_some_and(|version| version <= self.known);
        if is_known || *kind != self.kind || !self.selector.passes_name(namespace, name) {
            return None;
        }
        let passed = event.before.as_ref().is_some_and(|before| self.selector.passes_labels(&before.labels));
        let passes = !event.is_removal && self.selector.passes_labels(&event.object.labels);
        match (passed, passes) {
            (false, true) => Some(Change::Added),
            (true, true) => Some(Change::Modified),
            (true, false) => Some(Change::Deleted),
            (false, false) => None,
        }
    }

    fn write(&self, chunk: &mut Vec<u8>, change: Change, object: &Object) {
        match self.format {
            Format::Whole => write_event(chunk, change.word(), &object.json),
            format => write_event(chunk, change.word(), &format.one(self.kind, object.to_value())),
        }
    }
}
