//! `/v1/sandboxes`

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request};
use axum::http::{HeaderName, Method};
use sandfleet_events::{
    ApiError, Claim, Labels, Page, ReleasedCount, Renewal, RequestId, Sandbox, SandboxId, SandboxQuery, Wait,
};
use sandfleet_model::SandboxFilter;

use super::answer::{Answer, claim_status, done_or_accepted, json, ok};
use super::parameters::{AsTenant, Confirmation, Filtered, InPath, OfUid, Paged, Stale};
use super::region_request::RegionRequest;
use super::request::{Id, Query, State, read_json, word};
use super::spill::Offer;
use crate::api::IfFull;
use crate::state::Api;

pub(super) const PATH: &str = "/v1/sandboxes";
const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Claim a sandbox
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "claim_sandbox", tag = "sandboxes", request_body = Claim,
    params(AsTenant,
        ("wait" = Option<Wait>, Query, description = "How far it must get. The default is `running`."),
        ("timeout" = Option<String>, Query, format = "humantime", description = "How long to wait. The default is `60s`."),
        ("spill" = Option<bool>, Query, description = "Refuse it as `spilled` unless there is room now. A claim with `regions` asks each region so."),
        ("X-Request-Id" = Option<RequestId>, Header, nullable = false, description = "Names the claim in the logs. The answer has it too. The default is the sandbox's uid.")),
    responses(
        (status = 201, body = Sandbox, description = "It has got that far, or has ended"),
        (status = 202, body = Sandbox, description = "It is claimed, and has not got that far yet"),
        (status = 200, body = Sandbox, description = "The same id and body were sent before")))]
pub(super) async fn claim(api: State, mut query: Query, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    let mut claim: Claim = read_json(body).await?;
    if claim.wait.is_some() || claim.timeout.is_some() {
        return Err(
            ApiError::invalid("unknown field `wait` or `timeout`: put them in the query string").into()
        );
    }
    claim.wait = query.text("wait")?.map(|text| word("wait", &text)).transpose()?;
    claim.timeout = query.duration("timeout")?;
    if let Some(header) = head.headers.get(REQUEST_ID).filter(|_| claim.request_id.is_none()) {
        let given = String::from_utf8_lossy(header.as_bytes()).parse();
        claim.request_id = Some(given.map_err(|error| ApiError::invalid(format!("X-Request-Id: {error}")))?);
    }
    let request_id = claim.request_id.clone();
    let regions = claim.regions.take();
    let spill = query.flag("spill")?;
    if spill.is_some() && regions.is_some() {
        return Err(ApiError::invalid("spill: a claim with `regions` spills by itself: leave it out").into());
    }
    let spills = spill == Some(true);
    query.finish()?;
    let (status, sandbox) = match regions {
        None => {
            // The head holds on to the connection's read buffer, in whose place hyper would allocate another.
            drop(head);
            let if_full = if spills { IfFull::Spill } else { IfFull::Wait };
            let (progress, sandbox) = api.claim(&query.caller, query.acting_tenant(), claim, if_full).await?;
            (claim_status(progress), sandbox)
        }
        Some(regions) => {
            let region_request = RegionRequest::new(Method::POST, &head.uri, &head.headers)?;
            Box::pin(Offer { api: &api, query: &query, region_request, claim }.make(&regions)).await?
        }
    };
    let mut response = json(status, &sandbox);
    let request_id = request_id.unwrap_or_else(|| sandbox.uid.into());
    response.headers_mut().extend(request_id.as_str().parse().ok().map(|value| (REQUEST_ID, value)));
    Ok(response)
}

pub(super) async fn claim_directly(api: Arc<Api>, request: Request) -> Answer {
    let (mut head, body) = request.into_parts();
    let query = Query::from_request_parts(&mut head, &api).await?;
    claim(axum::extract::State(api), query, Request::from_parts(head, body)).await
}

fn take_filter(query: &mut Query) -> Result<SandboxFilter, ApiError> {
    let mut wanted = SandboxQuery::default();
    wanted.state = query.words("state").iter().map(|text| word("state", text)).collect::<Result<_, _>>()?;
    wanted.labels = Labels::from_pairs(&query.all("label"))?;
    wanted.worker = query.take("worker")?;
    wanted.pool = query.take("pool")?;
    Ok(SandboxFilter { tenant: query.tenant.clone(), query: wanted })
}

/// List sandboxes, oldest first
#[utoipa::path(get, path = "/v1/sandboxes", operation_id = "list_sandboxes", tag = "sandboxes",
    params(Filtered, AsTenant, Paged, Stale), responses((status = 200, body = Page<Sandbox>, description = "One page")))]
pub(super) async fn list(api: State, mut query: Query) -> Answer {
    let mut filter = take_filter(&mut query)?;
    (filter.query.page_size, filter.query.page_token) = query.page()?;
    ok(&api.sandboxes(filter, query.finish()?).await?)
}

/// Release every sandbox that matches a filter
#[utoipa::path(delete, path = "/v1/sandboxes", operation_id = "release_sandboxes", tag = "sandboxes",
    params(Filtered, AsTenant), responses((status = 200, body = ReleasedCount, description = "They are released")))]
pub(super) async fn release_all(api: State, mut query: Query) -> Answer {
    let mut filter = take_filter(&mut query)?;
    query.finish()?;
    if !query.names_tenant && filter.query == SandboxQuery::default() {
        return Err(ApiError::invalid(
            "releasing many sandboxes needs a filter: add state, worker, pool, label or tenant",
        )
        .into());
    }
    // Only a list covers every tenant.
    filter.tenant.get_or_insert_default();
    ok(&api.release_all(&query.caller, filter).await?)
}

/// Read a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox", tag = "sandboxes",
    params(InPath, AsTenant, Stale), responses((status = 200, body = Sandbox, description = "It is live, or ended lately")))]
pub(super) async fn get(api: State, Id(id): Id<SandboxId>, query: Query) -> Answer {
    ok(&api.sandbox(&query.key(id), query.finish()?).await?)
}

/// Release a sandbox
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", operation_id = "release_sandbox", tag = "sandboxes",
    params(InPath, AsTenant, OfUid), responses((status = 200, body = Sandbox, description = "It has ended, now or before")))]
pub(super) async fn release(api: State, Id(id): Id<SandboxId>, mut query: Query) -> Answer {
    let key = query.finish_for(id)?;
    ok(&api.release(&query.caller, key).await?)
}

/// Renew a lease
#[utoipa::path(post, path = "/v1/sandboxes/{id}/renew", tag = "sandboxes", request_body = Renewal,
    params(InPath, AsTenant, OfUid, Confirmation),
    responses(
        (status = 200, body = Sandbox, description = "The worker has confirmed it"),
        (status = 202, body = Sandbox, description = "It is recorded, and the worker has not confirmed it yet")))]
pub(super) async fn renew(api: State, Id(id): Id<SandboxId>, mut query: Query, body: Body) -> Answer {
    let lease = read_json::<Renewal>(body).await?.lease();
    let timeout = query.duration("timeout")?;
    let key = query.finish_for(id)?;
    done_or_accepted(api.renew(&query.caller, key, lease, timeout).await?)
}
