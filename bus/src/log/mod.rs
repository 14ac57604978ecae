//! The fenced log.

mod append;
mod range;
mod read;

pub use append::AppendError;
pub use read::{EventLog, LogEntry};
