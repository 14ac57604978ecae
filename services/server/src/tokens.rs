//! Which tokens are valid, and whom one stands for.

use std::sync::Arc;

use sandfleet_events::{ApiError, ErrorCode, Role, Token, TokenId, Uid};
use sandfleet_model::Caller;

pub(crate) fn caller_with(token: &Token) -> Caller {
    Caller { token: Some(token.id.clone()), is_admin: token.role == Role::Admin }
}

pub(crate) fn new_secret() -> String {
    TokenId::from(Uid(rand::random())).secret_with(rand::random())
}

pub(crate) fn if_valid(token: Option<Arc<Token>>) -> Result<Arc<Token>, ApiError> {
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
