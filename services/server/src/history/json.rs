//! An encoded answer.

use sandfleet_events::Encoding;
use serde::Serialize;

/// An answer is encoded where it is made, since it can be too large for the serving thread.
pub(crate) struct Json(pub Vec<u8>);

impl Json {
    pub(super) fn of(value: &impl Serialize) -> Self {
        Self(Encoding::Json.encode(value))
    }
}
