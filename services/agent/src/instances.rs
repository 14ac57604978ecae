//! A worker's sandboxes as tunnels find them: those that run, and the output of those that have ended lately.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_events::SandboxUid;
use sandfleet_guest_protocol::tail::Tail;
use tokio::time::Instant;

use crate::resident::Resident;

const KEEP_OUTPUT_FOR: Duration = Duration::from_mins(10);
const MAX_KEPT_OUTPUTS: usize = 1024;

#[derive(Default)]
pub(crate) struct Instances(Mutex<State>);

#[derive(Default)]
struct State {
    running: HashMap<SandboxUid, Arc<Resident>>,
    /// Oldest first. They are in memory, so that nothing is left on disk.
    outputs: VecDeque<KeptOutput>,
}

struct KeptOutput {
    sandbox: SandboxUid,
    ended_at: Instant,
    tail: Tail,
}

impl Instances {
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().expect("nothing panics under this lock");
        while state.outputs.len() > MAX_KEPT_OUTPUTS
            || state.outputs.front().is_some_and(|output| output.ended_at.elapsed() > KEEP_OUTPUT_FOR)
        {
            state.outputs.pop_front();
        }
        state
    }

    pub fn insert(&self, sandbox: &Arc<Resident>) {
        self.state().running.insert(sandbox.allocation.uid, Arc::clone(sandbox));
    }

    /// Forgets a sandbox that has ended, but for its output.
    pub fn retire(&self, sandbox: SandboxUid, tail: Tail) {
        let mut state = self.state();
        state.running.remove(&sandbox);
        state.outputs.retain(|output| output.sandbox != sandbox);
        state.outputs.push_back(KeptOutput { sandbox, ended_at: Instant::now(), tail });
    }

    pub fn find(&self, sandbox: SandboxUid) -> Option<Arc<Resident>> {
        self.state().running.get(&sandbox).cloned()
    }

    pub fn last_output(&self, sandbox: SandboxUid) -> Option<Tail> {
        self.state().outputs.iter().find(|output| output.sandbox == sandbox).map(|output| output.tail.clone())
    }
}
