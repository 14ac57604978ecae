//! A view becomes a snapshot, and a snapshot a view.

use sandfleet_events::Timestamp;

use super::View;
use crate::snapshot::{Header, Snapshot};
use crate::state::backlogs::Backlogs;
use crate::state::controls::Controls;
use crate::state::locks::{read, write};
use crate::state::pools::Pools;
use crate::state::region::Position;
use crate::state::sandboxes::Records;
use crate::state::tokens::Tokens;
use crate::usage::ledger::Ledger;

impl View {
    /// The fold waits only while pointers to the records are copied.
    pub fn snapshot(&self) -> Snapshot {
        let _between_frames = self.between_frames();
        let (controls, pools, position) = (self.controls(), read(&self.pools), self.position());
        let Records { whole: sandboxes, packed } = self.sandboxes.all();
        Snapshot {
            header: Header::new(position, read(&self.region).clone(), &controls),
            tenants: controls.tenants.clone().into_iter().collect(),
            tokens: controls.tokens.with_digests(),
            revoked: controls.tokens.revoked.oldest_first(),
            templates: controls.templates.iter().cloned().collect(),
            pools: pools.by_id.clone().into_iter().collect(),
            tombstones: pools.tombstones.oldest_first(),
            workers: self.workers.all(),
            sandboxes,
            packed,
            ended: read(&self.sandboxes.ended).entries(),
            used_ids: read(&self.sandboxes.used_ids).all(),
            spills: self.spills().all(),
            outbox: self.outbox.borrow().iter().cloned().collect(),
            backlogs: read(&self.backlogs).all(),
            keys: read(&self.keys).clone(),
            usage: Some(read(&self.usage).clone()),
        }
    }

    /// Goes on from a snapshot of this log.
    pub fn load(&self, snapshot: Snapshot) {
        let mut staged = self.between_frames();
        *staged = Default::default();
        let position = Position::after(snapshot.sequence(), snapshot.head());
        self.take_state_of(snapshot);
        self.position.send_replace(position);
    }

    /// A view that goes on by itself from here. The two share records until either changes them.
    #[must_use]
    pub fn fork(&self) -> Self {
        let fork = Self::default();
        fork.load(self.snapshot());
        fork
    }

    /// Keys, usage and webhooks' backlogs are never rolled back, so the snapshot has only the backup's.
    pub(super) fn restore(&self, mut snapshot: Snapshot, backup_at: Timestamp, now: Timestamp) {
        snapshot.usage = Some(self.usage_after(&mut snapshot, backup_at, now));
        snapshot.backlogs.extend(read(&self.backlogs).all());
        snapshot.keys = read(&self.keys).clone().with_those_of(std::mem::take(&mut snapshot.keys));
        self.take_state_of(snapshot);
    }

    fn take_state_of(&self, snapshot: Snapshot) {
        let taken_at = snapshot.head().at;
        *write(&self.usage) = snapshot.usage.unwrap_or_else(|| Ledger::unknown_before(taken_at));
        *write(&self.keys) = snapshot.keys;
        let Header { region, scheduler, autopilot, deletions, revocations, jobs, assets, .. } =
            snapshot.header;
        let mut tokens = Tokens::default();
        tokens.revoked = snapshot.revoked.into_iter().collect();
        tokens.losses = self.tokens_lost() + 1;
        tokens.revocations = revocations;
        snapshot.tokens.into_iter().for_each(|(token, digest)| tokens.insert(token, digest));
        *write(&self.controls) = Controls {
            scheduler,
            autopilot,
            tenants: snapshot.tenants.into_iter().collect(),
            deletions,
            tokens,
            templates: snapshot.templates.into_iter().collect(),
            jobs,
            assets,
        };
        self.measure_storage(taken_at);
        *write(&self.backlogs) = Backlogs::of(snapshot.backlogs, &self.webhooks());
        *write(&self.region) = region;
        *write(&self.pools) = Pools::new(snapshot.pools, snapshot.tombstones.into_iter().collect());
        self.workers.replace(snapshot.workers);
        let parts = self.controls().parts();
        let records = Records { whole: snapshot.sandboxes, packed: snapshot.packed };
        self.sandboxes.replace(records, snapshot.ended, parts);
        *write(&self.sandboxes.used_ids) = snapshot.used_ids.into_iter().collect();
        if self.revision() >= 2 {
            self.sandboxes.bound_ended_by_tenant();
        }
        *write(&self.spills) = snapshot.spills.into_iter().collect();
        self.outbox.send_replace(snapshot.outbox.into());
        self.manifest_followers.note_loss();
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::SandboxKey;

    use super::*;
    use crate::snapshot::codec::Decoder;
    use crate::testing::at;

    #[test]
    fn an_id_stays_taken_through_a_snapshot_for_its_own_tenant_until_its_time() {
        let key = |tenant: &str| SandboxKey { tenant: tenant.parse().unwrap(), id: "a".parse().unwrap() };
        let (view, restarted, mut decoder) = (View::default(), View::default(), Decoder::default());
        write(&view.sandboxes.used_ids).add(&key("own"), at(10));
        view.snapshot().pieces().for_each(|piece| decoder.push(&piece));
        restarted.load(decoder.finish().unwrap());
        let is_free = |tenant, since| restarted.check_id_is_free(&key(tenant), at(since)).is_ok();
        assert_eq!([is_free("own", 10), is_free("own", 11), is_free("other", 0)], [false, true, true]);
        assert_eq!(restarted.earliest_end(), Some(at(10)));
        restarted.sandboxes.drop_ended_before(at(11));
        assert!(restarted.snapshot().used_ids.is_empty());
    }
}
