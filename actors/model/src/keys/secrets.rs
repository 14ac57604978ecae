//! Secrets under the ring's keys.

use sandfleet_events::{
    ApiError, Digest, EgressHeader, Encoding, EncryptedSecret, SandboxUid, SecretValue, TenantId, Uid,
};

use super::cipher::Key;
use super::ring::Keys;

/// Each kind of secret has a purpose of its own, so none can be opened as another.
fn purpose(owner: &str) -> String {
    format!("secret of {owner}")
}

fn proof(key: &Key, tenant: &TenantId, sandbox: SandboxUid, headers: &[EgressHeader]) -> Digest {
    key.sign("egress headers", &[&Encoding::MessagePack.encode(&(tenant, sandbox, headers))]).into()
}

impl Keys {
    /// `owner` says what the value belongs to, such as `webhook acme 3f2c`, and the result opens only for the same.
    /// `nonce` must be random.
    pub fn encrypt_secret(
        &self,
        owner: &str,
        value: &SecretValue,
        nonce: [u8; 16],
    ) -> Result<EncryptedSecret, ApiError> {
        let key = self.current().ok_or_else(|| {
            ApiError::conflict(
                "the log is at revision 1, which has no keys for secrets: finish the upgrade first",
            )
        })?;
        let bytes = key.encrypt(&purpose(owner), Uid(0), &nonce, value.expose().into());
        Ok(EncryptedSecret { key: key.id, nonce, bytes })
    }

    /// None if this server lacks its data key, or it is of another owner.
    pub fn decrypt_secret(&self, owner: &str, secret: &EncryptedSecret) -> Option<SecretValue> {
        let bytes = self.get(secret.key)?.decrypt(&purpose(owner), Uid(0), &secret.nonce, &secret.bytes)?;
        String::from_utf8(bytes).ok().map(SecretValue::from)
    }

    /// After a restore an agent says which headers a sandbox has. Without a proof, it could ask for any secret so.
    pub(crate) fn prove_headers(
        &self,
        tenant: &TenantId,
        sandbox: SandboxUid,
        headers: &[EgressHeader],
    ) -> Option<Digest> {
        self.current().filter(|_| !headers.is_empty()).map(|key| proof(key, tenant, sandbox, headers))
    }

    /// Takes away the headers that an agent has told of, unless `given` is their proof.
    pub(crate) fn drop_unproven_headers(
        &self,
        tenant: &TenantId,
        sandbox: SandboxUid,
        headers: &mut Vec<EgressHeader>,
        given: Option<Digest>,
    ) {
        if !headers.is_empty() && !self.all().any(|key| Some(proof(key, tenant, sandbox, headers)) == given) {
            tracing::warn!(
                "sandbox {sandbox} loses its egress headers, since no key of this log vouches for them"
            );
            headers.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use crate::keys::ring::{Keys, RegionKeys};
    use crate::testing::at;

    #[test]
    fn a_secret_opens_after_a_rotation_and_only_for_its_owner() {
        let (old, new) = (RegionKeys::new("old", []), RegionKeys::new("new", ["old"]));
        let mut random = StdRng::seed_from_u64(1);
        let before = old.open(old.rotate(&Default::default(), at(0), &mut random).into());
        let secret = before.encrypt_secret("acme a", &"hunter2".into(), [1; 16]).unwrap();
        let after = RegionKeys::new("new", []).open(new.rotate(&before.ring, at(1), &mut random).into());
        assert_eq!(after.decrypt_secret("acme a", &secret), Some("hunter2".into()));
        assert_eq!(after.decrypt_secret("other a", &secret), None);
        assert!(Keys::default().encrypt_secret("acme a", &"hunter2".into(), [1; 16]).is_err());
    }
}
