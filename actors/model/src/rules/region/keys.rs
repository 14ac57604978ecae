//! The Region's changes to the key ring. The actors use a key at once, since it is logged before what it encrypts.

use std::sync::Arc;

use sandfleet_events::{ApiError, KeyRing, TokenId};

use super::state::RegionDecider;
use crate::keys::ring::{KeyChange, keys_changed};
use crate::rules::commands::batch::Batch;

impl RegionDecider {
    pub(super) fn change_keys(
        &mut self,
        change: KeyChange,
        asked_by: Option<TokenId>,
    ) -> Result<(), ApiError> {
        if self.shared.view.revision() < 2 {
            return Err(ApiError::conflict(
                "the log is at revision 1, which has no keys: finish the upgrade first",
            ));
        }
        match change {
            KeyChange::Ensure => self.ensure_data_key(),
            KeyChange::Rotate => self.rotate_keys(asked_by),
            KeyChange::TakeOverAccess { .. } if self.shared.settings().keys.ring.signs_access => {}
            KeyChange::TakeOverAccess { earlier_key } => {
                self.ensure_data_key();
                let (keys, mut random) = (&self.shared.settings().keys, self.shared.new_random());
                self.record_keys(keys.taking_over_access(earlier_key, self.now, &mut random), None);
            }
        }
        Ok(())
    }

    /// The revision may have been raised since this term began.
    pub(super) fn ensure_data_key(&mut self) {
        if self.shared.settings().keys.current().is_none() && self.shared.view.revision() >= 2 {
            self.rotate_keys(None);
        }
    }

    fn rotate_keys(&mut self, asked_by: Option<TokenId>) {
        let (ring, mut random) = (&self.shared.settings().keys.ring, self.shared.new_random());
        let rotated = self.shared.region_keys.rotate(ring, self.now, &mut random);
        self.record_keys(rotated, asked_by);
    }

    fn record_keys(&mut self, ring: KeyRing, asked_by: Option<TokenId>) {
        let ring = Arc::new(ring);
        self.record(Batch::of(keys_changed(Arc::clone(&ring), asked_by)));
        self.shared.change_settings(|settings| settings.keys = self.shared.region_keys.open(ring));
    }
}
