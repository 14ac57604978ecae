//! Lists of sandboxes, and one sandbox.

use axum::http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use sandfleet_events::{ApiError, Labels, Sandbox, SandboxState, Timestamp, excerpt};
use serde::Deserialize;
use serde_json::Value;

use super::call::{Call, finish};
use super::failure::Outcome;
use super::shapes;
use crate::http::answer::json;
use crate::http::request::{Query, word};
use crate::state::Freshness;

const MAX_PAGE_SIZE: u64 = 100;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Running,
    Paused,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Asc,
    Desc,
}

struct Filter {
    states: Vec<State>,
    labels: Labels,
    template: Option<String>,
    started_after: Option<Timestamp>,
}

impl Filter {
    fn take(query: &mut Query) -> Result<Self, ApiError> {
        Ok(Self {
            states: query.words("state").iter().map(|text| word("state", text)).collect::<Result<_, _>>()?,
            labels: labels_in(&query.text("metadata")?.unwrap_or_default())?,
            template: query.text("template")?,
            started_after: query.take("startedAfter")?,
        })
    }

    fn passes(&self, sandbox: &Sandbox) -> bool {
        let state = match sandbox.status.state {
            SandboxState::Running => State::Running,
            _ if shapes::is_paused(sandbox) => State::Paused,
            _ => return false,
        };
        (self.states.is_empty() || self.states.contains(&state))
            && sandbox.spec.labels.satisfy(&self.labels)
            && self.template.as_ref().is_none_or(|template| template == shapes::template_of(sandbox))
            && self.started_after.is_none_or(|time| time <= sandbox.created_at)
    }
}

/// The SDKs percent-encode each key and value, and then encode the pairs as a form.
fn labels_in(text: &str) -> Result<Labels, ApiError> {
    let refusal = |why: String| ApiError::invalid(format!("metadata: {why}"));
    let pairs: Vec<(String, String)> =
        serde_urlencoded::from_str(text).map_err(|error| refusal(error.to_string()))?;
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Labels::new(pairs.iter().map(|(key, value)| (decoded(key), decoded(value))))
        .map_err(|error| refusal(error.message))
}

pub(super) fn page_size(query: &mut Query) -> Result<usize, ApiError> {
    match query.number("limit")?.unwrap_or(MAX_PAGE_SIZE) {
        size @ 1..=MAX_PAGE_SIZE => Ok(size as usize),
        size => Err(ApiError::invalid(format!("limit: is {size}: use 1 to {MAX_PAGE_SIZE}"))),
    }
}

/// `found` has one item more than `size` if there is another page. The next starts after a key.
pub(super) fn page(mut found: Vec<(String, Value)>, size: usize) -> Outcome {
    let has_more = found.len() > size;
    found.truncate(size);
    let (keys, items): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    let mut response = json(StatusCode::OK, &items);
    if let Some(token) = keys.last().filter(|_| has_more).and_then(|key| key.parse().ok()) {
        response.headers_mut().insert("x-next-token", token);
    }
    Ok(response)
}

pub(super) async fn list(call: &Call, mut query: Query) -> Outcome {
    let filter = Filter::take(&mut query)?;
    let size = page_size(&mut query)?;
    let order = query.text("order")?.map(|text| word("order", &text)).transpose()?.unwrap_or(Order::Desc);
    let after = query.text("nextToken")?.filter(|token| !token.is_empty()).map(|token| {
        let refusal =
            format!("nextToken: {} is not from this list: send X-Next-Token as it came", excerpt(&token));
        token.parse().map_err(|_| ApiError::invalid(refusal))
    });
    let after = after.transpose()?;
    let tenant = call.tenant.clone();
    finish(&query)?;
    let scanning = call.api().scan(Freshness::Fresh, move |view| {
        let own = view.live_sandboxes_of(tenant, after, order != Order::Asc);
        let shown = own.map(|(arrival, sandbox)| (arrival, sandbox.show()));
        let found = shown.filter(|(_, sandbox)| filter.passes(sandbox)).take(size + 1);
        found.map(|(arrival, sandbox)| (arrival.to_string(), shapes::listed(&sandbox))).collect()
    });
    page(scanning.await?, size)
}

pub(super) async fn inspect(call: &Call, id: &str, query: Query) -> Outcome {
    finish(&query)?;
    let sandbox = call.live(id).await?.show();
    // A viewer may see a sandbox, and not enter it.
    let signer = match call.may(Method::POST, &format!("sandboxes/{}/exec", sandbox.id)) {
        Ok(()) => Some(call.signer().await?),
        Err(_) => None,
    };
    Ok(json(StatusCode::OK, &shapes::detail(&sandbox, signer.as_ref(), &call.domain)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_decoded_as_often_as_the_sdks_encode_it() {
        let expected = Labels::new([("a b", "c&d"), ("sum", "1+1=100%")]).unwrap();
        assert_eq!(labels_in("a%2520b=c%2526d&sum=1%252B1%253D100%2525").unwrap(), expected);
    }
}
