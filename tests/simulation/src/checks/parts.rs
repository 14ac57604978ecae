//! Invariant 12: the store has every part that the log names, and in the end no other.

use anyhow::ensure;
use sandfleet_events::PartId;

use crate::state::rules::Rule;
use crate::world::World;

impl World {
    pub fn check_part_may_go(&mut self, part: PartId) {
        let is_open = self.history.sandboxes.values().any(|life| life.saving.open == Some(part));
        let is_named = is_open || self.history.named_parts().any(|named| named == part);
        self.require(
            !is_named,
            Rule::NamedPartsStay,
            format_args!("part {part} is deleted, and the log names it"),
        );
    }

    pub fn check_named_parts_are_stored(&mut self) {
        let missing = self.history.named_parts().find(|part| !self.blobs.parts.contains_key(part));
        self.require(
            missing.is_none(),
            Rule::NamedPartsStay,
            format_args!("the log names part {missing:?}, and the store lacks it"),
        );
    }

    /// For when no sandbox or template has a checkpoint any more.
    pub fn check_store_is_empty(&self) -> anyhow::Result<()> {
        let view = &self.disk.view;
        ensure!(self.blobs.parts.is_empty(), "parts are left in the store: {:?}", self.blobs.parts.keys());
        ensure!(view.named_part_count() == 0, "the view still names parts");
        ensure!(view.total_checkpoint_bytes() == 0, "a tenant is still charged for checkpoints");
        Ok(())
    }
}
