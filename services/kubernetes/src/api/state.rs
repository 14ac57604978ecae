//! What all requests share.

use std::sync::Arc;

use prometheus::Registry;
use serde_json::Value;
use tokio::sync::watch;

use super::mirror::Mirrors;
use super::openapi::{self, Documents};
use crate::access::Access;
use crate::admission::Admission;
use crate::kind::Kind;
use crate::metrics::register_metrics;
use crate::store::Store;

pub struct Api {
    pub access: Access,
    pub store: Arc<dyn Store>,
    pub(super) admission: Admission,
    pub(super) mirrors: Mirrors,
    pub(super) openapi: Documents,
    pub(super) metrics: Registry,
    pub(super) is_stopping: watch::Sender<bool>,
    /// In the order of [`Kind::ALL`].
    schemas: [Value; 4],
}

impl Api {
    pub fn new(access: Access, store: Arc<dyn Store>) -> anyhow::Result<Self> {
        let schemas = Kind::ALL.map(|kind| openapi::whole_schema(kind, store.schema(kind)));
        let metrics = Registry::new();
        register_metrics(&metrics)?;
        Ok(Self {
            access,
            admission: Admission::default(),
            mirrors: Mirrors::new(Arc::clone(&store)),
            store,
            openapi: Documents::new(&schemas),
            metrics,
            is_stopping: watch::Sender::new(false),
            schemas,
        })
    }

    pub(super) fn schema(&self, kind: Kind) -> &Value {
        &self.schemas[kind as usize]
    }

    pub fn stop(&self) {
        self.is_stopping.send_replace(true);
    }

    pub async fn until_stopping(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await;
    }
}
