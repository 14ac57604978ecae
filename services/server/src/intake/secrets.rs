//! The verbs for secrets and egress.

use async_nats::Message;
use sandfleet_bus::internal::{ListSecretsRequest, Named, NamedSecret, SetEgressRequest, SetSecretRequest};
use sandfleet_events::{ApiError, Encoding, NewSecret, SandboxKey, TenantId};
use sandfleet_model::Caller;

use super::messages::decode;
use crate::state::{Api, Freshness};

pub(super) const VERBS: [&str; 6] =
    ["set_secret", "get_secret", "list_secrets", "delete_secret", "set_egress", "egress"];

/// For one of [`VERBS`].
pub(super) async fn answer(
    api: &Api,
    caller: &Caller,
    tenant: TenantId,
    verb: &str,
    message: &Message,
) -> Result<Vec<u8>, ApiError> {
    let encoding = Encoding::of(&message.payload);
    Ok(match verb {
        "set_secret" => {
            let SetSecretRequest { name, value, labels, cas } = decode(message)?;
            let mut secret = NewSecret::new(value);
            secret.labels = labels;
            encoding.encode(&api.save_secret(caller, tenant, name, secret, cas).await?)
        }
        "get_secret" => {
            let NamedSecret { name } = decode(message)?;
            encoding.encode(&api.read(Freshness::Fresh).await?.secret(&tenant, &name)?)
        }
        "list_secrets" => {
            let ListSecretsRequest { page_size, page_token } = decode(message)?;
            let view = api.read(Freshness::Fresh).await?;
            encoding.encode(&view.list_secrets(&tenant, page_size, page_token.as_deref())?)
        }
        "delete_secret" => {
            let NamedSecret { name } = decode(message)?;
            encoding.encode(&api.delete_secret(caller, tenant, name).await?)
        }
        "set_egress" => {
            let SetEgressRequest { id, egress, timeout } = decode(message)?;
            encoding.encode(&api.change_egress(caller, SandboxKey { tenant, id }, egress, timeout).await?)
        }
        _ => {
            let Named { id } = decode(message)?;
            encoding.encode(&api.egress(&SandboxKey { tenant, id }, Freshness::Fresh).await?)
        }
    })
}
