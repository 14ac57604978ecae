//! The whole state at one frame. `codec` has its format, and a backup holds one.

pub(crate) mod codec;
pub(crate) mod evidence;
mod merge;
mod restore;
mod soundness;
pub(crate) mod staging;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandfleet_events::executor::Decision;
use sandfleet_events::frame::Head;
use sandfleet_events::{
    AutopilotSettings, Checkpoint, Digest, LogId, Pool, PoolId, RevocationProof, Sandbox, SchedulerSettings,
    Template, TenantId, TenantLimits, Timestamp, Token, TokenId, Versioned, Worker, WorkerId,
};
use serde::{Deserialize, Serialize};

use crate::keys::ring::Keys;
use crate::records::packed::{PackedRecord, Packer};
use crate::records::sandbox::SandboxRecord;
use crate::records::saved::Standing;
use crate::records::worker::WorkerRecord;
use crate::state::asset_table::AssetTable;
use crate::state::assets::Assets;
use crate::state::backlogs::StoredBacklog;
use crate::state::controls::Controls;
use crate::state::deletions::Deletions;
use crate::state::ended::EndedEntry;
use crate::state::jobs::Jobs;
use crate::state::keys::KeyRecord;
use crate::state::pools::PoolEntry;
use crate::state::region::{Position, RegionRecord};
use crate::state::spills::Spill;
use crate::state::used_ids::TenantsIds;
use crate::usage::ledger::Ledger;

#[derive(Default)]
pub struct Snapshot {
    pub(crate) header: Header,
    pub(crate) tenants: Vec<(TenantId, Versioned<TenantLimits>)>,
    pub(crate) tokens: Vec<(Arc<Token>, Digest)>,
    pub(crate) revoked: Vec<TokenId>,
    pub(crate) templates: Vec<Arc<Template>>,
    pub(crate) pools: Vec<(PoolId, PoolEntry)>,
    pub(crate) tombstones: Vec<WorkerId>,
    pub(crate) workers: Vec<Arc<WorkerRecord>>,
    /// All but those in `packed`.
    pub(crate) sandboxes: Vec<Arc<SandboxRecord>>,
    /// Only hibernated sandboxes.
    pub(crate) packed: Vec<PackedRecord>,
    pub(crate) ended: Vec<EndedEntry>,
    pub(crate) used_ids: Vec<TenantsIds>,
    pub(crate) spills: Vec<Spill>,
    pub(crate) outbox: Vec<(u64, Decision)>,
    pub(crate) backlogs: Vec<StoredBacklog>,
    pub(crate) keys: KeyRecord,
    /// None if a release of revision 1 stored it.
    pub(crate) usage: Option<Ledger>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Header {
    /// The stream's number for the frame, which the next four describe.
    sequence: u64,
    term: u64,
    index: u64,
    at: Timestamp,
    hash: Digest,
    pub region: RegionRecord,
    pub scheduler: Versioned<SchedulerSettings>,
    pub autopilot: Versioned<AutopilotSettings>,
    /// Set only in bytes. Here, unlike in a part of its own, a reader of revision 1 passes over it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    usage: Option<Ledger>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub deletions: Deletions,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revocations: Vec<RevocationProof>,
    /// A restore keeps the present ones, and never takes the backup's.
    #[serde(default, skip_serializing_if = "Jobs::is_empty")]
    pub jobs: Arc<Jobs>,
    #[serde(default, skip_serializing_if = "Assets::is_empty")]
    pub assets: Assets,
}

impl Header {
    pub fn new(position: Position, region: RegionRecord, controls: &Controls) -> Self {
        let (Head { term, index, at, hash }, sequence) = (position.head, position.frame_sequence);
        let (scheduler, autopilot) = (controls.scheduler.clone(), controls.autopilot.clone());
        let deletions = Arc::clone(&controls.deletions);
        let revocations = controls.tokens.revocations.clone();
        Self {
            usage: None,
            sequence,
            term,
            index,
            at,
            hash,
            region,
            scheduler,
            autopilot,
            deletions,
            revocations,
            jobs: Arc::clone(&controls.jobs),
            assets: controls.assets.clone(),
        }
    }
}

/// A snapshot as people read it. It has no secret.
#[derive(Debug, PartialEq, Serialize)]
pub struct State {
    pub log: Option<LogId>,
    pub index: u64,
    pub at: Timestamp,
    pub term: u64,
    pub scheduler: Versioned<SchedulerSettings>,
    pub autopilot: Versioned<AutopilotSettings>,
    pub tenants: BTreeMap<TenantId, Versioned<TenantLimits>>,
    pub tokens: Vec<Arc<Token>>,
    pub templates: Vec<Arc<Template>>,
    pub pools: Vec<Pool>,
    pub workers: Vec<Worker>,
    /// The live ones, oldest first.
    pub sandboxes: Vec<Sandbox>,
}

impl Snapshot {
    pub fn sequence(&self) -> u64 {
        self.header.sequence
    }

    pub fn head(&self) -> Head {
        let Header { term, index, at, hash, .. } = self.header;
        Head { term, index, at, hash }
    }

    /// False if a release of revision 1 stored it.
    pub fn has_usage(&self) -> bool {
        self.usage.is_some()
    }

    pub fn revision(&self) -> u32 {
        self.header.region.revision()
    }

    pub fn log_id(&self) -> Option<LogId> {
        self.header.region.log
    }

    pub fn templates(&self) -> &[Arc<Template>] {
        &self.templates
    }

    /// The images of the templates and of the live sandboxes.
    pub fn images_in_use(&self) -> BTreeSet<Digest> {
        let pinned = self.sandboxes.iter().filter_map(|sandbox| sandbox.image_in_use());
        let pinned = pinned.chain(self.packed.iter().filter_map(PackedRecord::image));
        self.templates.iter().map(|template| template.image).chain(pinned).collect()
    }

    /// Those that a restore of this snapshot would name. One that is spent is dropped then, so a backup need not hold it.
    pub fn checkpoints(&self) -> impl Iterator<Item = Arc<Checkpoint>> {
        let unspent = self.live_sandboxes().filter(|sandbox| sandbox.standing() != Some(Standing::Spent));
        let of_templates = self.templates.iter().filter_map(|template| template.checkpoint.clone());
        unspent.filter_map(|sandbox| sandbox.last_checkpoint().cloned()).chain(of_templates)
    }

    /// How many workers and live sandboxes the snapshot has.
    pub fn counts(&self) -> (u64, u64) {
        let whole = self.sandboxes.iter().filter(|sandbox| sandbox.state().is_live());
        (self.workers.len() as u64, (whole.count() + self.packed.len()) as u64)
    }

    /// A worker's sandboxes are then read into memory side by side, where the checks and each Worker go through them quickest.
    #[must_use]
    pub fn with_sandboxes_by_worker(mut self) -> Self {
        self.sandboxes.sort_by_cached_key(|sandbox| (sandbox.worker().cloned(), sandbox.uid));
        self
    }

    /// Encrypts what revision 1 left in the clear.
    pub fn encrypt_envs(&mut self, keys: &Keys) {
        self.sandboxes.iter_mut().for_each(|sandbox| keys.encrypt_clear_env(sandbox));
    }

    pub fn live_sandboxes(&self) -> impl Iterator<Item = Arc<SandboxRecord>> {
        let whole = self.sandboxes.iter().filter(|sandbox| sandbox.state().is_live()).cloned();
        whole.chain(self.packed.iter().map(PackedRecord::unpack))
    }

    /// Puts every sandbox into `sandboxes`, for a restore, which may change any.
    pub(crate) fn unpack(&mut self) {
        self.sandboxes.extend(std::mem::take(&mut self.packed).into_iter().map(|packed| packed.unpack()));
    }

    fn pack(&mut self) {
        let mut packer = Packer::default();
        self.sandboxes
            .retain(|sandbox| packer.pack(sandbox).map(|packed| self.packed.push(packed)).is_none());
    }

    pub fn show(&self) -> State {
        let Header { term, index, at, region, scheduler, autopilot, .. } = self.header.clone();
        let mut workers: Vec<_> = self.workers.iter().map(|worker| worker.show()).collect();
        workers.sort_by(|a, b| a.id.cmp(&b.id));
        let mut sandboxes: Vec<_> = self.live_sandboxes().collect();
        sandboxes.sort_by_key(|sandbox| sandbox.arrival);
        State {
            log: region.log,
            index,
            at,
            term,
            scheduler,
            autopilot,
            tenants: self.tenants.iter().cloned().collect(),
            tokens: self.tokens.iter().map(|(token, _)| Arc::clone(token)).collect(),
            templates: self.templates.clone(),
            pools: self.pools.iter().map(|(id, entry)| entry.show(id)).collect(),
            workers,
            sandboxes: sandboxes.iter().map(|sandbox| sandbox.show()).collect(),
        }
    }
}
