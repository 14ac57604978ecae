//! `?region=*`. Each region answers for itself, and checks the caller's token for itself.

mod ask;
mod lists;

use axum::body::Body;
use axum::http::{Method, Request, StatusCode, Uri};
use futures::future::join_all;
use sandfleet_events::{ApiError, Encoding, NewToken, RegionId, RegionResults};

use super::answer::{Answer, json};
use super::paths::is_streamed;
use super::region_request::RegionRequest;
use super::request::{pairs, read_bytes};
use super::routes::Routes;
use crate::tokens::new_secret;
use ask::ask;

/// Which regions a request is for.
#[derive(PartialEq)]
pub(super) enum Scope {
    Own,
    Other(RegionId),
    All,
}

impl Scope {
    pub fn of(uri: &Uri, own: &RegionId) -> Result<Self, ApiError> {
        let named: Vec<_> = pairs(uri)?.into_iter().filter(|(name, _)| name == "region").collect();
        match &named[..] {
            [] => Ok(Self::Own),
            [(_, region)] if region.trim() == "*" => Ok(Self::All),
            [(_, region)] => {
                let region = region.parse().map_err(|error| ApiError::invalid(format!("region: {error}")))?;
                Ok(if region == *own { Self::Own } else { Self::Other(region) })
            }
            _ => Err(ApiError::invalid("region: is given more than once: give it once, or as *")),
        }
    }
}

pub(super) async fn answer(routes: &Routes, request: Request<Body>) -> Answer {
    let (head, body) = request.into_parts();
    let mut region_request = RegionRequest::new(head.method.clone(), &head.uri, &head.headers)?;
    region_request.body = read_bytes(body).await?;
    let segments: Vec<_> = head.uri.path().split('/').skip(2).collect();
    match (&head.method, &segments[..]) {
        (&Method::GET, ["sandboxes" | "workers" | "pools" | "tenants" | "tokens"]) => {
            return lists::merge(routes, region_request).await;
        }
        (&Method::POST, ["tokens"]) => region_request.body = with_one_secret(&region_request.body)?.into(),
        (&Method::GET, _) if head.uri.path().starts_with("/v1/") && !is_streamed(head.uri.path()) => {}
        (&Method::PUT, ["pools" | "tenants", _])
        | (&Method::PUT | &Method::POST, ["operator", "scheduler" | "autopilot", "configuration"])
        | (&Method::DELETE, ["tenants" | "tokens" | "regions", _]) => {}
        _ => {
            let message = "region: * is for reads, settings, pools, tenants and tokens: name one region. \
                           A claim names several in its field `regions`";
            return Err(ApiError::invalid(message).into());
        }
    }
    if region_request.take("cas").is_some() {
        return Err(
            ApiError::invalid("cas: each region has a modify_index of its own: name one region").into()
        );
    }
    let each = async |region: RegionId| {
        let outcome = ask(routes, &region, &region_request).await;
        (region, outcome)
    };
    let results: RegionResults =
        join_all(routes.api.region_names().into_iter().map(each)).await.into_iter().collect();
    let is_whole = results.items.iter().all(|item| item.error.is_none());
    Ok(json(if is_whole { StatusCode::OK } else { StatusCode::MULTI_STATUS }, &results))
}

/// So that one token serves every region.
fn with_one_secret(body: &[u8]) -> Result<Vec<u8>, ApiError> {
    let mut request: NewToken = Encoding::Json.decode(body)?;
    request.token.get_or_insert_with(new_secret);
    Ok(Encoding::Json.encode(&request))
}
