//! Does what a write had to leave for later. Each step follows from the manifest alone and is guarded by its version,
//! so any number of replicas may do the same, and a new one goes on where another has stopped.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use axum::http::Method;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sandfleet_bus::internal::Backoff;
use sandfleet_events::{
    ApiError, MAX_PAGE_SIZE, ManifestChange, ManifestKey, ManifestKind, Reason, Sandbox, SandboxState,
    TenantId, Timestamp, backoff,
};

use super::document::{Document, Problem, Record, generation_of};
use super::lease::{Lease, lifecycle, now};
use super::manifests::{self, Changes};
use super::{pools, sandboxes};
use crate::fleet::Fleet;
use crate::kind::Kind;

const STEPS_AT_ONCE: usize = 32;
/// So that one tenant's slow pulls hold up no other's steps.
const STEPS_OF_ONE_TENANT: usize = 8;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(5);
/// Workers tell of their warm sandboxes in heartbeats, which are not logged.
const POOL_INTERVAL: Duration = Duration::from_secs(1);
/// The write that has made a change due applies it itself, if it can.
const WRITERS_TURN: Duration = Duration::from_secs(3);
const IDLE_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Start,
    Apply,
    Expire,
    Release,
    Delete,
    Refresh,
}

/// What the record needs next, and when.
fn next_step(record: &Record) -> Option<(Timestamp, Step)> {
    let document = &record.document;
    let kind = if document.claim.is_some() { Kind::Claim } else { Kind::Sandbox };
    let object = document.get(kind)?;
    let at_once = |step| Some((Timestamp::MIN, step));
    match record.manifest.key.kind {
        ManifestKind::Sandbox => {}
        ManifestKind::Template => return None,
        ManifestKind::WarmPool => return at_once(Step::Refresh),
    }
    let lifecycle = lifecycle(kind, object);
    let deletes = lifecycle["shutdownPolicy"].as_str().is_some_and(|policy| policy != "Retain");
    let shutdown_time = Lease::in_document(document).shutdown_time.map(Timestamp::rounded_up_to_second);
    let expiry = shutdown_time.map(|time| (time, Step::Expire));
    let or_expiry = |step| expiry.filter(|(time, _)| *time <= now()).or(at_once(step));
    match record.manifest.status.as_ref() {
        Some(status) if document.has_expired && status.state.is_live() => at_once(Step::Release),
        _ if record.has_expired() => at_once(Step::Delete).filter(|_| deletes),
        Some(status) if status.reason == Some(Reason::Released) => at_once(Step::Delete),
        Some(status) if !status.state.is_live() => {
            let kept_for = lifecycle["ttlSecondsAfterFinished"].as_u64().map(Duration::from_secs);
            let end = shutdown_time.or(status.deadline).or(Some(status.since)).filter(|_| deletes);
            Some((kept_for.map(|ttl| status.since + ttl).into_iter().chain(end).min()?, Step::Expire))
        }
        None if document.wants_suspension() => expiry,
        None => or_expiry(Step::Start),
        Some(_) if document.is_due() => or_expiry(Step::Apply),
        Some(status) => expiry.filter(|_| status.state == SandboxState::Paused),
    }
}

/// When to look at a manifest again.
enum Next {
    Never,
    At(Timestamp),
    /// A pull is under way. Its failure is kept only for a moment, so it is asked after often.
    Soon,
    /// After a delay that grows, but no later than this.
    Retry(Option<Timestamp>),
}

async fn take_step(fleet: &Fleet, key: &ManifestKey) -> Result<Next, ApiError> {
    let Some(record) = manifests::get(fleet, key.kind, &key.id).await? else { return Ok(Next::Never) };
    let step = match next_step(&record) {
        None => return Ok(Next::Never),
        Some((time, _)) if now() < time => return Ok(Next::At(time)),
        Some((_, step)) => step,
    };
    let retry =
        Next::Retry(Lease::in_document(&record.document).shutdown_time.map(Timestamp::rounded_up_to_second));
    let after = |problem: Problem, retry| if problem.reason.is_none() { Next::Soon } else { retry };
    // Whatever a step changes comes back as a change, and so leads to the next.
    Ok(match step {
        Step::Start => {
            sandboxes::start(fleet, &record).await?.map_or(Next::Never, |problem| after(problem, retry))
        }
        Step::Apply => match sandboxes::apply(fleet, &record).await {
            Ok(applied) if applied.as_ref().is_none_or(|applied| !applied.document.is_due()) => Next::Never,
            _ => retry,
        },
        Step::Expire => {
            record.check_is_whole()?;
            let expired = Document { has_expired: true, ..record.document.clone() };
            manifests::save(fleet, key.kind, &record.write_of(&expired)).await.map(|_| Next::Never)?
        }
        Step::Release => {
            let (path, uid) = (format!("sandboxes/{}", key.id), record.sandbox_uid());
            fleet.call::<Sandbox>(Method::DELETE, &path, &[("uid", uid.as_str())], &()).await?;
            Next::Never
        }
        Step::Delete => {
            manifests::delete(fleet, key.kind, &key.id, record.manifest.uid).await.map(|()| Next::Never)?
        }
        Step::Refresh => match pools::refresh(fleet, &record).await? {
            Some(problem) => after(problem, retry),
            None if record.document.object.as_ref().is_some_and(|pool| pools::replicas_of(pool) == 0) => {
                Next::At(now() + IDLE_INTERVAL)
            }
            None => Next::At(now() + POOL_INTERVAL),
        },
    })
}

/// The manifests that need a step, and when. It is made anew from a list whenever the stream of changes breaks.
#[derive(Default)]
struct Agenda {
    due_at: BTreeMap<ManifestKey, Timestamp>,
    /// A tenant that has nothing planned has no entry.
    by_time: BTreeMap<TenantId, BTreeSet<(Timestamp, ManifestKey)>>,
    under_way: HashSet<ManifestKey>,
    /// How often in a row each has failed.
    failures: BTreeMap<ManifestKey, u32>,
}

impl Agenda {
    /// An earlier time stands.
    fn plan(&mut self, key: ManifestKey, time: Timestamp) {
        if self.due_at.get(&key).is_none_or(|&planned| time < planned) {
            self.forget(&key);
            self.due_at.insert(key.clone(), time);
            self.by_time.entry(key.tenant.clone()).or_default().insert((time, key));
        }
    }

    fn forget(&mut self, key: &ManifestKey) {
        let Some((time, own)) = self.due_at.remove(key).zip(self.by_time.get_mut(&key.tenant)) else {
            return;
        };
        own.remove(&(time, key.clone()));
        if own.is_empty() {
            self.by_time.remove(&key.tenant);
        }
    }

    fn note(&mut self, record: &Record) {
        let (key, document) = (&record.manifest.key, &record.document);
        let Some((time, step)) = next_step(record) else {
            self.failures.remove(key);
            return self.forget(key);
        };
        let is_observed =
            || document.stock.map(|stock| stock.generation) == document.object.as_ref().map(generation_of);
        // The notes that a step leaves must not set off the same step at once.
        let is_planned = self.under_way.contains(key) || self.due_at.contains_key(key);
        let delay = match step {
            Step::Start if document.problem.is_some() && is_planned => return,
            Step::Refresh if is_observed() && is_planned => return,
            Step::Apply if document.must_renew || record.state() == Some(SandboxState::Paused) => {
                WRITERS_TURN
            }
            Step::Apply => FIRST_RETRY_DELAY,
            _ => Duration::ZERO,
        };
        self.plan(key.clone(), time.max(now() + delay));
    }

    /// A template or a pool has come or changed, and may be what the tenant's other objects have failed for.
    fn retry_those_beside(&mut self, changed: &ManifestKey) {
        let first = ManifestKey {
            kind: ManifestKind::Sandbox,
            id: "0".parse().expect("it is the least id"),
            ..changed.clone()
        };
        let own =
            self.failures.range(first..).map(|(key, _)| key).take_while(|key| key.tenant == changed.tenant);
        for key in own.filter(|key| key.kind != changed.kind).cloned().collect::<Vec<_>>() {
            self.plan(key, now());
        }
    }

    /// The earliest step that need not wait for one under way.
    fn first(&self) -> Option<&(Timestamp, ManifestKey)> {
        let has_room = |tenant: &TenantId| {
            self.under_way.len() < STEPS_AT_ONCE
                && self.under_way.iter().filter(|key| key.tenant == *tenant).count() < STEPS_OF_ONE_TENANT
        };
        let open = self.by_time.iter().filter(|(tenant, _)| has_room(tenant));
        open.filter_map(|(_, own)| own.iter().find(|(_, key)| !self.under_way.contains(key))).min()
    }

    fn begin_due(&mut self) -> Option<ManifestKey> {
        let (_, key) = self.first().filter(|(time, _)| *time <= now())?.clone();
        self.forget(&key);
        self.under_way.insert(key.clone());
        Some(key)
    }

    fn end(&mut self, key: ManifestKey, next: Next) {
        self.under_way.remove(&key);
        let failures = self.failures.remove(&key).unwrap_or(0);
        match next {
            Next::Never => {}
            Next::At(time) => self.plan(key, time),
            Next::Soon => {
                self.failures.insert(key.clone(), failures);
                self.plan(key, now() + FIRST_RETRY_DELAY);
            }
            Next::Retry(latest) => {
                let time = now() + backoff(FIRST_RETRY_DELAY, failures, MAX_RETRY_DELAY);
                self.failures.insert(key.clone(), failures.saturating_add(1));
                self.plan(
                    key,
                    latest.filter(|&latest| now() < latest).map_or(time, |latest| latest.min(time)),
                );
            }
        }
    }
}

pub async fn run(fleet: Fleet) {
    let mut delays = Backoff::new(FIRST_RETRY_DELAY / 4, MAX_RECONNECT_DELAY);
    loop {
        let Err(error) = follow(&fleet, &mut delays).await;
        tracing::debug!("the objects are not looked after for now: {error}");
        delays.wait().await;
    }
}

async fn follow(fleet: &Fleet, delays: &mut Backoff) -> Result<std::convert::Infallible, ApiError> {
    let mut changes = Changes::open(fleet, true).await?;
    let mut agenda = Agenda::default();
    for kind in [ManifestKind::WarmPool, ManifestKind::Sandbox] {
        let mut token = Some(String::new());
        while let Some(next) = token {
            let page = manifests::list(fleet, kind, false, MAX_PAGE_SIZE, Some(&next)).await?;
            page.items.iter().for_each(|record| agenda.note(record));
            token = page.next_page_token;
        }
    }
    delays.reset();
    let mut steps = FuturesUnordered::new();
    loop {
        while let Some(key) = agenda.begin_due() {
            let fleet = fleet.in_tenant(key.tenant.clone());
            steps.push(async move {
                let next = take_step(&fleet, &key).await.unwrap_or_else(|error| {
                    tracing::debug!(tenant = %key.tenant, id = %key.id, "a step will be tried again: {error}");
                    Next::Retry(Some(now() + MAX_RECONNECT_DELAY))
                });
                (key, next)
            });
        }
        let pause = agenda.first().map_or(IDLE_INTERVAL, |(time, _)| time.since(now()).min(IDLE_INTERVAL));
        tokio::select! {
            Some((key, next)) = steps.next() => agenda.end(key, next),
            () = tokio::time::sleep(pause) => {}
            batch = changes.next() => for change in batch? {
                let ManifestChange::Saved(manifest) = change else { continue };
                if fleet.shows(&manifest.key.tenant) {
                    let record = Record::new(*manifest);
                    agenda.note(&record);
                    let stock = record.document.stock.map(|stock| stock.generation);
                    let is_written = stock != record.document.object.as_ref().map(generation_of);
                    if record.manifest.key.kind != ManifestKind::Sandbox && is_written {
                        agenda.retry_those_beside(&record.manifest.key);
                    }
                }
            },
        }
    }
}
