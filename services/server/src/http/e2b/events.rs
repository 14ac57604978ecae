//! E2B's list of lifecycle events, and its webhooks, which are the native ones that name its types.

use axum::body::Body;
use axum::http::{Method, StatusCode};
use sandfleet_events::{
    ApiError, IssuedWebhook, LifecycleStep, NewWebhook, Page, SecretValue, Webhook, WebhookChanges,
    WebhookId, excerpt,
};
use sandfleet_guest_protocol::Empty;
use serde::Deserialize;
use serde_json::{Value, json};
use strum::VariantNames;

use super::call::{Call, finish};
use super::failure::Outcome;
use crate::errors::try_again;
use crate::history::{Json, PastStep, Question, StepQuery};
use crate::http::answer::json;
use crate::http::request::{Query, read_json};
use crate::state::Freshness;
use crate::webhooks::e2b_event;

const DEFAULT_LIMIT: u64 = 10;
const MAX_LIMIT: u64 = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Settings {
    name: Option<String>,
    url: Option<String>,
    enabled: Option<bool>,
    events: Option<Vec<String>>,
    signature_secret: Option<SecretValue>,
}

/// With none, all of E2B's.
fn known_types(field: &str, types: Vec<String>) -> Result<Vec<String>, ApiError> {
    let known = LifecycleStep::VARIANTS;
    if let Some(unknown) = types.iter().find(|name| !known.contains(&name.as_str())) {
        let (unknown, known) = (excerpt(unknown), known.join(", "));
        return Err(ApiError::invalid(format!(
            "{field}: {unknown} is not a type of event: use one of {known}"
        )));
    }
    Ok(if types.is_empty() { known.iter().map(|&name| name.to_owned()).collect() } else { types })
}

pub(super) async fn list(call: &Call, sandbox: Option<&str>, mut query: Query) -> Outcome {
    call.may(Method::GET, "events")?;
    let limit = query.number("limit")?.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(ApiError::invalid(format!("limit: is {limit}: use 1 to {MAX_LIMIT}")).into());
    }
    let wanted = StepQuery {
        tenant: call.tenant.clone(),
        hidden_through: call.api().view.hidden_through(&call.token),
        sandbox: sandbox.map(str::to_owned),
        kinds: known_types("types", query.words("types"))?,
        is_oldest_first: query.flag("orderAsc")?.unwrap_or(false),
        offset: query.number("offset")?.unwrap_or(0).try_into().unwrap_or(usize::MAX),
        limit: limit as usize,
    };
    finish(&query)?;
    let Json(steps) = call.api().recall(Question::Steps(wanted), Freshness::Fresh).await?;
    let steps: Vec<PastStep> = serde_json::from_slice(&steps).map_err(try_again)?;
    let shown: Vec<_> = steps.iter().map(|step| e2b_event(step.index, step.at, &step.event)).collect();
    Ok(json(StatusCode::OK, &shown))
}

fn shown(webhook: &Webhook) -> Value {
    json!({
        "id": webhook.id,
        "teamId": webhook.tenant,
        "teamID": webhook.tenant,
        "name": webhook.name.as_deref().unwrap_or_default(),
        "createdAt": webhook.created_at,
        "enabled": webhook.enabled,
        "url": webhook.url,
        "events": webhook.types,
    })
}

/// An admin's key acts as tenant `default`.
fn all_path(call: &Call) -> String {
    format!("webhooks?tenant={}", call.tenant)
}

pub(super) async fn create_webhook(call: &Call, query: Query, body: Body) -> Outcome {
    let Settings { name, url, enabled, events, signature_secret } = read_json(body).await?;
    finish(&query)?;
    let mut wanted = NewWebhook::new(url.ok_or_else(|| ApiError::invalid("url: is missing: send one"))?);
    wanted.types = known_types("events", events.unwrap_or_default())?;
    wanted.name = name;
    wanted.enabled = enabled;
    wanted.secret = signature_secret;
    let issued: IssuedWebhook = call.native(Method::POST, &all_path(call), &wanted).await?;
    let mut shown = shown(&issued.webhook);
    if wanted.secret.is_none() {
        shown["signatureSecret"] = json!(issued.secret);
    }
    Ok(json(StatusCode::CREATED, &shown))
}

/// One page holds all of a tenant's.
pub(super) async fn list_webhooks(call: &Call, query: Query) -> Outcome {
    finish(&query)?;
    let page: Page<Webhook> = call.native(Method::GET, &all_path(call), &Empty {}).await?;
    Ok(json(StatusCode::OK, &page.items.iter().filter(|own| own.is_e2b()).map(shown).collect::<Vec<_>>()))
}

/// For `GET`, `PATCH` and `DELETE`.
pub(super) async fn use_webhook(call: &Call, method: &str, id: &str, query: Query, body: Body) -> Outcome {
    finish(&query)?;
    let missing = || ApiError::not_found(format!("webhook {} was not found: check the id", excerpt(id)));
    let path = format!("webhooks/{}?tenant={}", id.parse::<WebhookId>().map_err(|_| missing())?, call.tenant);
    let present: Webhook = call.native(Method::GET, &path, &Empty {}).await?;
    let webhook = match method {
        _ if !present.is_e2b() => return Err(missing().into()),
        "PATCH" => {
            let Settings { name, url, enabled, events, signature_secret } = read_json(body).await?;
            let mut changes = WebhookChanges::default();
            changes.url = url;
            changes.types = events.map(|events| known_types("events", events)).transpose()?;
            changes.name = name;
            changes.enabled = enabled;
            changes.secret = signature_secret;
            call.native(Method::PUT, &path, &changes).await?
        }
        "DELETE" => call.native(Method::DELETE, &path, &Empty {}).await?,
        _ => present,
    };
    Ok(json(StatusCode::OK, &shown(&webhook)))
}
