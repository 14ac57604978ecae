//! The state's tokens. It has only the digests of their secrets.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Digest, PoolId, RevocationProof, Role, Timestamp, Token, TokenId, Uid, WorkerId,
};

use super::tombstones::Tombstones;

/// How many of the latest revocations agents are told of. Changing it changes what a log replays to.
pub(crate) const MAX_REVOCATIONS: usize = 256;

#[derive(Default)]
pub(crate) struct Tokens {
    pub by_id: BTreeMap<TokenId, (Arc<Token>, Digest)>,
    by_digest: HashMap<Digest, Arc<Token>>,
    by_worker: HashMap<WorkerId, Arc<Token>>,
    pub revoked: Tombstones<TokenId>,
    /// The [`proof_of_revocation`] of the latest, oldest first.
    pub revocations: Vec<RevocationProof>,
    /// Rises whenever this view loses a token. It is no part of the state.
    pub losses: u64,
}

impl Tokens {
    pub fn seed(&mut self, digest: Digest, at: Timestamp) {
        self.insert(Arc::new(seeded_token(digest, at)), digest);
    }

    /// Expired tokens are dropped when an operator next creates one.
    pub fn create(&mut self, token: Token, digest: Digest) {
        if token.role != Role::Agent {
            let expired = self.iter().filter(|old| old.has_expired(token.created_at));
            for id in expired.map(|old| old.id.clone()).collect::<Vec<_>>() {
                self.remove(&id);
            }
        }
        self.insert(Arc::new(token), digest);
    }

    pub fn insert(&mut self, token: Arc<Token>, digest: Digest) {
        self.by_digest.insert(digest, Arc::clone(&token));
        self.by_worker.extend(token.worker.clone().map(|worker| (worker, Arc::clone(&token))));
        self.by_id.insert(token.id.clone(), (token, digest));
    }

    pub fn revoke(&mut self, id: &TokenId) {
        self.revocations.extend(self.by_id.get(id).map(|(_, digest)| proof_of_revocation(digest)));
        self.revocations.drain(..self.revocations.len().saturating_sub(MAX_REVOCATIONS));
        self.remove(id);
        self.revoked.add(id.clone());
    }

    pub fn approve(&mut self, id: &TokenId) {
        if let Some((mut token, digest)) = self.by_id.get(id).cloned() {
            Arc::make_mut(&mut token).held = false;
            self.insert(token, digest);
        }
    }

    /// The machine is no more, or is about to be deleted.
    pub fn revoke_of_machine(&mut self, machine: &WorkerId, pool: &PoolId) {
        if let Some(token) =
            self.of_worker(machine).filter(|token| token.pool.as_ref() == Some(pool)).cloned()
        {
            self.remove(&token.id);
        }
    }

    fn remove(&mut self, id: &TokenId) {
        if let Some((token, digest)) = self.by_id.remove(id) {
            self.by_digest.remove(&digest);
            token.worker.as_ref().map(|worker| self.by_worker.remove(worker));
            self.losses += 1;
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Token> {
        self.by_id.values().map(|(token, _)| &**token)
    }

    pub fn with_digests(&self) -> Vec<(Arc<Token>, Digest)> {
        self.by_id.values().cloned().collect()
    }

    pub fn get(&self, id: &TokenId) -> Result<&Arc<Token>, ApiError> {
        let missing =
            || ApiError::not_found(format!("there is no token {id}: list the tokens to see their ids"));
        self.by_id.get(id).map(|(token, _)| token).ok_or_else(missing)
    }

    pub fn with_digest(&self, digest: &Digest) -> Option<&Arc<Token>> {
        self.by_digest.get(digest)
    }

    pub fn of_worker(&self, worker: &WorkerId) -> Option<&Arc<Token>> {
        self.by_worker.get(worker)
    }

    pub fn has_used(&self, id: &TokenId, digest: &Digest) -> bool {
        self.by_id.contains_key(id) || self.revoked.contains(id) || self.by_digest.contains_key(digest)
    }
}

/// An agent can know it only if a leader has revoked that token, so no agent can have another token revoked.
pub(crate) fn proof_of_revocation(digest: &Digest) -> RevocationProof {
    let proof = Digest::of(&[b"revoked", digest.to_string().as_bytes()]);
    format!("{proof:.16}").parse::<Uid>().expect("16 digits make a uid").into()
}

/// A region must keep one such token, or nobody could get in.
pub(crate) fn is_lasting_admin(token: &Token) -> bool {
    token.role == Role::Admin && token.expires_at.is_none() && !token.held
}

/// The token that `TokenSeeded` stands for. Its id follows from its digest, and tells nothing of that.
pub fn seeded_token(digest: Digest, at: Timestamp) -> Token {
    let id = format!("{:.16}", Digest::of(&[digest.to_string().as_bytes()]));
    let mut token = Token::new(id.parse().expect("digits make a valid id"), Role::Admin, at);
    token.name = Some("first".to_owned());
    token
}
