//! Reads of the links, and what events do to them.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, Digest, Link, LinkId, Page, SandboxEvent, SandboxUid, Timestamp, TokenId, Uid,
};

use super::View;
use crate::state::links::{LinkRecord, Links};
use crate::state::locks::write;

impl View {
    /// The link may have expired. Digests are compared, so the time taken tells nothing of the secret.
    pub fn link_with_digest(&self, digest: &Digest) -> Option<Arc<LinkRecord>> {
        self.controls().assets.links.with_digest(digest).cloned()
    }

    /// The link may have expired.
    pub fn link(&self, sandbox: SandboxUid, id: &LinkId) -> Option<Arc<LinkRecord>> {
        self.controls().assets.links.get(sandbox, id).cloned()
    }

    /// In the order of their ids. `is_shown` may read the view.
    pub fn list_links(
        &self,
        sandbox: SandboxUid,
        page_size: Option<u64>,
        page_token: Option<&str>,
        is_shown: impl Fn(&Link) -> bool,
    ) -> Result<Page<Link>, ApiError> {
        let paging = self.paging::<LinkId>(page_size, page_token)?;
        let records: Vec<_> = match self.controls().assets.links.of(sandbox) {
            Some(own) => own.range(paging.rest()).map(|(_, record)| Arc::clone(record)).collect(),
            None => Vec::new(),
        };
        let shown = records.iter().map(|record| &record.link).filter(|link| is_shown(link));
        Ok(paging.fill(shown.map(|link| (link.id.clone(), link.clone()))))
    }

    fn change_links(&self, change: impl FnOnce(&mut Links)) {
        change(Arc::make_mut(&mut write(&self.controls).assets.links));
    }

    /// The sandbox's end may have overtaken the link on its way to the log.
    pub(super) fn create_link(&self, link: &Link, digest: Digest, at: Timestamp) {
        if self.sandbox_by_uid(link.uid.into()).is_some_and(|sandbox| sandbox.state().is_live()) {
            self.change_links(|links| links.create(link.clone(), digest, at));
        }
    }

    pub(super) fn revoke_link(&self, sandbox: Uid, id: &LinkId) {
        self.change_links(|links| links.revoke(sandbox.into(), id));
    }

    pub(super) fn revoke_links_by(&self, token: &TokenId) {
        let made = self.controls().assets.links.made_by(token);
        if !made.is_empty() {
            self.change_links(|links| links.remove_all(made));
        }
    }

    pub(super) fn apply_to_links(&self, event: &SandboxEvent) {
        if event.change.ending().is_some() && self.controls().assets.links.of(event.uid).is_some() {
            self.change_links(|links| links.end_those_of(event.uid));
        }
    }
}
