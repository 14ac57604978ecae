//! The events with which a term begins: the election, what an empty log is seeded with, and a restore.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rand::RngExt;
use rand::rngs::StdRng;
use sandfleet_events::frame::Head;
use sandfleet_events::{
    ApiError, Digest, Event, LogId, OperatorChange, PoolChange, PoolEvent, RegionChange, Restored,
    SandboxUid, ServerId, StoredEnv, Timestamp, TokenId,
};

use crate::keys::ring::{RegionKeys, keys_changed};
use crate::settings::Settings;
use crate::snapshot::Snapshot;
use crate::snapshot::evidence::RestoreEvidence;
use crate::view::View;

pub struct Election<'a> {
    pub server: &'a ServerId,
    /// Logged if the log has no token yet.
    pub first_token: Option<Digest>,
    /// An empty log begins in this revision.
    pub first_revision: u32,
    pub region_keys: &'a RegionKeys,
    pub settings: &'a Settings,
    pub view: &'a View,
}

impl Election<'_> {
    pub fn events(&self, term: u64, now: Timestamp, random: &mut StdRng) -> Vec<Event> {
        let log = self.view.log_id().unwrap_or_else(|| LogId::new(random.random()));
        let election = RegionChange::LeaderElected { server: self.server.clone(), term, log }.into();
        [election].into_iter().chain(self.seeds()).chain(self.seed_key(now, random)).collect()
    }

    /// A data key, if the log may have one and this server can open none.
    fn seed_key(&self, now: Timestamp, random: &mut StdRng) -> Option<Event> {
        let (ring, is_new) = (self.view.key_ring(), self.view.log_id().is_none());
        let revision = if is_new { self.first_revision } else { self.view.revision() };
        if revision < 2 || self.region_keys.open(Arc::clone(&ring)).current().is_some() {
            return None;
        }
        let mut ring = self.region_keys.rotate(&ring, now, random);
        ring.signs_access |= is_new;
        Some(keys_changed(ring.into(), None))
    }

    /// What the log must have, and lacks.
    fn seeds(&self) -> Vec<Event> {
        let mut seeds = Vec::new();
        if self.view.log_id().is_none() && self.first_revision > self.view.revision() {
            seeds.push(RegionChange::RevisionRaised { revision: self.first_revision }.into());
        }
        if let Some(digest) = self.first_token.filter(|_| !self.view.has_tokens()) {
            seeds.push(RegionChange::TokenSeeded { digest }.into());
        }
        for (pool, settings) in self.settings.pools.iter().filter(|_| self.view.log_id().is_none()) {
            let change = PoolChange::Configured { settings: Arc::clone(settings) };
            seeds.push(PoolEvent::new(pool.clone(), change).into());
        }
        if self.view.scheduler().create_index == 0 {
            let settings = self.settings.scheduler.clone();
            seeds.push(OperatorChange::SchedulerConfigured { settings }.asked_by(None));
            seeds.push(OperatorChange::AutopilotConfigured { settings: Default::default() }.asked_by(None));
        }
        seeds
    }
}

/// A backup that has been laid over the present state, and is ready to be logged.
pub struct PreparedRestore {
    /// The caller fills in `index` and `is_caller_revoked`.
    pub summary: Restored,
    merged: Snapshot,
    envs: Vec<(SandboxUid, Arc<StoredEnv>)>,
    backup: Head,
}

impl PreparedRestore {
    /// With `is_forced`, even while sandboxes live.
    pub fn new(
        view: &View,
        backup: Snapshot,
        evidence: RestoreEvidence,
        is_forced: bool,
        region_keys: &RegionKeys,
        now: Timestamp,
    ) -> Result<Self, ApiError> {
        let (theirs, ours) = (backup.revision(), view.revision());
        if theirs > ours {
            return Err(ApiError::conflict(format!(
                "the backup has revision {theirs}, and the log is still at {ours}: finish the upgrade first. \
                 `sandfleet doctor` names who has yet to be upgraded"
            )));
        }
        view.check_may_restore(is_forced)?;
        let head = backup.head();
        let (mut merged, summary) = backup.laid_over(view.snapshot(), evidence, now)?;
        merged.encrypt_envs(&region_keys.open(view.key_ring()));
        Ok(Self { summary, envs: merged.take_envs(), merged, backup: head })
    }

    pub fn events(&self, asked_by: Option<TokenId>) -> impl Iterator<Item = Event> {
        let chunks = self
            .merged
            .pieces()
            .map(|piece| OperatorChange::RestoreChunk { data: BASE64_STANDARD.encode(piece) });
        let envs = self.envs.iter().map(|(uid, env)| OperatorChange::RestoreEnv {
            uid: *uid,
            env_digest: env.digest(),
            env: Some(Arc::clone(env)),
        });
        let commit = OperatorChange::Restored { backup_index: self.backup.index, backup_at: self.backup.at };
        chunks.chain(envs).map(|change| change.asked_by(None)).chain([commit.asked_by(asked_by)])
    }
}
