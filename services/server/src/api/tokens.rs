//! Who a secret stands for, and new tokens.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_actors::{Caller, Control};
use sandfleet_events::{ApiError, Digest, ErrorCode, IssuedToken, NewToken, Role, Token, TokenId, Uid};

use super::{Api, Freshness};

/// Past this, a token is judged by what this server has.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) fn caller_with(token: &Token) -> Caller {
    Caller { token: Some(token.id.clone()), is_admin: token.role == Role::Admin }
}

pub(crate) fn new_secret() -> String {
    TokenId::from(Uid(rand::random())).secret_with(rand::random())
}

fn unless_expired(token: Option<Arc<Token>>) -> Result<Arc<Token>, ApiError> {
    let refusal = match token {
        Some(token) if token.held => format!(
            "token {} is held back since a restore: have an admin run `sandfleet operator held approve`",
            token.id
        ),
        Some(token) if !token.has_expired(crate::clock::now()) => return Ok(token),
        Some(token) => format!("token {} has expired: ask an admin for another", token.id),
        None => "the token is not known, or was revoked: ask an admin for another".to_owned(),
    };
    Err(ApiError::new(ErrorCode::Unauthenticated, refusal))
}

impl Api {
    /// By what this server has read so far.
    pub fn known_token(&self, digest: &Digest) -> Result<Arc<Token>, ApiError> {
        unless_expired(self.view.token_with_digest(digest))
    }

    pub fn valid_token(&self, id: &TokenId) -> Result<Arc<Token>, ApiError> {
        unless_expired(self.view.token(id).ok())
    }

    /// It sees a token that another server has just created or revoked.
    pub async fn fresh_token(&self, digest: &Digest) -> Result<Arc<Token>, ApiError> {
        let reading = tokio::time::timeout(CATCH_UP_PATIENCE, self.read(Freshness::Fresh)).await;
        let is_fresh = matches!(reading, Ok(Ok(_))) && self.view.has_tokens();
        // Only a server that has read the whole log can call a token wrong.
        self.known_token(digest)
            .map_err(|refusal| self.readiness().err().filter(|_| !is_fresh).unwrap_or(refusal))
    }

    pub async fn create_token(&self, caller: &Caller, request: NewToken) -> Result<IssuedToken, ApiError> {
        let secret = request.token.as_deref().map_or_else(new_secret, |secret| secret.trim().to_owned());
        let id = TokenId::in_secret(&secret).filter(|id| id.is_well_kept_by(&secret)).ok_or_else(|| {
            ApiError::invalid(
                "token: is no secret that sandfleet made: copy it again, or leave it out for a new one",
            )
        })?;
        let token = request.validate(id, crate::clock::now())?;
        if let Some(tenant) = &token.tenant {
            self.check_may_create(tenant).await?;
        }
        let control = Control::CreateToken { token: token.clone(), digest: Digest::of_token(&secret) };
        self.fleet(caller).await?.control(control).await?;
        Ok(IssuedToken::new(token, secret))
    }
}
