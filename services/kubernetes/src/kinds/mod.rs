//! What the four kinds mean. Each object is a manifest in the fleet's log, and a Sandbox's has a claim with it.
//!
//! Nothing here keeps state that a restart would lose. A write does at once what it can, and `reconcile` does what
//! has to wait.

mod changes;
mod claims;
mod document;
mod expansion;
mod fields;
mod lease;
mod manifests;
mod network;
mod pod;
mod pools;
mod ports;
mod quantity;
mod reconcile;
mod render;
mod router;
mod sandboxes;
mod schema;
mod words;

use axum::extract::Request;
use axum::response::Response;
use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use sandfleet_events::ErrorCode;
use serde_json::Value;

use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::status::Status;
use crate::store::{Answer, History, Listing, Store, Update};
use document::{Record, manifest_kind, name_of};

#[derive(Default)]
pub struct Objects;

/// For the fuzzer: runs every reader of users' text on this input, and says whether any takes it.
pub fn read_all(text: &str) -> bool {
    let _ = (quantity::millis(text), quantity::mebibytes(text));
    let is_template = serde_json::from_str::<Value>(text).is_ok_and(|object| {
        let _ = lease::Lease::of(Kind::Sandbox, &object);
        pod::claim_for(Kind::Template, "name", "default", &object).is_ok()
    });
    words::split(text).is_some() || is_template
}

/// The record that `current` was rendered from, if nothing has changed it since.
async fn unchanged(fleet: &Fleet, kind: Kind, current: &Value) -> Result<Record, Status> {
    let name = name_of(current);
    let record = manifests::find(fleet, manifest_kind(kind), name).await?;
    let record = record.ok_or_else(|| Status::not_found(kind, name))?;
    let version = current["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok());
    match version == Some(record.manifest.modify_index) {
        true => Ok(record),
        false => Err(manifests::outdated(kind, name)),
    }
}

impl Store for Objects {
    fn schema(&self, kind: Kind) -> Value {
        schema::of(kind)
    }

    fn get<'a>(&'a self, fleet: &'a Fleet, kind: Kind, name: &'a str) -> Answer<'a, Option<Value>> {
        Box::pin(async move {
            let record = manifests::find(fleet, manifest_kind(kind), name).await?;
            Ok(record.and_then(|record| render::object(&record, kind)))
        })
    }

    fn list<'a>(
        &'a self,
        fleet: &'a Fleet,
        kind: Kind,
        size: usize,
        token: Option<&'a str>,
    ) -> Answer<'a, Listing> {
        Box::pin(async move {
            let has_bare = kind == Kind::Sandbox && fleet.lists_bare();
            let page = manifests::list(fleet, manifest_kind(kind), has_bare, size, token).await?;
            let objects = page.items.iter().filter_map(|record| render::object(record, kind)).collect();
            Ok(Listing { objects, next_token: page.next_page_token, version: page.index })
        })
    }

    fn follow(&self, fleet: Fleet) -> BoxStream<'static, Result<Update, Status>> {
        changes::follow(fleet)
    }

    fn history<'a>(&'a self, fleet: &'a Fleet, kind: Kind, version: u64) -> Answer<'a, History> {
        changes::history(fleet, kind, version).boxed()
    }

    fn create<'a>(
        &'a self,
        fleet: &'a Fleet,
        kind: Kind,
        object: Value,
        is_dry_run: bool,
    ) -> Answer<'a, Value> {
        match kind {
            Kind::Sandbox | Kind::Claim => sandboxes::create(fleet, kind, object, is_dry_run).boxed(),
            Kind::Template | Kind::WarmPool => pools::save(fleet, kind, None, object, is_dry_run).boxed(),
        }
    }

    fn update<'a>(
        &'a self,
        fleet: &'a Fleet,
        kind: Kind,
        current: &'a Value,
        wanted: Value,
        is_dry_run: bool,
    ) -> Answer<'a, Value> {
        Box::pin(async move {
            let record = unchanged(fleet, kind, current).await?;
            record.check_is_whole()?;
            match kind {
                Kind::Sandbox | Kind::Claim => {
                    sandboxes::update(fleet, kind, record, wanted, is_dry_run).await
                }
                Kind::Template | Kind::WarmPool => {
                    pools::save(fleet, kind, Some(record), wanted, is_dry_run).await
                }
            }
        })
    }

    fn delete<'a>(&'a self, fleet: &'a Fleet, kind: Kind, current: &'a Value) -> Answer<'a, ()> {
        Box::pin(async move {
            let name = name_of(current);
            let uid = current["metadata"]["uid"].as_str().and_then(render::manifest_uid);
            let uid = uid.ok_or_else(|| Status::not_found(kind, name))?;
            match manifests::delete(fleet, manifest_kind(kind), &document::id_for(name), uid).await {
                Err(error) if error.code == ErrorCode::NotFound => Err(Status::not_found(kind, name)),
                outcome => Ok(outcome?),
            }
        })
    }

    fn route<'a>(&'a self, fleet: &'a Fleet, name: &'a str, request: Request) -> Answer<'a, Response> {
        router::answer(fleet, name, request).boxed()
    }

    fn reconcile(&self, fleet: Fleet) -> BoxFuture<'static, ()> {
        reconcile::run(fleet).boxed()
    }
}
