//! What a checkpoint says of its sandbox, so that a server can show it while no worker has the sandbox.

use serde::{Deserialize, Serialize};

use crate::process::Blob;
use crate::routes::Disk;
use crate::tail::Tail;
use crate::usage_history::UsageHistory;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub disk: Disk,
    pub history: UsageHistory,
    /// The end of the main command's output.
    output: Blob,
    written: u64,
}

impl Summary {
    pub fn new(disk: Disk, history: UsageHistory, output: Tail) -> Self {
        Self { disk, history, output: Blob(output.bytes), written: output.written }
    }

    pub fn output(&self) -> Tail {
        let bytes = self.output.0.clone();
        let kept = bytes.len() as u64;
        // Another program has written both, and a tail never has more than was written.
        Tail { bytes, is_truncated: self.written > kept, written: self.written.max(kept) }
    }
}
