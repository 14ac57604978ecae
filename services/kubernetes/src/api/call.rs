//! One request about objects, whose caller may make it.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::header::{CONTENT_TYPE, WARNING};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::body::JSON;
use super::format::Format;
use super::query::Query;
use super::route::Target;
use super::state::Api;
use crate::access::Caller;
use crate::admission::{Party, Share};
use crate::fleet::Fleet;
use crate::status::Status;

pub struct Call<'a> {
    pub api: &'a Api,
    pub caller: &'a Caller,
    pub target: &'a Target,
    pub headers: HeaderMap,
    pub query: Query,
    pub format: Format,
    pub fleet: Fleet,
    pub party: Arc<Party>,
    /// Of the memory.
    pub share: Share,
    /// In plain ASCII.
    pub warnings: Vec<String>,
}

/// An answer counts against its party until it has been read.
struct Unread {
    bytes: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Call<'_> {
    /// Empty if the request is for a collection.
    pub fn name(&self) -> &str {
        self.target.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.target.namespace.as_deref().unwrap_or_default()
    }

    pub async fn find(&self) -> Result<Option<Value>, Status> {
        self.api.store.get(&self.fleet, self.target.kind, self.name()).await
    }

    pub fn not_found(&self) -> Status {
        Status::not_found(self.target.kind, self.name())
    }

    pub fn answer(mut self, code: StatusCode, bytes: Vec<u8>) -> Response {
        // What has been done is not refused now. The party's next request is.
        let _ = self.share.grow(bytes.len());
        let body = Bytes::from_owner(Unread { bytes, _share: self.share });
        let mut response = (code, [(CONTENT_TYPE, HeaderValue::from_static(JSON))], body).into_response();
        for warning in self.warnings {
            if let Ok(value) = HeaderValue::try_from(format!("299 - {warning:?}")) {
                response.headers_mut().append(WARNING, value);
            }
        }
        response
    }
}
