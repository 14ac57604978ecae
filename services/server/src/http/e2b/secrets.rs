//! E2B's secrets, which are the native ones.

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use sandfleet_events::{ApiError, Labels, NewSecret, Secret, SecretName, SecretValue, excerpt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::call::{Call, finish};
use super::failure::{Failure, Outcome, refuse_if};
use super::listing::page_size;
use super::placeholders::{named, placeholder};
use crate::http::answer::json;
use crate::http::request::{Query, read_json};
use crate::state::Freshness;

const ID_PREFIX: &str = "sec_";

/// `rest` is what follows `/secrets` in the path.
pub(super) async fn answer(
    call: &Call,
    method: &str,
    rest: &[&str],
    mut query: Query,
    body: Body,
) -> Outcome {
    call.may(if method == "GET" { Method::GET } else { Method::PUT }, "secrets")?;
    if let ("GET", []) = (method, rest) {
        return list(call, query).await;
    }
    // A placeholder has only the name, so it is always given.
    query.flag("includePlaceholder")?;
    finish(&query)?;
    match (method, rest) {
        ("POST", []) => create(call, body).await,
        ("GET", [id]) => Ok(json(StatusCode::OK, &shown(&find(call, id).await?))),
        ("POST", [id]) => update(call, id, body).await,
        ("DELETE", [id]) => {
            let path = format!("secrets/{}", find(call, id).await?.name);
            call.native::<IgnoredAny>(Method::DELETE, &path, &json!({})).await?;
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        _ => Err(Failure::new(
            StatusCode::NOT_IMPLEMENTED,
            "this route of secrets is not supported by sandfleet: docs/e2b.md lists what is",
        )),
    }
}

fn shown(secret: &Secret) -> Value {
    json!({
        "secretID": format!("{ID_PREFIX}{}", secret.uid),
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.labels,
        "createdAt": secret.created_at,
        "updatedAt": secret.updated_at,
        "randomizedPlaceholder": false,
        "placeholder": placeholder(&secret.name),
    })
}

/// By its id or its name.
async fn find(call: &Call, id: &str) -> Result<Secret, ApiError> {
    let view = call.api().read(Freshness::Fresh).await?;
    let by_id =
        id.strip_prefix(ID_PREFIX).and_then(|uid| view.secret_with_uid(&call.tenant, uid.parse().ok()?));
    by_id
        .or_else(|| named(view, &call.tenant, id))
        .ok_or_else(|| ApiError::not_found(format!("secret {} was not found: check its name", excerpt(id))))
}

async fn list(call: &Call, mut query: Query) -> Outcome {
    let size = page_size(&mut query)?;
    let token = query.text("nextToken")?;
    finish(&query)?;
    let view = call.api().read(Freshness::Fresh).await?;
    let page = view.list_secrets(&call.tenant, Some(size as u64), token.as_deref())?;
    let mut response = json(StatusCode::OK, &page.items.iter().map(shown).collect::<Vec<_>>());
    if let Some(token) = page.next_page_token.and_then(|token| token.parse().ok()) {
        response.headers_mut().insert("x-next-token", token);
    }
    Ok(response)
}

async fn save(
    call: &Call,
    path: &str,
    value: SecretValue,
    metadata: Option<Labels>,
) -> Result<Value, ApiError> {
    let mut secret = NewSecret::new(value);
    secret.labels = metadata;
    Ok(shown(&call.native(Method::PUT, path, &secret).await?))
}

async fn create(call: &Call, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct New {
        name: SecretName,
        value: SecretValue,
        metadata: Option<Labels>,
        randomized_placeholder: Option<bool>,
    }
    let New { name, value, metadata, randomized_placeholder } = read_json(body).await?;
    refuse_if(randomized_placeholder == Some(true), "randomizedPlaceholder", "leave it out")?;
    let name = name.as_str().to_ascii_lowercase();
    if name.starts_with(ID_PREFIX) {
        return Err(ApiError::invalid(format!("name: only ids start with {ID_PREFIX}: use another")).into());
    }
    Ok(json(StatusCode::CREATED, &save(call, &format!("secrets/{name}?cas=0"), value, metadata).await?))
}

async fn update(call: &Call, id: &str, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Update {
        value: SecretValue,
        metadata: Option<Labels>,
    }
    let Update { value, metadata } = read_json(body).await?;
    let path = format!("secrets/{}", find(call, id).await?.name);
    Ok(json(StatusCode::OK, &save(call, &path, value, metadata).await?))
}
