//! Questions that a log answers by itself, with no server. Each is a [`Reader`], whose memory follows live state.

mod explain;
mod export;
mod import;
mod lives;
mod shape;
mod state;
mod usage;
mod verify;

use sandfleet_events::frame::Frame;
use sandfleet_model::Snapshot;

pub use explain::{Explainer, Step, Subject};
pub use export::Exporter;
pub use import::{Entry, Importer};
pub use lives::TraceWriter;
pub use state::{Moment, Rewinder};
pub use usage::{TenantUsage, Usage, UsageMeter};
pub use verify::{Counter, Verdict, Verifier};

/// Is given a log in order. Whoever gives it has checked that each frame follows from the last.
pub trait Reader {
    /// Comes first if the log has been trimmed, and stands for what is gone.
    fn begin(&mut self, base: Snapshot) -> anyhow::Result<()>;

    fn take(&mut self, frame: Frame, bytes: &[u8]) -> anyhow::Result<()>;

    /// Whether the rest of the log could change nothing.
    fn is_done(&self) -> bool {
        false
    }
}
