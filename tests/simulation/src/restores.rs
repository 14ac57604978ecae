//! Backups, the loss of all that NATS has, and an operator who restores and then decides on what is held back.

use std::time::Duration;

use sandfleet_actors::Restore;
use sandfleet_events::{Approval, SandboxKey, Uid};
use sandfleet_model::{Decoder, RestoreEvidence, Snapshot, State};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::state::calls::Request;
use crate::state::plant::Plant;
use crate::state::scenario::LONGEST_DELAY_MILLIS;
use crate::state::store::{Backup, Disk};
use crate::tally::Sight;
use crate::weather::Fault;
use crate::world::{World, parsed};

pub fn decode(pieces: &[Vec<u8>]) -> Snapshot {
    let mut decoder = Decoder::default();
    pieces.iter().for_each(|piece| decoder.push(piece));
    decoder.finish().expect("a snapshot can be read back")
}

impl World {
    pub fn disturb_the_log(&mut self) {
        if !self.restores.is_over() || self.disk.last() == 0 {
            return;
        }
        if self.chance(0.06) {
            self.back_up();
        }
        let Some(backup) = self.pick(&Vec::from_iter(0..self.restores.backups.len())) else { return };
        if self.strikes(Fault::BackupRestored) {
            self.restores.wanted = Some((backup, Instant::now()));
        } else if !self.restores.has_lost
            && self.is_bus_up()
            && self.is_ripe(backup)
            && self.strikes(Fault::NatsEmptied)
        {
            // Nothing is on its way any more when NATS comes back.
            let outage = self.span(LONGEST_DELAY_MILLIS + 1000..=40_000);
            self.take_bus_down(outage + Duration::from_millis(1));
            self.restores.is_losing = true;
            self.after(outage, move |world| world.empty_nats(backup));
        }
    }

    fn back_up(&mut self) {
        let snapshot = self.disk.view.snapshot();
        let pieces: Vec<_> = snapshot.pieces().collect();
        self.check_has_no_secret("a backup", &pieces.concat());
        let named = snapshot.checkpoints().flat_map(|checkpoint| checkpoint.parts.clone());
        let held = named.filter_map(|part| Some((part.id, self.blobs.parts.get(&part.id)?.clone())));
        let parts = held.filter(|_| !self.has(Plant::BackupHoldsNoParts)).collect();
        let saved = self.history.sandboxes.iter().filter(|(_, life)| life.saving.is_saved);
        let ages = saved.map(|(&uid, life)| (uid, life.age)).collect();
        self.restores.backups.push(Backup { pieces, parts, ages });
    }

    /// Most losses wait until a sandbox that the backup has as saved has run again, which is the hardest case.
    fn is_ripe(&mut self, backup: usize) -> bool {
        let ages = &self.restores.backups[backup].ages;
        ages.iter().any(|(uid, age)| self.history.sandboxes[uid].age > *age) || self.chance(0.15)
    }

    /// The operator restarts the servers, and restores a little later. Meanwhile the empty log is in use.
    fn empty_nats(&mut self, backup: usize) {
        if self.servers.iter().any(|server| server.is_hit) || !self.open_offices().is_empty() {
            self.restores.is_losing = false;
            return;
        }
        self.note(format_args!("NATS is empty, and backup {backup} will be restored"));
        if self.chance(0.4) {
            let survivor = self.pick(&Vec::from_iter(0..self.servers.len() as u64)).unwrap_or_default();
            self.restores.testimonies.push(self.disk.view.snapshot().last_known_state(&Uid(survivor).into()));
        }
        // Later ones are lost too, or a second restore could bring news of a tenant that the first has revived.
        self.restores.backups.truncate(backup + 1);
        self.restores.has_lost = true;
        let longest = self.one_of([0, 15_000]);
        self.restores.wanted = Some((backup, Instant::now() + self.span(0..=longest)));
        self.disk = Disk::default();
        self.blobs.parts.clear();
        self.clocks.last_frame = None;
        self.servers.iter_mut().for_each(|server| server.log_time = None);
        self.streams.lose();
        self.history.lose_the_log();
        self.tally.count(Sight::LogLost);
    }

    /// For a candidate, which models `services/server/src/api/backups.rs`.
    pub fn restore_if_due(&mut self) -> Option<Restore> {
        let (backup, _) = self.restores.wanted.filter(|_| self.restores.is_due())?;
        self.restores.attempts += 1;
        self.blobs.parts.extend(self.restores.backups[backup].parts.clone());
        let backup = decode(&self.restores.backups[backup].pieces);
        if backup.show().workers.iter().any(|worker| self.history.scaled_in.contains(&worker.id)) {
            self.tally.count(Sight::BackupHadGoneMachine);
        }
        let is_forked = self.disk.frames.iter().all(|frame| frame.hash != backup.head().hash);
        let mut testimonies = self.restores.testimonies.clone();
        for (plant, other) in
            [(Plant::BackupVouchesForItsTokens, "waiting"), (Plant::BackupVouchesForItsClaims, "tokens")]
        {
            if self.has(plant) {
                let mut own = json!(backup.last_known_state(&Uid(0).into()));
                own["did_lead"] = true.into();
                own[other] = json!([]);
                testimonies = vec![parsed(own)];
            }
        }
        let evidence = RestoreEvidence { is_forked, last_known: testimonies };
        Some(Restore { backup, evidence, is_forced: true, asked_by: None, answer: oneshot::channel().0 })
    }

    /// The restored state as a leader would have written it that took the backup's sandboxes alone.
    pub fn keep_only_the_backups(&self, state: &mut State) {
        if let Some((backup, _)) = self.restores.wanted {
            state.sandboxes = decode(&self.restores.backups[backup].pieces).show().sandboxes;
        }
    }

    /// This operator knows what really happened, so whatever else comes back is the product's doing.
    pub fn decide_on_held(&self) -> Vec<Request> {
        let (held, mut requests) = (self.disk.view.held(), Vec::new());
        let (mut of_tokens, mut of_claims) = (Approval::default(), Approval::default());
        for token in held.tokens {
            match self.history.revoked.contains(&token.id) {
                true => requests.push(Request::Revoke(token.id)),
                false => of_tokens.tokens.push(token.id),
            }
        }
        for claim in held.claims.into_iter().filter(|_| held.awaited_workers.is_empty()) {
            if self.history.sandboxes[&claim.uid].granted.is_empty() {
                of_claims.claims.push(claim.uid);
            } else if self.processes.living().all(|(id, _)| id.1 != claim.uid) {
                requests.push(Request::Release(SandboxKey { tenant: claim.tenant, id: claim.id }));
            }
        }
        let approvals =
            [of_tokens, of_claims].into_iter().filter(|approval| *approval != Approval::default());
        requests.extend(approvals.map(Request::Approve));
        requests
    }
}
