//! The revocations that a worker has heard of, which a backup may lack.

use std::collections::VecDeque;

use sandfleet_events::RevocationProof;

const MAX_REVOCATIONS: usize = 1024;

/// Proofs that tokens were revoked, oldest first. A server tells them again after the agent's restart.
#[derive(Default)]
pub(crate) struct Revocations {
    proofs: VecDeque<RevocationProof>,
    last: Option<RevocationProof>,
}

impl Revocations {
    pub fn add(&mut self, proofs: impl IntoIterator<Item = RevocationProof>) {
        for proof in proofs {
            self.last = Some(proof);
            if !self.proofs.contains(&proof) {
                self.proofs.push_back(proof);
                self.proofs.drain(..self.proofs.len().saturating_sub(MAX_REVOCATIONS));
            }
        }
    }

    pub fn all(&self) -> impl Iterator<Item = RevocationProof> {
        self.proofs.iter().copied()
    }

    pub fn last(&self) -> RevocationProof {
        self.last.unwrap_or(RevocationProof::MIN)
    }
}
