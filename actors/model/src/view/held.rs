//! What a restore has held back.

use std::sync::Arc;

use sandfleet_events::{Fields, Held, LogId, WorkerId};

use super::View;
use crate::records::sandbox::SandboxRecord;
use crate::state::arrivals::Scan;
use crate::state::locks::read;

const MAX_LISTED: usize = 1000;

impl View {
    /// This looks at every sandbox that is not hibernated, so call it where blocking is allowed.
    pub fn held(&self) -> Held {
        let claims: Vec<Arc<SandboxRecord>> =
            self.sandboxes.scan(Scan::without_hibernated()).filter(|claim| claim.is_held()).collect();
        let tokens: Vec<_> = self.controls().tokens.iter().filter(|token| token.held).cloned().collect();
        Fields::<Held> {
            token_count: tokens.len() as u64,
            tokens: tokens.into_iter().take(MAX_LISTED).collect(),
            claim_count: claims.len() as u64,
            claims: claims.iter().take(MAX_LISTED).map(|claim| claim.show()).collect(),
            awaited_workers: self.awaited_workers().into_iter().take(MAX_LISTED).collect(),
        }
        .into()
    }

    /// The workers whose agents have not reported since a restore, and still may.
    pub(crate) fn awaited_workers(&self) -> Vec<WorkerId> {
        let workers = self.worker_records().into_iter();
        let awaited = workers.filter(|worker| worker.is_awaited());
        awaited.map(|worker| worker.id.clone()).collect()
    }

    /// Other logs whose sandboxes a restore has brought into this one.
    pub fn merged_logs(&self) -> Vec<LogId> {
        read(&self.region).merged_logs.clone()
    }
}
