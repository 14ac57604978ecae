//! The whole state at one frame. A snapshot and a backup are both an image, in the format of `codec`.

mod codec;
mod fleet;
mod restore;
mod soundness;
mod witnesses;

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::executor::Decision;
use sandfleet_events::frame::Head;
use sandfleet_events::{
    AutopilotSettings, Digest, Pool, PoolId, Sandbox, SchedulerSettings, Template, TenantId, TenantLimits,
    Timestamp, Token, TokenId, Uid, Versioned, Worker, WorkerId,
};
use serde::{Deserialize, Serialize};

pub use codec::{Decoder, ImageError};
pub use restore::Staged;
pub(crate) use soundness::MAX_VERSION;
pub use witnesses::{Testimony, Witnesses};

use crate::spills::Spill;
use crate::view::{Controls, Deletions, EndedEntry, KeyRecord, PoolEntry, RegionRecord, TenantsIds};
use crate::{Position, SandboxRecord, WorkerRecord};

#[derive(Default)]
pub struct Image {
    pub(crate) header: Header,
    pub(crate) tenants: Vec<(TenantId, Versioned<TenantLimits>)>,
    pub(crate) tokens: Vec<(Arc<Token>, Digest)>,
    pub(crate) revoked: Vec<TokenId>,
    pub(crate) templates: Vec<Arc<Template>>,
    pub(crate) pools: Vec<(PoolId, PoolEntry)>,
    pub(crate) tombstones: Vec<WorkerId>,
    pub(crate) workers: Vec<Arc<WorkerRecord>>,
    pub(crate) sandboxes: Vec<Arc<SandboxRecord>>,
    pub(crate) ended: Vec<EndedEntry>,
    pub(crate) used_ids: Vec<TenantsIds>,
    pub(crate) spills: Vec<Spill>,
    pub(crate) outbox: Vec<(u64, Decision)>,
    pub(crate) keys: KeyRecord,
    /// None if a release of revision 1 stored it.
    pub(crate) usage: Option<crate::usage::Ledger>,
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
    usage: Option<crate::usage::Ledger>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub deletions: Deletions,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revocations: Vec<Uid>,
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
        }
    }
}

/// An image as people read it. It has no secret.
#[derive(Debug, PartialEq, Serialize)]
pub struct State {
    pub log: Option<Uid>,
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

impl Image {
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

    /// Its workers, and its live sandboxes.
    pub fn counts(&self) -> (u64, u64) {
        (self.workers.len() as u64, self.live_sandboxes().count() as u64)
    }

    /// Their records are then read into memory side by side, where the checks and each Worker go through them quickest.
    #[must_use]
    pub fn with_sandboxes_by_worker(mut self) -> Self {
        self.sandboxes.sort_by_cached_key(|sandbox| (sandbox.worker().cloned(), sandbox.uid));
        self
    }

    pub(crate) fn live_sandboxes(&self) -> impl Iterator<Item = &SandboxRecord> {
        self.sandboxes.iter().map(|sandbox| &**sandbox).filter(|sandbox| sandbox.state().is_live())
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
            sandboxes: sandboxes.into_iter().map(SandboxRecord::show).collect(),
        }
    }
}
