//! The names under which NATS knows the connections of tokens.

use sandfleet_events::{RegionId, TokenId};

pub(super) fn user_of_token(region: &RegionId, token: &TokenId) -> String {
    format!("token.{region}.{token}")
}

pub(crate) fn token_of_user(region: &RegionId, user: &str) -> Option<TokenId> {
    user.strip_prefix("token.")?.strip_prefix(region.as_str())?.strip_prefix('.')?.parse().ok()
}
