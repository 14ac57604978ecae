//! A restore rewrites nothing. The leader lays the backup over the present state, and logs the result in chunks.

use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use sandfleet_events::{ApiError, Fields, Restored, Role, SandboxUid, StoredEnv, TenantId, Timestamp};

use super::Snapshot;
use super::codec::SnapshotError;
use super::evidence::{RestoreEvidence, SinceBackup};
use crate::records::packed::Packer;
use crate::records::sandbox::SandboxRecord;
use crate::state::asset_table::AssetTable;
use crate::state::deletions::{Deletion, Deletions};
use crate::state::templates::Templates;
use crate::state::tokens::{MAX_REVOCATIONS, is_lasting_admin};
use crate::usage::ledger::Ledger;

/// A sandbox outlives few restores.
const MAX_MERGED_LOGS: usize = 8;

impl Snapshot {
    /// What was ended for good stays so, what runs now runs on, and what nobody can vouch for is held back.
    /// The caller fills in the summary's `index` and `is_caller_revoked`.
    pub(crate) fn laid_over(
        mut self,
        mut present: Self,
        evidence: RestoreEvidence,
        now: Timestamp,
    ) -> Result<(Self, Restored), ApiError> {
        self.unpack();
        present.unpack();
        let since_backup = evidence.since_backup(&self, &present);
        if let Some(usage) = &mut self.usage {
            usage.is_final = since_backup.is_final;
        }
        if !since_backup.is_own_past && self.header.region.log == present.header.region.log {
            Ledger::note_lost_frames(&mut self.usage, present.usage.as_ref(), self.header.at);
        }
        let in_backup: HashSet<_> = self.sandboxes.iter().map(|sandbox| sandbox.uid).collect();
        let deletions = self.merge_deletions(&mut present, &since_backup);
        self.merge_fleet(&mut present, &since_backup, now);
        self.merge_header(&present, &since_backup, now);
        self.header.deletions = deletions;
        self.outbox.clone_from(&present.outbox);
        self.tombstones.extend(present.tombstones.iter().cloned());
        self.spills.extend(present.spills.iter().cloned());
        self.spills.sort();
        self.spills.dedup();
        if since_backup.is_own_past {
            self.used_ids.clear();
            self.backlogs.clear();
        }
        self.used_ids.append(&mut present.used_ids);
        let tenants: BTreeMap<_, _> = present.tenants.iter().cloned().chain(self.tenants).collect();
        self.tenants = tenants.into_iter().collect();
        // A backup may lack its layers, so only those of the present templates are sure to be stored.
        let templates: Templates =
            self.templates.into_iter().chain(present.templates.iter().cloned()).collect();
        self.templates = templates.iter().cloned().collect();
        self.merge_tokens(&present, &since_backup);

        let (workers, live) = self.counts();
        let sandboxes =
            self.live_sandboxes().filter(|sandbox| in_backup.contains(&sandbox.uid)).count() as u64;
        let summary = Fields::<Restored> {
            index: 0,
            workers,
            sandboxes,
            newer_sandboxes: live - sandboxes,
            held_tokens: self.tokens.iter().filter(|(token, _)| token.held).count() as u64,
            held_claims: self.live_sandboxes().filter(|claim| claim.is_held()).count() as u64,
            is_caller_revoked: false,
            blobs: 0,
            missing_blobs: Vec::new(),
        };
        if present.has_admin() && !self.has_admin() {
            return Err(ApiError::conflict(
                "the backup, or a server that outlived it, says that this region's admin token was revoked, \
                 and no other could be trusted: run `sandfleet token create --role admin`, and restore with that",
            ));
        }
        // A server of revision 1 would neither hold anything back, nor know the event that approves it.
        if self.revision() < 2 && summary.held_tokens + summary.held_claims > 0 {
            return Err(ApiError::conflict(
                "the backup is of another log, and this one is still at revision 1: finish the upgrade first",
            ));
        }
        // What no server could read back must never be committed.
        self.check().map_err(|fault| ApiError::invalid(SnapshotError::Unsound(fault).to_string()))?;
        self.pack();
        Ok((self, summary.into()))
    }

    fn has_admin(&self) -> bool {
        self.tokens.iter().any(|(token, _)| is_lasting_admin(token))
    }

    fn merge_header(&mut self, present: &Self, since_backup: &SinceBackup, now: Timestamp) {
        let backup = std::mem::replace(&mut self.header, present.header.clone());
        self.header.scheduler = backup.scheduler;
        self.header.autopilot = backup.autopilot;
        self.header.assets = backup.assets;
        self.header.assets.merge(&present.header.assets, since_backup.is_own_past);
        let region = &mut self.header.region;
        region.arrival_offset = region.arrival_offset.max(self.sandboxes.len() as u64);
        // Claims start their wait again, since no worker may be able to take them yet.
        region.milestones.resumed_at = now;
        if since_backup.is_own_past {
            return;
        }
        region.milestones.restored_at = Some(now);
        let used = region.lineage.filter(|_| !present.workers.is_empty());
        region.lineage = backup.region.lineage.or(region.lineage);
        let logs = [backup.region.merged_logs, std::mem::take(&mut region.merged_logs), Vec::from_iter(used)];
        region.merged_logs = last_distinct(logs.concat(), MAX_MERGED_LOGS);
        let revocations = [backup.revocations, std::mem::take(&mut self.header.revocations)];
        self.header.revocations = last_distinct(revocations.concat(), MAX_REVOCATIONS);
    }

    /// A deleted tenant stays deleted. Either state loses what it has of one whose deletion it does not know.
    fn merge_deletions(&mut self, present: &mut Self, since_backup: &SinceBackup) -> Deletions {
        let mut all = (*present.header.deletions).clone();
        let in_backup = self.header.deletions.iter().map(|(name, deletion)| (name.clone(), deletion.at));
        for (name, at) in in_backup.chain(since_backup.deletions.iter().cloned()) {
            if all.get(&name).is_none_or(|known| known.at < at) {
                all.insert(name, Deletion { at, index: present.header.index });
            }
        }
        self.forget_deleted(&all, since_backup.is_own_past);
        present.forget_deleted(&all, false);
        Arc::new(all)
    }

    /// What was made after the deletion is a later tenant's, and stays.
    fn forget_deleted(&mut self, all: &BTreeMap<TenantId, Deletion>, predates_all: bool) {
        let known = Arc::clone(&self.header.deletions);
        let is_gone = |name: Option<&TenantId>, made_at: Timestamp| {
            let Some((name, deletion)) = name.and_then(|name| all.get_key_value(name)) else { return false };
            let is_new = known.get(name).is_none_or(|known| known.at != deletion.at);
            is_new && (predates_all || made_at <= deletion.at)
        };
        let taken_at = self.header.at;
        self.tenants.retain(|(name, _)| !is_gone(Some(name), taken_at));
        self.used_ids.retain(|(name, _)| !is_gone(Some(name), taken_at));
        self.spills.retain(|spill| !is_gone(Some(&spill.key.tenant), taken_at));
        self.templates.retain(|template| !is_gone(template.tenant.as_ref(), template.created_at));
        self.header.assets.forget(&|tenant, made_at| is_gone(Some(tenant), made_at));
        self.sandboxes.retain(|sandbox| !is_gone(Some(&sandbox.key.tenant), sandbox.created_at));
        let tokens =
            self.tokens.extract_if(.., |(token, _)| is_gone(token.tenant.as_ref(), token.created_at));
        self.revoked.extend(tokens.map(|(token, _)| token.id.clone()));
    }

    /// Agents' tokens are not held back, since the agents are who must be asked.
    fn merge_tokens(&mut self, present: &Self, since_backup: &SinceBackup) {
        self.revoked.extend(present.revoked.iter().chain(&since_backup.revoked).cloned());
        if since_backup.is_own_past {
            self.tokens.clear();
        }
        for (token, _) in &mut self.tokens {
            Arc::make_mut(token).held =
                token.role != Role::Agent && !since_backup.good_tokens.contains(&token.id);
        }
        let (revoked, gone): (HashSet<_>, HashSet<_>) =
            (self.revoked.iter().collect(), self.tombstones.iter().collect());
        let (mut ids, mut workers) = (HashSet::new(), HashSet::new());
        let tokens = present.tokens.iter().chain(&self.tokens).filter(|(token, _)| {
            !revoked.contains(&token.id)
                && ids.insert(&token.id)
                && token.worker.as_ref().is_none_or(|worker| !gone.contains(worker) && workers.insert(worker))
        });
        self.tokens = tokens.cloned().collect();
    }

    /// Takes out the `env` values, and the salts by which they could be guessed.
    pub fn take_envs(&mut self) -> Vec<(SandboxUid, Arc<StoredEnv>)> {
        let mut packer = Packer::default();
        for packed in &mut self.packed {
            let mut sandbox = Arc::unwrap_or_clone(packed.unpack());
            if sandbox.env_fingerprint.take().is_some() {
                *packed = packer.pack(&sandbox).expect("it was packed before");
            }
        }
        let with_env = self.sandboxes.iter_mut().filter(|sandbox| sandbox.env_fingerprint.is_some());
        let take = |sandbox: &mut SandboxRecord| {
            sandbox.env_fingerprint = None;
            Some((sandbox.uid, sandbox.env.take()?))
        };
        with_env.map(Arc::make_mut).filter_map(take).collect()
    }
}

fn last_distinct<T: Copy + Eq + Hash>(mut uids: Vec<T>, most: usize) -> Vec<T> {
    let mut seen = HashSet::new();
    uids.retain(|uid| seen.insert(*uid));
    uids.split_off(uids.len().saturating_sub(most))
}
