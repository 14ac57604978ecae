//! What agents, servers and clients say to a sandbox's guest. Private to the project.
//!
//! An agent reaches a guest over one [`channel`], which carries many streams. The first stream is the [`handover`].
//! Every later one is an HTTP connection, with the routes and messages at the top of this crate.
//!
//! A guest outlives an upgrade of its agent, so all of this must stay readable by later releases.

pub mod channel;
mod envelope;
mod error;
mod events;
pub mod filesystem;
pub mod handover;
mod journal;
pub mod lease;
pub mod machine;
pub mod mounts;
mod process;
mod routes;
mod summary;
pub mod tail;
pub mod usage_history;

pub use envelope::{LAST_FLAG, Messages, PREFIX_BYTES, envelope, last_message, to_json};
pub use error::{HttpError, RpcCode, RpcError};
pub use events::{Events, event_message};
pub use filesystem::FilesystemMethod;
pub use journal::{JOURNAL_PATH, JournalEntry, JournalKind};
pub use process::*;
pub use routes::*;
pub use summary::Summary;
