//! Tokens, and the roles that they have.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::words::words;
use crate::{
    ApiError, Digest, InstanceId, PoolId, TenantId, Timestamp, TokenId, Uid, WorkerId, duration_within,
};

const PREFIX: &str = "sf_";
const MAX_NAME_BYTES: usize = 128;
const JOIN_TTL: Duration = Duration::from_hours(24);
const LONGEST_TTL: Duration = Duration::from_hours(3650 * 24);

words! {
    Role {
        /// Every route.
        Admin,
        /// Reads, except backups, tokens and sandboxes' output.
        Viewer,
        /// Its own sandboxes and events.
        Tenant,
        /// Its pool's plan, decisions and inventory.
        Executor,
        /// Reads the log and the snapshots on NATS, `env` values included.
        Auditor,
        /// Lets machines join one pool.
        Join,
        /// Speaks as one worker. An agent gets it by joining.
        Agent,
    }
}

/// What is known of a token, which is never its secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Token {
    pub id: TokenId,
    pub role: Role,
    pub name: Option<String>,
    /// It sees no other tenant.
    pub tenant: Option<TenantId>,
    pub pool: Option<PoolId>,
    pub worker: Option<WorkerId>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// It came from a backup, and is refused until an admin approves it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
}

impl Token {
    pub fn new(id: TokenId, role: Role, created_at: Timestamp) -> Self {
        Self {
            id,
            role,
            name: None,
            tenant: None,
            pool: None,
            worker: None,
            created_at,
            expires_at: None,
            held: false,
        }
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|time| time <= now)
    }
}

/// It has no `Debug`, since it may hold a secret.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewToken {
    pub role: Role,
    /// Says whose it is, in lists and audits.
    pub name: Option<String>,
    /// Needed for role `tenant`, and optional for `viewer`. It is created if it is new.
    pub tenant: Option<TenantId>,
    /// For roles `executor` and `join`. The default is `default`.
    pub pool: Option<PoolId>,
    /// The default is a day for role `join`, and otherwise no end.
    #[serde(default, with = "crate::duration")]
    #[schema(value_type = Option<String>, format = "humantime")]
    pub ttl: Option<Duration>,
    /// The secret of a token of another region, which then works here too. The default is a new one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl NewToken {
    pub fn new(role: Role) -> Self {
        Self { role, name: None, tenant: None, pool: None, ttl: None, token: None }
    }

    /// A limit that the role would not keep to is refused.
    #[doc(hidden)]
    pub fn validate(self, id: TokenId, now: Timestamp) -> Result<Token, ApiError> {
        let Self { role, name, tenant, pool, ttl, .. } = self;
        let has_pool = matches!(role, Role::Executor | Role::Join);
        let refusal = match (role, &tenant) {
            (Role::Agent, _) => {
                Some("role: an agent gets its own token: give it one of role join".to_owned())
            }
            (Role::Tenant, None) => {
                Some("tenant: is missing: name the tenant that this token is for".to_owned())
            }
            _ if pool.is_some() && !has_pool => {
                Some(format!("pool: a token of role {role} cannot be limited to a pool: leave it out"))
            }
            _ if name.as_ref().is_some_and(|name| name.len() > MAX_NAME_BYTES) => {
                Some(format!("name: is too long: use at most {MAX_NAME_BYTES} bytes"))
            }
            (Role::Tenant | Role::Viewer, _) | (_, None) => None,
            (_, Some(_)) => {
                Some(format!("tenant: a token of role {role} cannot be limited to a tenant: leave it out"))
            }
        };
        refusal.map_or(Ok(()), |refusal| Err(ApiError::invalid(refusal)))?;
        let ttl = ttl.or((role == Role::Join).then_some(JOIN_TTL));
        duration_within("ttl", ttl.unwrap_or(JOIN_TTL), Duration::from_secs(1), LONGEST_TTL)?;
        let (pool, expires_at) = (has_pool.then(|| pool.unwrap_or_default()), ttl.map(|ttl| now + ttl));
        Ok(Token { name, tenant, pool, expires_at, ..Token::new(id, role, now) })
    }
}

/// The one reply that has a token's secret. It has no `Debug`.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct IssuedToken {
    #[serde(flatten)]
    pub about: Token,
    /// It cannot be shown again.
    pub token: String,
}

impl IssuedToken {
    pub fn new(about: Token, token: String) -> Self {
        Self { about, token }
    }
}

impl TokenId {
    /// Stands in `asked_by` for a caller on the bus whose token is not known.
    #[doc(hidden)]
    pub fn bus() -> Self {
        "bus".parse().expect("it is a valid id")
    }

    /// A token's secret is `sf_ID_RANDOM`.
    pub fn secret_with(&self, random: [u8; 24]) -> String {
        format!("{PREFIX}{self}_{}", hex::encode(random))
    }

    /// Whether `secret` is this token's, and as long as those that sandfleet makes.
    #[doc(hidden)]
    pub fn is_well_kept_by(&self, secret: &str) -> bool {
        let random = secret.rsplit('_').next().and_then(|random| hex::decode(random).ok()?.try_into().ok());
        random.is_some_and(|random| self.secret_with(random) == secret)
    }

    /// None if sandfleet did not make this secret, which may be in the form of an E2B key.
    pub fn in_secret(secret: &str) -> Option<Self> {
        Self::in_plain_secret(secret_in_e2b_key(secret).as_deref().unwrap_or(secret))
    }

    fn in_plain_secret(secret: &str) -> Option<Self> {
        let (id, _) = secret.trim().strip_prefix(PREFIX)?.split_once('_')?;
        id.parse::<Uid>().ok().map(Self::from)
    }
}

impl Digest {
    /// What the log keeps of a token's secret. The E2B key of a secret that sandfleet made has the same.
    pub fn of_token(secret: &str) -> Self {
        let within = secret_in_e2b_key(secret).filter(|within| TokenId::in_plain_secret(within).is_some());
        Self::of(&[within.as_deref().unwrap_or(secret).trim().as_bytes()])
    }
}

/// The request on `join.<id of the join token>`. The agent makes its own secret, so that asking twice is safe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Join {
    pub worker: WorkerId,
    pub instance: InstanceId,
    /// The id within the new secret.
    pub id: Uid,
    /// The SHA-256 of the new secret.
    pub digest: Digest,
}

impl Join {
    pub fn new(worker: WorkerId, instance: InstanceId, id: Uid, digest: Digest) -> Self {
        Self { worker, instance, id, digest }
    }
}

/// A secret in the form that the E2B SDKs ask of a key.
pub fn e2b_key_of(secret: &str) -> String {
    format!("e2b_{}", hex::encode(secret.trim()))
}

#[doc(hidden)]
pub fn secret_in_e2b_key(key: &str) -> Option<String> {
    String::from_utf8(hex::decode(key.trim().strip_prefix("e2b_")?).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_limit_that_the_role_would_not_keep_to_is_refused_and_a_join_token_always_expires() {
        let token =
            |body| serde_json::from_value::<NewToken>(body).unwrap().validate(Uid(1).into(), Timestamp::MIN);
        for (body, key) in [
            (json!({"role": "admin", "tenant": "a"}), "tenant:"),
            (json!({"role": "tenant"}), "tenant:"),
            (json!({"role": "viewer", "pool": "a"}), "pool:"),
            (json!({"role": "agent"}), "role:"),
            (json!({"role": "join", "ttl": "0s"}), "ttl is"),
        ] {
            assert!(token(body).unwrap_err().message.starts_with(key));
        }
        let join = token(json!({"role": "join"})).unwrap();
        assert_eq!((join.pool, join.expires_at), (Some(PoolId::default()), Some(Timestamp::MIN + JOIN_TTL)));
        assert_eq!(TokenId::in_secret(&join.id.secret_with([7; 24])), Some(join.id));
    }
}
