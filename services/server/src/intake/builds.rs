//! The verbs about builds and tags.

use std::sync::Arc;

use async_nats::Message;
use sandfleet_bus::internal::{
    AssignTagsRequest, BuildLogRequest, ListBuildsRequest, NamedBuild, NamedTemplate, StartBuildRequest,
};
use sandfleet_events::{ApiError, Encoding, NewTags, TemplateKey, TenantId};
use sandfleet_model::Caller;

use super::messages::decode;
use crate::state::{Api, Freshness};

pub(super) const VERBS: [&str; 10] = [
    "create_build",
    "start_build",
    "get_build",
    "list_builds",
    "build_log",
    "cancel_build",
    "clear_build_cache",
    "assign_tags",
    "list_tags",
    "delete_tag",
];
/// More would not fit a message, with a failure in each.
const MAX_PAGE_SIZE: u64 = 100;

pub(super) async fn answer(
    api: &Arc<Api>,
    caller: &Caller,
    tenant: TenantId,
    verb: &str,
    message: &Message,
) -> Result<Vec<u8>, ApiError> {
    let encoding = Encoding::of(&message.payload);
    let id = || decode(message).map(|NamedBuild { id }| id);
    let key = |name| TemplateKey { name, tenant: Some(tenant.clone()) };
    let named = || decode(message).map(|NamedTemplate { name }| key(name));
    Ok(match verb {
        "create_build" => encoding.encode(&api.create_build(caller, tenant, decode(message)?).await?),
        "start_build" => {
            let StartBuildRequest { id, plan } = decode(message)?;
            encoding.encode(&api.start_build(caller, tenant, id, plan).await?)
        }
        "get_build" => {
            let (view, id) = (api.read(Freshness::Fresh).await?, id()?);
            encoding.encode(&view.build(&api.tenant_of_build(caller, tenant, id), id)?)
        }
        "list_builds" => {
            let ListBuildsRequest { name, page_size, page_token } = decode(message)?;
            let size = page_size.filter(|size| (1..MAX_PAGE_SIZE).contains(size)).unwrap_or(MAX_PAGE_SIZE);
            let view = api.read(Freshness::Fresh).await?;
            encoding.encode(&view.list_builds(
                Some(&tenant),
                name.as_ref(),
                Some(size),
                page_token.as_deref(),
            )?)
        }
        "build_log" => {
            let BuildLogRequest { id, offset, wait } = decode(message)?;
            let tenant = api.tenant_of_build(caller, tenant, id);
            encoding.encode(&api.build_log(&tenant, id, offset, wait.unwrap_or_default()).await?)
        }
        "cancel_build" => encoding.encode(&api.cancel_build(caller, tenant, id()?).await?),
        "clear_build_cache" => encoding.encode(&api.clear_build_cache(caller, tenant).await?),
        "assign_tags" => {
            let AssignTagsRequest { name, tags } = decode(message)?;
            encoding.encode(&api.assign_tags(caller, key(name), NewTags::new(tags)).await?)
        }
        "list_tags" => encoding.encode(&api.list_tags(named()?, Freshness::Fresh).await?),
        "delete_tag" => encoding.encode(&api.delete_template(caller, named()?).await?),
        _ => return Err(ApiError::not_found(format!("{verb} is not a verb about builds"))),
    })
}
