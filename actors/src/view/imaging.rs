//! A view becomes an image, and an image a view.

use sandfleet_events::{Event, OperatorChange, Timestamp};

use super::pools::Pools;
use super::tokens::Tokens;
use super::{Controls, Position, View, read, write};
use crate::Image;
use crate::image::Header;
use crate::usage::Ledger;

impl View {
    /// The fold waits only while pointers to the records are copied.
    pub fn image(&self) -> Image {
        let _between_frames = self.between_frames();
        let (controls, pools, position) = (self.controls(), read(&self.pools), self.position());
        let (sandboxes, ended) = self.sandboxes.all();
        Image {
            header: Header::new(position, read(&self.region).clone(), &controls),
            tenants: controls.tenants.clone().into_iter().collect(),
            tokens: controls.tokens.with_digests(),
            revoked: controls.tokens.revoked.oldest_first(),
            templates: controls.templates.iter().cloned().collect(),
            pools: pools.by_id.clone().into_iter().collect(),
            tombstones: pools.tombstones.oldest_first(),
            workers: self.workers.all(),
            sandboxes,
            ended,
            used_ids: read(&self.sandboxes.used_ids).all(),
            spills: self.spills().all(),
            outbox: self.outbox.borrow().iter().cloned().collect(),
            keys: read(&self.keys).clone(),
            usage: Some(read(&self.usage).clone()),
        }
    }

    /// Goes on from a snapshot of this log.
    pub fn load(&self, image: Image) {
        let mut staged = self.between_frames();
        *staged = Default::default();
        let position = Position::after(image.sequence(), image.head());
        self.take_state_of(image);
        self.position.send_replace(position);
    }

    /// A view that goes on by itself from here. The two share records until either changes them.
    #[must_use]
    pub fn fork(&self) -> Self {
        let fork = Self::default();
        fork.load(self.image());
        fork
    }

    /// `event` is the `Restored`. Keys and usage are never rolled back, so the image has only the backup's.
    pub(super) fn restore(&self, mut image: Image, event: &Event, now: Timestamp) {
        if let Event::Operator(event) = event
            && let OperatorChange::Restored { backup_at, .. } = event.change
        {
            image.usage = Some(self.usage_after(&mut image, backup_at, now));
            image.keys = read(&self.keys).clone().with_those_of(std::mem::take(&mut image.keys));
        }
        self.take_state_of(image);
    }

    fn take_state_of(&self, image: Image) {
        let taken_at = image.head().at;
        *write(&self.usage) = image.usage.unwrap_or_else(|| Ledger::unknown_before(taken_at));
        *write(&self.keys) = image.keys;
        let Header { region, scheduler, autopilot, deletions, revocations, .. } = image.header;
        let mut tokens = Tokens::default();
        (tokens.revoked, tokens.losses) = (image.revoked.into_iter().collect(), self.tokens_lost() + 1);
        tokens.revocations = revocations;
        image.tokens.into_iter().for_each(|(token, digest)| tokens.insert(token, digest));
        *write(&self.controls) = Controls {
            scheduler,
            autopilot,
            tenants: image.tenants.into_iter().collect(),
            deletions,
            tokens,
            templates: image.templates.into_iter().collect(),
        };
        *write(&self.region) = region;
        *write(&self.pools) = Pools::new(image.pools, image.tombstones.into_iter().collect());
        self.workers.replace(image.workers);
        self.sandboxes.replace(image.sandboxes, image.ended);
        *write(&self.sandboxes.used_ids) = image.used_ids.into_iter().collect();
        if self.revision() >= 2 {
            self.sandboxes.bound_ended_by_tenant();
        }
        *write(&self.spills) = image.spills.into_iter().collect();
        self.outbox.send_replace(image.outbox.into());
    }
}
