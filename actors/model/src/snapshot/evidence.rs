//! Who knows better than a backup: this log, if the backup is of its own past, and servers that outlived their log.

use std::collections::HashSet;

use sandfleet_events::{LogId, Role, SandboxState, SandboxUid, ServerId, TenantId, Timestamp, TokenId};
use serde::{Deserialize, Serialize};

use super::Snapshot;

/// With these, a `LastKnownState` fits one message. What is left out is held back.
const MAX_IDS: usize = 10_000;
const MAX_DELETIONS: usize = 2000;

/// What a server knew when NATS lost its log. It has no secret.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LastKnownState {
    log: Option<LogId>,
    index: u64,
    /// A standby may lack the last moment, so only a leader can vouch that something has not happened.
    did_lead: bool,
    revoked: Vec<TokenId>,
    deletions: Vec<(TenantId, Timestamp)>,
    tokens: Vec<TokenId>,
    waiting: Vec<SandboxUid>,
}

#[derive(Default)]
pub struct RestoreEvidence {
    /// This log has another frame where the backup was taken, so it lost its end once, and went on differently.
    pub is_forked: bool,
    pub last_known: Vec<LastKnownState>,
}

/// What is known of the time after a backup.
#[derive(Default)]
pub(super) struct SinceBackup {
    /// The present state follows from the backup's, and so knows all that has happened.
    pub is_own_past: bool,
    /// The backup's log ended with the backup, so nothing has happened since.
    pub is_final: bool,
    pub revoked: Vec<TokenId>,
    pub deletions: Vec<(TenantId, Timestamp)>,
    /// Known to have been good, and to have waited, to the end.
    pub good_tokens: HashSet<TokenId>,
    pub waiting_claims: HashSet<SandboxUid>,
}

impl Snapshot {
    /// `server` is the one whose state this is.
    pub fn last_known_state(&self, server: &ServerId) -> LastKnownState {
        let mut deletions: Vec<_> =
            self.header.deletions.iter().map(|(name, deletion)| (name.clone(), deletion.at)).collect();
        deletions.sort_by_key(|&(_, at)| std::cmp::Reverse(at));
        deletions.truncate(MAX_DELETIONS);
        let tokens = self.tokens.iter().filter(|(token, _)| token.role != Role::Agent && !token.held);
        // A sandbox that waits to be resumed has run.
        let waiting = self.sandboxes.iter().filter(|claim| {
            claim.state() == SandboxState::Pending && !claim.is_held() && claim.resumption().is_none()
        });
        LastKnownState {
            log: self.header.region.log,
            index: self.header.index,
            did_lead: self.header.region.leader.as_ref() == Some(server),
            revoked: self.revoked.iter().rev().take(MAX_IDS).cloned().collect(),
            deletions,
            tokens: tokens.map(|(token, _)| token.id.clone()).take(MAX_IDS).collect(),
            waiting: waiting.map(|claim| claim.uid).take(MAX_IDS).collect(),
        }
    }
}

impl RestoreEvidence {
    pub(super) fn since_backup(self, backup: &Snapshot, present: &Snapshot) -> SinceBackup {
        let (log, region) = (backup.header.region.log, &present.header.region);
        let is_own_past = log == region.log && backup.header.index <= present.header.index && !self.is_forked;
        let mut since_backup = SinceBackup { is_own_past, ..SinceBackup::default() };
        // After an earlier restore, or on the same log, more has happened than any of them has seen.
        let may_vouch = log != region.log && region.milestones.restored_at.is_none();
        let newest = self.last_known.iter().filter(|known| known.log == log).map(|known| known.index).max();
        for known in self.last_known {
            let is_last_word =
                known.log == log && Some(known.index) == newest && known.index >= backup.header.index;
            if may_vouch && is_last_word && known.did_lead {
                since_backup.is_final |= known.index == backup.header.index;
                since_backup.good_tokens.extend(known.tokens);
                since_backup.waiting_claims.extend(known.waiting);
            }
            since_backup.revoked.extend(known.revoked);
            since_backup.deletions.extend(known.deletions);
        }
        since_backup
    }
}
