//! The signature of the Standard Webhooks specification, and E2B's.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use sandfleet_events::SecretValue;
use sha2::{Digest, Sha256};

const PREFIX: &str = "whsec_";

pub(crate) fn new_secret() -> SecretValue {
    format!("{PREFIX}{}", BASE64_STANDARD.encode(rand::random::<[u8; 32]>())).into()
}

fn standard_key(secret: &SecretValue) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(secret.expose().strip_prefix(PREFIX)?).ok()
}

pub(crate) fn is_standard_secret(secret: &SecretValue) -> bool {
    standard_key(secret).is_some_and(|key| (24..=64).contains(&key.len()))
}

/// For `webhook-signature`. A secret of E2B's is any text, whose bytes are then the key.
pub(super) fn standard(secret: &SecretValue, id: &str, seconds: u64, body: &[u8]) -> String {
    let key = standard_key(secret).unwrap_or_else(|| secret.expose().into());
    let mut mac = Hmac::<Sha256>::new_from_slice(&key).expect("HMAC takes a key of any length");
    mac.update(format!("{id}.{seconds}.").as_bytes());
    mac.update(body);
    format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()))
}

/// For `e2b-signature`, which is a plain hash and no HMAC.
pub(super) fn e2b(secret: &SecretValue, body: &[u8]) -> String {
    BASE64_STANDARD_NO_PAD.encode(Sha256::new_with_prefix(secret.expose()).chain_update(body).finalize())
}
