//! A request, before it is addressed to a server.

use std::fmt::Display;

use bytes::Bytes;
use hyper::Method;
use sandfleet_events::Encoding;
use serde::Serialize;

#[derive(Clone)]
pub struct Call {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) query: Vec<(&'static str, String)>,
    pub(super) body: Bytes,
    pub(super) is_repeatable: bool,
}

impl Call {
    /// `path` is what follows `/v1/`.
    pub fn new(method: Method, path: impl Display) -> Self {
        Self {
            is_repeatable: method == Method::GET,
            method,
            path: path.to_string(),
            query: Vec::new(),
            body: Bytes::new(),
        }
    }

    pub fn get(path: impl Display) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn post(path: impl Display, body: &impl Serialize) -> Self {
        Self::new(Method::POST, path).json(body)
    }

    pub fn delete(path: impl Display) -> Self {
        Self::new(Method::DELETE, path)
    }

    /// Adds the parameter once for each of `values`, which may be an `Option`.
    pub fn with(mut self, name: &'static str, values: impl IntoIterator<Item = impl Display>) -> Self {
        self.query.extend(values.into_iter().map(|value| (name, value.to_string())));
        self
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        self.bytes(Encoding::Json.encode(body).into())
    }

    /// Says that sending the request twice does no harm.
    pub fn repeatable(self) -> Self {
        Self { is_repeatable: true, ..self }
    }

    pub fn bytes(self, body: Bytes) -> Self {
        Self { body, ..self }
    }
}
