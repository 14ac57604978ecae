//! The verbs `create_link`, `links` and `revoke_link`.

use async_nats::Message;
use sandfleet_bus::internal::{CreateLinkRequest, Named, RevokeLinkRequest};
use sandfleet_events::{ApiError, Encoding, NewLink, SandboxKey, TenantId};
use sandfleet_model::Caller;

use super::messages::decode;
use crate::api::port_in;
use crate::state::{Api, Approach, Freshness};

pub(super) async fn answer(
    api: &Api,
    caller: &Caller,
    tenant: TenantId,
    verb: &str,
    message: &Message,
) -> Result<Vec<u8>, ApiError> {
    let encoding = Encoding::of(&message.payload);
    Ok(match verb {
        "create_link" => {
            let CreateLinkRequest { id, port, ttl_seconds, keep_host } = decode(message)?;
            let mut wanted = NewLink::default();
            wanted.ttl_seconds = ttl_seconds;
            wanted.keep_host = keep_host;
            let (key, port) = (SandboxKey { tenant, id }, port_in(&port.to_string())?);
            encoding.encode(&api.create_link(caller, &key, port, &wanted, &Approach::default()).await?)
        }
        "revoke_link" => {
            let RevokeLinkRequest { id, link } = decode(message)?;
            encoding.encode(&api.revoke_link(caller, &SandboxKey { tenant, id }, None, &link).await?)
        }
        _ => {
            let Named { id } = decode(message)?;
            encoding.encode(&api.links(&SandboxKey { tenant, id }, (None, None), Freshness::Fresh).await?)
        }
    })
}
