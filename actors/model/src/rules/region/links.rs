//! Which links may be made and revoked.

use sandfleet_events::{ApiError, Digest, ErrorCode, Link, OperatorChange, Timestamp};

use crate::errors::no_such_sandbox;
use crate::state::controls::Controls;
use crate::view::View;

const MAX_OF_SANDBOX: usize = 1000;
const MAX_OF_TENANT: usize = 10_000;
const MAX_OF_REGION: usize = 500_000;

pub(super) fn create_link(
    controls: &Controls,
    view: &View,
    now: Timestamp,
    link: Link,
    digest: Digest,
) -> Result<OperatorChange, ApiError> {
    if view.revision() < 2 {
        return Err(ApiError::conflict("the log has no links at revision 1: finish the upgrade first"));
    }
    let key = link.sandbox_key();
    let sandbox = view.sandbox_by_uid(link.uid.into()).ok_or_else(|| no_such_sandbox(&key))?;
    sandbox.refusal_if_over().map_or(Ok(()), Err)?;
    let links = &controls.assets.links;
    let own = links.of(sandbox.uid).into_iter().flat_map(|own| own.values());
    for (owner, count, most) in [
        (format!("sandbox {key}"), own.filter(|it| now < it.link.expires_at).count(), MAX_OF_SANDBOX),
        (format!("tenant {}", link.tenant), links.count_of(&link.tenant, now), MAX_OF_TENANT),
        ("the region".to_owned(), links.count(now), MAX_OF_REGION),
    ] {
        if count >= most {
            let message =
                format!("{owner} has {most} links: revoke some, or give them a shorter ttl_seconds");
            return Err(ApiError::new(ErrorCode::Quota, message));
        }
    }
    Ok(OperatorChange::LinkCreated { link, digest })
}

/// None if the link has gone meanwhile.
pub(super) fn revoke_link(controls: &Controls, link: Link) -> Option<OperatorChange> {
    controls.assets.links.get(link.uid.into(), &link.id)?;
    Some(OperatorChange::LinkRevoked { link })
}
