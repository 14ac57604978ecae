//! Reads of the secrets, which give no value.

use sandfleet_events::{ApiError, Page, Secret, SecretName, TenantId, Uid};

use super::View;

/// With their labels, a page of secrets must still fit one message.
const MAX_LABEL_BYTES_PER_PAGE: usize = 64 << 10;

impl View {
    pub fn secret(&self, tenant: &TenantId, name: &SecretName) -> Result<Secret, ApiError> {
        Ok(self.controls().assets.secrets.get(tenant, name)?.about.clone())
    }

    /// In the order of their names.
    pub fn list_secrets(
        &self,
        tenant: &TenantId,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Secret>, ApiError> {
        let paging = self.paging::<SecretName>(page_size, page_token)?;
        let own = self.controls().assets.secrets.of(tenant).cloned().unwrap_or_default();
        let found = own.range(paging.rest()).map(|(name, secret)| (name.clone(), secret.about.clone()));
        let mut bytes = 0;
        Ok(paging.fill_until(found, |secret: &Secret| {
            bytes += secret.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
            bytes > MAX_LABEL_BYTES_PER_PAGE
        }))
    }

    /// None if the tenant has no such secret.
    pub fn secret_with_uid(&self, tenant: &TenantId, uid: Uid) -> Option<Secret> {
        let own = self.controls().assets.secrets.of(tenant).cloned()?;
        own.values().find(|secret| secret.about.uid == uid).map(|secret| secret.about.clone())
    }
}
