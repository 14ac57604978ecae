//! A Worker's Sandboxes. One is started for its mail and stops once that is read, so that a million of them need
//! no task and no timer each, and a new leader need not spawn them.

use std::collections::BTreeSet;

use actix::Addr;
use sandfleet_events::{Timestamp, Uid};

use crate::UidMap;
use crate::sandbox::{Dormant, SandboxActor, SandboxCommand};

/// From a Sandbox: its state after this many commands.
pub(crate) struct Resting {
    pub state: Dormant,
    pub commands: u64,
}

impl actix::Message for Resting {
    type Result = ();
}

#[derive(Default)]
pub(super) struct Sandboxes {
    dormant: UidMap<Dormant>,
    /// Of the dormant ones.
    deadlines: BTreeSet<(Timestamp, Uid)>,
    /// Each with the number of commands that it has been sent.
    running: UidMap<(Addr<SandboxActor>, u64)>,
}

impl Sandboxes {
    pub fn keep(&mut self, state: Dormant) {
        let uid = state.record.uid;
        self.deadlines.extend(state.due().map(|due| (due, uid)));
        self.dormant.insert(uid, state);
    }

    pub fn send(
        &mut self,
        uid: Uid,
        command: SandboxCommand,
        spawn: impl FnOnce(Dormant) -> Addr<SandboxActor>,
    ) {
        let (address, commands) = self.running.entry(uid).or_insert_with(|| {
            let state =
                self.dormant.remove(&uid).expect("a Worker writes only to the sandboxes that it holds");
            state.due().map(|due| self.deadlines.remove(&(due, uid)));
            (spawn(state), 0)
        });
        *commands += 1;
        address.do_send(command);
    }

    /// With a command still on its way, it runs on. Otherwise it stops, as nobody has its address.
    pub fn let_rest(&mut self, Resting { state, commands }: Resting) {
        let uid = state.record.uid;
        if self.running.get(&uid).is_some_and(|&(_, sent)| sent == commands) {
            self.forget(uid);
            self.keep(state);
        }
    }

    /// Only a running one can have ended.
    pub fn forget(&mut self, uid: Uid) {
        self.running.remove(&uid);
    }

    pub fn next_due(&self) -> Option<(Timestamp, Uid)> {
        self.deadlines.first().copied()
    }
}
