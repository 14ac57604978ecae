//! Refusals, as the `Status` objects that Kubernetes' clients read.

use std::fmt::Display;

use axum::Json;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use sandfleet_events::{ApiError, ErrorCode, excerpt};
use serde_json::{Value, json};

use crate::kind::Kind;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Status {
    pub code: StatusCode,
    /// One of Kubernetes' own words, by which its clients tell errors apart.
    pub reason: &'static str,
    pub message: String,
    details: Option<Box<Value>>,
}

impl Status {
    pub fn new(code: StatusCode, reason: &'static str, message: impl Into<String>) -> Self {
        Self { code, reason, message: message.into(), details: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    pub fn unauthorized(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "Unauthorized", message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "Forbidden", message)
    }

    pub fn no_route() -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFound", "the server could not find the requested resource")
    }

    pub fn not_found(kind: Kind, name: &str) -> Self {
        let message = format!("{} {} not found", kind.resource(), quoted(name));
        Self::new(StatusCode::NOT_FOUND, "NotFound", message).about(kind, name)
    }

    pub fn method_not_allowed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message)
    }

    pub fn already_exists(kind: Kind, name: &str) -> Self {
        let message = format!("{} {} already exists", kind.resource(), quoted(name));
        Self::new(StatusCode::CONFLICT, "AlreadyExists", message).about(kind, name)
    }

    pub fn conflict(kind: Kind, name: &str, why: impl Display) -> Self {
        let message = format!("Operation cannot be fulfilled on {} {}: {why}", kind.resource(), quoted(name));
        Self::new(StatusCode::CONFLICT, "Conflict", message).about(kind, name)
    }

    pub fn expired(message: impl Into<String>) -> Self {
        Self::new(StatusCode::GONE, "Expired", message)
    }

    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message)
    }

    /// A 422 for one field, such as `spec.podTemplate.spec.hostNetwork`.
    pub fn invalid(kind: Kind, name: &str, field: &str, why: impl Display) -> Self {
        Self::invalid_fields(kind, name, &[(field.to_owned(), why.to_string())])
    }

    /// Each cause is a field and what is wrong with it. kubectl prints these, and not the message.
    pub fn invalid_fields(kind: Kind, name: &str, causes: &[(String, String)]) -> Self {
        let all: Vec<_> = causes.iter().map(|(field, why)| format!("{field}: {why}")).collect();
        let message =
            format!("{}.{} {} is invalid: {}", kind.name(), kind.group(), quoted(name), all.join("; "));
        let cause =
            |(field, why): &(_, _)| json!({"reason": "FieldValueInvalid", "field": field, "message": why});
        let causes: Vec<_> = causes.iter().map(cause).collect();
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message)
            .with_details(json!({"name": name, "group": kind.group(), "kind": kind.name(), "causes": causes}))
    }

    pub fn too_many_requests(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", message)
            .with_details(json!({"retryAfterSeconds": 1}))
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalError", message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
    }

    pub fn with_details(self, details: Value) -> Self {
        Self { details: Some(Box::new(details)), ..self }
    }

    fn about(self, kind: Kind, name: &str) -> Self {
        self.with_details(json!({"name": name, "group": kind.group(), "kind": kind.plural()}))
    }

    pub fn to_object(&self) -> Value {
        let mut object = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": self.message, "reason": self.reason, "code": self.code.as_u16(),
        });
        if let Some(details) = &self.details {
            object["details"] = Value::clone(details);
        }
        object
    }
}

/// A name may be longer than an excerpt, and scripts match these messages.
fn quoted(name: &str) -> String {
    if name.len() <= 253 { format!("{name:?}") } else { excerpt(name) }
}

impl From<ApiError> for Status {
    fn from(ApiError { code, message, .. }: ApiError) -> Self {
        match code {
            ErrorCode::Invalid => Self::bad_request(message),
            ErrorCode::Unauthenticated => Self::unauthorized(message),
            // A ResourceQuota answers so too. Clients would repeat a 429 ten times before they showed it.
            ErrorCode::Forbidden | ErrorCode::Quota => Self::forbidden(message),
            ErrorCode::NotFound => Self::new(StatusCode::NOT_FOUND, "NotFound", message),
            ErrorCode::MethodNotAllowed => Self::method_not_allowed(message),
            ErrorCode::TooLarge => Self::too_large(message),
            ErrorCode::AlreadyExists => Self::new(StatusCode::CONFLICT, "AlreadyExists", message),
            ErrorCode::Conflict => Self::new(StatusCode::CONFLICT, "Conflict", message),
            ErrorCode::Overloaded => Self::too_many_requests(message),
            code if code.http_status() == 503 => Self::unavailable(message),
            _ => Self::internal(message),
        }
    }
}

impl IntoResponse for Status {
    fn into_response(self) -> Response {
        let mut response = (self.code, Json(self.to_object())).into_response();
        if self.code == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
