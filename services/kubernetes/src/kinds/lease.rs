//! The lease that an object asks for.

use sandfleet_events::{Renewal, Timestamp, excerpt};
use serde_json::Value;

use super::document::{Document, annotation};
use crate::kind::Kind;
use crate::status::Status;

pub const TTL_ANNOTATION: &str = "sandbox.cocoonstack.io/ttl-seconds";

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Lease {
    pub shutdown_time: Option<Timestamp>,
    /// None is the fleet's default.
    pub ttl_seconds: Option<u64>,
}

pub fn now() -> Timestamp {
    chrono::Utc::now().into()
}

/// Where the kind has its `shutdownTime` and `shutdownPolicy`.
pub fn lifecycle(kind: Kind, object: &Value) -> &Value {
    if kind == Kind::Claim { &object["spec"]["lifecycle"] } else { &object["spec"] }
}

pub fn time_field(kind: Kind) -> &'static str {
    if kind == Kind::Claim { "spec.lifecycle.shutdownTime" } else { "spec.shutdownTime" }
}

impl Lease {
    pub fn of(kind: Kind, object: &Value) -> Result<Self, Status> {
        let time = lifecycle(kind, object)["shutdownTime"].as_str().map(str::parse::<Timestamp>).transpose();
        let time = time.map_err(|error| Status::bad_request(format!("{}: {error}", time_field(kind))))?;
        let read = |text: &str| {
            let digits = Some(text.trim()).map(|text| text.strip_prefix('+').unwrap_or(text));
            let digits =
                digits.filter(|text| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()));
            let seconds = digits.and_then(|digits| digits.parse::<i64>().ok()).map(i64::unsigned_abs);
            seconds.ok_or_else(|| {
                Status::bad_request(format!(
                    "annotation {TTL_ANNOTATION}: {} is not a number of seconds: write one such as \"600\", or \"0\" \
                     for the default",
                    excerpt(text)
                ))
            })
        };
        let ttl_seconds = annotation(object, TTL_ANNOTATION).map(read).transpose()?;
        Ok(Self { shutdown_time: time, ttl_seconds: ttl_seconds.filter(|&seconds| seconds > 0) })
    }

    /// Of a claim and its Sandbox, the earlier time counts, or else the claim's ttl. A time leaves no ttl.
    pub fn in_document(document: &Document) -> Self {
        let [claim, sandbox] = [Kind::Claim, Kind::Sandbox].map(|kind| {
            document.get(kind).and_then(|object| Self::of(kind, object).ok()).unwrap_or_default()
        });
        let shutdown_time = claim.shutdown_time.into_iter().chain(sandbox.shutdown_time).min();
        let ttl_seconds = claim.ttl_seconds.or(sandbox.ttl_seconds).filter(|_| shutdown_time.is_none());
        Self { shutdown_time, ttl_seconds }
    }

    pub fn refuse_past(self, kind: Kind) -> Result<(), Status> {
        let now = now();
        match self.shutdown_time.filter(|&time| time <= now) {
            Some(time) => Err(Status::bad_request(format!(
                "{}: {time} has passed, since it is {now}: send a later time",
                time_field(kind)
            ))),
            None => Ok(()),
        }
    }

    pub fn renewal(self) -> Renewal {
        Renewal::new(self.ttl_seconds, self.shutdown_time)
    }
}
