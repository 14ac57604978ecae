//! A sandbox's access tokens. Each is an HMAC of its uid, so every server knows it and none has to store it.

use hmac::{Hmac, KeyInit, Mac};
use sandfleet_bus::internal::{Bus, StreamKind};
use sandfleet_events::{ApiError, Uid};
use sha2::Sha256;
use tokio::sync::Mutex;

use crate::api::Api;

#[derive(Clone, Copy)]
pub(super) enum Access {
    /// Commands and files, and ports too.
    Envd,
    /// Ports alone.
    Traffic,
}

#[derive(Clone)]
pub(super) struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(key: &[u8]) -> Self {
        Self(Hmac::new_from_slice(key).expect("HMAC takes a key of any length"))
    }

    fn mac(&self, access: Access, sandbox: Uid) -> Hmac<Sha256> {
        let purpose = match access {
            Access::Envd => "envd",
            Access::Traffic => "traffic",
        };
        self.0.clone().chain_update(purpose).chain_update(sandbox.0.to_be_bytes())
    }

    pub fn token(&self, access: Access, sandbox: Uid) -> String {
        hex::encode(self.mac(access, sandbox).finalize().into_bytes())
    }

    /// In constant time.
    pub fn accepts(&self, access: Access, sandbox: Uid, token: Option<impl AsRef<[u8]>>) -> bool {
        let tag = token.and_then(|token| hex::decode(token).ok());
        tag.is_some_and(|tag| self.mac(access, sandbox).verify_slice(&tag).is_ok())
    }
}

/// The one message of a stream that only servers may read. It is in no backup.
#[derive(Default)]
pub(super) struct RegionKey(Mutex<Option<(Option<Uid>, Signer)>>);

impl RegionKey {
    /// A new log may mean a new NATS, with a new key.
    pub async fn signer(&self, api: &Api) -> Result<Signer, ApiError> {
        let (mut kept, log) = (self.0.lock().await, api.view.log_id());
        if let Some((_, signer)) = kept.as_ref().filter(|(read_with, _)| *read_with == log) {
            return Ok(signer.clone());
        }
        let signer = Box::pin(read_or_make(&api.link()?.bus)).await.map_err(|error| {
            ApiError::unavailable(format!("cannot read the region's key from NATS ({error}): try again"))
        })?;
        Ok(kept.insert((log, signer)).1.clone())
    }
}

async fn read_or_make(bus: &Bus) -> anyhow::Result<Signer> {
    let (jetstream, subject) = (bus.jetstream(), bus.subjects.keys());
    let stream = jetstream.get_stream(StreamKind::Keys.name(&bus.subjects)).await?;
    if stream.cached_info().state.messages == 0 {
        // The stream takes one message, so of two servers that race, one is refused here.
        let _ = jetstream.publish(subject.clone(), rand::random::<[u8; 32]>().to_vec().into()).await?.await;
    }
    Ok(Signer::new(&stream.get_last_raw_message_by_subject(&subject).await?.payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_opens_one_sandbox_for_one_purpose_under_one_key() {
        let signer = Signer::new(b"one");
        let token = signer.token(Access::Traffic, Uid(1));
        assert!(signer.accepts(Access::Traffic, Uid(1), Some(&token)));
        assert!(!signer.accepts(Access::Traffic, Uid(2), Some(&token)));
        assert!(!signer.accepts(Access::Envd, Uid(1), Some(&token)));
        assert!(!Signer::new(b"two").accepts(Access::Traffic, Uid(1), Some(&token)));
        for part in [None, Some(""), Some(&token[..32])] {
            assert!(!signer.accepts(Access::Traffic, Uid(1), part));
        }
    }
}
