//! Reads of the workers.

use std::sync::Arc;

use sandfleet_events::{ApiError, Binding, Page, PoolId, SandboxUid, Uid, Worker, WorkerId};

use super::View;
use crate::errors::no_such_worker;
use crate::records::worker::WorkerRecord;

impl View {
    pub fn worker(&self, id: &WorkerId) -> Result<Worker, ApiError> {
        let record = self.workers.by_id.get(id).map(|record| Arc::clone(&record));
        let record = record.ok_or_else(|| no_such_worker(id))?;
        let mut worker = record.show();
        worker.status.message = self.explain_drain(&record);
        Ok(worker)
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
        let paging = self.paging::<Uid>(page_size, page_token)?;
        let record = self.workers.by_id.get(id).ok_or_else(|| no_such_worker(id))?;
        Ok(paging.fill(
            record.bindings_after(paging.after.map(SandboxUid::from)).map(|binding| (binding.uid, binding)),
        ))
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
