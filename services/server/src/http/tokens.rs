//! `/v1/tokens`

use axum::body::Body;
use axum::http::StatusCode;
use sandfleet_events::{IssuedToken, NewToken, Page, Token, TokenId};
use sandfleet_model::Control;

use super::answer::{Answer, json, ok};
use super::parameters::{InPath, Paged, Stale};
use super::request::{Id, Query, State, read_json};

/// Create a token, and its tenant if that is new
#[utoipa::path(post, path = "/v1/tokens", operation_id = "create_token", tag = "tokens", request_body = NewToken,
    responses((status = 201, body = IssuedToken, description = "The token, with its secret")))]
pub(super) async fn create(api: State, query: Query, body: Body) -> Answer {
    let request = read_json(body).await?;
    query.finish()?;
    Ok(json(StatusCode::CREATED, &api.create_token(&query.caller, request).await?))
}

/// List tokens, by id
#[utoipa::path(get, path = "/v1/tokens", operation_id = "list_tokens", tag = "tokens",
    params(Paged, Stale), responses((status = 200, body = Page<Token>, description = "One page")))]
pub(super) async fn list(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_tokens(size, token.as_deref())?)
}

/// Read what a token may do
#[utoipa::path(get, path = "/v1/tokens/{id}", operation_id = "get_token", tag = "tokens",
    params(InPath, Stale), responses((status = 200, body = Token, description = "The token")))]
pub(super) async fn get(api: State, Id(id): Id<TokenId>, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.token(&id)?)
}

/// Revoke a token, and close its feeds and its connections to NATS
#[utoipa::path(delete, path = "/v1/tokens/{id}", operation_id = "revoke_token", tag = "tokens",
    params(InPath), responses((status = 200, body = Token, description = "The token as it was")))]
pub(super) async fn revoke(api: State, Id(id): Id<TokenId>, query: Query) -> Answer {
    query.finish()?;
    let fleet = api.fleet(&query.caller).await?;
    let token = api.view.token(&id);
    fleet.control(Control::RevokeToken(id)).await?;
    ok(&token?)
}

/// Read the token that this request came with
#[utoipa::path(get, path = "/v1/whoami", tag = "tokens", responses((status = 200, body = Token, description = "The token, without its secret")))]
pub(super) async fn whoami(query: Query) -> Answer {
    query.finish()?;
    ok(&query.token)
}
