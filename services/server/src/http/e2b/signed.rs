//! Signed URLs of files. Under `E2B_SANDBOX_URL` they name no sandbox, so each one's token is tried.

use std::sync::Arc;

use axum::http::{Method, Uri};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hmac::digest::CtOutput;
use sandfleet_events::{ApiError, ErrorCode, Uid};
use sandfleet_guest::protocol::FileQuery;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::access::{Access, Signer};
use crate::api::{Api, Freshness};

/// Anyone can start a search, so all of them together get one thread, and not the turns of lists.
static SEARCHING: Semaphore = Semaphore::const_new(1);
static WAITING: Semaphore = Semaphore::const_new(256);
/// From the newest back.
const MAX_SEARCHED: usize = 100_000;

/// The query of `/files`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FileUrl {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<String>,
}

pub(super) struct Signature {
    /// What comes before the token is hashed once, so a long path costs no more for each sandbox.
    before: Sha256,
    after: String,
    given: CtOutput<Sha256>,
}

fn unauthenticated(message: &str) -> ApiError {
    ApiError::new(ErrorCode::Unauthenticated, message)
}

pub(super) fn mismatch() -> ApiError {
    unauthenticated(
        "the signature is not that of a live sandbox for this file, user and method: get a new URL",
    )
}

impl FileUrl {
    pub fn of(uri: &Uri) -> Result<Self, ApiError> {
        serde_urlencoded::from_str(uri.query().unwrap_or_default())
            .map_err(|error| ApiError::invalid(format!("the query string is malformed: {error}")))
    }

    pub fn for_guest(&self) -> FileQuery {
        FileQuery { path: self.path.clone(), username: self.username.clone(), ..FileQuery::default() }
    }

    pub fn signature(&self, method: &Method) -> Result<Option<Signature>, ApiError> {
        let Some(text) = &self.signature else { return Ok(None) };
        let bytes = text.strip_prefix("v1_").and_then(|text| BASE64_STANDARD_NO_PAD.decode(text).ok());
        let given: [u8; 32] = bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(mismatch)?;
        let mut after = String::new();
        if let Some(text) = &self.signature_expiration {
            let seconds: i64 =
                text.parse().map_err(|_| ApiError::invalid("signature_expiration: must be Unix seconds"))?;
            if seconds < (crate::clock::now().as_millis() / 1000).cast_signed() {
                // The SDKs' users match on these words.
                return Err(unauthenticated("signature is already expired"));
            }
            after = format!(":{seconds}");
        }
        let operation = if method == Method::GET { "read" } else { "write" };
        let [path, user] = [&self.path, &self.username].map(|text| text.as_deref().unwrap_or_default());
        let before = Sha256::new_with_prefix(format!("{path}:{operation}:{user}:"));
        Ok(Some(Signature { before, after, given: CtOutput::new(given.into()) }))
    }
}

impl Signature {
    /// In constant time.
    pub fn is_of(&self, sandbox: Uid, signer: &Signer) -> bool {
        let hash =
            self.before.clone().chain_update(signer.token(Access::Envd, sandbox)).chain_update(&self.after);
        CtOutput::new(hash.finalize()) == self.given
    }

    pub async fn find_sandbox(self, api: &Api, signer: Signer) -> Result<Uid, ApiError> {
        let _place = WAITING
            .try_acquire()
            .map_err(|_| ApiError::overloaded("too many signed URLs are being checked: try again"))?;
        api.read(Freshness::Fresh).await?;
        let (view, turn) = (Arc::clone(&api.view), SEARCHING.acquire().await);
        let searching = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let mut uids = view.live_sandboxes(None, true).take(MAX_SEARCHED).map(|(_, sandbox)| sandbox.uid);
            uids.find(|&uid| self.is_of(uid, &signer))
        });
        searching.await.ok().flatten().ok_or_else(mismatch)
    }
}
