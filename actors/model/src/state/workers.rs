//! The state's workers.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::{Arc, RwLock};

use dashmap::DashMap;
use sandfleet_events::{SandboxEvent, WorkerEvent, WorkerId};

use super::locks::{read, write};
use crate::records::worker::WorkerRecord;

#[derive(Default)]
pub(crate) struct Workers {
    pub by_id: DashMap<WorkerId, Arc<WorkerRecord>>,
    ids: RwLock<BTreeSet<WorkerId>>,
}

impl Workers {
    pub fn add(&self, record: WorkerRecord) {
        let id = record.id.clone();
        self.by_id.insert(id.clone(), Arc::new(record));
        write(&self.ids).insert(id);
    }

    pub fn remove(&self, id: &WorkerId) {
        write(&self.ids).remove(id);
        self.by_id.remove(id);
    }

    pub fn apply(&self, event: &WorkerEvent) {
        if let Some(mut record) = self.by_id.get_mut(&event.worker) {
            Arc::make_mut(&mut record).apply(&event.change);
        }
    }

    pub fn apply_sandbox(&self, event: &SandboxEvent) {
        if let Some(mut record) = event.worker.as_ref().and_then(|worker| self.by_id.get_mut(worker)) {
            Arc::make_mut(&mut record).apply_sandbox(event);
        }
    }

    pub fn all(&self) -> Vec<Arc<WorkerRecord>> {
        self.by_id.iter().map(|record| Arc::clone(&record)).collect()
    }

    /// A worker that is in both states is never missing.
    pub fn replace(&self, records: Vec<Arc<WorkerRecord>>) {
        let ids: BTreeSet<_> = records.iter().map(|record| record.id.clone()).collect();
        self.by_id.retain(|id, _| ids.contains(id));
        records.into_iter().for_each(|record| drop(self.by_id.insert(record.id.clone(), record)));
        *write(&self.ids) = ids;
    }

    /// Takes the lock anew for each id, so that a long list never holds the fold up.
    pub fn ids_after(&self, after: Option<WorkerId>) -> impl Iterator<Item = WorkerId> {
        let next = |after: Option<&WorkerId>| {
            read(&self.ids)
                .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
                .next()
                .cloned()
        };
        std::iter::successors(next(after.as_ref()), move |id| next(Some(id)))
    }
}
