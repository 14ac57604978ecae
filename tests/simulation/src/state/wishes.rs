//! What clients and operators have asked for, whether or not it was answered. It is what may end a sandbox early.

use std::collections::{BTreeMap, BTreeSet};

use sandfleet_events::{Epoch, SandboxKey, WorkerId};
use sandfleet_model::{LeaseChange, Operation};

use super::calls::Request;

#[derive(Default)]
pub struct Wishes {
    pub released: BTreeSet<SandboxKey>,
    /// To start afresh from their files.
    pub restarted: BTreeSet<SandboxKey>,
    pub deleted: BTreeSet<WorkerId>,
    pub drained_by_force: BTreeSet<WorkerId>,
    pub epochs: BTreeMap<WorkerId, Epoch>,
    /// Ids that more than one agent has been started under.
    pub contested: BTreeSet<WorkerId>,
}

impl Wishes {
    pub fn note(&mut self, request: &Request) {
        match request {
            Request::Release(key) => drop(self.released.insert(key.clone())),
            Request::Change(key, LeaseChange::Restart(_)) => drop(self.restarted.insert(key.clone())),
            Request::Operate(id, Operation::Delete { .. }) => drop(self.deleted.insert(id.clone())),
            Request::Operate(id, Operation::Drain { within: Some(_), .. }) => {
                self.drained_by_force.insert(id.clone());
            }
            Request::Operate(id, Operation::Update(update)) => {
                let highest = self.epochs.entry(id.clone()).or_default();
                *highest = update.epoch.unwrap_or_default().max(*highest);
            }
            _ => {}
        }
    }
}
