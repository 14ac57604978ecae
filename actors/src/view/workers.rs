//! The view's workers.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::{Arc, RwLock};

use dashmap::DashMap;
use sandfleet_events::{
    ApiError, Binding, Page, PoolId, SandboxEvent, Worker, WorkerChange, WorkerEvent, WorkerId,
};

use super::{View, read, write};
use crate::WorkerRecord;
use crate::region::no_such_worker;

#[derive(Default)]
pub(super) struct Workers {
    by_id: DashMap<WorkerId, Arc<WorkerRecord>>,
    ids: RwLock<BTreeSet<WorkerId>>,
}

impl Workers {
    pub fn apply(&self, event: &WorkerEvent) {
        if let Some(record) = WorkerRecord::registered(event) {
            self.by_id.insert(event.worker.clone(), Arc::new(record));
            write(&self.ids).insert(event.worker.clone());
        } else if matches!(event.change, WorkerChange::Deleted {}) {
            write(&self.ids).remove(&event.worker);
            self.by_id.remove(&event.worker);
        } else if let Some(mut record) = self.by_id.get_mut(&event.worker) {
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
    fn ids_after(&self, after: Option<WorkerId>) -> impl Iterator<Item = WorkerId> {
        let next = |after: Option<&WorkerId>| {
            read(&self.ids)
                .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
                .next()
                .cloned()
        };
        std::iter::successors(next(after.as_ref()), move |id| next(Some(id)))
    }
}

impl View {
    pub fn worker(&self, id: &WorkerId) -> Result<Worker, ApiError> {
        self.workers.by_id.get(id).map(|record| record.show()).ok_or_else(|| no_such_worker(id))
    }

    /// In the order of their ids.
    pub fn list_workers(
        &self,
        pool: Option<&PoolId>,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Worker>, ApiError> {
        let paging = self.paging::<WorkerId>(page_size, page_token)?;
        let records =
            self.workers.ids_after(paging.after.clone()).filter_map(|id| self.workers.by_id.get(&id));
        let found = records.filter(|record| pool.is_none_or(|pool| *pool == record.pool));
        Ok(paging.fill(found.map(|record| (record.id.clone(), record.show()))))
    }

    /// All of them, each as it is when its turn comes. Call it where blocking is allowed.
    pub fn workers(&self) -> impl Iterator<Item = Worker> {
        self.workers.ids_after(None).filter_map(|id| self.workers.by_id.get(&id).map(|record| record.show()))
    }

    pub fn list_bindings(
        &self,
        id: &WorkerId,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Binding>, ApiError> {
        let paging = self.paging(page_size, page_token)?;
        let record = self.workers.by_id.get(id).ok_or_else(|| no_such_worker(id))?;
        Ok(paging.fill(record.bindings_after(paging.after).map(|binding| (binding.uid, binding))))
    }

    pub(crate) fn pool_of_worker(&self, id: &WorkerId) -> Option<PoolId> {
        self.workers.by_id.get(id).map(|record| record.pool.clone())
    }

    pub(crate) fn is_unverified(&self, id: &WorkerId) -> bool {
        self.workers.by_id.get(id).is_some_and(|record| record.is_unverified)
    }

    pub(crate) fn worker_records(&self) -> Vec<Arc<WorkerRecord>> {
        let record = |id| self.workers.by_id.get(&id).map(|record| Arc::clone(&record));
        self.workers.ids_after(None).filter_map(record).collect()
    }
}
