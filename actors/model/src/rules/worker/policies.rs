//! What a Worker remembers of its sandboxes' egress. It holds no value: those are decrypted for each order.

use std::collections::{BTreeMap, BTreeSet};

use sandfleet_events::agent::EgressStamp;
use sandfleet_events::{Egress, SandboxUid, SecretName, TenantId, Timestamp};

use crate::state::secrets::TenantSecrets;

#[derive(Default)]
pub(super) struct Policies {
    /// Only of the sandboxes for which a spec is not enough.
    pub policies: BTreeMap<SandboxUid, Policy>,
    /// These are to be ordered.
    pub queued: BTreeSet<SandboxUid>,
    /// The queue is served in a circle, so that a few that never answer hold up no other.
    last_served: Option<SandboxUid>,
    pub unanswered: BTreeSet<SandboxUid>,
    pub resend_at: Option<Timestamp>,
    /// The tenants of whose next change the Region will tell, each with its secrets as they were.
    pub watched: BTreeMap<TenantId, Option<TenantSecrets>>,
}

pub(super) struct Policy {
    pub tenant: TenantId,
    pub egress: Egress,
    /// Those that its headers need.
    pub secrets: Vec<SecretName>,
    pub stamp: EgressStamp,
}

impl Policies {
    pub fn queue(&mut self, uid: SandboxUid) {
        self.queued.insert(uid);
    }

    pub fn next_queued(&mut self) -> Option<SandboxUid> {
        let later = self.last_served.and_then(|last| self.queued.range(last..).find(|&&uid| uid != last));
        let next = *later.or(self.queued.first())?;
        self.queued.remove(&next);
        self.last_served = Some(next);
        Some(next)
    }

    /// For a sandbox that has left the worker.
    pub fn forget(&mut self, uid: SandboxUid) {
        if self.policies.remove(&uid).is_some() {
            self.queued.remove(&uid);
            self.unanswered.remove(&uid);
        }
    }
}
