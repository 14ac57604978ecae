//! Lists, which the fleet gives a page at a time.

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sandfleet_events::MAX_PAGE_SIZE;
use serde_json::{Value, json};

use super::body::JSON;
use super::call::Call;
use super::format::Format;
use super::object::{labels, text, to_bytes};
use crate::admission::Budget;
use crate::kind::Kind;
use crate::status::Status;
use crate::store::Listing;

/// If a selector has left a page short after so many of the fleet's, it is given as it is.
const MAX_FETCHES: usize = 64;

/// Where the next page starts. Every page has the first one's version, so a watch from there misses nothing.
struct Continuation {
    version: u64,
    token: String,
}

impl Continuation {
    fn read(text: &str) -> Option<Self> {
        let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok()?;
        let (version, token) = text.split_once(':')?;
        Some(Self { version: version.parse().ok()?, token: token.to_owned() })
    }

    fn write(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(format!("{}:{}", self.version, self.token))
    }
}

/// The objects that pass the call's selectors.
pub async fn fetch(call: &Call<'_>, size: usize, token: Option<&str>) -> Result<Listing, Status> {
    let Call { api, fleet, query, .. } = call;
    let kind = call.target.kind;
    let mut listing = match query.selector.name().filter(|_| fleet.tenant().is_some()) {
        Some(name) => {
            let version = api.store.list(fleet, kind, 1, None).await?.version;
            let found = if name.is_empty() { None } else { api.store.get(fleet, kind, name).await? };
            Listing { objects: found.into_iter().collect(), next_token: None, version }
        }
        None => api.store.list(fleet, kind, size.min(MAX_PAGE_SIZE), token).await?,
    };
    listing.objects.retain(|object| {
        let namespace = text(object, "namespace");
        fleet.shows_namespace(namespace)
            && query.selector.passes_name(namespace, text(object, "name"))
            && query.selector.passes_labels(&labels(object))
    });
    Ok(listing)
}

pub async fn list(call: Call<'_>) -> Result<Response, Status> {
    let kind = call.target.kind;
    let limit = call.query.limit;
    let unknown = || Status::bad_request("continue: this is not a list's token: list again without it");
    let given = call.query.continuation.as_deref().map(|text| Continuation::read(text).ok_or_else(unknown));
    let given = given.transpose()?;
    let mut first_version = given.as_ref().map(|given| given.version);
    let mut token = given.map(|given| given.token);

    let party = call.party.clone();
    let _turn = party.turn_to_list().await;
    let mut share = party.take(Budget::Bytes, 0)?;
    let mut items = Vec::new();
    for fetches in 1.. {
        let size = limit.map_or(MAX_PAGE_SIZE, |limit| limit - items.len());
        let listing = fetch(&call, size, token.as_deref()).await?;
        first_version.get_or_insert(listing.version);
        token = listing.next_token;
        for object in listing.objects {
            let key = [text(&object, "namespace"), text(&object, "name")].map(str::to_owned);
            let item = to_bytes(&call.format.item(kind, object));
            share.grow(item.len())?;
            items.push((key, item));
        }
        if token.is_none() || limit.is_some_and(|limit| items.len() >= limit || fetches >= MAX_FETCHES) {
            break;
        }
    }
    let version = first_version.unwrap_or_default();
    if call.query.is_exact && call.query.version != Some(version) {
        return Err(Status::expired("only the present can be listed: leave out resourceVersionMatch"));
    }
    items.sort_unstable();
    let mut metadata = json!({"resourceVersion": version.to_string()});
    if let Some(token) = token {
        metadata["continue"] = Value::String(Continuation { version, token }.write());
    }
    let bytes = call.format.list(kind, &metadata, items.iter().map(|(_, item)| &item[..]));
    Ok(call.answer(StatusCode::OK, bytes))
}

pub fn empty(kind: Kind, format: Format) -> Response {
    ([(CONTENT_TYPE, JSON)], format.list(kind, &json!({}), std::iter::empty())).into_response()
}
