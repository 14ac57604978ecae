//! One secret key, and what it can do: ChaCha20-Poly1305 and HMAC-SHA-256, from `ring`.
//!
//! Each purpose and each nonce gets a key of its own, so no number of messages wears a key out.

use std::fmt;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::hmac::HMAC_SHA256;
use sandfleet_events::{Uid, Wrapped};

#[derive(Clone)]
pub struct Key {
    pub id: Uid,
    mac: hmac::Key,
}

impl Key {
    pub fn new(id: Uid, bytes: &[u8]) -> Self {
        Self { id, mac: hmac::Key::new(HMAC_SHA256, bytes) }
    }

    /// HKDF's extract step. The secret is the message: as an HMAC key, a long one would stand for its SHA-256,
    /// which the log has of every token.
    pub fn from_secret(secret: &str) -> Self {
        let bytes =
            hmac::sign(&hmac::Key::new(HMAC_SHA256, b"sandfleet region key"), secret.trim().as_bytes());
        let key = Self::new(Uid(0), bytes.as_ref());
        let id = key.sign("id", &[]).into_iter().take(8).fold(0, |id, byte| id << 8 | u64::from(byte));
        Self { id: Uid(id), ..key }
    }

    /// Only the last of `parts` may vary in length.
    pub fn sign(&self, purpose: &str, parts: &[&[u8]]) -> [u8; 32] {
        let mut context = hmac::Context::with_key(&self.mac);
        [purpose.as_bytes(), b"\0"].iter().chain(parts).for_each(|part| context.update(part));
        context.sign().as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    fn cipher(&self, purpose: &str, nonce: &[u8; 16]) -> (LessSafeKey, Nonce) {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.sign(purpose, &[nonce]));
        (LessSafeKey::new(key.expect("the key has 32 bytes")), Nonce::assume_unique_for_key([0; NONCE_LEN]))
    }

    /// `nonce` must be random. The result opens only for the same purpose and `owner`.
    pub fn encrypt(&self, purpose: &str, owner: Uid, nonce: &[u8; 16], mut bytes: Vec<u8>) -> Vec<u8> {
        let (cipher, nonce) = self.cipher(purpose, nonce);
        let sealed = cipher.seal_in_place_append_tag(nonce, Aad::from(owner.0.to_be_bytes()), &mut bytes);
        sealed.expect("the message is under 256 GiB");
        bytes
    }

    /// None if it was altered, or is not of this key, purpose and owner.
    pub fn decrypt(&self, purpose: &str, owner: Uid, nonce: &[u8; 16], bytes: &[u8]) -> Option<Vec<u8>> {
        let (cipher, nonce) = self.cipher(purpose, nonce);
        let mut bytes = bytes.to_vec();
        let length = cipher.open_in_place(nonce, Aad::from(owner.0.to_be_bytes()), &mut bytes).ok()?.len();
        bytes.truncate(length);
        Some(bytes)
    }

    pub(super) fn wrap(&self, id: Uid, key: Vec<u8>, nonce: [u8; 16]) -> Wrapped {
        Wrapped { under: self.id, nonce, bytes: self.encrypt("wrap", id, &nonce, key) }
    }

    pub(super) fn unwrap_key(&self, id: Uid, wrapped: &Wrapped) -> Option<Vec<u8>> {
        (wrapped.under == self.id).then(|| self.decrypt("wrap", id, &wrapped.nonce, &wrapped.bytes))?
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key {}", self.id)
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_opens_only_whole_and_for_its_key_purpose_and_owner() {
        let (key, nonce) = (Key::from_secret("one"), [7; 16]);
        let sealed = key.encrypt("env", Uid(1), &nonce, b"hunter2".to_vec());
        assert_eq!(key.decrypt("env", Uid(1), &nonce, &sealed).unwrap(), b"hunter2");
        assert_eq!(Key::from_secret("two").decrypt("env", Uid(1), &nonce, &sealed), None);
        assert_eq!(key.decrypt("wrap", Uid(1), &nonce, &sealed), None);
        assert_eq!(key.decrypt("env", Uid(2), &nonce, &sealed), None);
        for position in 0..sealed.len() {
            let mut altered = sealed.clone();
            altered[position] ^= 1;
            assert_eq!(key.decrypt("env", Uid(1), &nonce, &altered), None);
            assert_eq!(key.decrypt("env", Uid(1), &nonce, &sealed[..position]), None);
        }
    }

    /// Every stored key depends on it. The value is from Python's `hmac`.
    #[test]
    fn a_secret_gives_the_same_key_in_every_release() {
        assert_eq!(Key::from_secret(" one\n").id.to_string(), "295d7caa1ad584e8");
    }
}
