//! A fresh read sees every write that was acknowledged before it, on any server.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{ApiError, ErrorCode};
use sandfleet_model::View;

use super::api::Api;
use crate::errors::try_again;

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freshness {
    Fresh,
    /// Whatever this server has, with or without a leader.
    Stale,
}

impl Api {
    pub async fn read(&self, freshness: Freshness) -> Result<&View, ApiError> {
        if freshness == Freshness::Fresh {
            let last = self.link()?.end.ask().await;
            let behind = || {
                let message = "this server cannot catch up with the log: try again, or read with ?stale";
                let code =
                    if self.readiness().is_ok() { ErrorCode::Unavailable } else { ErrorCode::NoLeader };
                ApiError::new(code, message)
            };
            let last = last.ok_or_else(behind)?;
            tokio::time::timeout(CATCH_UP_TIMEOUT, self.view.reach(last)).await.map_err(|_| behind())?;
        }
        Ok(&self.view)
    }

    pub async fn scan<T: Send + 'static>(
        &self,
        freshness: Freshness,
        scan: impl FnOnce(&View) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        self.read(freshness).await?;
        let view = Arc::clone(&self.view);
        let turn = Arc::clone(&self.scans).acquire_owned().await;
        let scanning = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            scan(&view)
        });
        scanning.await.map_err(try_again)
    }
}
