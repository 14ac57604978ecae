//! Who a secret stands for.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{ApiError, Digest, Token, TokenId};

use super::api::Api;
use super::reads::Freshness;
use crate::tokens::if_valid;

/// Past this, a token is judged by what this server has.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

impl Api {
    /// By what this server has read so far.
    pub fn known_token(&self, digest: &Digest) -> Result<Arc<Token>, ApiError> {
        if_valid(self.view.token_with_digest(digest))
    }

    pub fn valid_token(&self, id: &TokenId) -> Result<Arc<Token>, ApiError> {
        if_valid(self.view.token(id).ok())
    }

    /// Also sees a token that another server has just created or revoked.
    pub async fn fresh_token(&self, digest: &Digest) -> Result<Arc<Token>, ApiError> {
        let reading = tokio::time::timeout(CATCH_UP_TIMEOUT, self.read(Freshness::Fresh)).await;
        let is_fresh = matches!(reading, Ok(Ok(_))) && self.view.has_tokens();
        // Only a server that has read the whole log can call a token wrong.
        self.known_token(digest)
            .map_err(|refusal| self.readiness().err().filter(|_| !is_fresh).unwrap_or(refusal))
    }
}
