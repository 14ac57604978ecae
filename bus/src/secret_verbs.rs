//! The bodies of the verbs for secrets and egress.

use std::time::Duration;

use sandfleet_events::{Egress, Labels, SandboxId, SecretName, SecretValue};
use serde::{Deserialize, Serialize};

/// For `get_secret` and `delete_secret`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedSecret {
    pub name: SecretName,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetSecretRequest {
    pub name: SecretName,
    pub value: SecretValue,
    pub labels: Option<Labels>,
    pub cas: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListSecretsRequest {
    pub page_size: Option<u64>,
    pub page_token: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetEgressRequest {
    pub id: SandboxId,
    pub egress: Egress,
    #[serde(default, with = "sandfleet_events::duration")]
    pub timeout: Option<Duration>,
}
