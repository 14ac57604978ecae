//! Making, listing and revoking links, and whether one still works.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{
    ApiError, Digest, Fields, IssuedLink, Link, LinkId, NewLink, Page, SandboxKey, TokenId, Uid, excerpt,
};
use sandfleet_model::{Caller, Control, LinkRecord};
use tokio::time::timeout;

use crate::errors::try_again;
use crate::state::{Api, Approach, Freshness};

/// For what wakes nobody: a restore, which may hold a link's token back.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn port_in(text: &str) -> Result<NonZeroU16, ApiError> {
    text.parse().map_err(|_| ApiError::invalid(format!("{} is not a port: use 1 to 65535", excerpt(text))))
}

impl Api {
    pub async fn create_link(
        &self,
        caller: &Caller,
        key: &SandboxKey,
        port: NonZeroU16,
        wanted: &NewLink,
        approach: &Approach,
    ) -> Result<IssuedLink, ApiError> {
        let ttl = wanted.checked_ttl()?;
        let fleet = self.fleet(caller).await?;
        let sandbox = self.view.sandbox(key)?;
        let hosts = self.link_hosts.get().ok_or_else(|| try_again("this server is starting"))?;
        let (url, digest) = hosts.new_url(approach)?;
        let token = caller.token.as_ref().filter(|&token| *token != TokenId::bus());
        let token = token.map(|token| self.valid_token(token)).transpose()?;
        let now = crate::clock::now();
        let link: Link = Fields::<Link> {
            id: Uid(rand::random()).into(),
            tenant: key.tenant.clone(),
            sandbox: key.id.clone(),
            uid: sandbox.uid.plain(),
            port,
            keep_host: wanted.keep_host.unwrap_or_default(),
            created_at: now,
            expires_at: token.iter().filter_map(|token| token.expires_at).fold(now + ttl, Ord::min),
            created_by: token.map(|token| token.id.clone()),
        }
        .into();
        fleet.control(Control::CreateLink { link: link.clone(), digest }).await?;
        Ok(Fields::<IssuedLink> { url, link }.into())
    }

    /// Those that work.
    pub async fn links(
        &self,
        key: &SandboxKey,
        (page_size, page_token): (Option<u64>, Option<String>),
        freshness: Freshness,
    ) -> Result<Page<Link>, ApiError> {
        let view = self.read(freshness).await?;
        view.list_links(view.sandbox(key)?.uid, page_size, page_token.as_deref(), |link| self.works(link))
    }

    /// With `port`, the link must be to that one.
    pub async fn revoke_link(
        &self,
        caller: &Caller,
        key: &SandboxKey,
        port: Option<NonZeroU16>,
        id: &LinkId,
    ) -> Result<Link, ApiError> {
        let fleet = self.fleet(caller).await?;
        let found = self.view.link(self.view.sandbox(key)?.uid, id).map(|record| record.link.clone());
        let now = crate::clock::now();
        let found = found.filter(|link| now < link.expires_at && port.is_none_or(|port| port == link.port));
        let link = found.ok_or_else(|| {
            let to_port = port.map(|port| format!(" to port {port}")).unwrap_or_default();
            ApiError::not_found(format!(
                "sandbox {key} has no link {id}{to_port}: list its links to see their ids"
            ))
        })?;
        fleet.control(Control::RevokeLink(link.clone())).await?;
        Ok(link)
    }

    fn works(&self, link: &Link) -> bool {
        crate::clock::now() < link.expires_at
            && link.created_by.as_ref().is_none_or(|token| self.valid_token(token).is_ok())
    }

    /// By what this server has read so far.
    pub fn working_link(&self, digest: &Digest) -> Option<Arc<LinkRecord>> {
        self.view.link_with_digest(digest).filter(|record| self.works(&record.link))
    }

    /// Also returns once this server could have missed a revocation.
    pub async fn until_link_ends(self: Arc<Self>, digest: Digest) {
        let watching = async {
            while let Some(record) = self.working_link(&digest) {
                let removal = record.until_removed();
                let left = record.link.expires_at.since(crate::clock::now());
                if self.view.link_with_digest(&digest).is_some() {
                    let _ = timeout(left.min(CHECK_INTERVAL), removal).await;
                }
            }
        };
        tokio::select! {
            () = watching => {}
            () = self.data_plane.until_view_is_unusable() => {}
        }
    }
}
