//! Links to a sandbox's ports.

use std::time::Duration;

use sandfleet_events::{IssuedLink, Link, LinkId, NewLink, Page, SandboxId};

use super::{Client, ClientError};
use crate::verbs::{CreateLinkRequest, Named, RevokeLinkRequest};

impl Client {
    /// Makes a URL at which a browser reaches the port with no token.
    pub async fn create_link(
        &self,
        id: &SandboxId,
        port: u16,
        wanted: NewLink,
    ) -> Result<IssuedLink, ClientError> {
        let NewLink { ttl_seconds, keep_host, .. } = wanted;
        let request = CreateLinkRequest { id: id.clone(), port, ttl_seconds, keep_host };
        self.request("create_link", &request, Duration::ZERO).await
    }

    /// All of the sandbox's links that still work, without their URLs.
    pub async fn links(&self, id: &SandboxId) -> Result<Page<Link>, ClientError> {
        self.request("links", &Named { id: id.clone() }, Duration::ZERO).await
    }

    /// Also closes the connections that the link has open.
    pub async fn revoke_link(&self, id: &SandboxId, link: &LinkId) -> Result<Link, ClientError> {
        let request = RevokeLinkRequest { id: id.clone(), link: link.clone() };
        self.request("revoke_link", &request, Duration::ZERO).await
    }
}
