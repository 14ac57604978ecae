//! The fleet's changes, as those of objects.

use std::collections::{BTreeMap, HashSet};

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use sandfleet_events::{
    ApiError, ErrorCode, FeedItem, MAX_PAGE_SIZE, ManifestChange, ManifestContent, ManifestKind, Reason,
    SandboxId, SandboxState, TenantId,
};

use super::document::{Record, manifest_kind};
use super::manifests::{self, Changes};
use super::render;
use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::status::Status;
use crate::store::{History, Removal, Update};

/// A watch that would have to catch up on more objects is better off with a new list.
const MAX_CAUGHT_UP: usize = 2048;
const READS_AT_ONCE: usize = 16;

fn kinds_in(kind: ManifestKind) -> impl Iterator<Item = Kind> {
    Kind::ALL.into_iter().filter(move |own| manifest_kind(*own) == kind)
}

fn removed(kind: Kind, tenant: &TenantId, name: &str, version: u64) -> Update {
    Update::Removed {
        kind,
        removal: Removal { namespace: tenant.to_string(), name: name.to_owned(), version },
    }
}

struct Follower {
    fleet: Fleet,
    changes: Changes,
    /// Where the stream of changes has begun.
    began_at: u64,
    /// What was read together with that.
    early: Vec<ManifestChange>,
    /// The kinds that are still to be listed, last first.
    unlisted: Vec<ManifestKind>,
    page_token: Option<String>,
    /// The list may be ahead of the stream, and no index is announced until the stream has caught up with it.
    listed_through: u64,
    /// The changes since the last index.
    frame: Vec<ManifestChange>,
}

pub fn follow(fleet: Fleet) -> BoxStream<'static, Result<Update, Status>> {
    let batches = stream::once(Follower::begin(fleet)).map_ok(|follower| {
        stream::try_unfold(follower, |mut follower| async move {
            let updates = follower.next().await?;
            Ok::<_, ApiError>(Some((stream::iter(updates).map(Ok::<_, ApiError>), follower)))
        })
    });
    batches.try_flatten().try_flatten().map_err(Status::from).boxed()
}

impl Follower {
    async fn begin(fleet: Fleet) -> Result<Self, ApiError> {
        let mut changes = Changes::open(&fleet, false).await?;
        let early = changes.next().await?;
        let Some(&ManifestChange::Reached(began_at)) = early.first() else {
            return Err(ApiError::unavailable("the fleet's stream of changes does not say where it begins"));
        };
        let unlisted = vec![ManifestKind::Sandbox, ManifestKind::Template, ManifestKind::WarmPool];
        Ok(Self {
            fleet,
            changes,
            began_at,
            early,
            unlisted,
            page_token: None,
            listed_through: began_at,
            frame: Vec::new(),
        })
    }

    async fn next(&mut self) -> Result<Vec<Update>, ApiError> {
        let mut updates = Vec::new();
        if let Some(&kind) = self.unlisted.last() {
            let page =
                manifests::list(&self.fleet, kind, true, MAX_PAGE_SIZE, self.page_token.as_deref()).await?;
            self.page_token = page.next_page_token;
            if self.page_token.is_none() {
                self.unlisted.pop();
            }
            for mut record in page.items {
                // Its own version may be too early, and a watch from a later one would then miss its last change.
                if matches!(record.manifest.content, ManifestContent::Spec(_)) {
                    record.manifest.modify_index = self.began_at;
                }
                self.listed_through = self.listed_through.max(record.manifest.modify_index);
                updates.extend(updates_of(&record));
            }
            return Ok(updates);
        }
        let changes =
            if self.early.is_empty() { self.changes.next().await? } else { std::mem::take(&mut self.early) };
        for change in changes {
            match change {
                ManifestChange::Reached(index) => {
                    updates.extend(last_of_each(std::mem::take(&mut self.frame)).flat_map(updates_for));
                    updates.extend((index >= self.listed_through).then_some(Update::Reached(index)));
                }
                change => self.frame.push(change),
            }
        }
        Ok(updates)
    }
}

/// What one commit does to an object is one change, so a new Sandbox is first seen with its deadline.
fn last_of_each(frame: Vec<ManifestChange>) -> impl Iterator<Item = ManifestChange> {
    let mut later = HashSet::new();
    let is_last = |change: &ManifestChange| match change {
        ManifestChange::Saved(manifest) => later.insert((manifest.key.clone(), manifest.uid)),
        _ => true,
    };
    let kept: Vec<_> = frame.into_iter().rev().filter(is_last).collect();
    kept.into_iter().rev()
}

fn updates_for(change: ManifestChange) -> Vec<Update> {
    match change {
        ManifestChange::Saved(manifest) => {
            let record = Record::new(*manifest);
            if is_midway(&record) { Vec::new() } else { updates_of(&record).collect() }
        }
        ManifestChange::Removed { key, name, index } => {
            kinds_in(key.kind).map(|kind| removed(kind, &key.tenant, &name, index)).collect()
        }
        ManifestChange::Reached(_) => Vec::new(),
    }
}

/// Whether another change follows at once: it is just being placed, renewed or deleted.
fn is_midway(record: &Record) -> bool {
    let document = &record.document;
    record.manifest.status.as_ref().is_some_and(|status| match status.state {
        SandboxState::Pending => status.message.is_none() && !document.is_due(),
        SandboxState::Running => document.must_renew && !document.must_switch && document.problem.is_none(),
        _ => status.reason == Some(Reason::Released) && !document.has_expired,
    })
}

fn updates_of(record: &Record) -> impl Iterator<Item = Update> {
    let manifest = &record.manifest;
    kinds_in(manifest.key.kind).filter_map(move |kind| match render::object(record, kind) {
        Some(object) => Some(Update::Saved { kind, object }),
        None => record
            .document
            .get(kind)
            .map(|_| removed(kind, &manifest.key.tenant, &manifest.name, manifest.modify_index)),
    })
}

/// What the feed has said of one id.
#[derive(Default)]
struct Mentions {
    name: Option<String>,
    was_claimed: bool,
    was_saved: bool,
    ended_at: Option<u64>,
    deleted_at: Option<u64>,
}

fn mention(item: &FeedItem, kind: Kind, all: &mut BTreeMap<(TenantId, SandboxId), Mentions>) -> Option<()> {
    let text = |field: &str| item.fields.get(field)?.as_str();
    let is_about_manifest = item.kind.starts_with("Manifest");
    if is_about_manifest && text("kind")?.parse() != Ok(manifest_kind(kind)) {
        return None;
    }
    let id = text(if is_about_manifest { "id" } else { "sandbox" })?.parse().ok()?;
    let mentions = all.entry((text("tenant")?.parse().ok()?, id)).or_default();
    match item.kind.as_str() {
        "ManifestSaved" => mentions.was_saved = true,
        "ManifestDeleted" => {
            mentions.deleted_at = Some(item.index);
            mentions.name = text("name").map(str::to_owned);
        }
        "SandboxClaimed" => mentions.was_claimed = true,
        _ => mentions.ended_at = Some(item.index),
    }
    Some(())
}

pub async fn history(fleet: &Fleet, kind: Kind, version: u64) -> Result<History, Status> {
    let too_old = || Status::expired(format!("too old resource version: {version}"));
    let types = match kind {
        Kind::Sandbox => "ManifestSaved,ManifestDeleted,SandboxClaimed,SandboxEnded,SandboxCrashed,Restored",
        _ => "ManifestSaved,ManifestDeleted,Restored",
    };
    let feed = fleet.feed(&[("from", &version.to_string()), ("follow", "false"), ("type", types)]).await;
    let mut feed =
        feed.map_err(|error| if error.code == ErrorCode::Invalid { too_old() } else { error.into() })?;
    let mut all = BTreeMap::new();
    while let Some(items) = feed.try_next().await? {
        for item in &items {
            mention(item, kind, &mut all);
        }
        if all.len() > MAX_CAUGHT_UP || items.iter().any(|item| item.kind == "Restored") {
            return Err(too_old());
        }
    }
    let read = |((tenant, id), mentions): ((TenantId, SandboxId), Mentions)| {
        let fleet = fleet.in_tenant(tenant.clone());
        async move {
            Ok::<_, ApiError>((manifests::get(&fleet, manifest_kind(kind), &id).await?, tenant, id, mentions))
        }
    };
    let reads: Vec<_> = all.into_iter().filter(|((tenant, _), _)| fleet.shows(tenant)).map(read).collect();
    let (mut reads, mut history) = (stream::iter(reads).buffered(READS_AT_ONCE), History::default());
    while let Some((present, tenant, id, mentions)) = reads.try_next().await? {
        let name = present.as_ref().map(|record| record.manifest.name.clone());
        let name = name.or(mentions.name).unwrap_or_else(|| id.to_string());
        let present = present.filter(|record| render::object(record, kind).is_some());
        let is_new = present.as_ref().is_some_and(|record| {
            let is_stored = matches!(record.manifest.content, ManifestContent::Document { .. });
            mentions.was_claimed || is_stored && record.manifest.create_index > version
        });
        if let Some(version) = mentions.deleted_at.or(mentions.ended_at.filter(|_| present.is_none())) {
            history.removed.push(Removal { namespace: tenant.to_string(), name: name.clone(), version });
        }
        if is_new {
            history.created.push((tenant.to_string(), name));
        } else if mentions.was_saved && present.is_some() {
            history.updated.push((tenant.to_string(), name));
        }
    }
    history.removed.sort_by_key(|removal| removal.version);
    Ok(history)
}
