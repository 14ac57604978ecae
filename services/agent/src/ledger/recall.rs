//! What a worker can tell a region that was restored from a backup.

use std::collections::VecDeque;

use sandfleet_events::agent::{Finished, Living, Recollection, ReportedState};
use sandfleet_events::{Encoding, Uid};

use super::Ledger;

const MAX_REVOCATIONS: usize = 1024;
/// With the last spec, which may pass it, a roster still fits one message.
const MAX_ORIGIN_BYTES: usize = 128 << 10;

/// Proofs that tokens were revoked, oldest first. A server tells them again after the agent's restart.
#[derive(Default)]
pub(crate) struct Revocations {
    proofs: VecDeque<Uid>,
    last: Option<Uid>,
}

impl Revocations {
    pub fn add(&mut self, proofs: &[Uid]) {
        self.last = proofs.last().copied().or(self.last);
        for proof in proofs {
            if !self.proofs.contains(proof) {
                self.proofs.push_back(*proof);
                self.proofs.drain(..self.proofs.len().saturating_sub(MAX_REVOCATIONS));
            }
        }
    }

    pub fn last(&self) -> Uid {
        self.last.unwrap_or(Uid(0))
    }
}

impl Ledger {
    pub fn recall(&self, uids: &[Uid]) -> Box<Recollection> {
        let mut recollection = Box::<Recollection>::default();
        recollection.revocations = self.revocations.proofs.iter().copied().collect();
        let mut bytes = 0;
        for &uid in uids {
            match (self.held.get(&uid), self.gone.get(&uid)) {
                (Some(held), _) if held.is_on_roster() && bytes < MAX_ORIGIN_BYTES => {
                    let living = Living::new(uid, held.tag.origin.clone());
                    bytes += Encoding::Json.encode(&living).len();
                    recollection.living.push(living);
                }
                (Some(held), _) if held.is_on_roster() => {}
                (None, Some(report)) if report.state == ReportedState::Failed => {}
                (None, None) if !self.attempted.contains(&uid) => {}
                (_, report) => {
                    recollection
                        .finished
                        .push(Finished::new(uid, report.and_then(|report| report.exit_code)));
                }
            }
        }
        recollection
    }
}
