//! Signed URLs of files. Under `E2B_SANDBOX_URL` they name no sandbox, so each one's tokens are tried.

use std::sync::Arc;

use axum::http::{Method, Uri};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hmac::digest::CtOutput;
use sandfleet_events::{ApiError, ErrorCode, SandboxUid};
use sandfleet_guest_protocol::FileQuery;
use sandfleet_model::SandboxRecord;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::access::Signer;
use crate::state::Api;

/// Anyone can start a search, so all of them together get one thread, and not the turns of lists.
static SEARCHING: Semaphore = Semaphore::const_new(1);
/// As many as the lane `unverified` takes, so that no one address can have them all.
static WAITING: Semaphore = Semaphore::const_new(512);
/// From the newest sandbox back. Each has one for every API key of its tenant.
const MAX_TOKENS_TRIED: usize = 500_000;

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

fn mismatch() -> ApiError {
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
    fn is_by(&self, token: &str) -> bool {
        CtOutput::new(self.before.clone().chain_update(token).chain_update(&self.after).finalize())
            == self.given
    }

    fn search(
        &self,
        sandboxes: impl Iterator<Item = Arc<SandboxRecord>>,
        signer: &Signer,
    ) -> Option<SandboxUid> {
        let holders = signer.holders();
        let mut tried = 0;
        for sandbox in sandboxes {
            let own = holders.get(&sandbox.key.tenant).map_or(&[][..], Vec::as_slice);
            if signer.tokens_of(&sandbox, own).any(|token| self.is_by(&token)) {
                return Some(sandbox.uid);
            }
            tried += own.len().max(1);
            if tried >= MAX_TOKENS_TRIED {
                break;
            }
        }
        None
    }

    /// Only `named` is tried, if the request names a sandbox.
    pub async fn find_sandbox(
        self,
        api: &Api,
        signer: Signer,
        named: Option<SandboxUid>,
    ) -> Result<SandboxUid, ApiError> {
        let known = named.and_then(|uid| api.view.sandbox_by_uid(uid));
        if let Some(uid) = known.and_then(|sandbox| self.search([sandbox].into_iter(), &signer)) {
            return Ok(uid);
        }
        let _place = WAITING
            .try_acquire()
            .map_err(|_| ApiError::overloaded("too many signed URLs are being checked: try again"))?;
        let view = Arc::clone(&api.view);
        let turn = SEARCHING.acquire().await;
        let searching = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            match named {
                Some(uid) => self.search(view.sandbox_by_uid(uid).into_iter(), &signer),
                None => self.search(view.live_sandboxes(None, true).map(|(_, sandbox)| sandbox), &signer),
            }
        });
        searching.await.ok().flatten().ok_or_else(mismatch)
    }
}
