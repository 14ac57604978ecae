//! The keys of checkpoints. Each is derived from a data key, so none is stored, and a rotation strands none.

use sandfleet_events::{Checkpoint, CheckpointKey, KeySource, Uid};

use super::ring::Keys;

impl Keys {
    /// None if this server cannot open the data key.
    pub fn checkpoint_key(&self, source: KeySource) -> Option<CheckpointKey> {
        let secret = self.get(source.data_key)?.sign("checkpoint", &[&source.salt.0.to_be_bytes()]);
        Some(CheckpointKey { source, secret })
    }

    /// The key for a new checkpoint: that of its `base`, unless that is shared or there has been a rotation since.
    /// `salt` must be random.
    pub fn key_source(&self, base: Option<&Checkpoint>, salt: Uid) -> Option<KeySource> {
        let data_key = self.current()?.id;
        let inherited = base.map(|base| base.key).filter(|key| key.data_key == data_key && !key.is_shared());
        Some(inherited.unwrap_or(KeySource { data_key, salt }))
    }
}
