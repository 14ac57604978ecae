//! Secrets, and what a sandbox may reach.

use std::time::Duration;

use sandfleet_events::{Egress, EgressStatus, NewSecret, Page, SandboxId, Secret, SecretName};

use super::{Client, ClientError};
use crate::secret_verbs::{ListSecretsRequest, NamedSecret, SetEgressRequest, SetSecretRequest};
use crate::verbs::{DEFAULT_RENEW_TIMEOUT, Named};

impl Client {
    /// Stores a secret, or gives it a new value, which running sandboxes then use.
    pub async fn set_secret(&self, name: &SecretName, secret: NewSecret) -> Result<Secret, ClientError> {
        let request =
            SetSecretRequest { name: name.clone(), value: secret.value, labels: secret.labels, cas: None };
        self.request("set_secret", &request, Duration::ZERO).await
    }

    /// Nothing gives its value.
    pub async fn get_secret(&self, name: &SecretName) -> Result<Secret, ClientError> {
        self.request("get_secret", &NamedSecret { name: name.clone() }, Duration::ZERO).await
    }

    /// By name. `page_token` is the `next_page_token` of the page before.
    pub async fn list_secrets(&self, page_token: Option<&str>) -> Result<Page<Secret>, ClientError> {
        let request = ListSecretsRequest { page_size: None, page_token: page_token.map(str::to_owned) };
        self.request("list_secrets", &request, Duration::ZERO).await
    }

    /// Sandboxes that use it run on, and their requests go without its header.
    pub async fn delete_secret(&self, name: &SecretName) -> Result<Secret, ClientError> {
        self.request("delete_secret", &NamedSecret { name: name.clone() }, Duration::ZERO).await
    }

    /// A sandbox's present lists, and what it was refused.
    pub async fn egress(&self, id: &SandboxId) -> Result<EgressStatus, ClientError> {
        self.request("egress", &Named { id: id.clone() }, Duration::ZERO).await
    }

    /// Replaces a sandbox's lists and headers. They are sure to hold only if the answer's `confirmed` is true.
    pub async fn set_egress(&self, id: &SandboxId, egress: Egress) -> Result<EgressStatus, ClientError> {
        let request = SetEgressRequest { id: id.clone(), egress, timeout: None };
        self.request("set_egress", &request, DEFAULT_RENEW_TIMEOUT).await
    }
}
