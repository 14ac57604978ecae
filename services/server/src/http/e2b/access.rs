//! A sandbox's access tokens. Each is an HMAC of its uid and of the id of the API key that got it, and then that id.
//! So every server can check one, none has to store it, and it ends with its API key.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hmac::digest::CtOutput;
use hmac::{Hmac, KeyInit, Mac};
use sandfleet_events::{ApiError, LogId, Sandbox, SandboxUid, TenantId, Timestamp, TokenId};
use sandfleet_model::{Key, Keys, SandboxRecord};
use sha2::Sha256;
use tokio::sync::Mutex;

use crate::errors::{lacks_key, try_again};
use crate::state::{Api, Freshness};

const MAC_DIGITS: usize = 64;
/// A data key signs for the sandboxes that are claimed this long after it was made. Every server has it by then.
pub(super) const KEY_DELAY: Duration = Duration::from_mins(1);

#[derive(Clone, Copy)]
pub(super) enum Access {
    /// Commands and files, and ports too.
    Envd,
    /// Ports alone.
    Traffic,
}

impl Access {
    fn purpose(self) -> &'static str {
        match self {
            Self::Envd => "envd",
            Self::Traffic => "traffic",
        }
    }
}

fn token_under(key: &Key, access: Access, sandbox: SandboxUid, holder: &TokenId) -> String {
    let mac = key.sign(access.purpose(), &[&sandbox.plain().0.to_be_bytes(), holder.as_str().as_bytes()]);
    hex::encode(mac) + holder.as_str()
}

/// As revision 1 makes them. They name no API key.
fn earlier_token(key: &[u8], access: Access, sandbox: SandboxUid) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    hex::encode(
        mac.chain_update(access.purpose())
            .chain_update(sandbox.plain().0.to_be_bytes())
            .finalize()
            .into_bytes(),
    )
}

/// The API key that got the token.
pub(super) fn holder_of(token: &[u8]) -> Option<TokenId> {
    str::from_utf8(token.get(MAC_DIGITS..)?).ok()?.parse().ok()
}

/// In constant time.
pub(super) fn is_same(expected: &str, given: &[u8]) -> bool {
    let digest = |bytes: &[u8]| CtOutput::<Sha256>::new(<Sha256 as sha2::Digest>::digest(bytes));
    digest(expected.as_bytes()) == digest(given)
}

/// Checks access tokens.
#[derive(Clone)]
pub(super) struct Signer {
    api: Arc<Api>,
    keys: Keys,
    earlier_key: Option<Vec<u8>>,
}

/// Makes them, for one API key.
pub(super) struct Issuer {
    pub signer: Signer,
    pub holder: TokenId,
}

impl Issuer {
    pub fn token(&self, access: Access, sandbox: &Sandbox) -> String {
        match self.signer.key_for(sandbox.created_at).filter(|_| self.signer.keys.ring.signs_access) {
            Some(key) => token_under(key, access, sandbox.uid.into(), &self.holder),
            None => earlier_token(
                self.signer.earlier_key.as_ref().expect("a signer has one of the two"),
                access,
                sandbox.uid.into(),
            ),
        }
    }
}

impl Signer {
    /// A rotation changes no token, and whoever has an earlier key cannot enter a later sandbox.
    fn key_for(&self, created_at: Timestamp) -> Option<&Key> {
        self.keys.as_of(created_at - KEY_DELAY)
    }

    /// Once the ring has it, it is good only for the sandboxes of its own time.
    fn earlier_key_for(&self, sandbox: Option<&SandboxRecord>) -> Option<&[u8]> {
        let is_good = self.keys.ring.earlier_access_key.as_ref().is_none_or(|key| {
            sandbox.is_some_and(|sandbox| {
                sandbox.created_at() <= key.created_at
                    && self.api.view.keeps_earlier_access(&sandbox.key.tenant)
            })
        });
        self.earlier_key.as_deref().filter(|_| is_good)
    }

    pub fn accepts(&self, access: Access, uid: SandboxUid, token: Option<impl AsRef<[u8]>>) -> bool {
        let Some(token) = token.as_ref().map(AsRef::as_ref) else { return false };
        let sandbox = self.api.view.sandbox_by_uid(uid);
        let Some(holder) = holder_of(token) else {
            let key = self.earlier_key_for(sandbox.as_deref());
            return key.is_some_and(|key| is_same(&earlier_token(key, access, uid), token));
        };
        let is_under = |key: &Key| is_same(&token_under(key, access, uid, &holder), token);
        self.api.valid_token(&holder).is_ok()
            && match sandbox {
                Some(sandbox) => self.key_for(sandbox.created_at()).is_some_and(is_under),
                // The sandbox has long ended, or this standby has yet to read of it.
                None => self.keys.all().rev().take(2).any(is_under),
            }
    }

    /// The valid API keys that can get access tokens, by tenant.
    pub fn holders(&self) -> HashMap<TenantId, Vec<TokenId>> {
        let mut holders = HashMap::<_, Vec<_>>::new();
        for (tenant, token) in self.api.view.tokens_with_access() {
            if self.api.valid_token(&token).is_ok() {
                holders.entry(tenant).or_default().push(token);
            }
        }
        holders
    }

    /// Every token that opens this sandbox's files now.
    pub fn tokens_of(&self, sandbox: &SandboxRecord, holders: &[TokenId]) -> impl Iterator<Item = String> {
        let key = self.key_for(sandbox.created_at());
        let tokens = holders
            .iter()
            .filter_map(move |holder| Some(token_under(key?, Access::Envd, sandbox.uid, holder)));
        tokens.chain(
            self.earlier_key_for(Some(sandbox)).map(|key| earlier_token(key, Access::Envd, sandbox.uid)),
        )
    }
}

/// The key of revision 1, with the log that it was read for. A new log may mean a new NATS.
#[derive(Default)]
pub(super) struct EarlierKey(Mutex<Option<(Option<LogId>, Vec<u8>)>>);

impl EarlierKey {
    pub async fn signer(&self, api: &Arc<Api>) -> Result<Signer, ApiError> {
        if api.view.log_id().is_none() {
            api.read(Freshness::Fresh).await?;
        }
        let keys = api.keys();
        let earlier_key = match keys.ring.signs_access {
            false => Some(Box::pin(self.read_or_make(api)).await?),
            true if keys.current().is_some() => keys.earlier_access_key(),
            true => return Err(lacks_key()),
        };
        Ok(Signer { api: Arc::clone(api), keys, earlier_key })
    }

    async fn read_or_make(&self, api: &Api) -> Result<Vec<u8>, ApiError> {
        let mut kept = self.0.lock().await;
        let log = api.view.log_id();
        if let Some((_, key)) = kept.as_ref().filter(|(read_with, _)| *read_with == log) {
            return Ok(key.clone());
        }
        let bus = &api.link()?.bus;
        let mut key = bus.clear_access_key().await.map_err(try_again)?;
        // A server that is still reading the log must not take its start for the present.
        if key.is_none() && api.read(Freshness::Fresh).await?.revision() < 2 && log.is_some() {
            bus.offer_clear_access_key(rand::random()).await.map_err(try_again)?;
            key = bus.clear_access_key().await.map_err(try_again)?;
        }
        let key = key.ok_or_else(|| try_again("the region's key is not ready"))?;
        Ok(kept.insert((log, key)).1.clone())
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Uid;

    use super::*;

    #[test]
    fn a_token_is_for_one_sandbox_one_purpose_one_api_key_and_one_data_key() {
        let [one, two] = ["one", "two"].map(Key::from_secret);
        let [a, b] = [1, 2].map(|id| TokenId::from(Uid(id)));
        let token = token_under(&one, Access::Traffic, SandboxUid::new(1), &a);
        assert_eq!(holder_of(token.as_bytes()), Some(a.clone()));
        assert!(is_same(&token, token.as_bytes()));
        for other in [
            token_under(&one, Access::Traffic, SandboxUid::new(2), &a),
            token_under(&one, Access::Envd, SandboxUid::new(1), &a),
            token_under(&one, Access::Traffic, SandboxUid::new(1), &b),
            token_under(&two, Access::Traffic, SandboxUid::new(1), &a),
        ] {
            assert_ne!(token[..MAC_DIGITS], other[..MAC_DIGITS]);
        }
        for part in ["", &token[..32], &token[..MAC_DIGITS]] {
            assert!(!is_same(&token, part.as_bytes()));
        }
    }
}
