//! What a guest remembers of its commands, for people to read.

use serde::{Deserialize, Serialize};

/// `GET`: the latest [`JournalEntry`]s, oldest first.
pub const JOURNAL_PATH: &str = "/journal";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JournalEntry {
    /// Since 1970, by the sandbox's clock.
    pub millis: u64,
    pub pid: u32,
    pub kind: JournalKind,
    /// The command line, the output, or the status.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JournalKind {
    Start,
    Stdout,
    Stderr,
    End,
}
