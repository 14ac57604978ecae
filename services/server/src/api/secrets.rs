//! Storing and deleting secrets.

use sandfleet_events::{ApiError, NewSecret, Secret, SecretName, TenantId};
use sandfleet_model::{Caller, Control};

use crate::state::Api;

impl Api {
    /// `cas` is the version that it must have, or 0 if it must be new.
    pub async fn save_secret(
        &self,
        caller: &Caller,
        tenant: TenantId,
        name: SecretName,
        mut secret: NewSecret,
        cas: Option<u64>,
    ) -> Result<Secret, ApiError> {
        // Nothing larger waits with the actors.
        secret.value = secret.value.for_header("value")?;
        let control = Control::SaveSecret { tenant: tenant.clone(), name: name.clone(), secret, cas };
        self.fleet(caller).await?.control(control).await?;
        self.view.secret(&tenant, &name)
    }

    /// Gives the secret as it was.
    pub async fn delete_secret(
        &self,
        caller: &Caller,
        tenant: TenantId,
        name: SecretName,
    ) -> Result<Secret, ApiError> {
        let fleet = self.fleet(caller).await?;
        let secret = self.view.secret(&tenant, &name)?;
        fleet.control(Control::DeleteSecret { tenant, name }).await?;
        Ok(secret)
    }
}
