//! The verbs about volumes. Their files go over HTTP.

use async_nats::Message;
use sandfleet_bus::internal::{NamedVolume, VolumePage};
use sandfleet_events::{ApiError, Encoding, TenantId};
use sandfleet_model::Caller;

use super::messages::decode;
use crate::state::{Api, Freshness};

pub(super) const VERBS: [&str; 4] = ["create_volume", "get_volume", "list_volumes", "delete_volume"];

pub(super) async fn answer(
    api: &Api,
    caller: &Caller,
    tenant: TenantId,
    verb: &str,
    message: &Message,
) -> Result<Vec<u8>, ApiError> {
    let encoding = Encoding::of(&message.payload);
    let name = || decode(message).map(|NamedVolume { name }| name);
    Ok(match verb {
        "create_volume" => encoding.encode(&api.create_volume(caller, tenant, decode(message)?).await?),
        "delete_volume" => encoding.encode(&api.delete_volume(caller, tenant, name()?).await?),
        "get_volume" => encoding.encode(&api.read(Freshness::Fresh).await?.volume(&tenant, &name()?)?),
        _ => {
            let VolumePage { page_size, page_token } = decode(message)?;
            let view = api.read(Freshness::Fresh).await?;
            encoding.encode(&view.list_volumes(Some(&tenant), page_size, page_token.as_deref())?)
        }
    })
}
