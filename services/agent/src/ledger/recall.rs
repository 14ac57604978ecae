//! What a worker can tell a region that was restored from a backup.

use sandfleet_events::agent::{Finished, Living, Recollection, ReportedState};
use sandfleet_events::{Encoding, RevocationProof, SandboxUid, Uid};

use super::Ledger;

/// With the last spec, which may pass it, a roster still fits one message.
const MAX_ORIGIN_BYTES: usize = 128 << 10;

impl Ledger {
    pub fn recall(&self, uids: &[Uid]) -> Box<Recollection> {
        let mut recollection = Box::<Recollection>::default();
        recollection.revocations = self.revocations.all().map(RevocationProof::plain).collect();
        let mut bytes = 0;
        for &uid in uids {
            let key = SandboxUid::from(uid);
            match (self.held.get(&key), self.gone.get(&key)) {
                (Some(held), _) if held.is_on_roster() && bytes < MAX_ORIGIN_BYTES => {
                    let living = Living::new(uid, held.allocation.origin.clone());
                    bytes += Encoding::Json.encode(&living).len();
                    recollection.living.push(living);
                }
                (Some(held), _) if held.is_on_roster() => {}
                (None, Some(report)) if report.state == ReportedState::Failed => {}
                (None, None) if !self.attempted.contains_key(&key) => {}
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
