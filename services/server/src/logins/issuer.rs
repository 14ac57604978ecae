//! The signed JWTs in which NATS asks about a login, and is answered.

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use nkeys::{KeyPair, KeyPairType};
use serde_json::{Value, json};

use super::grants::Grant;

/// For each connection.
const MAX_SUBSCRIPTIONS: i64 = 4096;

/// The key whose public half is the `issuer` of NATS's `auth_callout`.
pub struct Issuer(KeyPair);

/// Only NATS can publish one, so its signature is not checked.
pub(super) struct Question(Value);

impl Question {
    pub fn read(jwt: &[u8]) -> Option<Self> {
        let claims = BASE64_URL_SAFE_NO_PAD.decode(jwt.split(|&byte| byte == b'.').nth(1)?).ok()?;
        Some(Self(serde_json::from_slice::<Value>(&claims).ok()?.get_mut("nats")?.take()))
    }

    /// Clients send a lone word of a URL as the token or as the user.
    pub fn secret(&self) -> &str {
        let given = ["auth_token", "pass", "user"].map(|field| self.0["connect_opts"][field].as_str());
        given.into_iter().flatten().find(|text| !text.is_empty()).unwrap_or_default()
    }
}

impl Issuer {
    pub fn from_random(bytes: [u8; 32]) -> Self {
        Self(KeyPair::new_from_raw(KeyPairType::Account, bytes).expect("any 32 bytes make a key"))
    }

    pub fn from_seed(seed: &str) -> anyhow::Result<Self> {
        let key =
            KeyPair::from_seed(seed.trim()).ok().filter(|key| key.key_pair_type() == KeyPairType::Account);
        key.map(Self)
            .context("SANDFLEET_NATS_ISSUER is not an account's seed, which starts with SA: copy it again")
    }

    pub fn seed(&self) -> String {
        self.0.seed().expect("it was made from a seed")
    }

    pub fn public_key(&self) -> String {
        self.0.public_key()
    }

    /// `verdict` is the user's name and rights, or the reason to refuse.
    pub(super) fn answer(
        &self,
        Question(question): &Question,
        verdict: Result<(String, Grant), String>,
    ) -> String {
        let user = &question["user_nkey"];
        let mut answer = json!({"type": "authorization_response", "version": 2});
        match verdict {
            Ok((name, Grant { account, publish, subscribe, expires_at })) => {
                let rights = json!({"type": "user", "version": 2, "pub": {"allow": publish}, "sub": {"allow": subscribe},
                                    "subs": MAX_SUBSCRIPTIONS, "data": -1, "payload": -1});
                let exp = expires_at.map_or(0, |time| time.as_millis().div_ceil(1000));
                answer["jwt"] = self
                    .sign(json!({"sub": user, "aud": account, "name": name, "exp": exp, "nats": rights}))
                    .into();
            }
            Err(why) => answer["error"] = why.into(),
        }
        self.sign(json!({"sub": user, "aud": question["server_id"]["id"], "nats": answer}))
    }

    fn sign(&self, mut claims: Value) -> String {
        claims["iss"] = self.public_key().into();
        let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims];
        let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = self.0.sign(signed.as_bytes()).expect("it was made from a seed");
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}
