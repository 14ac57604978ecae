//! How E2B names a secret, in a route and in the value of a header.

use sandfleet_events::{Secret, SecretName, SecretValue, TenantId};
use sandfleet_model::View;

const PLACEHOLDER_START: &str = "${e2b.secrets.";

/// What stands for the secret in the value of a header.
pub(super) fn placeholder(name: &SecretName) -> String {
    format!("{PLACEHOLDER_START}{name}}}")
}

/// E2B keeps names in lower case, and the native routes as they were given.
pub(super) fn named(view: &View, tenant: &TenantId, name: &str) -> Option<Secret> {
    [name, &name.to_ascii_lowercase()]
        .into_iter()
        .find_map(|name| view.secret(tenant, &name.parse().ok()?).ok())
}

/// The value, with each placeholder's name spelled as its secret's is.
pub(super) fn with_stored_names(value: &SecretValue, view: &View, tenant: &TenantId) -> SecretValue {
    let mut parts = value.expose().split(PLACEHOLDER_START);
    let mut spelled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let found = part.split_once('}').and_then(|(name, rest)| Some((named(view, tenant, name)?, rest)));
        spelled += &match found {
            Some((secret, rest)) => placeholder(&secret.name) + rest,
            None => format!("{PLACEHOLDER_START}{part}"),
        };
    }
    spelled.into()
}
