//! The one line that a daemon prints when it is up.

use serde::Serialize;

use crate::arguments::Global;
use crate::{logging, output};

/// A daemon goes on even if nobody reads its output.
pub(super) fn announce(global: &Global, json: &impl Serialize, text: std::fmt::Arguments<'_>) {
    match (global.json, logging::is_json()) {
        (true, _) => drop(output::json(json)),
        (false, true) => tracing::info!("{text}"),
        (false, false) => drop(output::line(text)),
    }
}
