//! Reads of the tokens.

use std::sync::Arc;

use sandfleet_events::{ApiError, Digest, Page, Token, TokenId};

use super::View;

impl View {
    pub fn has_tokens(&self) -> bool {
        self.controls().tokens.len() > 0
    }

    /// The token may have expired. Digests are compared, so the time taken tells nothing of the secret.
    pub fn token_with_digest(&self, digest: &Digest) -> Option<Arc<Token>> {
        self.controls().tokens.with_digest(digest).cloned()
    }

    /// The token may have expired.
    pub fn token(&self, id: &TokenId) -> Result<Arc<Token>, ApiError> {
        self.controls().tokens.get(id).cloned()
    }

    /// Changes whenever a token that was there is no more.
    pub fn tokens_lost(&self) -> u64 {
        self.controls().tokens.losses
    }

    /// In the order of their ids.
    pub fn list_tokens(
        &self,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Token>, ApiError> {
        let (paging, controls) = (self.paging::<TokenId>(page_size, page_token)?, self.controls());
        let found = controls.tokens.by_id.range(paging.rest());
        Ok(paging.fill(found.map(|(id, (token, _))| (id.clone(), (**token).clone()))))
    }
}
