//! `env` values under the ring's keys.

use std::sync::Arc;

use sandfleet_events::frame::read;
use sandfleet_events::{Digest, Encoding, Env, EnvFingerprint, SandboxUid, StoredEnv};

use super::cipher::Key;
use super::ring::Keys;
use crate::records::sandbox::SandboxRecord;

pub(crate) const LOCKED_ENV: &str = "the leading server lacks the key to its env values or its checkpoint: \
                                     an operator must run `sandfleet operator keys list`, which says what to do";

/// Only a holder of the key can test a guess against it.
fn keyed(key: &Key, digest: Digest) -> Digest {
    key.sign("env fingerprint", &[digest.to_string().as_bytes()]).into()
}

fn encrypted(key: &Key, sandbox: SandboxUid, values: &Env, salt: [u8; 16]) -> StoredEnv {
    StoredEnv::Encrypted {
        key: key.id,
        salt,
        mac: keyed(key, values.salted_digest(salt)),
        data: key.encrypt("env", sandbox.plain(), &salt, Encoding::MessagePack.encode(values)),
    }
}

impl Keys {
    /// A log of revision 1 has no key, and its servers read only clear values.
    pub(crate) fn store_env(&self, sandbox: SandboxUid, values: Env, salt: [u8; 16]) -> StoredEnv {
        match self.current() {
            Some(key) => encrypted(key, sandbox, &values, salt),
            None => StoredEnv::Clear { salt, values },
        }
    }

    /// Whether a sandbox that has not started could be given its values, and the key to its checkpoint.
    pub(crate) fn can_start(&self, sandbox: &SandboxRecord) -> bool {
        let checkpoint = sandbox.last_checkpoint();
        if checkpoint.is_some_and(|checkpoint| self.get(checkpoint.key.data_key).is_none()) {
            return false;
        }
        match sandbox.env.as_deref() {
            Some(StoredEnv::Encrypted { key, .. }) => self.get(*key).is_some(),
            Some(StoredEnv::Clear { .. }) => true,
            None => sandbox.spec.env.is_empty() || checkpoint.is_some(),
        }
    }

    /// None if they are missing, or cannot be decrypted.
    pub(crate) fn env_of(&self, sandbox: &SandboxRecord) -> Option<Env> {
        match sandbox.env.as_deref()? {
            StoredEnv::Clear { values, .. } => Some(values.clone()),
            StoredEnv::Encrypted { key, salt, data, .. } => {
                read(&self.get(*key)?.decrypt("env", sandbox.uid.plain(), salt, data)?).ok()
            }
        }
    }

    /// Encrypts what revision 1 left in the clear: the values, and the digest by which they could be guessed.
    pub(crate) fn encrypt_clear_env(&self, sandbox: &mut Arc<SandboxRecord>) {
        let Some(key) = self.current() else { return };
        let Some(&EnvFingerprint { salt, digest, key: None }) = sandbox.env_fingerprint.as_deref() else {
            return;
        };
        let sandbox = Arc::make_mut(sandbox);
        let fingerprint = EnvFingerprint { salt, digest: keyed(key, digest), key: Some(key.id) };
        sandbox.env_fingerprint = Some(Arc::new(fingerprint));
        if let Some(StoredEnv::Clear { values, .. }) = sandbox.env.as_deref() {
            sandbox.env = Some(Arc::new(encrypted(key, sandbox.uid, values, salt)));
        }
    }

    /// None if that cannot be told.
    pub(crate) fn is_same_env(&self, fingerprint: &EnvFingerprint, values: &Env) -> Option<bool> {
        let digest = values.salted_digest(fingerprint.salt);
        let expected = match fingerprint.key {
            Some(key) => keyed(self.get(key)?, digest),
            None => digest,
        };
        Some(expected == fingerprint.digest)
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;
    use serde_json::json;

    use super::*;
    use crate::keys::ring::RegionKeys;
    use crate::snapshot::Snapshot;
    use crate::testing::{at, claim};

    #[test]
    fn a_snapshot_of_revision_1_loses_its_clear_values_and_their_digests_and_still_knows_them() {
        let region = RegionKeys::new("secret", []);
        let keys =
            region.open(region.rotate(&Default::default(), at(0), &mut StdRng::seed_from_u64(1)).into());
        let values = Env::from_iter([("KEY", "hunter2")]);
        let mut snapshot = Snapshot::default();
        snapshot.sandboxes.push(claim(1, json!({"env": values})).into());
        let tells = |snapshot: &Snapshot| {
            let text = String::from_utf8_lossy(&snapshot.pieces().collect::<Vec<_>>().concat()).into_owned();
            [text.contains("hunter2"), text.contains(&values.salted_digest([0; 16]).to_string())]
        };
        assert_eq!(tells(&snapshot), [true, true]);
        snapshot.encrypt_envs(&keys);
        assert_eq!(tells(&snapshot), [false, false]);

        let mut sandbox = (*snapshot.sandboxes[0]).clone();
        let fingerprint = sandbox.env_fingerprint.clone().unwrap();
        assert_eq!(keys.is_same_env(&fingerprint, &values), Some(true));
        assert_eq!(keys.is_same_env(&fingerprint, &Env::from_iter([("KEY", "other")])), Some(false));
        assert_eq!(Keys::default().is_same_env(&fingerprint, &values), None);
        assert_eq!((keys.env_of(&sandbox), Keys::default().env_of(&sandbox)), (Some(values), None));
        sandbox.uid = SandboxUid::new(2);
        assert_eq!(keys.env_of(&sandbox), None);
    }
}
