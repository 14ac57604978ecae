//! What the API server asks of whoever gives the kinds their meaning.
//!
//! An object is whole JSON, with `apiVersion`, `kind` and `metadata`. A version is an index of the fleet's log, and
//! `metadata.resourceVersion` has one in decimal.

use axum::extract::Request;
use axum::response::Response;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use serde_json::Value;

use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::status::Status;

pub type Answer<'a, T> = BoxFuture<'a, Result<T, Status>>;

/// Every method is called for a caller who may do it. The [`Fleet`] has the credential and the namespace, and only
/// `list`, `follow` and `history` get one that stands for all namespaces.
pub trait Store: Send + Sync {
    /// An OpenAPI v3 schema, as in a CustomResourceDefinition, with `description` and the properties `spec` and
    /// `status`. A written object has been checked against its `type`, `required` and `enum`, and has no field that it
    /// lacks, except under `x-kubernetes-preserve-unknown-fields`. No default is filled in.
    fn schema(&self, kind: Kind) -> Value;

    fn get<'a>(&'a self, fleet: &'a Fleet, kind: Kind, name: &'a str) -> Answer<'a, Option<Value>>;

    /// At most `size` objects, in any order that is the same for each page. A page may be short or empty.
    fn list<'a>(
        &'a self,
        fleet: &'a Fleet,
        kind: Kind,
        size: usize,
        token: Option<&'a str>,
    ) -> Answer<'a, Listing>;

    /// The objects of all kinds as [`Update::Saved`], then one [`Update::Reached`], and then every change. Many
    /// watches share one. At an error or its end they are closed, and the next watch follows afresh.
    fn follow(&self, fleet: Fleet) -> BoxStream<'static, Result<Update, Status>>;

    /// What has come and gone after this version, for a watch that starts before `follow` did. If the log no longer
    /// goes back so far, the error is [`Status::expired`].
    fn history<'a>(&'a self, fleet: &'a Fleet, kind: Kind, version: u64) -> Answer<'a, History>;

    /// The object has a valid name, its namespace and no `status`. A dry run checks all that it can, and spends nothing.
    fn create<'a>(
        &'a self,
        fleet: &'a Fleet,
        kind: Kind,
        object: Value,
        is_dry_run: bool,
    ) -> Answer<'a, Value>;

    /// `current` is from `get`. `wanted` differs from it, but not in its name, uid, version or `status`. If another
    /// write has come between, the error is [`Status::conflict`], after which a patch is applied anew.
    fn update<'a>(
        &'a self,
        fleet: &'a Fleet,
        kind: Kind,
        current: &'a Value,
        wanted: Value,
        is_dry_run: bool,
    ) -> Answer<'a, Value>;

    /// `current` is from `get` or `list`. Once this has returned, `get` finds nothing.
    fn delete<'a>(&'a self, fleet: &'a Fleet, kind: Kind, current: &'a Value) -> Answer<'a, ()>;

    /// Does what no request waits for, in all namespaces and with the adapter's own token. It never returns.
    fn reconcile(&self, fleet: Fleet) -> BoxFuture<'static, ()>;

    /// A call of the Python client's router, for the Sandbox of this name. The request has no credential any more.
    fn route<'a>(&'a self, fleet: &'a Fleet, name: &'a str, request: Request) -> Answer<'a, Response>;
}

pub struct Listing {
    pub objects: Vec<Value>,
    pub next_token: Option<String>,
    /// The objects show every change up to this one.
    pub version: u64,
}

pub enum Update {
    /// The object is new, or may have changed.
    Saved { kind: Kind, object: Value },
    /// The object is gone, if it ever was there.
    Removed { kind: Kind, removal: Removal },
    /// Every change up to this version has been given. Updates count only from the next of these on, so one follows
    /// each batch. No object that was given has a higher version, and versions never fall.
    Reached(u64),
}

#[derive(Default)]
pub struct History {
    /// The namespace and name of each object that has been created.
    pub created: Vec<(String, String)>,
    /// Likewise of each that has been written to, and so may have other labels.
    pub updated: Vec<(String, String)>,
    pub removed: Vec<Removal>,
}

pub struct Removal {
    pub namespace: String,
    pub name: String,
    pub version: u64,
}
